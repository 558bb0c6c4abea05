"""Static quantization: activations pass Q/DQ pairs whose ranges come from calibration."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from onnxfold.ir import Array, Node, Value, derive, dtypes
from onnxfold.ops.traits import COPYING, LINEAR_LAYERS, VARIADIC
from onnxfold.passes.precision.quantize.discrete import precise_values
from onnxfold.passes.precision.quantize.form import Form, Range
from onnxfold.passes.precision.quantize.integers import in_rows, product_scales
from onnxfold.passes.precision.quantize.layers import Read, is_of_constants, stored_tensor
from onnxfold.rewrite import Builder, Context
from onnxfold.rewrite.stage import Operand

_STEPS = 255
_PER_AXIS_SINCE = 13
_LARGEST_BIAS = 2.0**30  # In steps. The rest of an int32 is left to the sum.
_CLAMPS = ("Clip", "Relu")
# Their constants are data, and not bounds, scales or exponents.
_TAKE_DATA = VARIADIC | {"Add", "Concat", "Div", "MatMul", "Mul", "PRelu", "Sub"}


def grid_of(span: Range) -> tuple[np.float32, np.uint8]:
    """Return the scale and the zero point of uint8 numbers that cover a range, and zero."""
    low, high = min(span[0], 0.0), max(span[1], 0.0)
    scale = max((high - low) / _STEPS, 1e-20) if high > low else 1.0
    return np.float32(scale), np.uint8(round(-low / scale))


def clamped(value: Value) -> Value:
    """Return what a Relu or a Clip makes of the value, if nothing else reads it. They run as one."""
    clamp = value.sole_user(*_CLAMPS)
    return clamp.output if clamp is not None and clamp.inputs[0] is value else value


def through_pair(build: Builder, x: Value, span: Range) -> Value:
    grid = [build.const(number) for number in grid_of(span)]
    return build.op("DequantizeLinear", build.op("QuantizeLinear", x, *grid), *grid)


def range_source(value: Value) -> Value:
    """An operator that only picks elements runs on integers if both its sides have one grid."""
    while (node := value.made_by(*COPYING, "MaxPool")) is not None and node.inputs[0].const is None:
        value = node.inputs[0]
    return value


def activations(context: Context, held: tuple[str, ...]) -> dict[Value, Value]:
    """Return the values that get a Q/DQ pair throughout a model, each with the source of its range."""
    main = context.model.graph
    precise = precise_values(context.model, held)
    return {
        value: range_source(value)
        for value in main.values()
        if value.dtype == dtypes.FLOAT and value.container is None and value.uses
        if value.const is None and value.stored is None and value not in precise
        if not is_of_constants(value) and value.producer not in context.kept
        if not (value.producer and clamped(value) is not value)
        if not value.made_by("DequantizeLinear") and not value.sole_user("QuantizeLinear")
        if value.producer or not value.is_output
    }


def data_constants(node: Node) -> list[int]:
    """Return the positions of the float constants that a quantized operator wants quantized."""
    positions = range(len(node.inputs)) if node.op in _TAKE_DATA else [0] * (node.op in COPYING)
    return [
        at
        for at in positions
        if (tensor := stored_tensor(node.inputs[at]))
        and node.inputs[at].dtype == dtypes.FLOAT
        and tensor.all_finite
    ]


def dequantized_constant(build: Builder, value: Value) -> Value:
    tensor = stored_tensor(value)
    assert tensor is not None
    scale, zero = grid_of(tensor.summary)

    def rounded(array: Array) -> Array:
        return np.asarray(np.clip(np.rint(array.astype(np.float32) / scale) + zero, 0, _STEPS))

    integers = build.const(derive(dtypes.UINT8, tensor.shape, rounded, tensor), stem=value.name)
    return build.op("DequantizeLinear", integers, build.const(scale), build.const(zero))


class StaticInt8(Form):
    """A Conv between two Q/DQ pairs. Where all activations have a pair, any linear layer."""

    name = "int8-static"
    computes = True

    def fits(self) -> bool:
        reads = self.layer.reads()
        if len(reads) != 1 or reads[0].position != 1 or reads[0].transposed:
            return False
        node, ranges = reads[0].node, self.recipe.ranges
        if not self.build.has("QuantizeLinear") or len(self.shape) < 2:
            return False
        if self.recipe.throughout:
            return node.op in LINEAR_LAYERS and node.inputs[0].made_by("DequantizeLinear") is not None
        bias = stored_tensor(node.inputs[2]) if node.input(2) else None
        has_bias = node.input(2) is None or (bias is not None and bias.all_finite)
        return node.op == "Conv" and has_bias and {node.inputs[0].name, node.output.name} <= ranges.keys()

    @cached_property
    def _is_fused(self) -> bool:
        """Before opset 13, only QLinearConv takes a scale for each channel."""
        is_old = self.build.opset < _PER_AXIS_SINCE
        return is_old and not self.recipe.throughout and self.build.target.has("QLinearConv")

    def write(self, read: Read) -> list[Value]:
        build, node, ranges = self.build, read.node, self.recipe.ranges
        x = node.inputs[0]
        if self.recipe.throughout:
            assert x.producer is not None
            return [self._on_dequantized(node, x, x.producer.inputs[1].scalar)]
        before, after = ranges[x.name], ranges[node.output.name]
        if not self._is_fused:
            y = self._on_dequantized(node, through_pair(build, x, before), float(grid_of(before)[0]))
            return [through_pair(build, y, after)]
        first, last = ([build.const(number) for number in grid_of(span)] for span in (before, after))
        weights, scales, bias = self._integers(node, first[0].scalar, 0)
        operands: list[Operand] = [
            build.op("QuantizeLinear", x, *first),
            *first,
            weights,
            scales,
            self._zeros(scales),
        ]
        y = build.op("QLinearConv", *operands, *last, bias, **node.attributes)
        return [build.op("DequantizeLinear", y, *last)]

    def _on_dequantized(self, node: Node, x: Value, step: float) -> Value:
        build = self.build
        axis = _channel_axis(node) if build.opset >= _PER_AXIS_SINCE else None
        weights, scales, bias = self._integers(node, step, axis)
        weight = build.op("DequantizeLinear", weights, scales, self._zeros(scales), axis=axis)
        if bias is None:
            return build.like(node, x, weight, node.input(2))
        steps = np.asarray(scales * np.float32(step))
        return build.like(
            node, x, weight, build.op("DequantizeLinear", bias, steps, axis=None if axis is None else 0)
        )

    def _zeros(self, scales: Array) -> Array:
        return np.zeros(scales.shape, np.int8)

    def _integers(self, node: Node, step: float, axis: int | None) -> tuple[Value, Array, Value | None]:
        """Return the weights, their scales along an axis or as one, and the bias if it is constant."""
        build = self.build
        channels = len(self.shape) - 1 if node.op == "MatMul" else _channel_axis(node) or 0
        # Kernels sum over the taps and, innermost, over the input channels.
        inner = len(self.shape) - 2 if node.op == "MatMul" else 0 if channels else 1
        order = [channels, *(a for a in range(len(self.shape)) if a not in (channels, inner)), inner]
        ordered = [self.shape[a] for a in order]

        def rows_of(weight: Array) -> Array:
            return weight.transpose(order).reshape(ordered[0], -1)

        saturates = build.target.has_quirk("int8-saturation")
        scales = self.scales(lambda weight: product_scales(rows_of(weight), np.asarray, saturates))
        bias = stored_tensor(node.inputs[2]) if node.input(2) is not None else None
        if bias is not None and (bias.shape != scales.shape or not bias.all_finite):
            bias = None
        if bias is not None:  # A channel of tiny weights would need more than an int32 for its bias.
            scales = np.maximum(
                scales, np.abs(bias.numpy().astype(np.float32)) / np.float32(step * _LARGEST_BIAS)
            )
        scales = np.maximum(scales, np.float32(1e-30 / step))
        if axis is None:
            scales = np.full_like(scales, scales.max())

        def integers(weight: Array) -> Array:
            return in_rows(rows_of(weight), np.asarray, scales).reshape(ordered).transpose(np.argsort(order))

        weights, whole = self.stored(dtypes.INT8, self.shape, integers), None
        if bias is not None:
            steps = scales * np.float32(step)
            whole = build.const(
                derive(dtypes.INT32, bias.shape, lambda b: np.rint(b.astype(np.float32) / steps), bias),
                stem="bias",
            )
        self.nbytes += 2 * scales.nbytes
        return weights, np.asarray(scales[0]) if axis is None else scales, whole


def _channel_axis(node: Node) -> int | None:
    if node.op == "Conv" or (node.op == "Gemm" and node.attr("transB")):
        return 0
    is_matrix = node.op != "ConvTranspose" and node.inputs[1].rank == 2
    return 1 if is_matrix or (node.op == "ConvTranspose" and node.attr("group") == 1) else None
