"""The activations that GRU, LSTM and RNN name in their attributes."""

from __future__ import annotations

from typing import NamedTuple

from onnxfold.ir import Node, Value
from onnxfold.rewrite import Builder, Context

# The defaults of alpha and beta, for as many of them as a function takes. None: it has no default.
_PARAMETERS: dict[str, tuple[float | None, ...]] = {
    "Affine": (1.0, 0.0), "Elu": (1.0,), "HardSigmoid": (0.2, 0.5), "LeakyRelu": (0.01,), "Relu": (),
    "ScaledTanh": (None, None), "Sigmoid": (), "Softplus": (), "Softsign": (), "Tanh": (),
    "ThresholdedRelu": (1.0,),
}  # fmt: skip
_BY_LOWER_CASE = {name.lower(): name for name in _PARAMETERS}
_DEFAULTS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}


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
