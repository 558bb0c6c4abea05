"""Keep only the part of a graph between chosen values."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ValueInfoProto

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir import Dim, Graph, Model, Value
from onnxfold.ir.value_types import inferred_type
from onnxfold.passes.edit.fix_shapes import editable
from onnxfold.rewrite.removal import sweep
from onnxfold.settings.globs import has_wildcards, matching_names

Names = tuple[str, ...]


def expand_globs(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[Names, Names]:
    """Return the `inputs` and `outputs` of a cut, with names in place of globs."""
    values = {value.name: value for value in (*graph.inputs, *graph.outputs, *graph.values())}
    ends = _expanded(graph, values, outputs, "--outputs")
    starts = _expanded(graph, values, inputs, "--inputs")
    # Of a chain of matches, only the last is read, and the others would be inputs for nothing.
    pending = [values[name] for name in ends if name in values] if ends else list(graph.outputs)
    read = set(pending)
    for value in pending:
        if value.producer is not None and value.name not in starts:
            fresh = [v for v in (*value.producer.inputs, *value.producer.captures()) if v not in read]
            read.update(fresh)
            pending += fresh
    needed = tuple(name for name in starts if name in inputs or values[name] in read)
    if inputs and not needed:
        raise OptionError(f"--inputs: the outputs depend on nothing that {inputs[0]!r} matches.")
    return needed, tuple(ends)


def _expanded(graph: Graph, values: dict[str, Value], globs: Sequence[str], flag: str) -> dict[str, None]:
    """Globs pass over constants, and for outputs over the model's inputs."""
    computed = [
        name
        for name, value in values.items()
        if (value.const is None and value.stored is None and (value.producer or flag == "--inputs"))
        or (value.is_output and flag == "--outputs")
    ]
    names: dict[str, None] = {}
    for glob in globs:
        found = [glob] if glob in values or not has_wildcards(glob) else matching_names(glob, computed)
        if not found:
            if any(glob == node.name or glob in (v.name for v in node.outputs) for node in graph.all_nodes()):
                _find(graph, values, glob, flag)  # It says what else that name is.
            raise OptionError(
                f"{flag}: no value of the main graph matches {glob!r}. See `onnxfold inspect --nodes`."
            )
        names |= dict.fromkeys(found)
    return names


def cut_at_names(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    values = {value.name: value for value in model.graph.values()}
    cut_graph(
        model,
        [_find(model.graph, values, name, "--inputs") for name in dict.fromkeys(inputs)],
        [_find(model.graph, values, name, "--outputs") for name in dict.fromkeys(outputs)],
    )


def _find(graph: Graph, values: dict[str, Value], name: str, flag: str) -> Value:
    if name in values:
        return values[name]
    if any(value.name == name for body in graph.graphs() for value in body.values()):
        raise OptionError(f"{flag}: {name!r} lies inside an If, Loop or Scan, where a graph cannot be cut.")
    node = next((node for node in graph if node.name == name), None)
    hint = f" That is a node; its output is {node.output.name!r}." if node else did_you_mean(name, values)
    raise OptionError(f"{flag}: the model has no value {name!r}.{hint}")


def cut_graph(model: Model, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """Make these the first inputs, and the outputs. The source's inputs stay if they are still read."""
    graph = model.graph
    if outputs:
        infos = dict(zip(graph.outputs, graph.output_infos, strict=True))
        graph.set_outputs(
            outputs, [infos.get(value) or _declaration(value, "--outputs") for value in outputs]
        )
    others = [value for value in graph.inputs if value not in inputs]
    named = [value if value in graph.inputs else _detach(graph, value) for value in inputs]
    graph.inputs = named + others
    sweep(graph)
    for value in others:
        if not value.uses:
            graph.initializers.pop(value, None)
    graph.inputs = named + [value for value in others if value.uses]


def _detach(graph: Graph, value: Value) -> Value:
    """Return an input that takes over the value's name and readers."""
    fed = Value(value.name, graph)
    fed.declared = _declaration(value, "--inputs")
    fed.dtype, fed.shape, fed.container = value.dtype, value.shape, value.container
    for reader, index in list(value.uses):
        reader.set_input(index, fed)
    return fed


def _declaration(value: Value, flag: str) -> ValueInfoProto:
    """Declare what is proved; the source's own claim serves only where too little is."""
    proto = inferred_type(value)
    claimed = value.declared is not None and value.declared.HasField("type")
    if proto is not None and (value.shape is not None or value.container is not None or not claimed):
        info = ValueInfoProto(name=value.name, type=proto)
        for dim, size in zip(info.type.tensor_type.shape.dim, value.shape or (), strict=False):
            if not isinstance(size, int) and (name := _dim_name(value.graph, size)):
                dim.dim_param = name
        return info
    if not claimed:
        raise OptionError(
            f"{flag}: the type of {value.name!r} is unknown, as an unknown operator comes before it."
        )
    return editable(value.declared)


def _dim_name(graph: Graph, size: Dim) -> str:
    """Return the name of an input's dim that provably has this size; "" if there is none."""
    for given in graph.inputs:
        dims = given.declared.type.tensor_type.shape.dim if given.declared else ()
        for dim, known in zip(dims, given.shape or (), strict=False):
            if dim.dim_param and known == size:
                return str(dim.dim_param)
    return ""
