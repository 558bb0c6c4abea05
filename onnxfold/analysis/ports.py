"""A model's header and interface, as plain data."""

from __future__ import annotations

from typing import Any

from onnx import TypeProto

from onnxfold.ir import Model, dtypes
from onnxfold.passes.edit.fix_shapes import editable


def _text(value: str | bytes) -> str:
    """Protobuf hands over free text that is not UTF-8 as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def header(model: Model) -> dict[str, Any]:
    proto = model.proto
    return {
        "ir_version": model.ir_version,
        "opsets": {domain or "ai.onnx": version for domain, version in model.opsets.items()},
        "producer": f"{_text(proto.producer_name)} {_text(proto.producer_version)}".strip(),
        "metadata": {_text(entry.key): _text(entry.value) for entry in proto.metadata_props},
        "functions": len(model.functions),
    }


def interface(model: Model) -> dict[str, Any]:
    graph = model.graph
    fed = [value for value in graph.inputs if value.stored is None]
    return {
        "inputs": [port(value.name, editable(value.declared).type) for value in fed],
        "inputs_with_defaults": [v.name for v in graph.inputs if v.stored is not None and v.const is None],
        "outputs": [port(info.name, info.type) for info in graph.output_infos],
    }


def port(name: str, declared: TypeProto) -> dict[str, Any]:
    tensor = declared.sparse_tensor_type if declared.HasField("sparse_tensor_type") else declared.tensor_type
    dims = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    ]
    return {"name": name, "type": type_name(declared), "shape": dims if tensor.HasField("shape") else None}


def type_name(declared: TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "tensor_type":
            return dtypes.name(declared.tensor_type.elem_type)
        case "sparse_tensor_type":
            return f"sparse({dtypes.name(declared.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"sequence({type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(declared.optional_type.elem_type)})"
        case "map_type":
            return (
                f"map({dtypes.name(declared.map_type.key_type)}, {type_name(declared.map_type.value_type)})"
            )
    return "unknown"
