"""Give dynamic dims of the inputs fixed sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import TensorShapeProto, ValueInfoProto

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir import Model, Tensor, Value
from onnxfold.ir.value_types import declares_wrong_shape
from onnxfold.passes.edit.pin import find_input


def editable(info: ValueInfoProto | None) -> ValueInfoProto:
    """Return a copy, since declarations are shared with the caller's proto."""
    copy = ValueInfoProto()
    if info is not None:
        copy.CopyFrom(info)
    return copy


def _is_fixed(dim: TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0


def fix_input_shapes(
    model: Model, shapes: Mapping[str, Sequence[int | str | None]], sizes: Mapping[str, int]
) -> None:
    graph = model.graph
    shaped = {find_input(model, name, "--input-shape"): dims for name, dims in shapes.items()}
    for value in graph.inputs:
        value.declared = editable(value.declared)
    dims = [
        dim for value in graph.inputs if value.declared for dim in value.declared.type.tensor_type.shape.dim
    ]
    names = list(dict.fromkeys(dim.dim_param for dim in dims if dim.dim_param))
    for name in sizes:
        if name not in names:
            known = f" They have: {', '.join(map(repr, names[:8]))}." if names else " Use --input-shape."
            raise OptionError(
                f"--dim: no input has a dim named {name!r}.{did_you_mean(name, names) or known}"
            )
    for dim in dims:
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
    for value, wanted in shaped.items():
        _fix_input(value, wanted)
    for value in graph.inputs:
        _check_default(value)


def _fix_input(value: Value, wanted: Sequence[int | str | None]) -> None:
    assert value.declared is not None
    tensor = value.declared.type.tensor_type
    if not tensor.HasField("shape"):
        tensor.shape.SetInParent()
        tensor.shape.dim.extend(TensorShapeProto.Dimension() for _ in wanted)
    if len(tensor.shape.dim) != len(wanted):
        raise OptionError(
            f"--input-shape: {value.name!r} has {len(tensor.shape.dim)} dims, not {len(wanted)}."
        )
    for axis, (dim, size) in enumerate(zip(tensor.shape.dim, wanted, strict=True)):
        if _is_fixed(dim) and size not in (None, dim.dim_value):
            raise OptionError(f"--input-shape and --dim give axis {axis} of {value.name!r} two sizes.")
        if isinstance(size, int):
            dim.dim_value = size
        elif size is not None:
            dim.dim_param = size


def _check_default(value: Value) -> None:
    if isinstance(value.stored, Tensor) and value.declared is not None:
        pairs = zip(value.declared.type.tensor_type.shape.dim, value.stored.shape, strict=False)
        if any(_is_fixed(dim) and dim.dim_value != size for dim, size in pairs):
            raise OptionError(f"the input {value.name!r} has a default of shape {list(value.stored.shape)}.")


def declare_known_output_dims(model: Model) -> None:
    """Write into the outputs' declarations the sizes that now follow from the inputs."""
    graph = model.graph
    for index, value in enumerate(graph.outputs):
        info = graph.output_infos[index] = editable(graph.output_infos[index])
        if value.shape is None or not info.type.HasField("tensor_type"):
            continue
        shape = info.type.tensor_type.shape
        shape.SetInParent()
        if len(shape.dim) != len(value.shape):
            del shape.dim[:]
            shape.dim.extend(TensorShapeProto.Dimension() for _ in value.shape)
        for dim, size in zip(shape.dim, value.shape, strict=True):
            if isinstance(size, int):
                dim.dim_value = size


def forget_wrong_body_shapes(model: Model) -> None:
    """Exporters declare the sizes that they traced. Runtimes object once other sizes are fixed."""

    def corrected(info: ValueInfoProto, value: Value) -> ValueInfoProto:
        if declares_wrong_shape(info, value):
            info = editable(info)
            info.type.tensor_type.ClearField("shape")
        return info

    for body in model.graph.graphs():
        if body.owner is not None:
            body.output_infos[:] = map(corrected, body.output_infos, body.outputs)
            for value in body.inputs:
                value.declared = value.declared and corrected(value.declared, value)
