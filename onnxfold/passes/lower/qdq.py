"""Lower QuantizeLinear and DequantizeLinear to float arithmetic with the same results, bit for bit."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import DEQUANTIZE, QUANTIZE
from onnxfold.passes.common.matching import is_single
from onnxfold.passes.lower.common import arranged, converted
from onnxfold.passes.lower.quantization import (
    Granularity,
    dequantized_type,
    dequantized_weight,
    division_type,
    grain_of,
    integer_range,
    integer_type,
    quantized_weight,
)
from onnxfold.passes.primitives.sizes import axis_size
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

# Beside this number, float32 holds integers only: adding it and taking it away rounds, with ties to even.
_ROUNDER = 1.5 * 2**23
_MAX_STORED_INDICES = 2**20

PASS = define_pass(
    "lower-qdq",
    Phase.LOWER,
    "Replace QuantizeLinear and DequantizeLinear with exact float arithmetic.",
    default=False,
    removes=(*QUANTIZE, *DEQUANTIZE, "DynamicQuantizeLinear"),
)


@PASS.rule(*QUANTIZE)
def lower_quantize(node: Node, build: Builder) -> Outcome:
    """Div, Round, Add, Clip and Cast. A DequantizeLinear that follows reads the floats before the Cast."""
    grain = _read(node)
    if isinstance(grain, str):
        return grain
    if _is_constant(node):
        return quantized_weight(node, grain, build)
    build.freeze()
    readers = [(reader, _read(reader)) for reader in node.output.users if _continues(node, reader, build)]
    pairs = [(reader, found) for reader, found in readers if isinstance(found, Granularity)]
    levels = _levels(node, grain, build, stays_float=bool(pairs))
    results = {reader.output: _scaled(reader, found, levels, build) for reader, found in pairs}
    if len(pairs) < len(node.output.uses):
        if reason := _why_no_cast(node, build):
            return results or reason
        results[node.output] = build.cast(levels, integer_type(node))
    return results


@PASS.rule(*DEQUANTIZE)
def lower_dequantize(node: Node, build: Builder) -> Outcome:
    """Cast, Sub and Mul. Constant weights become floats, whatever their size."""
    grain = _read(node)
    if isinstance(grain, str):
        return grain
    if _is_constant(node):
        return dequantized_weight(node, grain, build)
    x, zero_point = node.inputs[0], node.input(2)
    if any(value.const is None for value in (x, zero_point or x)) and (reason := _why_no_cast(node, build)):
        return reason
    build.freeze()
    # Only int32 has values that float32 must round, so it is converted after the subtraction.
    return _scaled(node, grain, x if x.dtype == dtypes.INT32 else build.cast(x, dtypes.FLOAT), build)


@PASS.rule("DynamicQuantizeLinear")
def lower_dynamic_quantize(node: Node, build: Builder) -> Outcome:
    """The scale and the zero point are computed from the input's range, for a QuantizeLinear."""
    op, x = build.op, node.inputs[0]
    zero, one, top = (build.const(number, dtypes.FLOAT) for number in (0, 1, 255))
    build.freeze()
    low = op("Min", build.reduce("ReduceMin", x, [], keepdims=False), zero)
    high = op("Max", build.reduce("ReduceMax", x, [], keepdims=False), zero)
    scale = op("Where", op("Equal", high, low), one, op("Div", op("Sub", high, low), top))
    offset = build.clip(op("Sub", zero, op("Div", low, scale)), 0, 255)
    zero_point = build.cast(_rounded(offset, build), dtypes.UINT8)
    build.freeze(False)  # The rule above takes this node in turn, unless the target has it.
    return dict(
        zip(node.outputs, (op("QuantizeLinear", x, scale, zero_point), scale, zero_point), strict=True)
    )


def _read(node: Node) -> Granularity | str:
    dtype = integer_type(node)
    if not dtype or not node.inputs[1].dtype:
        return "its types are not known"
    if integer_range(dtype) is None:
        return f"{dtypes.name(dtype)} is no integer type"
    return grain_of(node)


