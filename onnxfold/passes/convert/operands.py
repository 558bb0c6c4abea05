"""Adapters for attributes that became inputs, and for optional parts that came later."""

from __future__ import annotations

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ops.accessors import is_inference_dropout
from onnxfold.ops.traits import AXES_INPUT_SINCE, PLAIN_REDUCTIONS
from onnxfold.passes.convert.adapter import (
    Converted,
    adapts,
    copies_only_zeros,
    crosses,
    integers,
    rank_of,
    rebuild,
    reshape_literally,
    size_of,
)
from onnxfold.passes.convert.expansions import gemm_as_matmul
from onnxfold.passes.convert.signature import UnconvertibleError
from onnxfold.rewrite import END, Builder


@adapts(*AXES_INPUT_SINCE)
def move_axes(node: Node, build: Builder) -> Converted:
    moved_in = AXES_INPUT_SINCE[node.op]
    if not crosses(node, build, moved_in):
        return None
    x, axes = node.inputs[0], integers(node, "axes", 1)
    if build.opset >= moved_in:
        return rebuild(node, build, x, axes or None, axes=None)
    if not axes and node.attr("noop_with_empty_axes"):
        if node.op in PLAIN_REDUCTIONS:
            return x
        x, axes = build.unsqueeze(x, [0]), [0]
        return rebuild(node, build, x, axes=axes, keepdims=0, noop_with_empty_axes=None)
    return rebuild(node, build, x, axes=axes or None, noop_with_empty_axes=None)


