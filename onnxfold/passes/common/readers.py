"""What the readers of a value make of a change in its last bit."""

from __future__ import annotations

from collections.abc import Callable

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.common.operators import RESHAPES

_MAX_VISITS = 48
# These pass a zero on with its sign, or with the opposite one.
_SIGN_KEEPING = RESHAPES | {
    "Cast", "Concat", "Div", "Expand", "Gather", "GatherElements", "GatherND", "Identity", "Mul", "Neg",
    "Pad", "Slice", "Split", "Sqrt", "Tile", "Transpose", "Where",
}  # fmt: skip
# These pass an exact number, such as an integer or a zero, on as an exact number.
_TRANSPARENT = _SIGN_KEEPING | {
    "Abs", "Add", "Clip", "CumSum", "DepthToSpace", "Dropout", "GlobalMaxPool", "LeakyRelu", "Max", "MaxPool",
    "Mean", "Min", "PRelu", "Pow", "Reciprocal", "ReduceMax", "ReduceMin", "Relu", "ScatterElements",
    "ScatterND", "SpaceToDepth", "Sub", "Sum", "Trilu",
}  # fmt: skip
_STEPWISE = frozenset({
    "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "IsInf", "Less", "LessOrEqual", "Mod", "NonZero",
    "OneHot", "QuantizeLinear", "Range", "Round", "Shrink", "Sign", "ThresholdedRelu", "Unique",
    "ai.onnx.ml::Binarizer", "ai.onnx.ml::LabelEncoder", "ai.onnx.ml::OneHotEncoder",
    "ai.onnx.ml::TreeEnsemble", "ai.onnx.ml::TreeEnsembleClassifier", "ai.onnx.ml::TreeEnsembleRegressor",
    # One ulp of a large angle, as in a position embedding, is many of its sine.
    "Cos", "Sin", "Tan",
})  # fmt: skip


def feeds_a_step(value: Value) -> bool:
    """Tell whether the value is soon rounded or compared, as in `floor(size * 2 / 3)`.

    One ulp can then change an integer, so the arithmetic before it keeps its order.
    """
    return _reaches(value, _is_step, _TRANSPARENT)


def shows_sign_of_zero(value: Value) -> bool:
    """Tell whether the value is divided by, where -0 and 0 give opposite infinities."""
    return value.dtype in dtypes.FLOATS and _reaches(value, _divides_by, _SIGN_KEEPING)


def is_quantized(node: Node) -> bool:
    """Tell whether the node reads a DequantizeLinear, so that runtimes compute it on integers."""
    return any(
        value.producer is not None and value.producer.op == "DequantizeLinear" for value in node.inputs
    )


def _is_step(reader: Node, index: int) -> bool:
    if reader.op == "CastLike":
        return reader.output.dtype not in dtypes.FLOATS
    if reader.op == "Cast":
        return reader.attr("to") not in dtypes.FLOATS
    return reader.op in _STEPWISE or (index > 0 and reader.op in ("Resize", "Upsample"))


def _divides_by(reader: Node, index: int) -> bool:
    if reader.op == "Pow":
        return not index and (reader.inputs[1].scalar or -1) < 0
    return reader.op == "Reciprocal" or (reader.op == "Div" and index == 1)


def _reaches(value: Value, is_goal: Callable[[Node, int], bool], through: frozenset[str]) -> bool:
    waiting = [value]
    seen: set[Node] = set()
    for current in waiting:
        for reader, index in current.uses:
            if is_goal(reader, index):
                return True
            if len(seen) >= _MAX_VISITS:
                return False
            if reader not in seen:
                seen.add(reader)
                if reader.op in through:
                    waiting.extend(reader.outputs)
                elif reader.subgraphs:
                    waiting.extend(inner for body in reader.subgraphs for inner in body.inputs)
                elif not reader.op and (owner := reader.graph.owner) is not None:
                    waiting.extend([*owner.outputs, *reader.graph.inputs])
    return False
