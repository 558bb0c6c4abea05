"""Element types from the schemas, and onnx's own inference for what we have no function for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache

from onnx import TensorProto, TypeProto
from onnx.shape_inference import InferenceError

from onnxfold.infer.onnx_inference import types_by_onnx
from onnxfold.infer.registry import Partial
from onnxfold.infer.shapes_vendor import TYPE_SOURCES
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.operators import Operator

# onnx guesses in places, and differs from runtimes in others. Its shapes are taken only for these.
_TRUSTED = frozenset({
    "BlackmanWindow", "CenterCropPad", "Col2Im", "Constant", "DeformConv", "HammingWindow", "HannWindow",
    "MaxRoiPool", "MelWeightMatrix", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss",
})  # fmt: skip
_BY_NAME = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}
_OPERAND_SIZE = 64


@cache
def _type_sources(op: Operator) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Return, for each formal output, its one possible type or 0, and the inputs that share its type."""
    if op.schema is None:
        return tuple((0, () if index is None else (index,)) for index in TYPE_SOURCES.get(op.key, ()))
    inputs, sources = op.schema.inputs, []
    for output in op.schema.outputs:
        fixed = _BY_NAME.get(next(iter(output.types)), 0) if len(output.types) == 1 else 0
        same_typed = [index for index, formal in enumerate(inputs) if formal.type_str == output.type_str]
        sources.append((fixed, tuple(same_typed) if output.is_homogeneous else ()))
    return tuple(sources)


def assign_types(node: Node) -> bool:
    """Give outputs the types that the schema implies; tell whether every output has one now."""
    sources, inputs, complete = _type_sources(node.operator), node.inputs, True
    for index, value in enumerate(node.outputs):
        if value.dtype or value.container is not None or not value.name:
            continue
        if node.op == "Cast":
            wanted = node.attr("to")
            value.dtype = wanted if isinstance(wanted, int) and 0 < wanted < 2**31 else 0  # Else malformed.
        elif node.op == "ConstantOfShape":
            value.dtype = getattr(node.attr("value"), "dtype", dtypes.FLOAT)
        elif index < len(sources) or node.op == "Split":
            value.dtype, same_typed = sources[min(index, len(sources) - 1)]
            for source in same_typed:
                if source < len(inputs) and not value.dtype:
                    value.dtype = inputs[source].dtype
        if not value.dtype and node.operator.schema is None and value.declared is not None:
            # Unlike a declared shape, a declared type is enforced when a model is loaded.
            value.dtype = value.declared.type.tensor_type.elem_type
        complete = complete and bool(value.dtype)
    return complete


def needs_onnx_shapes(node: Node) -> bool:
    return node.op in _TRUSTED


def ask_onnx(node: Node, opsets: Mapping[str, int]) -> Iterator[tuple[Value, Partial]]:
    """Type the outputs by onnx's inference, and yield those shapes of it that can be trusted."""
    is_trusted = needs_onnx_shapes(node)
    try:
        found = types_by_onnx(node, opsets, _OPERAND_SIZE if is_trusted else 0)
    except (InferenceError, ValueError, RuntimeError, IndexError):
        return
    for value, proto in found.items():
        shape = adopt_type(value, proto)
        if is_trusted:
            yield value, shape


def adopt_type(value: Value, proto: TypeProto) -> Partial:
    """Take the element or container type from a proto, and return the shape that it claims."""
    if not proto.HasField("tensor_type"):
        if value.container is None and not value.dtype and proto.WhichOneof("value"):
            value.container = _without_shapes(proto)
        return None
    tensor = proto.tensor_type
    value.dtype = value.dtype or tensor.elem_type
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    ]


def _without_shapes(proto: TypeProto) -> TypeProto:
    """No runtime checks the shapes of what a container holds."""
    inner = bare = TypeProto()
    bare.CopyFrom(proto)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        inner = inner.map_type.value_type if kind == "map_type" else getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bare
