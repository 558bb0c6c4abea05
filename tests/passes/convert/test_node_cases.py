"""The ONNX project's own node tests, converted down and up again, must give their expected outputs."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxfold.errors import GateError
from tests.node_cases import node_cases
from tests.support import rewritten, run

MODULES = [
    "clip", "dft", "gemm", "gridsample", "groupnormalization", "hardmax", "pad", "reducel2", "reducesum",
    "rotaryembedding", "shape", "slice", "softmax", "split", "squeeze", "topk", "trilu", "resize",
]  # fmt: skip


def with_constant_operands(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    first, *operands = case.data_sets[0][0]
    for info, array in zip(model.graph.input[1:], operands, strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
    del model.graph.input[1:]
    return model, {model.graph.input[0].name: first}


def converted(model, opset):
    result = rewritten(model, only=["convert-opset"], options={"convert-opset": {"opset": opset}}).model
    result.ir_version = 10
    return result


def gives(model, feed, outputs):
    pairs = zip(run(model, feed), outputs, strict=True)
    return all(
        got.shape == np.shape(want) and np.allclose(got, want, 1e-3, 1e-3, True) for got, want in pairs
    )


def runs_as_expected(model, feed, outputs):
    """onnxruntime refuses some cases, and disagrees with others."""
    model.ir_version = 10
    try:
        return gives(model, feed, outputs)
    except Exception:
        return False


@pytest.mark.parametrize("module", MODULES)
def test_down_and_up_again(module):
    compared = 0
    for case in node_cases(module):
        outputs = case.data_sets[0][1]
        if "expanded" in case.name:
            continue
        if getattr(case.data_sets[0][0][0], "dtype", None) not in (np.float32, np.int64):
            continue
        model, feed = with_constant_operands(case)
        if model.opset_import[0].version <= 23 and not runs_as_expected(model, feed, outputs):
            continue
        for opset in (9, 11, 17):
            try:
                older = converted(model, opset)
            except GateError:
                continue
            for result in (older, converted(older, 23)):
                onnx.checker.check_model(result)
                assert gives(result, feed, outputs), (case.name, opset)
                compared += 1
    assert compared