@adapts("Split")
def move_split_sizes(node: Node, build: Builder) -> Converted:
    x, count = node.inputs[0], len(node.outputs)
    if not (crosses(node, build, 13) or crosses(node, build, 18)):
        return None
    if not all(value.name for value in node.outputs):
        raise UnconvertibleError("one of its outputs has no name")
    if node.input(1) is not None and build.opset >= 13:
        return None
    sizes = integers(node, "split", 1)
    if not sizes and node.version >= 18:
        if build.opset >= 13 and not (x.shape and isinstance(x.shape[node.attr("axis")], int)):
            return rebuild(node, build, x, _piece_sizes(build, x, node.attr("axis"), count), num_outputs=None)
        total = size_of(x, node.attr("axis"))
        step = -(-total // count)
        sizes = [max(0, min(step, total - index * step)) for index in range(count)]
    if build.opset < 13:
        return rebuild(node, build, x, split=sizes or None, num_outputs=None)
    is_counted = not sizes and build.opset >= 18
    return rebuild(node, build, x, sizes or None, split=None, num_outputs=count if is_counted else None)


def _piece_sizes(build: Builder, x: Value, axis: int, count: int) -> Value:
    """Stage the sizes of `count` pieces along a dynamic axis, of which the last takes what is left."""
    total = build.op("Gather", build.op("Shape", x), [axis])
    step = build.op("Div", build.op("Add", total, [count - 1]), [count])
    last = build.op("Sub", total, build.op("Mul", step, [count - 1]))
    return build.concat([*[step] * (count - 1), last], 0)


@adapts("Slice")
def move_slice_bounds(node: Node, build: Builder) -> Converted:
    if not crosses(node, build, 10):
        return None
    starts, ends, axes, steps = (
        integers(node, name, index) for index, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    if any(step != 1 for step in steps):
        raise UnconvertibleError("that opset has no steps")
    if min(axes, default=0) < 0:
        axes = [axis % rank_of(node.inputs[0]) for axis in axes]
    return build.slice(node.inputs[0], starts, ends, axes or range(len(starts)))


@adapts("Pad")
def move_pads(node: Node, build: Builder) -> Converted:
    x, fill = node.inputs[0], node.input(2)
    has_axes = node.input(3) is not None and build.opset < 18
    if not (has_axes or crosses(node, build, 11)):
        return None
    if has_axes and build.opset >= 11 and node.inputs[1].const is None:
        axes = integers(node, "axes", 3)
        places = np.full((2, rank_of(x)), 2 * len(axes))  # The other axes read a 0 after the pads.
        places[:, axes] = np.arange(2 * len(axes)).reshape(2, -1)
        padded = build.concat([node.inputs[1], build.const([0])], 0)
        return rebuild(node, build, x, build.op("Gather", padded, places.ravel()), fill)
    pads = integers(node, "pads", 1)
    if has_axes:
        spread = np.zeros((2, rank_of(x)), np.int64)
        spread[:, integers(node, "axes", 3)] = np.reshape(pads, (2, -1))
        pads = spread.ravel().tolist()
    if build.opset < 11:
        if fill is not None and fill.scalar is None:
            raise UnconvertibleError("its input 'constant_value' is not constant")
        if fill is not None and fill.dtype == dtypes.DOUBLE and not _is_float32(fill.scalar):
            raise UnconvertibleError("that opset pads only with a float32 value")
        return rebuild(node, build, x, pads=pads, value=fill and float(fill.scalar))
    if node.attr("value"):
        fill = build.const(node.attr("value"), _known_type(node))
    return rebuild(node, build, x, pads, fill, pads=None, value=None)


def _is_float32(number: float) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(np.float64(np.float32(number)), number, equal_nan=True)


def _known_type(node: Node) -> int:
    if not node.inputs[0].dtype:
        raise UnconvertibleError("the type of its input is not known")
    return node.inputs[0].dtype


@adapts("Clip")
def move_clip_bounds(node: Node, build: Builder) -> Converted:
    if not (crosses(node, build, 11) or build.target.loses_kernel(node, build.opset)):
        return None
    x = node.inputs[0]
    if node.version < 11:
        # The old defaults are the ends of float32, and the new ones those of the input's type.
        given = node.attributes.get if _known_type(node) == dtypes.FLOAT else node.attr
        return build.clip(x, given("min"), given("max"))
    low, high = node.input(1), node.input(2)
    if x.dtype == dtypes.FLOAT16:
        end = np.finfo(np.float16).max
        low, high = low or build.const(-end), high or build.const(end)
    if x.dtype != dtypes.DOUBLE and all(bound is None or bound.scalar is not None for bound in (low, high)):
        bounds = [bound.scalar for bound in (low, high) if bound is not None]
        # The upper bound wins where they cross, which the old operator does not allow.
        return build.clip(x, min(bounds) if low else None, bounds[-1] if high else None)
    if build.opset < 8:
        raise UnconvertibleError("its bounds are not float32 constants")
    x = x if low is None else build.op("Max", x, low)
    return x if high is None else build.op("Min", x, high)


@adapts("TopK")
def move_k(node: Node, build: Builder) -> Converted:
    order = {"sorted": None} if build.opset < 11 else {}  # A sorted result is also a valid unsorted one.
    if not crosses(node, build, 10):
        return rebuild(node, build, *node.inputs, **order)  # type: ignore[arg-type]
    if build.opset >= 10:
        return rebuild(node, build, node.inputs[0], [node.attr("k")], k=None)
    return rebuild(node, build, node.inputs[0], k=integers(node, "K", 1)[0], sorted=None)


@adapts("Dropout")
def move_dropout_ratio(node: Node, build: Builder) -> Converted:
    if not (crosses(node, build, 10) or crosses(node, build, 12)):
        return None
    if not is_inference_dropout(node):
        raise UnconvertibleError("that opset has no training mode")
    if node.used_output(1) is None:
        return node.inputs[0]
    # Runtimes fill the mask differently at these opsets.
    raise UnconvertibleError("its mask is read")


@adapts("DFT")
def move_dft_axis(node: Node, build: Builder) -> Converted:
    if not crosses(node, build, 20):
        return None
    x, length = node.inputs[0], node.input(1)
    if build.opset >= 20:
        return rebuild(node, build, x, length, build.const(node.attr("axis")), axis=None)
    return rebuild(node, build, x, length, axis=(integers(node, "axis", 2) or [-2])[0] % rank_of(x))


@adapts("Gemm")
def restate_gemm(node: Node, build: Builder) -> Converted:
    if node.version >= 29 and (rank := rank_of(node.inputs[0])) != 2:  # Older ones take only matrices.
        return gemm_as_matmul(node, rank, build)
    if build.opset >= 11 or node.input(2) is not None:
        return None
    return rebuild(node, build, *node.inputs[:2], build.const([0], _known_type(node)), beta=None)


@adapts("Shape")
def slice_shape(node: Node, build: Builder) -> Converted:
    if build.opset >= 15 or not node.attributes:
        return None
    return build.slice(build.op("Shape", node.inputs[0]), [node.attr("start")], [node.attr("end", END)], [0])


@adapts("Reshape")
def spell_out_allow_zero(node: Node, build: Builder) -> Converted:
    if build.opset >= 14 or not node.attr("allowzero"):
        return None
    x, target = node.inputs
    sizes, shape = known_elements(target) or (), node.output.shape
    if shape and -1 in sizes and not all(map(is_nonzero, sizes)):
        # Only with `allowzero` does onnxruntime work out a -1 that stands beside a 0.
        missing = shape[sizes.index(-1)]
        if isinstance(missing, int):
            target = build.op("Add", target, [missing + 1 if size == -1 else 0 for size in sizes])
    if copies_only_zeros(x, target):
        return rebuild(node, build, x, target, allowzero=None)
    return reshape_literally(build, x, target)


@adapts("Gather")
def count_indices_from_front(node: Node, build: Builder) -> Converted:
    x, indices = node.inputs
    if not crosses(node, build, 11) or build.opset >= 11 or indices.const is None:
        return None
    if indices.const.summary.min >= 0:
        return None
    size = size_of(x, node.attr("axis"))
    return rebuild(
        node, build, x, build.derive(lambda array: np.where(array < 0, array + size, array), indices)
    )


@adapts("QuantizeLinear", "DequantizeLinear")
def spell_out_quantization(node: Node, build: Builder) -> Converted:
    x, scale, zero = node.inputs[0], node.inputs[1], node.input(2)
    if build.opset > node.version:
        return None
    changes: dict[str, None] = {}
    if build.opset < 13:
        if scale.static_shape not in ((), (1,)):
            raise UnconvertibleError("that opset has one scale for the whole tensor")
        changes["axis"] = None
    quantizes, wanted = node.op == "QuantizeLinear", node.attr("output_dtype")
    if wanted and quantizes and build.opset < 21:
        if zero is None and scale.static_shape is None:
            raise UnconvertibleError("the shape of its scale is not known")
        zero = zero or build.const(np.zeros(scale.static_shape or ()), wanted)
        changes["output_dtype"] = None
    if not quantizes and wanted == scale.dtype:
        changes["output_dtype"] = None
    if quantizes and build.opset < 23 and node.attr("precision") == scale.dtype:
        changes["precision"] = None
    if quantizes and 19 <= build.opset < 23 and x.dtype != scale.dtype:
        raise UnconvertibleError("that opset wants the scale in the input's type")
    return rebuild(node, build, x, scale, zero, **changes)  # type: ignore[arg-type]
