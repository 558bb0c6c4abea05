"""Compute at a new size a value that has the old one baked in: a mask, positions, a grid, a state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from onnxfold.infer.registry import UnknownError
from onnxfold.infer.shapes_indexing import slice_cuts
from onnxfold.ir import Dim, Node, Tensor, Value
from onnxfold.ops import traits
from onnxfold.passes.edit.dims.editor import BakedError, Editor, number, shape_of
from onnxfold.passes.edit.dims.extents import Extents, between, new_sizes, regrouped
from onnxfold.passes.edit.dims.lanes import lanes_of
from onnxfold.passes.edit.dims.patterns import Patterns, Wanted

_DEEPEST = 100


class Regrower:
    """Copies the nodes that make a value, back to those that take a size or to a constant with a pattern."""

    def __init__(self, editor: Editor, extents: Extents) -> None:
        self._editor, self._build, self._extents = editor, editor.build, extents
        self.contents: dict[Value, Tensor] = {}  # In the source, of values that are computed from sizes.
        self._done: dict[object, Value | str] = {}
        self._path: list[Node] = []
        self._rules: dict[str, Callable[[Node, Wanted], Value]] = {
            **dict.fromkeys(traits.RESHAPES, self._reshape),
            "Concat": self._concat,
            "ConstantOfShape": self._fill,
            "Expand": self._expand,
            "Range": self._range,
            "Resize": self._resize,
            "Slice": self._slice,
            "Tile": self._tile,
            "Trilu": self._triangle,
        }

    def is_constant(self, value: Value) -> bool:
        """Tell whether a value is the same on every run of the source."""
        return value.const is not None or value in self.contents

    def regrown(self, value: Value, wanted: Wanted) -> Value:
        """Return the value with these axes at their new sizes. Those that already move stay as they are."""
        had = self._extents.of(value)
        wanted = {axis: extent for axis, extent in wanted.items() if extent.moves and not had[axis].moves}
        if not wanted:
            return value
        key = (self._build.graph, value, tuple(sorted(wanted.items())))
        if key not in self._done:
            try:
                self._done[key] = self._made(value, wanted)
            except BakedError as error:
                self._done[key] = str(error)
        found = self._done[key]
        if isinstance(found, str):
            raise BakedError(found)
        return found

    def _made(self, value: Value, wanted: Wanted) -> Value:
        node, tensor = value.producer, value.const or self.contents.get(value)
        if node is None and tensor is None:
            if value.graph.owner is not None:
                raise BakedError(f"reads {value.name!r}, which a loop carries at a fixed size")
            raise BakedError(f"also reads the input {value.name!r}: give that the new size too")
        if node is None or len(self._path) > _DEEPEST:
            return self._continued(value, tensor, wanted)
        self._path.append(node)
        try:
            return self._grown(value, self._rules.get(node.op, self._by_lanes)(node, wanted), wanted)
        except BakedError as error:
            with suppress(BakedError):
                return self._continued(value, tensor, wanted)
            raise error
        finally:
            self._path.pop()

    def _grown(self, old: Value, new: Value, wanted: Wanted) -> Value:
        if new not in self._extents:
            self._extents[new] = tuple(
                wanted.get(a, extent) for a, extent in enumerate(self._extents.of(old))
            )
        new.shape = new_sizes(self._extents[new])
        return new

    def _continued(self, value: Value, tensor: Tensor | None, wanted: Wanted) -> Value:
        if tensor is None:
            raise BakedError(f"reads {value.name!r}, which is computed at the old size")
        axis, extent = next(iter(wanted.items()))
        # A causal mask has two axes of one size, of which a reader may ask for only one at first.
        twins = [
            {**wanted, a: extent} for a, size in enumerate(tensor.shape) if a != axis and size == extent.old
        ]
        for axes in [wanted, *twins] if len(wanted) == 1 else [wanted]:
            patterns = Patterns(self._editor, any(node.op in ("Cos", "Sin") for node in self._path))
            if (found := patterns.continued(tensor.numpy(), axes)) is not None:
                if not patterns.is_plain:
                    self._editor.guessed(
                        self._build.root, "a constant of positions or a mask goes on as it began"
                    )
                return self._grown(value, found, axes)
        raise BakedError(
            f"reads the constant {value.name!r} of shape {list(tensor.shape)}, whose {extent.old} entries "
            f"along axis {axis} follow no pattern to continue, as in a learned position table"
        )

    def _by_lanes(self, node: Node, wanted: Wanted) -> Value:
        inputs, axes = self._operands(node, wanted)
        return self._grown(node.output, self._build.like(node, *inputs), axes)

    def _operands(self, node: Node, wanted: Wanted) -> tuple[list[Value], Wanted]:
        """Return the inputs that give these axes of the output, and all the axes that move with them."""
        lanes = {lane.outputs[0]: lane for lane in (lanes_of(node) or () if len(node.outputs) == 1 else ())}
        if not wanted.keys() <= lanes.keys():
            raise BakedError(f"reads {node.output.name!r}, which {node.op} makes at the old size")
        inputs, axes, count = list(node.inputs), dict(wanted), -1
        while count < len(axes):
            count = len(axes)
            for index, value in enumerate(inputs):
                own = {
                    lane.inputs[index]: axis
                    for axis, lane in lanes.items()
                    if lane.inputs.get(index, -1) >= 0
                    and not (index in lane.broadcast and shape_of(value)[lane.inputs[index]] == 1)
                }
                if asked := {a: axes[axis] for a, axis in own.items() if axis in axes}:
                    inputs[index] = self.regrown(value, asked)
                    after = self._extents.of(inputs[index])
                    axes = {axis: after[a] for a, axis in own.items() if after[a].moves} | axes
        return inputs, axes

    def _reshape(self, node: Node, wanted: Wanted) -> Value:
        x = node.inputs[0]
        after = [wanted.get(axis, extent) for axis, extent in enumerate(self._extents.of(node.output))]
        before, is_guess = regrouped(after, tuple(extent.old for extent in self._extents.of(x)))
        if is_guess:
            raise BakedError(f"reads {node.output.name!r}, which is merged from axes of the old size")
        x = self.regrown(x, dict(enumerate(before)))
        if new_sizes(self._extents.of(x)) != new_sizes(before):
            raise BakedError(f"reads {node.output.name!r}, which is reshaped from other sizes")
        if node.op == "Unsqueeze":
            return self._build.like(node, x, *node.inputs[1:])
        return self._build.reshape(x, self._editor.target(new_sizes(before), new_sizes(after)))

    def _concat(self, node: Node, wanted: Wanted) -> Value:
        axis = node.attr("axis") % len(shape_of(node.output))
        inputs, axes = self._operands(node, {a: extent for a, extent in wanted.items() if a != axis})
        start = 0
        for index, value in enumerate(inputs if axis in wanted else ()):
            size = self._extents.of(value)[axis].old
            if not isinstance(size, int) or (piece := between(wanted[axis], start, start + size)) is None:
                raise BakedError(f"reads {node.output.name!r}, which is joined from pieces of the old size")
            inputs[index], start = self.regrown(value, {axis: piece}), start + size
        return self._grown(node.output, self._build.like(node, *inputs), {**axes, **wanted})

    def _fill(self, node: Node, wanted: Wanted) -> Value:
        return self._build.like(node, self._editor.with_entries(node.inputs[0], _sizes(wanted)))

    def _expand(self, node: Node, wanted: Wanted) -> Value:
        (x, target), rank = node.inputs, len(shape_of(node.output))
        shape, (count,) = shape_of(x), shape_of(target)
        lead, skipped = rank - len(shape), rank - number(count)
        x = self.regrown(x, {a - lead: e for a, e in wanted.items() if a >= lead and shape[a - lead] != 1})
        axes = {a + lead: e for a, e in enumerate(self._extents.of(x)) if e.moves} | dict(wanted)
        entries = {axis - skipped: extent.new for axis, extent in axes.items() if axis >= skipped}
        return self._grown(
            node.output, self._build.like(node, x, self._editor.with_entries(target, entries)), axes
        )

    def _tile(self, node: Node, wanted: Wanted) -> Value:
        x, repeats = node.inputs
        spread = {axis: extent for axis, extent in wanted.items() if shape_of(x)[axis] == 1}
        inputs, _ = self._operands(node, {a: extent for a, extent in wanted.items() if a not in spread})
        return self._build.like(node, inputs[0], self._editor.with_entries(repeats, _sizes(spread)))

    def _triangle(self, node: Node, wanted: Wanted) -> Value:
        *_, height, width = shape_of(node.output)
        last = len(shape_of(node.output)) - 1
        if height == width and (side := wanted.get(last) or wanted.get(last - 1)):
            wanted = {last - 1: side, last: side, **wanted}
        copy = self._build.like(node, self.regrown(node.inputs[0], wanted), *node.inputs[1:])
        return self._grown(node.output, copy, wanted)

    def _range(self, node: Node, wanted: Wanted) -> Value:
        build, (start, _, step) = self._build, node.inputs
        if step.scalar is None or step.scalar < 1 or step.scalar % 1:
            raise BakedError(f"reads {node.output.name!r}, whose steps may be made for the old size")
        span = build.op("Mul", self._editor.scalar(wanted[0].new, step.dtype), step)
        return build.like(node, start, build.op("Add", start, span), step)

    def _resize(self, node: Node, wanted: Wanted) -> Value:
        rank, sizes = len(shape_of(node.output)), node.input(3)
        axes = [axis % rank for axis in node.attr("axes") or range(rank)]
        if sizes is None or sizes.shape == (0,) or not wanted.keys() <= set(axes):
            return self._by_lanes(node, wanted)
        entries = {axes.index(axis): extent.new for axis, extent in wanted.items()}
        return self._build.like(node, *node.inputs[:3], self._editor.with_entries(sizes, entries))

    def _slice(self, node: Node, wanted: Wanted) -> Value:
        """The start of a longer table, such as that of the positions, reaches as far as it is now needed."""
        try:
            cuts = slice_cuts(node)
        except UnknownError:
            cuts = []
        ends = {
            index: cut.start + wanted[cut.axis].new
            for index, cut in enumerate(cuts)
            if cut.axis in wanted and cut.step == 1 and isinstance(cut.start, int) and cut.start >= 0
        }
        if not ends or node.version < 10 or not self.is_constant(node.inputs[0]):
            return self._by_lanes(node, wanted)
        longer = {cuts[index].axis for index in ends}
        inputs, _ = self._operands(node, {a: extent for a, extent in wanted.items() if a not in longer})
        inputs[2] = self._editor.with_entries(inputs[2], ends)
        return self._build.like(node, *inputs)


def _sizes(wanted: Wanted) -> dict[int, Dim]:
    return {axis: extent.new for axis, extent in wanted.items()}
