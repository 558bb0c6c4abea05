"""Find the numbers that may be an old length, folded into arithmetic by the exporter.

Nothing in the graph tells whether a model divides boxes by its width, or by the same number.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from onnxfold.ir import Graph, Node, Value, dtypes
from onnxfold.ops.traits import COMPARISONS, named
from onnxfold.passes.edit.dims.extents import Extents

_ARITHMETIC = COMPARISONS | named("Add Clip Div Max Min Mod Mul Pow Sub Sum")
_TAKING_SIZES = named("AffineGrid Col2Im DFT MaxUnpool OneHot")  # No rule rewrites those.
_BOX = 4  # Numbers.
_COMMON = frozenset({0, 1, 2})
_BRIGHTEST = 255  # Far more often a pixel's than the last index of 256.
_ROUNDING = {dtypes.FLOAT16: 1e-3, dtypes.BFLOAT16: 8e-3}


class Lookalikes:
    """Made from the traced source, since a fill is no constant any more once it is regrown."""

    def __init__(self, graph: Graph) -> None:
        self._operands = [
            (node, value, numbers)
            for node in graph.all_nodes()
            if node.op in _ARITHMETIC | _TAKING_SIZES
            for value in node.inputs
            if (numbers := _numbers(value))
        ]

    def left(self, lengths: Collection[int], extents: Extents) -> Iterator[tuple[Node, int]]:
        """Yield each node that still has such a number, and the old size that it looks like."""
        for node, value, numbers in self._operands:
            is_rewritten = value.const is None or (value.const.size == 1 and value not in node.inputs)
            if is_rewritten or all(_is_short(operand) for operand in node.inputs):
                continue
            forms = {form: size for size in lengths for form in (math.sqrt(size), size - 1)}
            forms.pop(_BRIGHTEST, None)
            forms |= {size: size for size in (*lengths, *_sizes_near(node, extents))}
            for form, size in forms.items():
                if size not in _COMMON and form not in _COMMON and _holds(node, value, numbers, form):
                    yield node, size
                    break


def _is_short(value: Value) -> bool:
    """Work on such constants alone spells a shape, which is followed where it is used."""
    return value.const is not None and value.const.size <= _BOX


def _numbers(value: Value) -> list[float]:
    tensor = value.const
    if tensor is None or value.dtype not in dtypes.FLOATS | dtypes.INTEGERS:
        return []
    if tensor.size <= _BOX:
        return [abs(float(number)) for number in tensor.numpy().flat]
    return [] if tensor.uniform is None else [abs(float(tensor.uniform))]


def _sizes_near(node: Node, extents: Extents) -> Iterator[int]:
    """Yield the old sizes of the operands, and of what those were made from, as by a sum."""
    before = (value for operand in node.inputs if operand.producer for value in operand.producer.inputs)
    for value in (*node.inputs, *before):
        sizes = [e.old for e in extents.get(value, ()) if e.moves and isinstance(e.old, int)]
        yield from (*sizes, math.prod(sizes))


def _holds(node: Node, value: Value, numbers: Collection[float], form: float) -> bool:
    wanted = (form, 1 / form) if node.op in ("Div", "Mul") else (form,)
    rounding = _ROUNDING.get(value.dtype, 1e-6)
    return any(math.isclose(number, each, rel_tol=rounding) for number in numbers for each in wanted)
