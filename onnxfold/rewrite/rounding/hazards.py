"""What each operator makes of a change in the last bit of an input."""

from __future__ import annotations

from enum import IntEnum

from onnxfold.ir import Node, dtypes
from onnxfold.ops.traits import CONTINUOUS, JUMPS_AT_POINTS, NORMS, POLES, SAMPLING
from onnxfold.rewrite.rounding.margins import LEAST_EPSILON, Margin, Margins


class Hazard(IntEnum):
    NONE = 0
    POINTS = 1  # The result jumps at ties, at thresholds or at the edge of a domain.
    EVERYWHERE = 2  # It jumps all along the number line, or nothing is known.


_STEEP = 2**12
# Whatever their attributes and operands, these have no hazard of their own.
HARMLESS = CONTINUOUS - NORMS - {"Add", "MaxPool", "Mul", "Sub"}


def hazard_of(node: Node, index: int, margins: Margins) -> Hazard:
    """Return the hazard of the node itself. Sin, Cos and Tan have one: an ulp of a large angle is many."""
    op = node.op
    if op == "MaxPool":
        return Hazard.POINTS if node.used_output(1) else Hazard.NONE
    if op in NORMS:
        return Hazard.POINTS if node.attr("epsilon") < LEAST_EPSILON else Hazard.NONE
    if op in ("Add", "Sub", "Mul", "Div") and (hazard := _of_constant(node, index)):
        return hazard
    if op in CONTINUOUS:
        return Hazard.NONE
    if op in JUMPS_AT_POINTS:
        return Hazard.POINTS
    if op in ("Cast", "CastLike"):
        return Hazard.NONE if index else _of_cast(node)
    if op in SAMPLING:
        is_smooth = not index or (op == "GridSample" and node.attr("mode") != "nearest")
        return Hazard.NONE if is_smooth else Hazard.EVERYWHERE
    if op in POLES or op in ("Div", "Pow", "Sqrt"):
        return Hazard.NONE if _keeps_off_edge(node, index, margins) else Hazard.POINTS
    return Hazard.EVERYWHERE


def _of_constant(node: Node, index: int) -> Hazard:
    """`(x + 2**23) - 2**23` is Round, and `clip(x * 1e9, 0, 1)` a comparison."""
    size = abs(node.inputs[1 - index].scalar or 1)
    if node.op in ("Add", "Sub"):
        return Hazard.EVERYWHERE if 2**20 <= size <= 2**25 else Hazard.NONE
    return Hazard.POINTS if (size if node.op == "Mul" else 1 / size) > _STEEP else Hazard.NONE


def _of_cast(node: Node) -> Hazard:
    source, target = node.inputs[0].dtype, node.attr("to", node.output.dtype)
    if target not in dtypes.FLOATS:
        return Hazard.POINTS if target == dtypes.BOOL else Hazard.EVERYWHERE
    if target == source or target == dtypes.DOUBLE or (source and dtypes.bits(source) < dtypes.bits(target)):
        return Hazard.NONE
    # One step of a narrow type is mere rounding while the model stays in it.
    is_widened = any(reader.op in ("Cast", "CastLike") for reader, _ in node.output.uses)
    return Hazard.POINTS if is_widened else Hazard.NONE


def _keeps_off_edge(node: Node, index: int, margins: Margins) -> bool:
    if node.op == "Div":
        return not index or margins.of(node.inputs[1]) is Margin.POSITIVE
    power = 0.5 if node.op == "Sqrt" else node.inputs[1].scalar if node.op == "Pow" else None
    if power is not None and power >= 0 and power % 1 == 0:
        return True
    is_root = power is not None and power >= 0.5
    return margins.of(node.inputs[0]) >= (Margin.SQUARES if is_root else Margin.POSITIVE)
