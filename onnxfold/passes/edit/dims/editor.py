"""Edit a graph in place, node by node, with sizes that are read from tensors at run time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

from onnxfold.errors import OptionError
from onnxfold.ir import Dim, Graph, Node, Shape, Value, dtypes
from onnxfold.ir.dim import Atom, Poly, from_atom
from onnxfold.ir.dim_math import exact_div
from onnxfold.rewrite import Builder, Context

Entry = Dim | Value  # One number of a list such as a Reshape's target. A value has the shape [1].


class BakedError(Exception):
    """A node cannot take another size. The message goes on from the node's name."""


def shape_of(value: Value) -> Shape:
    if value.shape is None:
        raise BakedError(f"needs the rank of {value.name!r}, which is not known")
    return value.shape


def number(size: Dim) -> int:
    if not isinstance(size, int):
        raise BakedError("needs a size that is not fixed in the source either")
    return size


def describe(node: Node) -> str:
    return f"{node.op} {node.label!r}" if node.op else "an output"


class _SizeFreeBuilder(Builder):
    """Shapes are still those of the source, so no size may be baked into a node."""

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        for axis in sorted(self._axes(axes, None if x.rank is None else x.rank + len(axes))):
            x = super().unsqueeze(x, [axis])
        return x


class Editor:
    """`subject` is what changes, as messages call it."""

    def __init__(self, context: Context, subject: str) -> None:
        self.context, self.build, self._subject = context, _SizeFreeBuilder(context), subject
        # Where a size can be read: a value, a position, and whether that is in its shape or its elements.
        self._sources: dict[Dim, list[tuple[Value, int, bool]]] = {}
        self._computed: dict[tuple[Graph, Dim], Value] = {}
        self.successors: dict[Value, Value] = {}

    @contextmanager
    def before(self, node: Node) -> Iterator[Builder]:
        """What is built within the block goes before the node."""
        build = self.build
        build.start(node)
        try:
            yield build
        except BakedError as error:
            raise OptionError(
                f"--input-shape: {self._subject} cannot change, since {describe(node)} {error}."
            ) from None
        for new in build.staged:
            node.graph.insert_before(node, new)
        for reader in (*build.staged, node):
            self._store_constants(reader)

    def _store_constants(self, reader: Node) -> None:
        for value in reader.inputs:
            if value.const is not None and value.producer is None and value not in value.graph.initializers:
                self.context.constants.unnamed.discard(value)
                value.graph.add_initializer(value)

    def take_over(self, old: Value, new: Value) -> None:
        """Let the readers of a value read another."""
        self.successors[old] = new
        for reader, index in list(old.uses):
            reader.set_input(index, new)
            self._store_constants(reader)

    def guessed(self, node: Node, what: str) -> None:
        """Say what was taken for granted, where the graph could be read in another way."""
        self.context.state(Guesses).add(node, what)

    def offer(self, value: Value, axis: int, size: Dim) -> None:
        """Record that an axis has this size at run time."""
        if isinstance(size, Poly):
            self._sources.setdefault(size, []).append((value, axis, True))

    def offer_all(self, value: Value, but: int | None = None) -> None:
        for axis, size in enumerate(value.shape or ()):
            if axis != but:
                self.offer(value, axis, size)
        for index, size in enumerate(value.symbolic or () if but is None else ()):
            if isinstance(size, Poly) and size not in self._sources:
                self._sources[size] = [(value, index, False)]

    def numbers(self, entries: Sequence[Entry]) -> Value:
        """Return an int64 list."""
        parts: list[Value | list[int]] = []
        for entry in entries:
            if not isinstance(entry, int):
                parts.append(entry if isinstance(entry, Value) else self.size(entry))
            elif parts and isinstance(parts[-1], list):
                parts[-1].append(entry)
            else:
                parts.append([entry])
        values = [self.build.const(part) if isinstance(part, list) else part for part in parts or [[]]]
        return self.build.concat(values, 0)

    def scalar(self, size: Dim, dtype: int) -> Value:
        return self.build.cast(self.build.reshape(self.size(size), []), dtype)

    def with_entries(self, listed: Value, entries: Mapping[int, Entry]) -> Value:
        """Return a list of numbers with some of them replaced."""
        if listed.static_shape is None:
            raise BakedError(f"reads {listed.name!r}, whose length is not known")
        build, known = self.build, listed.ints
        merged: list[Entry] = []
        for index in range(listed.static_shape[0]):
            if index in entries:
                merged.append(entries[index])
            else:
                merged.append(known[index] if known else self._element(listed, index))
        if listed.dtype == dtypes.INT32:
            merged = [min(entry, 2**31 - 1) if isinstance(entry, int) else entry for entry in merged]
        return build.cast(self.numbers(merged), listed.dtype)

    def reshape(self, value: Value, had: Shape, wanted: Shape) -> Value:
        """Reshape a value whose shape at run time is `had`."""
        return value if had == wanted else self.build.reshape(value, self.target(had, wanted))

    def target(self, had: Shape, wanted: Shape) -> Value:
        """Spell a Reshape's target. A -1 stands only among fixed or copied sizes, so it hides no error."""
        entries: list[Entry] = [
            0 if isinstance(size, Poly) and had[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(wanted)
        ]
        computed = [axis for axis, size in enumerate(entries) if isinstance(size, Poly)]
        if len(computed) == 1:
            entries[computed[0]] = -1
        return self.numbers(entries)

    def expand(self, value: Value, sizes: Sequence[Dim]) -> Value:
        """Broadcast axes of size 1. The other entries are 1."""
        op = "Expand" if self.build.has("Expand") else "Tile"
        return self.build.op(op, value, self.numbers(sizes))

    def arange(self, size: Dim) -> Value:
        build = self.build
        if not build.has("Range"):
            raise BakedError("needs a Range: convert the model with --opset 11 first")
        return build.op("Range", build.const(0), self.scalar(size, dtypes.INT64), build.const(1))

    def size(self, size: Dim) -> Value:
        """Return a size as an int64 list of one."""
        if not isinstance(size, Poly):
            return self.build.const([size])
        key = (self.build.graph, size)
        if key not in self._computed:
            self._computed[key] = self._read(size) or self._compute(size)
        return self._computed[key]

    def _read(self, size: Poly) -> Value | None:
        for value, index, is_axis in self._sources.get(size, ()):
            if self.build.root.can_read(value):
                return self._element(self.build.op("Shape", value) if is_axis else value, index)
        return None

    def _element(self, listed: Value, index: int) -> Value:
        flat = listed if listed.rank == 1 else self.build.reshape(listed, [-1])
        return self.build.cast(self.build.op("Gather", flat, [index]), dtypes.INT64)

    def _compute(self, size: Poly) -> Value:
        build = self.build
        if size.atom is not None:
            return self._function(size.atom)
        terms = []
        for monomial, factor in size.terms.items():
            factors: list[Dim] = [*map(from_atom, monomial), *[factor] * (factor != 1 or not monomial)]
            terms.append(reduce(lambda a, b: build.op("Mul", a, b), map(self.size, factors)))
        return reduce(lambda a, b: build.op("Add", a, b), terms)

    def _function(self, atom: Atom) -> Value:
        build = self.build
        if not atom.kind:
            return self._by_division(from_atom(atom))
        if atom.kind == "nonzero_or":  # The two differ only for an empty tensor.
            return self.size(atom.operands[0])
        operands = map(self.size, atom.operands)
        if atom.kind == "div":
            return build.op("Div", *operands)
        sign = "Less" if atom.kind == "min" else "Greater"  # Min and Max take integers only from opset 12.
        return reduce(lambda a, b: build.op("Where", build.op(sign, a, b), a, b), operands)

    def _by_division(self, size: Poly) -> Value:
        """Work a size out from an axis that holds it beside other factors."""
        for whole in self._sources:
            rest = exact_div(whole, size)
            if rest is not None and isinstance(whole, Poly) and (read := self._read(whole)) is not None:
                return self.build.op("Div", read, self.size(rest))
        raise BakedError("needs a size that no tensor before it shows")


class Guesses(dict[str, dict[str, None]]):
    """For each thing taken for granted, the nodes at which it was."""

    outlives_facts = True

    def add(self, node: Node, what: str) -> None:
        self.setdefault(what, {})[describe(node)] = None
