"""What surrounds the steps of a recurrent node: the input projection, the states and the lengths."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import helper

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.lower.rnn_cells import Activation, Cell, cell_class
from onnxfold.passes.primitives.sizes import axis_size
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

_FIRST_STATE = 5  # The position of `initial_h` among the inputs.


class Direction(NamedTuple):
    number: int
    cell: Cell
    backwards: bool


class Frame:
    """A recurrent node, read for lowering. Its methods stage nodes."""

    def __init__(
        self, build: Builder, node: Node, hidden: int, activations: Sequence[Sequence[Activation]]
    ) -> None:
        self.build, self.node, self.hidden = build, node, hidden
        self.x = node.inputs[0]
        self.dtype = self.x.dtype or node.inputs[1].dtype
        self.batch_first = bool(node.attr("layout", 0))
        self.lengths = node.input(4)
        reverse = node.attr("direction") == "reverse"
        self.directions = [
            Direction(index, cell_class(node)(build, node, index, hidden, functions), reverse or index == 1)
            for index, functions in enumerate(activations)
        ]
        # The sizes of the pieces that one step of the projection is cut into, over all directions.
        self.widths = [width * hidden for item in self.directions for width in item.cell.widths]
        needs_rows = self.lengths is not None and not self._has_where()
        self._rows = self._count_rows() if needs_rows else None
        self.can_end_sequences = not needs_rows or self._rows is not None

    def projection(self, batch_first: bool) -> Value:
        """Multiply the input by the weights of all gates and directions, for all steps at once."""
        build = self.build
        x = self.x if batch_first == self.batch_first else build.transpose(self.x, [1, 0, 2])
        weights = build.transpose(build.op("Flatten", self.node.inputs[1], axis=2), [1, 0])
        product = build.op("MatMul", x, weights)
        biases = [item.cell.input_bias for item in self.directions if item.cell.input_bias is not None]
        return build.op("Add", product, build.concat(biases, 0)) if biases else product

    def pieces_of(self, direction: Direction, pieces: Sequence[Value], step: int = 0) -> Sequence[Value]:
        count = len(direction.cell.widths)
        start = step * len(self.widths) + direction.number * count
        return pieces[start : start + count]

    def first_states(self, direction: Direction, full_batch: bool) -> list[Value]:
        """Return the initial states. Without `full_batch`, a missing one is a row that broadcasts."""
        build, axis, states = self.build, int(self.batch_first), []
        for index in range(direction.cell.state_count):
            given = self.node.input(_FIRST_STATE + index)
            if given is None:
                states.append(self.zeros() if full_batch else self._zero_row())
            else:
                part = build.split(given, [1] * len(self.directions), axis)[direction.number]
                states.append(build.squeeze(part, [axis]))
        return states

    def zeros(self) -> Value:
        """Return a state of zeros, for the whole batch."""
        return self._repeated(self._zero_row(), [self._batch(), self.build.const([1])])

    def blank_steps(self, count: Value) -> Value:
        """Return a projection of zeros, with this many steps."""
        blank = self.build.const(np.zeros((1, 1, sum(self.widths))), self.dtype, stem="zeros")
        return self._repeated(blank, [count, self._batch(), self.build.const([1])])

    def without_blank_steps(self, sequence: Value, has_steps: Value) -> Value:
        return self._repeated(sequence, [has_steps, self.build.const([1] * 3)])

    def _repeated(self, x: Value, counts: Sequence[Value]) -> Value:
        """Repeat along axes of size 1."""
        build = self.build
        return build.op("Expand" if build.can_use("Expand") else "Tile", x, build.concat(counts, 0))

    def _batch(self) -> Value:
        return axis_size(self.build, self.x, 1 - self.batch_first)

    def _zero_row(self) -> Value:
        return self.build.const(np.zeros((1, self.hidden)), self.dtype, stem="zeros")

    def is_running(self, step: Value) -> Value:
        """Return which sequences reach this step, as a column. `step` is an int32 scalar."""
        build = self.build
        assert self.lengths is not None
        lengths = build.unsqueeze(self.lengths, [1])
        if not build.has("Less", dtypes.INT32):
            step, lengths = build.cast(step, dtypes.FLOAT), build.cast(lengths, dtypes.FLOAT)
        return build.op("Less", step, lengths)

    def advance(
        self, cell: Cell, projected: Sequence[Value], states: Sequence[Value], running: Value | None
    ) -> tuple[list[Value], Value]:
        """Take one step; return the states and the output. Past its end, a sequence keeps its state."""
        following = cell.step(projected, states)
        if running is None:
            return following, following[0]
        kept = [self._select(running, new, old) for new, old in zip(following, states, strict=True)]
        return kept, self._select(running, following[0], None)

    def _select(self, condition: Value, chosen: Value, other: Value | None) -> Value:
        """Where, with zeros for a missing `other`."""
        build = self.build
        if (rows := self._rows) is None:
            return build.op("Where", condition, chosen, other or build.const(0, self.dtype))
        # Pick the rows of both, since a product with a mask would let a NaN in the padding through.
        other, batch = other or self._zero_row(), self._batch()
        distance = build.op("Sub", batch, rows) if other.shape and other.shape[0] == 1 else batch
        ended = build.cast(build.op("Not", build.squeeze(condition, [1])), dtypes.INT64)
        picked = build.op("Add", rows, build.op("Mul", ended, distance))
        return build.op("Gather", build.concat([chosen, other], 0), picked)

    def _has_where(self) -> bool:
        return self.build.can_use("Where") and self.build.model.operator("Where").accepts(self.dtype, 1)

    def _count_rows(self) -> Value | None:
        """Stage 0, 1, 2 and so on for the batch, if there are operators to select rows by number."""
        build, batch = self.build, self._batch()
        if not build.can_use("Gather"):
            return None
        if batch.const is not None:
            return build.const(np.arange(batch.scalar))
        count = build.squeeze(batch, [0])
        if build.can_use("Range"):
            return build.op("Range", build.const(0), count, build.const(1))
        if not build.can_use("Loop"):
            return None
        with build.body() as body:
            row, goes_on = self.body_input(dtypes.INT64), self.body_input(dtypes.BOOL)
            carried = self.body_input(dtypes.INT64)  # The first Loop must carry something.
            body.set_outputs([build.op("Identity", value) for value in (goes_on, carried, row)])
        return build.ops("Loop", count, build.const(True, dtypes.BOOL), count, outputs=2, body=body)[1]

    def body_input(self, dtype: int, shape: Sequence[int | None] = ()) -> Value:
        """Add a declared input: runtimes need the rank of a Loop's counter, which no inference can give."""
        value = self.build.body_input(dtype, None if shape else ())
        value.declared = helper.make_tensor_value_info(value.name, dtype, shape)
        return value

    def results(self, sequence: Value | None, last_states: Sequence[Sequence[Value]]) -> dict[Value, Value]:
        """Map the node's outputs, given Y and each direction's last states."""
        build, axis, outputs = self.build, int(self.batch_first), [sequence]
        lengths = None if self.lengths is None else self.lengths.array
        may_be_empty = self.lengths is not None and (lengths is None or not lengths.all())
        for index, states in enumerate(zip(*last_states, strict=True)):
            if may_be_empty and self.node.input(_FIRST_STATE + index) is not None:
                # As in onnxruntime, an empty sequence ends in zeros and not in its initial state.
                started = self.is_running(build.const(0, dtypes.INT32))
                states = tuple(self._select(started, state, None) for state in states)
            outputs.append(build.concat([build.unsqueeze(state, [axis]) for state in states], axis))
        return {old: new for old, new in zip(self.node.outputs, outputs, strict=False) if old.uses and new}
