"""ONNX's own node tests, read from the installed package, give their expected outputs after lowering."""

import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from tests.node_cases import node_cases
from tests.support import rewritten, session

LOWERINGS = {
    "GRU": ["unroll-rnn"], "LSTM": ["unroll-rnn"], "RNN": ["unroll-rnn"],
    "QuantizeLinear": ["lower-qdq"], "DequantizeLinear": ["lower-qdq"],
    "DynamicQuantizeLinear": ["lower-qdq"],
    "BatchNormalization": ["lower-batchnorm", "batchnorm-to-conv", "batchnorm-4d"],
    "MatMul": ["matmul-to-conv"], "Gemm": ["matmul-to-conv"],
    "Gelu": ["lower-functions"], "HardSwish": ["lower-functions"], "LayerNormalization": ["lower-functions"],
    "GroupNormalization": ["lower-functions"], "Mish": ["lower-functions"],
    "Einsum": ["lower-einsum"], "Mod": ["lower-mod"], "Pow": ["lower-pow"], "Erf": ["lower-erf"],
    "ScatterND": ["lower-scatter"], "ScatterElements": ["lower-scatter"], "Range": ["lower-range"],
    "ReduceMax": ["lower-reduce-max"], "ReduceMin": ["lower-reduce-max"],
}  # fmt: skip
# A pattern of the case's name and pass, and words of the reason. The docs list the same forms.
LEFT_ALONE = {
    "e4m3|e5m2|float4|float6e": "no integer type",
    "training_mode-(?!batchnorm-4d)": "training mode",
    "matmul_(3d|4d|bcast|1d_3d)-": "several matrices",
    "empty_features": "weights are empty",
    "mod_.*float64": "wider type",
    "pow_types_int": "constant exponent",
    "scatter.*_mean": "reduction 'mean'",
}


CASES = [
    pytest.param(case, name, id=f"{case.name}-{name}")
    for op, names in LOWERINGS.items()
    for case in node_cases(op.lower())
    for name in names
    if "_expanded" not in case.name and case.model.graph.node[0].op_type == op
]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def evaluate(model, feed):
    """Use onnxruntime, and ONNX's reference where that lacks the opset or a type."""
    arrays = [
        *feed.values(),
        *[
            np.zeros(0, onnx.helper.tensor_dtype_to_np_dtype(o.type.tensor_type.elem_type))
            for o in model.graph.output
        ],
    ]
    if all(array.dtype.isbuiltin == 1 for array in arrays):
        try:
            return session(model).run(None, feed)
        except (runtime_errors.Fail, runtime_errors.NotImplemented):
            pass
    return ReferenceEvaluator(model).run(None, feed)


def test_every_operator_has_cases():
    assert {param.values[0].model.graph.node[0].op_type for param in CASES} == LOWERINGS.keys()


@pytest.mark.parametrize("constant_weights", [False, True])
@pytest.mark.parametrize(("case", "name"), CASES)
def test_expected_output(case, name, constant_weights):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    op, (inputs, expected) = model.graph.node[0].op_type, case.data_sets[0]
    feed = {info.name: as_array(value) for info, value in zip(model.graph.input, inputs, strict=True)}
    constant_weights |= op.startswith("Reduce")  # The axes.
    while constant_weights and len(model.graph.input) > 1:
        weight = model.graph.input.pop().name
        model.graph.initializer.append(numpy_helper.from_array(feed.pop(weight), weight))
    result = rewritten(model, enable=[name])
    onnx.checker.check_model(result.model, full_check=True)
    reason = next(
        (reason for form, reason in LEFT_ALONE.items() if re.search(form, f"{case.name}-{name}")), None
    )
    if reason is not None:
        assert reason in result.log.skips[0].reason
        return
    assert not result.log.skips
    assert op not in result.ops or name == "batchnorm-4d"
    for want, got in zip(map(as_array, expected), evaluate(result.model, feed), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        exact = name == "lower-qdq"
        rtol, atol = (0, 0) if exact else (case.rtol, max(case.atol, 2e-6))
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=rtol, atol=atol)
