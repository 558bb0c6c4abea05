"""The values of an input at which a later node changes its behaviour: ends, thresholds, steps and edges."""

from __future__ import annotations

import math

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import COMPARISONS, ROUNDING
from onnxfold.verification.inputs.roles import small_constant
from onnxfold.verification.probes.flow import LAYOUT_OPS

_MOST_VISITS = 200
_LARGEST = 1e7  # A constant beyond it stands for "no limit".
_STEPS = (0, 0.5, 1, 1.5, 2, 3, 5, 7)
_EDGES: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Log", "Sqrt", "Pow", "Reciprocal", "Sign", "Abs", "Relu", "LeakyRelu"), (0,)),
    **dict.fromkeys(("Asin", "Acos", "Atanh"), (-1, 1)),
    **dict.fromkeys(ROUNDING, _STEPS),
    "Acosh": (1,),
    "HardSwish": (-3, 3),
}
_LIMITING = COMPARISONS | {"Clip", "Min", "Max"}
_PASSING = LAYOUT_OPS | ROUNDING | {"Clip", "Min", "Max", "Relu", "LeakyRelu", "Abs", "Where"}


def bounds_of(value: Value) -> list[float]:
    """Follow an input while tensors hold `scale * input + shift`, and solve for each bound on the way."""
    found: set[float] = set()
    pending, seen = [(value, 1.0, 0.0)], {value}
    for current, scale, shift in pending:
        for node, index in current.uses:
            found.update((point - shift) / scale for point in _points(node, index))
            factor, term = _line(node, index)
            if factor * scale and len(seen) < _MOST_VISITS and node.output not in seen:
                seen.add(node.output)
                pending.append((node.output, factor * scale, factor * shift + term))
    # Constants are decimals rounded to float32, and so are the values that people feed.
    return sorted({float(f"{point:.6g}") for point in found if abs(point) < _LARGEST})


def _points(node: Node, index: int) -> tuple[float, ...]:
    if node.op in _LIMITING:
        limits = [*map(_number, node.inputs), node.attributes.get("min"), node.attributes.get("max")]
        return tuple(limit for limit in limits if isinstance(limit, float))
    if node.op == "Cast":
        return _STEPS if node.attr("to") in dtypes.INTEGERS else ()
    if node.op == "HardSigmoid" and (alpha := node.attr("alpha", 0.2)):
        return tuple((end - node.attr("beta", 0.5)) / alpha for end in (0, 1))
    if node.op == "Div" and index == 1:
        return (0,)
    return _EDGES.get(node.op, ()) if index == 0 else ()


def _line(node: Node, index: int) -> tuple[float, float]:
    """Return the factor and the term that a node applies to this input; a factor of 0 if it does more."""
    if node.op in _PASSING:
        return float(index == 0 or node.op in ("Concat", "Min", "Max", "Where")), 0.0
    if node.op == "Neg":
        return -1.0, 0.0
    if node.op == "HardSigmoid":
        return node.attr("alpha", 0.2), node.attr("beta", 0.5)
    other = _number(node.input(1 - index)) if node.op in ("Add", "Sub", "Mul", "Div") else None
    if other is None:
        return 0.0, 0.0
    if node.op == "Add":
        return 1.0, other
    if node.op == "Sub":
        return (-1.0, other) if index else (1.0, -other)
    if node.op == "Mul":
        return other, 0.0
    return (1 / other if other and not index else 0.0), 0.0


def _number(value: Value | None) -> float | None:
    """Return a constant's first element, which stands for all its channels."""
    constant = small_constant(value)
    if constant is None or not constant.size or constant.dtype.kind not in "fiu":
        return None
    number = float(constant.flat[0])
    return number if math.isfinite(number) else None
