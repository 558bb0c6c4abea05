"""A sample of the ONNX project's node tests, run through the optimizer."""

import numpy as np
import onnx
from onnx import numpy_helper

import onnxfold
from tests.node_cases import node_cases
from tests.support import operators, session

MODULES = [
    "add", "averagepool", "batchnormalization", "clip", "concat", "conv", "div", "dropout", "expand",
    "gather", "gelu", "gru", "hardswish", "if", "layernormalization", "logsoftmax", "mod", "pad", "rangeop",
    "reducemean", "reshape", "shape", "slice", "softmax", "split", "squeeze", "topk", "transpose", "unique",
    "unsqueeze", "where",
]  # fmt: skip


def passes(model, feed, case):
    runner = session(model)
    outputs = runner.run(None, {info.name: feed[info.name] for info in runner.get_inputs()})
    for got, want in zip(outputs, case.data_sets[0][1], strict=True):
        np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=case.name)


def forms_of(case):
    """Yield the model as it is, and with its inputs as constants, if onnxruntime passes it."""
    feed = {
        info.name: np.asarray(x) for info, x in zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    }
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = min(max(model.ir_version, 4), 10)
    try:
        passes(model, feed, case)
    except Exception:  # Such as an opset or a type that this onnxruntime lacks.
        return
    yield model, feed
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in feed.items())
    del model.graph.input[:]
    yield model, {}


def test_node_tests_keep_their_expected_outputs_and_fold_on_constants():
    constant = folded = 0
    for case in node_cases(*MODULES):
        for model, feed in forms_of(case):
            result = onnxfold.optimize(model, verify=False, debug=True).model
            onnx.checker.check_model(result, full_check=True)
            passes(result, feed, case)
            constant += not feed
            folded += not feed and not operators(result)
    assert constant > 100
    assert folded >= 0.95 * constant
