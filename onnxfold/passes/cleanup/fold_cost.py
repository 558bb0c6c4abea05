"""What folding a node would cost, known from shapes before anything is computed."""

from __future__ import annotations

import math
from contextlib import suppress

from onnx.shape_inference import InferenceError

from onnxfold.infer.onnx_inference import shapes_by_onnx
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.traits import DATA_SIZED, FLOAT_PRODUCTS, INTEGER_PRODUCTS

_MAX_TRIPS = 1024
_STRING_OVERHEAD = 2
# An integer tensor this short is a table of indices or flags, not a layer's weights.
_MAX_PLAIN_INTEGERS = 256


def is_quantization(node: Node) -> bool:
    """Tell whether folding would turn quantized weights into floats, or break up a Q/DQ pair."""
    if node.op == "QuantizeLinear":
        return any(reader.op == "DequantizeLinear" for reader, _ in node.output.uses)
    if node.op == "Cast" and node.output.dtype in dtypes.FLOATS:
        x = node.inputs[0]
        return x.dtype != dtypes.BOOL and dtypes.bits(x.dtype) <= 8 and _elements(x) > _MAX_PLAIN_INTEGERS
    return node.op.startswith("Dequantize")


def is_bounded(node: Node) -> bool:
    """Tell whether the memory and the time that the node needs have a known bound."""
    if node.subgraphs:
        return _is_small_loop(node)
    if all(_shape(value) is not None and value.dtype for value in node.outputs if value.name):
        return True
    return node.op in DATA_SIZED and sum(map(bytes_of, node.inputs)) <= 4 * SMALL_BYTES


def output_bytes(node: Node) -> int:
    """Return the bytes of the outputs whose size is known. Those not read must be computed all the same."""
    used = sum(bytes_of(value) for value in node.outputs if value.uses)
    inputs = sum(map(bytes_of, node.inputs))
    return used + sum(
        size for v in node.outputs if not v.uses and (size := bytes_of(v)) > 8 * inputs + SMALL_BYTES
    )


def work_of(node: Node) -> int:
    """Estimate the elementary operations."""
    sizes = [_elements(value) for value in node.inputs]
    result = sum(map(_elements, node.outputs))
    if node.subgraphs:
        return _trips(node) * sum(work_of(inner) for body in node.subgraphs for inner in body)
    if node.op in FLOAT_PRODUCTS or node.op in INTEGER_PRODUCTS:
        # Exact for a matrix product; a window multiplies it by the root of its size.
        return math.isqrt(math.prod(size for size in sizes[:2] if size) * result) + sum(sizes)
    return sum(sizes) + result * math.prod(node.attr("kernel_shape", ()))


def _is_small_loop(node: Node) -> bool:
    inner = [other for body in node.subgraphs for other in body]
    values = [value for other in inner for value in other.outputs if value.name]
    return (
        0 <= _trips(node) <= _MAX_TRIPS
        and not any(other.subgraphs for other in inner)
        and all(value.static_shape is not None and bytes_of(value) <= SMALL_BYTES for value in values)
    )


def _trips(node: Node) -> int:
    """Return a bound on how often the body runs; -1 if there is none."""
    if node.op == "Loop":
        count = node.inputs[0].scalar
        return -1 if count is None else int(count)
    if node.op == "Scan":
        return max((dim for value in node.inputs for dim in value.static_shape or ()), default=0)
    return -1


def _shape(value: Value) -> tuple[int, ...] | None:
    """Return the proved shape, or else ONNX's estimate, which is good enough for a cost."""
    shape = value.static_shape
    if shape is None and value.producer is not None:
        with suppress(InferenceError):
            return shapes_by_onnx(value.producer).get(value)
    return shape


def _elements(value: Value) -> int:
    shape = _shape(value)
    return 0 if shape is None else math.prod(shape)


def bytes_of(value: Value) -> int:
    if value.dtype != dtypes.STRING:
        return dtypes.byte_count(value.dtype, _elements(value)) if dtypes.is_known(value.dtype) else 0
    if (texts := value.array) is not None:
        return sum(len(text) + _STRING_OVERHEAD for text in texts.flat)
    sources = [source.array for source in value.producer.inputs] if value.producer else []
    lengths = [
        len(text) for texts in sources if texts is not None and texts.dtype == object for text in texts.flat
    ]
    return _elements(value) * (max(lengths, default=0) + _STRING_OVERHEAD)
