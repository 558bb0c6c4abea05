"""One time step of GRU, LSTM and RNN with its activations, on states of shape [batch, hidden]."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from onnxfold.ir import Node, Value
from onnxfold.rewrite import Builder, Context
from onnxfold.tuples import NamedTuple

# The defaults of alpha and beta, for as many of them as a function takes. None: it has no default.
_PARAMETERS: dict[str, tuple[float | None, ...]] = {
    "Affine": (1.0, 0.0), "Elu": (1.0,), "HardSigmoid": (0.2, 0.5), "LeakyRelu": (0.01,), "Relu": (),
    "ScaledTanh": (None, None), "Sigmoid": (), "Softplus": (), "Softsign": (), "Tanh": (),
    "ThresholdedRelu": (1.0,),
}  # fmt: skip
_BY_LOWER_CASE = {name.lower(): name for name in _PARAMETERS}
_DEFAULTS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}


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


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...]

    def apply(self, build: Builder, x: Value) -> Value:
        if self.name not in ("Affine", "ScaledTanh") and build.has(self.name):
            return build.op(self.name, x, **dict(zip(("alpha", "beta"), self.parameters, strict=False)))
        alpha, *rest = (build.const(number, x.dtype) for number in self.parameters)
        if self.name == "Affine":
            return build.op("Add", build.op("Mul", x, alpha), rest[0])
        if self.name == "ScaledTanh":
            return build.op("Mul", build.op("Tanh", build.op("Mul", x, rest[0])), alpha)
        # ThresholdedRelu before opset 10. The Clip keeps -inf from turning into NaN.
        passes = build.cast(build.op("Greater", x, alpha), x.dtype)
        return build.op("Mul", build.clip(x, min(self.parameters[0], 0), float("inf")), passes)


def activations_of(node: Node, directions: int, context: Context) -> list[list[Activation]] | str:
    """Return each direction's activations, or why they are not defined."""
    count = len(_DEFAULTS[node.op])
    names = node.attributes.get("activations") or _DEFAULTS[node.op] * directions
    if len(names) < count * directions:
        return f"it names {len(names)} activations and needs {count * directions}"
    supplies = [iter(node.attr(name, ())) for name in ("activation_alpha", "activation_beta")]
    found = []
    for spelling in names[: count * directions]:
        name = _BY_LOWER_CASE.get(spelling.lower())
        if name is None:
            return f"ONNX defines no activation {spelling!r}"
        given = [next(supply, default) for supply, default in zip(supplies, _PARAMETERS[name], strict=False)]
        parameters = tuple(number for number in given if number is not None)
        if len(parameters) < len(given):
            return f"{name} has no default for its alpha and beta, and the node gives too few"
        found.append(Activation(name, parameters))
        alphas = sum(bool(activation.parameters) for activation in found)
        if name in ("Affine", "ThresholdedRelu") and alphas > len(node.attr("activation_alpha", ())):
            context.warn(
                f"{node.label!r} gives {name} no alpha. unroll-rnn uses ONNX's default of 1, and onnxruntime "
                "uses 0, so the outputs will differ. Set activation_alpha in the model to settle it."
            )
    return [found[start : start + count] for start in range(0, len(found), count)]
