"""One time step of GRU, LSTM and RNN, on states of shape [batch, hidden]."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from onnxfold.ir import Node, Value
from onnxfold.passes.lower.rnn_activations import Activation
from onnxfold.rewrite import Builder


class Cell(ABC):
    """One direction of a recurrent node. Making it stages the weights that all steps share.

    A step takes its part of the input projection, which has `input_bias` added, in pieces:
    `widths` gives the number of gates in each.
    """

    widths: tuple[int, ...]
    state_count = 1

    def __init__(
        self, build: Builder, node: Node, direction: int, hidden: int, activations: Sequence[Activation]
    ) -> None:
        self._build, self._node, self._direction, self._hidden = build, node, direction, hidden
        self._activations = activations
        self._recurrence = build.transpose(self._own(node.inputs[2]), [1, 0])
        bias = node.input(3)
        self._biases = (
            None if bias is None else build.split(self._own(bias), [sum(self.widths) * hidden] * 2, 0)
        )
        self.input_bias = None if self._biases is None else build.op("Add", *self._biases)
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def step(self, projected: Sequence[Value], states: Sequence[Value]) -> list[Value]:
        """Return the next states, the hidden one first."""

    def _own(self, weights: Value) -> Value:
        """Return this direction's part of a tensor that has one for each."""
        count = 2 if self._node.attr("direction") == "bidirectional" else 1
        return self._build.squeeze(self._build.split(weights, [1] * count, 0)[self._direction], [0])

    def _gates(self, x: Value, *widths: int, axis: int = 1) -> list[Value]:
        return self._build.split(x, [width * self._hidden for width in widths], axis)

    def _activate(self, which: int, x: Value) -> Value:
        if (limit := self._node.attr("clip")) is not None:
            x = self._build.clip(x, -limit, limit)
        return self._activations[which].apply(self._build, x)

    def _product_plus(self, x: Value, weights: Value, addend: Value | None) -> Value:
        product = self._build.op("MatMul", x, weights)
        return product if addend is None else self._build.op("Add", product, addend)

    def _blend(self, start: Value, end: Value, share: Value) -> Value:
        """`start + share * (end - start)`, which spares the `1 - share` that some devices lack."""
        op = self._build.op
        return op("Add", start, op("Mul", share, op("Sub", end, start)))


class SimpleCell(Cell):
    widths = (1,)

    def _prepare(self) -> None:
        pass

    def step(self, projected: Sequence[Value], states: Sequence[Value]) -> list[Value]:
        return [self._activate(0, self._product_plus(states[0], self._recurrence, projected[0]))]


class ResetFirstGru(Cell):
    """The reset gate acts on the state, so the candidate needs a product of its own."""

    widths = (2, 1)

    def _prepare(self) -> None:
        self._to_gates, self._to_candidate = self._gates(self._recurrence, 2, 1)

    def step(self, projected: Sequence[Value], states: Sequence[Value]) -> list[Value]:
        (state,) = states
        gates = self._activate(0, self._product_plus(state, self._to_gates, projected[0]))
        update, reset = self._gates(gates, 1, 1)
        kept = self._build.op("Mul", reset, state)
        candidate = self._activate(1, self._product_plus(kept, self._to_candidate, projected[1]))
        return [self._blend(candidate, state, update)]


class LinearFirstGru(Cell):
    """The reset gate acts on the product and its bias, so one product serves all gates."""

    widths = (2, 1)

    def _prepare(self) -> None:
        self.input_bias = self._biases[0] if self._biases else None
        self._state_bias = self._biases[1] if self._biases else None

    def step(self, projected: Sequence[Value], states: Sequence[Value]) -> list[Value]:
        op, (state,) = self._build.op, states
        gates, linear = self._gates(self._product_plus(state, self._recurrence, self._state_bias), 2, 1)
        update, reset = self._gates(self._activate(0, op("Add", gates, projected[0])), 1, 1)
        candidate = self._activate(1, op("Add", op("Mul", reset, linear), projected[1]))
        return [self._blend(candidate, state, update)]


class LstmCell(Cell):
    widths = (4,)
    state_count = 2

    def _prepare(self) -> None:
        weights = self._node.input(7)
        self._peepholes = None if weights is None else self._gates(self._own(weights), 1, 1, 1, axis=0)

    def step(self, projected: Sequence[Value], states: Sequence[Value]) -> list[Value]:
        op, (state, memory) = self._build.op, states
        sums = self._product_plus(state, self._recurrence, projected[0])
        if self._peepholes is None:
            gates, candidate = self._gates(sums, 3, 1)
            take, show, keep = self._gates(self._activate(0, gates), 1, 1, 1)
        else:
            take, show, keep, candidate = self._gates(sums, 1, 1, 1, 1)
            take = self._peeking(take, self._peepholes[0], memory)
            keep = self._peeking(keep, self._peepholes[2], memory)
        candidate = self._activate(1, candidate)
        if self._node.attr("input_forget"):
            memory = self._blend(memory, candidate, take)
        else:
            memory = op("Add", op("Mul", keep, memory), op("Mul", take, candidate))
        if self._peepholes is not None:
            show = self._peeking(show, self._peepholes[1], memory)
        # As in onnxruntime, `clip` bounds the gates' sums and not the memory.
        return [op("Mul", show, self._activations[2].apply(self._build, memory)), memory]

    def _peeking(self, gate: Value, peephole: Value, memory: Value) -> Value:
        return self._activate(0, self._build.op("Add", gate, self._build.op("Mul", memory, peephole)))


def cell_class(node: Node) -> type[Cell]:
    if node.op == "GRU":
        return LinearFirstGru if node.attr("linear_before_reset") else ResetFirstGru
    return LstmCell if node.op == "LSTM" else SimpleCell