def _is_constant(node: Node) -> bool:
    return all(value.const is not None for value in node.inputs if value.name)


def _continues(quantize: Node, reader: Node, build: Builder) -> bool:
    """Tell whether the reader is a DequantizeLinear that is lowered together with this node."""
    if reader.op not in DEQUANTIZE or reader.frozen or reader.graph is not quantize.graph:
        return False
    return quantize.output not in reader.inputs[1:] and build.context.is_unwanted(reader)


def _why_no_cast(node: Node, build: Builder) -> str | None:
    dtype = integer_type(node)
    if build.has("Cast", dtype):
        return None
    return f"opset {build.opset} has no Cast for {dtypes.name(dtype)}; --opset 21 would allow it"


def _levels(node: Node, grain: Granularity, build: Builder, stays_float: bool) -> Value:
    """Stage the quantized integers, held in float32."""
    x, precision = node.inputs[0], division_type(node)
    wide = dtypes.DOUBLE if precision == dtypes.DOUBLE else dtypes.FLOAT

    def narrowed(value: Value) -> Value:
        # A float32 quotient that is rounded again equals one computed in the narrow type.
        return converted(build, converted(build, value, precision), wide)

    scale = _spread_out(narrowed(node.inputs[1]), x, grain, build)
    levels = build.cast(_rounded(narrowed(build.op("Div", narrowed(x), scale)), build), dtypes.FLOAT)
    zero_point = _zero_point(node, grain, dtypes.FLOAT, build)
    if zero_point is not None or stays_float:
        # Adding even 0 turns the -0.0 from Round into the 0.0 that an integer would give.
        levels = build.op("Add", levels, zero_point or build.const(0, dtypes.FLOAT))
    ends = integer_range(integer_type(node))
    assert ends is not None
    return build.clip(levels, *ends)


def _rounded(x: Value, build: Builder) -> Value:
    if build.can_use("Round") or x.dtype == dtypes.DOUBLE:
        return build.op("Round", x)
    # This is exact up to 2**22. Larger values come out about as large, and then saturate.
    rounder = build.const(_ROUNDER, dtypes.FLOAT)
    return build.op("Sub", build.op("Add", x, rounder), rounder)


def _scaled(node: Node, grain: Granularity, levels: Value, build: Builder) -> Value:
    """Stage what a DequantizeLinear does to its integers, which come as float32 or int32."""
    if (zero_point := _zero_point(node, grain, levels.dtype, build, levels)) is not None:
        levels = build.op("Sub", levels, zero_point)
    scale = _spread_out(converted(build, node.inputs[1], dtypes.FLOAT), levels, grain, build)
    return build.cast(build.op("Mul", build.cast(levels, dtypes.FLOAT), scale), dequantized_type(node))


def _zero_point(
    node: Node, grain: Granularity, dtype: int, build: Builder, x: Value | None = None
) -> Value | None:
    zero_point = node.input(2)
    if zero_point is None or (zero_point.const is not None and zero_point.const.uniform == 0):
        return None
    return _spread_out(converted(build, zero_point, dtype), x or node.inputs[0], grain, build)


def _spread_out(parameter: Value, x: Value, grain: Granularity, build: Builder) -> Value:
    """Shape a scale or a zero point so that it broadcasts over `x`."""
    if is_single(parameter):
        return arranged(build, parameter, [], parameter.rank or 0)
    if grain.axis is None:
        return build.reshape(parameter, [])
    if not grain.block:
        return arranged(build, parameter, [0, *[None] * (-1 - grain.axis)], 1)
    size = axis_size(build, x, grain.axis)
    if size.const is not None and size.scalar <= _MAX_STORED_INDICES:
        blocks = build.const(np.arange(size.scalar) // grain.block, dtypes.INT32)
    else:
        places = build.op("Range", build.const(0), build.squeeze(size, [0]), build.const(1))
        blocks = build.op("Div", places, build.const(grain.block))
    return build.op("Gather", parameter, blocks, axis=grain.axis)
