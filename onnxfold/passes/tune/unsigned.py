"""Quantized values as uint8, for which the integer kernels of x86 processors are written."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

_OFFSET = 128


@dataclass(frozen=True)
class UnsignedOptions:
    weights: bool = field(
        default=False,
        metadata={"help": "Weights too. Slower, but no product saturates on a CPU without VNNI."},
    )


PASS = define_pass(
    "unsigned-activations",
    Phase.TUNE,
    "Hold the int8 values between QuantizeLinear and DequantizeLinear as uint8.",
    default=False,
    options=UnsignedOptions,
)


@PASS.rule("QuantizeLinear", exact=True)
def quantize_unsigned(node: Node, build: Builder) -> Outcome:
    """An int8 activation with one scale, if only dequantized, becomes uint8 with a zero point 128 higher."""
    x, readers = node.inputs[0], node.output.users
    if node.output.dtype != dtypes.INT8 or x.const is not None:
        return None
    if node.inputs[1].static_shape not in ((), (1,)):  # Integer kernels take one scale, or fail.
        return None
    if not all(_dequantizes(reader, node.output) and reader.graph is node.graph for reader in readers):
        return None
    zeros = {each: _unsigned_zero(each, build) for each in (node, *readers)}
    if None in zeros.values():
        return None
    unsigned = build.like(node, x, node.inputs[1], zeros[node], output_dtype=None)
    return {each.output: build.like(each, unsigned, each.inputs[1], zeros[each]) for each in readers}


@PASS.rule("DequantizeLinear", exact=True)
def store_unsigned(node: Node, build: Builder) -> Outcome:
    """With `weights`, an int8 constant becomes uint8 in the same way."""
    weight = node.inputs[0]
    if (
        weight.const is None
        or weight.dtype != dtypes.INT8
        or not build.context.options(UnsignedOptions).weights
    ):
        return None
    zero = _unsigned_zero(node, build) if len(weight.uses) == 1 else None
    return zero and build.like(node, build.derive(_raised, weight, dtype=dtypes.UINT8), node.inputs[1], zero)


def _dequantizes(reader: Node, value: Value) -> bool:
    return reader.op == "DequantizeLinear" and not reader.frozen and reader.inputs[0] is value


def _unsigned_zero(node: Node, build: Builder) -> Value | None:
    """A zero point that is left out is 0, in the shape of the scale."""
    zero, shape = node.input(2), node.inputs[1].static_shape
    if zero is None:
        return None if shape is None else build.const(np.full(shape, _OFFSET, np.uint8))
    return None if zero.const is None else build.derive(_raised, zero, dtype=dtypes.UINT8)


def _raised(integers: Array) -> Array:
    return integers.view(np.uint8) ^ np.uint8(_OFFSET)
