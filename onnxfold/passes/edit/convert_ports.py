"""Put plain nodes between the caller and the source's inputs and outputs. Other passes then fold them."""

from __future__ import annotations

import numpy as np
from onnx import TensorShapeProto, ValueInfoProto

from onnxfold.ir import Value, dtypes
from onnxfold.passes.edit.dims.editor import Editor
from onnxfold.passes.edit.fix_shapes import editable
from onnxfold.rewrite import Builder, Context
from onnxfold.rewrite.builder import END
from onnxfold.settings.ports import OTHER_LAYOUT, Port, Ports, reordering


def convert_ports(context: Context, ports: Ports) -> None:
    graph, editor = context.model.graph, Editor(context, "the interface")
    done: dict[str, Value] = {}  # An input that is also an output is done as both.
    for index, value in enumerate(graph.inputs):
        if (port := ports.inputs.get(value.name)) is not None:
            graph.inputs[index] = done[port.name] = _input(editor, value, port)
    for index, (value, info) in enumerate(zip(list(graph.outputs), list(graph.output_infos), strict=True)):
        if (port := ports.outputs.get(info.name)) is not None:
            done[port.name] = done.get(port.name) or _output(editor, value, port)
            graph.sink.set_input(index, done[port.name])
            graph.output_infos[index] = _declaration(info, port)
    context.names.separate(graph)


def _input(editor: Editor, value: Value, port: Port) -> Value:
    given, declared = value, _declaration(value.declared, port)
    if port.is_converted:
        given = Value(port.new_name, value.graph)
        given.dtype = _dtype(port.new_dtype)
        given.shape = None if value.shape is None else port.for_caller(value.shape)
        with editor.before(value.graph.sink.next) as build:
            editor.take_over(value, _from_caller(build, given, port))
    given.name, given.declared = port.new_name, declared
    return given


def _from_caller(build: Builder, x: Value, port: Port) -> Value:
    """Data is moved while its elements are small."""
    build.freeze(False)
    if port.layout:
        x = build.transpose(x, reordering(port.layout, OTHER_LAYOUT[port.layout]))
    if port.channels:
        x = build.op("Gather", x, port.channels, axis=port.channel_axis)
    for op, numbers, stem in (("Sub", port.mean, "mean"), ("Div", port.std, "std")):
        if numbers:
            x = build.cast(x, _dtype(port.working_dtype))
            shape = [-1, *[1] * ((x.rank or 0) - port.channel_axis - 1)] if len(numbers) > 1 else []
            x = build.op(op, x, build.const(np.reshape(numbers, shape), x.dtype, stem))
    return _cast(build, x, _dtype(port.dtype))


def _output(editor: Editor, value: Value, port: Port) -> Value:
    y = value
    if port.is_converted:
        value.name = editor.context.names.fresh(port.name)
        with editor.before(value.graph.sink) as build:
            if port.token_axis is not None:
                y = build.slice(y, [-1], [END], [port.token_axis])
            if port.dtype != port.new_dtype:
                y.dtype = _dtype(port.dtype)  # Behind an unknown operator it is only declared.
                y = _cast(build, y, _dtype(port.new_dtype))
            y = build.transpose(y, port.for_caller(range(len(port.layout))))
    y.name = port.new_name
    return y


def _cast(build: Builder, x: Value, dtype: int) -> Value:
    """Floats saturate, since a Cast is undefined beyond the range of an integer type."""
    if x.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS:
        x = build.cast(x, dtypes.DOUBLE if x.dtype == dtypes.DOUBLE else dtypes.FLOAT)
        limits, kind = np.iinfo(dtypes.to_numpy(dtype)), dtypes.to_numpy(x.dtype).type
        high = kind(limits.max)
        x = build.clip(x, limits.min, high if int(high) == limits.max else np.nextafter(high, kind(0)))
    return build.cast(x, dtype)


def _dtype(name: str) -> int:
    return dtypes.from_numpy(np.dtype(name))


def _declaration(old: ValueInfoProto | None, port: Port) -> ValueInfoProto:
    info = editable(old)
    info.name = port.new_name
    if not (port.is_converted and info.HasField("type")):
        return info
    tensor = info.type.tensor_type
    if port.dtype != port.new_dtype:
        tensor.elem_type = _dtype(port.new_dtype)
    dims = tensor.shape.dim
    if port.token_axis is not None and port.token_axis < len(dims):
        dims[port.token_axis].dim_value = 1
    if port.channel_count:
        dims[port.channel_axis].dim_value = port.channel_count
    for dim, moved in zip(dims, port.for_caller(TensorShapeProto(dim=dims).dim), strict=True):
        dim.CopyFrom(moved)
    return info
