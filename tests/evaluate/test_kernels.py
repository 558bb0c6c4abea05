"""Each numpy kernel against onnxruntime, bit for bit, on awkward values."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from onnxfold.evaluate import NodeEvaluator, numpy_kernel
from onnxfold.evaluate.kernels import _CHOOSERS
from onnxfold.infer import Inference
from onnxfold.ir.from_proto import model_from_proto
from tests.support import normal

FLOATS = np.array([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -7.3, 1e-7, 6e4, np.inf, -np.inf, np.nan])
BIG = np.array([0, 1, -1, 7, -7, 2**53 + 3, -(2**62), 2**63 - 1])
TRUTHS = np.array([True, False])
BLOCK = normal(2, 3, 4)
END = 2**63 - 1


def cases():
    for dtype in (np.float32, np.float64, np.float16):
        x = FLOATS.astype(dtype)
        yield from ((op, [x[:, None], x], {}) for op in ("Add", "Sub", "Mul", "Div", "Less", "Greater"))
        yield from ((op, [x], {}) for op in ("Neg", "Abs", "Sqrt", "Reciprocal", "Floor", "Ceil", "Round"))
        yield from (("Cast", [x], {"to": to}) for to in (1, 9, 11))
        yield "Cast", [x[:9]], {"to": 6}
    yield "Cast", [FLOATS.astype(np.float32) * 3], {"to": 10}
    for x in (BIG, BIG.astype(np.int32)):
        binary = ("Add", "Sub", "Mul", "Equal", "LessOrEqual", "GreaterOrEqual", "Min", "Max")
        yield from ((op, [x[:, None], x], {}) for op in binary)
        yield from ((op, [x[:, None], x[1:6]], {}) for op in ("Div", "Mod"))
        yield from (("Cast", [x], {"to": to}) for to in (1, 2, 3, 6, 7, 9, 11, 13))
    yield from ((op, [TRUTHS[:, None], TRUTHS], {}) for op in ("And", "Or", "Xor", "Equal"))
    yield "Not", [TRUTHS], {}
    yield "Where", [TRUTHS[:, None, None], BLOCK, np.float32(3)], {}
    yield "Identity", [BLOCK], {}
    yield from (
        ("Shape", [BLOCK], span) for span in ({}, {"start": -2}, {"start": -9, "end": -1}, {"end": 0})
    )
    yield "Reshape", [BLOCK, [0, -1, 2]], {}
    yield "Flatten", [BLOCK], {"axis": -1}
    yield "Unsqueeze", [BLOCK, [-1, 0]], {}
    yield "Squeeze", [BLOCK[:1]], {}
    yield from (("Transpose", [BLOCK], attributes) for attributes in ({}, {"perm": [1, 2, 0]}))
    yield "Expand", [BLOCK[:, :1], [2, 1, 3, 1]], {}
    yield "Tile", [BLOCK, [1, 2, 0]], {}
    yield "ConstantOfShape", [[2, 3]], {}
    yield "ConstantOfShape", [[2]], {"value": numpy_helper.from_array(np.array([7]))}
    yield "Concat", [BLOCK, BLOCK[:, :0], BLOCK], {"axis": -2}
    yield from (("Gather", [BLOCK, index], {"axis": -1}) for index in (np.int64(-1), [[0, -4], [3, 3]]))
    for bounds in [(1, END, 1, 2), (-9, -1, -1, 1), (5, 2, 2, 1), (-1, -END, 2, -1)]:
        yield "Slice", [BLOCK, *[[bound] for bound in bounds]], {}
    yield from (("Range", list(map(np.int64, bounds)), {}) for bounds in [(1, 8, 3), (5, -4, -2), (3, 1, 1)])
    yield from ((op, [[2, -3, 4]], {"keepdims": 0}) for op in ("ReduceProd", "ReduceSum"))


def node_of(op, inputs, attributes):
    weights = [numpy_helper.from_array(np.asarray(x), f"c{i}") for i, x in enumerate(inputs)]
    proto = helper.make_node(op, [weight.name for weight in weights], ["y"], **attributes)
    graph = helper.make_graph([proto], "g", [], [helper.make_empty_tensor_value_info("y")], weights)
    model = model_from_proto(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)]))
    Inference(model).infer_all()
    return next(iter(model.graph)), model


@pytest.mark.parametrize(("op", "inputs", "attributes"), list(cases()))
def test_kernel_equals_onnxruntime(op, inputs, attributes):
    node, model = node_of(op, inputs, attributes)
    (expected,) = NodeEvaluator().run(node, model)
    with np.errstate(all="ignore"):
        actual = np.asarray(numpy_kernel(node)(*[value.array for value in node.inputs]))
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def test_every_kernel_has_a_case():
    assert {op for op, _, _ in cases()} == _CHOOSERS.keys()


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Div", [[4], [0]], {}),
        ("Mod", [[-(2**63)], [-1]], {}),
        ("Gather", [BLOCK, [2]], {}),
        ("Add", [BLOCK, normal(5)], {}),
        ("Reshape", [BLOCK, [5, 5]], {}),
    ],
)
def test_what_is_undefined_is_not_computed(op, inputs, attributes):
    node, model = node_of(op, inputs, attributes)
    assert numpy_kernel(node) is None
    assert NodeEvaluator().run(node, model) is None
