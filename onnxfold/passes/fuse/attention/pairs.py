"""Recognize the pairs along the last axis that a rotary embedding turns: two halves, or neighbours."""

from __future__ import annotations

import numpy as np

from onnxfold.infer.shapes_indexing import cut_span, listed_cuts
from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.traits import REORDERING
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.passes.fuse.views import Run, origins
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

_MAX_DEPTH = 10
_MAX_TABLE = 1 << 25
_ELEMENTWISE = ("Cos", "Sin", "Cast", "Neg")


class Columns(NamedTuple):
    x: Value
    part: tuple[bool, int]  # Whether the pairs are interleaved, and which member of each this is.


class Joined(NamedTuple):
    first: Value
    second: Value
    interleaved: bool


class Pairing(NamedTuple):
    """How pairs lie along the axis, and the sign that goes with each member."""

    interleaved: bool
    first: int
    second: int

    def members(self, array: Array) -> tuple[Array, Array]:
        half = array.shape[-1] // 2
        return (
            (array[..., ::2], array[..., 1::2])
            if self.interleaved
            else (array[..., :half], array[..., half:])
        )


def _on_last_axis(node: Node) -> bool:
    return node.attr("axis") in (-1, (node.inputs[0].rank or 0) - 1)


def _even_width(value: Value) -> int | None:
    width = value.shape[-1] if value.shape else None
    return width if isinstance(width, int) and width > 0 and width % 2 == 0 else None


