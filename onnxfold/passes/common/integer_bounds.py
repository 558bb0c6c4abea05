"""Bounds on integer tensors, from constants, sizes and the operators that give indices."""

from __future__ import annotations

from collections.abc import Callable

from onnxfold.infer.elements import RANGES
from onnxfold.ir import Dim, Node, Value
from onnxfold.ir.dim import MAX_SIZE, product
from onnxfold.ir.dim_bounds import bounds, is_nonzero
from onnxfold.ops.accessors import reduced_axes
from onnxfold.ops.traits import ARG_REDUCTIONS, COPYING, SHAPE_READERS
from onnxfold.tuples import NamedTuple

_DEPTH = 8


class Bounds(NamedTuple):
    low: float
    high: float

    def within(self, dtype: int) -> bool:
        return RANGES[dtype][0] <= self.low and self.high <= RANGES[dtype][1]

    def meet(self, other: Bounds) -> Bounds:
        return Bounds(max(self.low, other.low), min(self.high, other.high))


def integer_bounds(value: Value) -> Bounds:
    """Return bounds that hold on every run, from the few nodes that lead to a value of an integer type."""
    known: dict[Value, Bounds] = {}

    def look(found: Value, depth: int) -> Bounds:
        if found not in known:
            known[found] = bounds_from(found, (lambda v: look(v, depth - 1)) if depth else None, MAX_SIZE)
        return known[found]

    return look(value, _DEPTH)


def bounds_from(value: Value, of: Callable[[Value], Bounds] | None, max_size: int) -> Bounds:
    """Bound a value, given the bounds `of` its producer's inputs and the most elements of any tensor."""
    if value.const is not None:
        return Bounds(*map(int, value.const.summary))
    found = Bounds(*RANGES[value.dtype])
    if value.symbolic:
        found = found.meet(_joined([Bounds(*bounds(dim)) for dim in value.symbolic]))
    inner = (
        None if of is None or value.producer is None else _from_producer(value, value.producer, of, max_size)
    )
    return (
        found.meet(inner) if inner is not None and inner.within(value.dtype) else found
    )  # Else it may wrap.


def _joined(parts: list[Bounds]) -> Bounds:
    return Bounds(min(part.low for part in parts), max(part.high for part in parts))


def _from_producer(value: Value, node: Node, of: Callable[[Value], Bounds], max_size: int) -> Bounds | None:
    op = node.op

    def most(size: Dim | None) -> float:
        return max_size if size is None else min(bounds(size)[1], max_size)

    shape = node.inputs[0].shape if node.inputs else None
    if op in SHAPE_READERS or op in ("NonZero", "NonMaxSuppression"):
        return Bounds(0, max_size)
    if op in ARG_REDUCTIONS or (op == "TopK" and value is not node.output):
        return Bounds(0, max(most(shape[node.attr("axis")] if shape else None) - 1, 0))
    if op == "ConstantOfShape":
        return Bounds(*map(int, node.attr("value").summary))
    if not node.inputs or node.inputs[0].dtype not in RANGES or (value is not node.output and op != "Split"):
        return None
    if op in COPYING or op in ("Cast", "TopK"):
        return of(node.inputs[0])
    if op in ("Concat", "Where"):
        return _joined([of(x) for x in node.inputs[op == "Where" :]])
    if op in ("Pad", "Trilu"):
        return _joined([of(node.inputs[0]), of(fill) if (fill := node.input(2)) else Bounds(0, 0)])
    if op == "Range":
        return _joined([of(x) for x in node.inputs[:2]])
    if op in ("Scatter", "ScatterElements", "ScatterND"):
        return (
            _joined([of(x) for x in node.inputs[::2]]) if node.attr("reduction", "none") == "none" else None
        )
    if op in ("ReduceMax", "ReduceMin"):
        axes = reduced_axes(node)
        return of(node.inputs[0]) if axes and shape and all(is_nonzero(shape[i]) for i in axes) else None
    if op in ("CumSum", "ReduceSum"):
        count, terms = most(None if shape is None else product(shape)), of(node.inputs[0])
        return Bounds(min(terms.low, 0) * count, max(terms.high, 0) * count)
    if op == "ReduceProd":
        return Bounds(0, max_size) if node.inputs[0].made_by("Shape") else None
    return _from_arithmetic(node, of)


def _from_arithmetic(node: Node, of: Callable[[Value], Bounds]) -> Bounds | None:
    op = node.op
    if op == "Clip":
        found = of(node.inputs[0])
        for pick, end in ((max, node.input(1)), (min, node.input(2))):
            found = found if end is None else Bounds(*map(pick, found, of(end)))
        return found
    if op not in ("Abs", "Add", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Relu", "Sign", "Sub"):
        return None
    operands = [of(x) for x in node.inputs]
    a, b = operands[0], operands[-1]
    reach = max(-a.low, a.high)
    if op in ("Max", "Min"):
        return Bounds(*map(max if op == "Max" else min, zip(*operands, strict=True)))
    if op == "Mul":
        ends = [p * q for p in a for q in b]
        return Bounds(min(ends), max(ends))
    if op == "Div":
        return Bounds(0, a.high // max(b.low, 1)) if min(a.low, b.low) >= 0 else Bounds(-reach, reach)
    if op == "Mod":
        below, signs = max(-b.low, b.high, 1) - 1, a if node.attr("fmod") else b
        return Bounds(0 if signs.low >= 0 else -below, 0 if signs.high <= 0 else below)
    return {
        "Abs": Bounds(0, reach),
        "Add": Bounds(a.low + b.low, a.high + b.high),
        "Neg": Bounds(-a.high, -a.low),
        "Relu": Bounds(max(a.low, 0), max(a.high, 0)),
        "Sign": Bounds(-1, 1),
        "Sub": Bounds(a.low - b.high, a.high - b.low),
    }[op]
