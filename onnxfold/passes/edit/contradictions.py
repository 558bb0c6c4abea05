"""Refuse shapes and pins on which a node must fail."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx.shape_inference import InferenceError

from onnxfold.errors import OptionError
from onnxfold.infer import known_elements
from onnxfold.infer.disputed import is_plain_signal
from onnxfold.infer.onnx_inference import shapes_by_onnx
from onnxfold.ir import Model, Node, Shape, Value


def refuse_contradictions(model: Model) -> None:
    """Raise if a node of the main graph must fail on the shapes that it now gets."""
    for node in model.graph:
        given = [value for value in node.inputs if value.name]
        if given and node.outputs and all(v.shape is not None for v in given) and (reason := _reason(node)):
            shapes = " and ".join(map(_spelt_shape, given[:3]))
            raise OptionError(
                f"the model cannot take these shapes: {node.op} {node.label!r} would get {shapes}, {reason}."
            )


def _spelt_shape(value: Value) -> str:
    return f"[{', '.join(str(size) if isinstance(size, int) else '?' for size in value.shape or ())}]"


def _reason(node: Node) -> str | None:
    if is_plain_signal(node):
        return None
    try:
        result = shapes_by_onnx(node).get(node.output, ())
    except InferenceError as error:
        return f"which fails ({str(error).rpartition('] ')[2].strip().rstrip('.')})"
    if node.op in ("MaxPool", "AveragePool") and min(result[2:], default=1) < 1:
        return "and its window does not fit"
    return _CHECKS[node.op](node, node.inputs[0].shape or ()) if node.op in _CHECKS else None


def _differ(first: object, second: object) -> bool:
    return isinstance(first, int) and isinstance(second, int) and first != second


def _reshape(node: Node, _: Shape) -> str | None:
    shape, elements = node.inputs[0].static_shape, known_elements(node.inputs[1])
    target = [size for size in elements or () if isinstance(size, int)]
    if shape is None or elements is None or len(target) < len(elements):
        return None
    copied = () if node.attr("allowzero") else shape
    sizes = [copied[axis] if size == 0 and axis < len(copied) else size for axis, size in enumerate(target)]
    have, want = math.prod(shape), math.prod(size for size in sizes if size != -1)
    fits = not want or have % want == 0 if -1 in sizes else have == want
    return None if fits else f"and cannot make {sizes} of {have} elements"


def _conv(node: Node, shape: Shape) -> str | None:
    filters = node.inputs[1].static_shape
    if filters is None or not len(filters) == len(shape) > 2:
        return None
    if _differ(shape[1], filters[1] * node.attr("group")):
        return "whose channels do not match"
    count = len(shape) - 2
    pads, dilations = node.attr("pads") or [0] * 2 * count, node.attr("dilations") or [1] * count
    if node.attr("auto_pad").startswith("SAME") or (len(pads), len(dilations)) != (2 * count, count):
        return None
    for axis, size in enumerate(shape[2:]):
        window = (filters[2 + axis] - 1) * dilations[axis] + 1
        if isinstance(size, int) and size + pads[axis] + pads[count + axis] < window:
            return "and its window does not fit"
    return None


def _gemm(node: Node, shape: Shape) -> str | None:
    other = node.inputs[1].shape or ()
    if len(shape) == len(other) == 2 and _differ(shape[not node.attr("transA")], other[node.attr("transB")]):
        return "whose inner sizes do not match"
    return None


def _gather(node: Node, shape: Shape) -> str | None:
    size, indices = shape[node.attr("axis")] if shape else None, node.inputs[1].const
    if not isinstance(size, int) or indices is None or not indices.size or 0 in shape:
        return None
    outside = [index for index in indices.summary if not -size <= index < size]
    return f"and the index {outside[-1]} lies outside an axis of {size}" if outside else None


def _space_to_depth(node: Node, shape: Shape) -> str | None:
    block = node.attr("blocksize")
    if any(isinstance(size, int) and size % block for size in shape[2:]):
        return f"which blocks of {block} do not divide"
    return None


# What ONNX's inference lets pass, in some opset or with some dim left open.
_CHECKS: dict[str, Callable[[Node, Shape], str | None]] = {
    "Conv": _conv,
    "Gather": _gather,
    "Gemm": _gemm,
    "Reshape": _reshape,
    "SpaceToDepth": _space_to_depth,
}