def columns(value: Value) -> Columns | None:
    """Read a value as one member of each pair of another."""
    node = value.made_by("Slice", "Split")
    width = None if node is None else _even_width(node.inputs[0])
    if node is None or width is None or not value.shape or value.shape[-1] != width // 2:
        return None
    x = node.inputs[0]
    if node.op == "Split":
        return (
            Columns(x, (False, node.outputs.index(value)))
            if len(node.outputs) == 2 and _on_last_axis(node)
            else None
        )
    if len(cuts := listed_cuts(node) or []) != 1:
        return None
    (cut,) = cuts
    span = cut_span(cut, width)
    parts = {(1, 0): (False, 0), (1, width // 2): (False, 1), (2, 0): (True, 0), (2, 1): (True, 1)}
    part = next((part for key, part in parts.items() if span and key == (cut.step, span[0])), None)
    return part and Columns(x, part)


def joined(value: Value, sizes: Sizes) -> Joined | None:
    """Read a value as two of equal width, side by side or interleaved."""
    flatten = value.made_by("Reshape")
    concat = (flatten.inputs[0] if flatten else value).made_by("Concat")
    width = _even_width(value)
    if concat is None or width is None or len(concat.inputs) != 2 or not _on_last_axis(concat):
        return None
    parts = list(concat.inputs)
    if flatten is not None:
        added = [part.made_by("Unsqueeze", "Reshape") for part in parts]
        if not all(node and node.output.shape and node.output.shape[-1] == 1 for node in added):
            return None
        parts = [node.inputs[0] for node in added if node]
    wanted = (*(sizes.of(value) or ())[:-1], width // 2)
    return (
        Joined(parts[0], parts[1], flatten is not None) if all(sizes.of(p) == wanted for p in parts) else None
    )


def _signed(value: Value) -> tuple[Value, int]:
    neg = value.made_by("Neg")
    return (neg.inputs[0], -1) if neg else (value, 1)


def pairing_of(swapped: Value, x: Value, sizes: Sizes) -> Pairing | None:
    """Read a value as x with the members of each pair exchanged, and perhaps negated."""
    gather, width = swapped.made_by("Gather"), _even_width(x)
    if gather and width and gather.inputs[0] is x and _on_last_axis(gather) and gather.inputs[1].rank == 1:
        indices = gather.inputs[1].ints
        if indices == [(index + width // 2) % width for index in range(width)]:
            return Pairing(False, 1, 1)
        return Pairing(True, 1, 1) if indices == [index ^ 1 for index in range(width)] else None
    parts = joined(swapped, sizes)
    if parts is None:
        return None
    (first, first_sign), (second, second_sign) = _signed(parts.first), _signed(parts.second)
    if (columns(first), columns(second)) != ((x, (parts.interleaved, 1)), (x, (parts.interleaved, 0))):
        return None
    return Pairing(parts.interleaved, first_sign, second_sign)


def half_table(build: Builder, table: Value, pairing: Pairing, x: Value, sizes: Sizes) -> Value | None:
    """Stage `h`, for a table whose pairs are provably `(first * h, second * h)`."""
    width = _even_width(x)
    if width is None or not table.shape or table.shape[-1] != width:
        return None
    return _Halver(build, sizes, width).half(table, pairing, _MAX_DEPTH)


class _Halver:
    """Repeats a table's computation on one member of each pair."""

    def __init__(self, build: Builder, sizes: Sizes, width: int) -> None:
        self._build, self._sizes, self._width = build, sizes, width

    def half(self, table: Value, pairing: Pairing, depth: int) -> Value | None:
        if not depth or not table.shape or table.shape[-1] != self._width:
            return None
        if table.const is not None:
            return self._constant(table, pairing)
        if (parts := joined(table, self._sizes)) and parts.interleaved == pairing.interleaved:
            (first, first_sign), (second, second_sign) = _signed(parts.first), _signed(parts.second)
            if first is not second or first_sign * pairing.first != second_sign * pairing.second:
                return None
            return first if second_sign == pairing.second else self._build.op("Neg", first)
        node = table.made_by(*_ELEMENTWISE, "Mul", "Gather", "Slice", *REORDERING)
        if node is None:
            return None
        if node.op == "Mul":
            return self._product(node, pairing, depth)
        if (pairing.first, pairing.second) != (1, 1) and node.op in ("Cos", "Cast"):
            return self._unsigned_cast(node, pairing, depth)
        inner = self.half(node.inputs[0], pairing, depth - 1) if self._keeps_columns(node) else None
        if inner is None:
            return self._repeated(table, pairing)
        if node.op not in ("Reshape", "Flatten"):
            return self._build.like(node, inner, *node.inputs[1:])
        target = node.inputs[-1].ints
        if node.op == "Reshape" and target is not None:
            return self._build.like(node, inner, [*target[:-1], self._width // 2])
        return None

    def _unsigned_cast(self, node: Node, pairing: Pairing, depth: int) -> Value | None:
        """A sign passes through a Cast between floats, and not through a cosine."""
        is_odd = node.op == "Cast" and node.inputs[0].dtype in dtypes.FLOATS
        inner = self.half(node.inputs[0], pairing, depth - 1) if is_odd else None
        return inner and self._build.like(node, inner)

    def _keeps_columns(self, node: Node) -> bool:
        """The caller has seen that the last axis keeps its size; it must also be the same axis, in order."""
        last = (node.inputs[0].rank or 0) - 1
        if node.op == "Gather":
            return not _on_last_axis(node)
        if node.op == "Transpose":
            return bool(node.attr("perm", (0,))[-1] == last)
        if node.op == "Slice":
            axes = node.ints("axes", 3)
            return bool(axes) and not {last, -1} & set(axes or ())
        return node.op != "Squeeze" or node.input(1) is not None

    def _constant(self, table: Value, pairing: Pairing) -> Value | None:
        tensor = table.const
        if tensor is None or tensor.size > _MAX_TABLE:
            return None
        known = self._build.context.state(_HalvedConstants)
        if (table, pairing) not in known:
            first, second = pairing.members(tensor.numpy())
            halved = self._build.derive(
                lambda array: pairing.members(array)[1] * pairing.second, table, shape=second.shape
            )
            known[table, pairing] = (
                halved if np.array_equal(first * pairing.first, second * pairing.second) else None
            )
        return known[table, pairing]

    def _product(self, node: Node, pairing: Pairing, depth: int) -> Value | None:
        """One factor carries the signs. The other has equal members, or just one column."""
        plain = pairing._replace(first=1, second=1)
        for signed, other in (node.inputs, node.inputs[::-1]):
            is_single = other.shape is not None and other.shape[-1:] in ((), (1,))
            left = self.half(signed, pairing, depth - 2) if depth > 2 else None
            right = left and (other if is_single else self.half(other, plain, depth - 2))
            if left and right:
                return self._build.op("Mul", left, right)
        return None

    def _repeated(self, table: Value, pairing: Pairing) -> Value | None:
        """Read `repeat_interleave`, however it is spelt, and take every other column."""
        if pairing != (True, 1, 1):
            return None
        for _, view in origins(table, self._sizes):
            if view.axes[-1][-1:] == (Run(2, 0),):
                return self._build.slice(table, [0], [self._width], [-1], [2])
        return None


class _HalvedConstants(dict[tuple[Value, Pairing], "Value | None"]):
    """Every layer reads the same tables, which are read and halved once."""
