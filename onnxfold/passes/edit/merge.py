"""Join two models into one, in which outputs of the first feed inputs of the second."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count

from onnx import ModelProto, TensorShapeProto, ValueInfoProto

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir import Dim, Graph, Model, Node, Value, dtypes
from onnxfold.ir.to_proto import copy_fields
from onnxfold.passes.edit.fix_shapes import editable
from onnxfold.passes.edit.merge_versions import align_versions
from onnxfold.passes.edit.port_axes import Tip
from onnxfold.rewrite import Context, Plan
from onnxfold.rewrite.names import separate_node_names
from onnxfold.tuples import NamedTuple

Connection = tuple[str, str]  # A name in the first model, and an input of the second.


class Merged(NamedTuple):
    model: Model
    names: tuple[dict[str, str], dict[str, str]]  # For each part, the new names of its main graph's values.
    links: dict[str, str]  # The second part's connected inputs, and the values that they now are.
    warnings: list[str]


def merge(first: Model, second: Model, connections: Sequence[Connection]) -> Merged:
    """Both models are used up."""
    sources = [{value.name for value in model.graph.values()} for model in (first, second)]
    align_versions(first, second)
    for model in (first, second):
        Context(model, Plan([])).reset_facts()
    links = _links(first.graph, second.graph, connections or _plain_connections(first.graph, second.graph))
    for fed, tip in links.items():
        _check_fit(tip, _input_tip(fed))
    _align_dims(first.graph, second.graph, links)
    connected = {tip.value for tip in links.values() if not tip.is_input}
    kept = [
        [tip for tip in _tips(first.graph) if tip.is_input or tip.value not in connected],
        [tip for tip in _tips(second.graph) if not (tip.is_input and tip.value in links)],
    ]
    fed_names = {fed: fed.name for fed in links}
    names = _separate_names(
        (first.graph, second.graph), [{t.info.name for t in tips} for tips in kept], sources
    )
    warnings = [
        f"Both models have {tip.info.name!r}, so the second one's {'input' if tip.is_input else 'output'} is "
        f"named {names[1][tip.info.name]!r}."
        + f" --connect {tip.info.name}={tip.info.name} shares it."
        * (tip.is_input and tip.info.name in sources[0])
        for tip in kept[1]
        if tip.info.name in names[1]
    ]
    _join(first, second, links, [*kept[0], *kept[1]])
    fed_by = {fed_names[fed]: tip.value.name for fed, tip in links.items()}
    return Merged(first, (names[0], names[1]), fed_by, warnings)


def _input_tip(value: Value) -> Tip:
    return Tip(value, value.declared or ValueInfoProto(name=value.name), True)


def _tips(graph: Graph) -> list[Tip]:
    outputs = (Tip(value, info, False) for value, info in zip(graph.outputs, graph.output_infos, strict=True))
    return [*map(_input_tip, graph.inputs), *outputs]


def _plain_connections(first: Graph, second: Graph) -> list[Connection]:
    outputs = [info.name for info in first.output_infos]
    inputs = [value.name for value in second.inputs if value.stored is None]
    if len(outputs) == len(inputs) == 1:
        return [(outputs[0], inputs[0])]
    if not (shared := [(name, name) for name in inputs if name in outputs]):
        raise OptionError(
            f"--connect OUTPUT=INPUT is needed, as the first model gives {_listed(outputs)} "
            f"and the second takes {_listed(inputs)}."
        )
    return shared


def _links(first: Graph, second: Graph, connections: Iterable[Connection]) -> dict[Value, Tip]:
    givers = {tip.info.name: tip for tip in _tips(first)}
    takers = {value.name: value for value in second.inputs}
    links: dict[Value, Tip] = {}
    for giver, taker in connections:
        for name, known, what in (
            (giver, givers, "first model has no output or input"),
            (taker, takers, "second model has no input"),
        ):
            if name not in known:
                hint = did_you_mean(name, known) or f" It has: {_listed(known)}."
                raise OptionError(f"--connect: the {what} {name!r}.{hint}")
        if links.setdefault(takers[taker], givers[giver]) != givers[giver]:
            raise OptionError(f"--connect: the input {taker!r} is fed twice.")
    return links


def _check_fit(giver: Tip, taker: Tip) -> None:
    kinds = [tip.info.type.WhichOneof("value") for tip in (giver, taker)]
    is_other_type = len({*kinds} - {None}) > 1 or len({giver.dtype, taker.dtype} - {dtypes.UNKNOWN}) > 1
    gives, takes = giver.dims, taker.dims
    is_other_shape = (
        gives is not None
        and takes is not None
        and (
            len(gives) != len(takes)
            or any(type(a) is type(b) is int and a != b for a, b in zip(gives, takes, strict=True))
        )
    )
    if is_other_type or is_other_shape:
        flags = "--output-type" if is_other_type else "--output-layout or --input-shape"
        raise OptionError(
            f"--connect: {giver.info.name!r} is {_described(giver)}, and {taker.info.name!r} takes "
            f"{_described(taker)}. `onnxfold optimize` with {flags} can change one of them first."
        )


def _described(tip: Tip) -> str:
    if (kind := tip.info.type.WhichOneof("value") or "tensor_type") != "tensor_type":
        return f"a {kind.removesuffix('_type')}"
    sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in tip.dims or ())
    return dtypes.name(tip.dtype) + f"[{sizes}]" * (tip.dims is not None)


def _dims(info: ValueInfoProto | None) -> Sequence[TensorShapeProto.Dimension]:
    return () if info is None else info.type.tensor_type.shape.dim


def _align_dims(first: Graph, second: Graph, links: Mapping[Value, Tip]) -> None:
    """Make one dim name mean one size, and fix the dims that the second model takes only at one size."""
    for graph in (first, second):
        graph.output_infos[:] = map(editable, graph.output_infos)
        for value in graph.inputs:
            value.declared = editable(value.declared)
    bound: dict[str, str] = {}
    fixed: dict[Dim, int] = {}
    for fed, tip in links.items():
        for dim, name in zip(_dims(fed.declared), _dims(tip.info), strict=False):
            bound |= {dim.dim_param: name.dim_param} if dim.dim_param and name.dim_param else {}
        pairs = zip(tip.value.shape or (), fed.shape or (), strict=False)
        fixed |= {size: wanted for size, wanted in pairs if isinstance(wanted, int) and size != wanted}
    for tip in _tips(first):
        for dim, size in zip(_dims(tip.info), tip.value.shape or (), strict=False):
            if size in fixed:
                dim.dim_value = fixed[size]
    taken = {dim.dim_param for tip in _tips(first) for dim in _dims(tip.info)}
    dims = [dim for tip in _tips(second) for dim in _dims(tip.info) if dim.dim_param]
    new = {name: _unused(name, taken | {d.dim_param for d in dims}) for name in taken} | bound
    for dim in dims:
        dim.dim_param = new.get(dim.dim_param, dim.dim_param)


def _separate_names(
    graphs: Sequence[Graph], interfaces: Sequence[set[str]], sources: Sequence[set[str]]
) -> list[dict[str, str]]:
    """Inputs and outputs keep their names before inner values do, and the first model goes first."""
    values = [_free_to_rename(graph) for graph in graphs]
    own = [{value.name for value in each} | source for each, source in zip(values, sources, strict=True)]
    losers = [(own[0] & interfaces[1]) - interfaces[0], (own[0] & own[1]) - (interfaces[1] - interfaces[0])]
    taken, renames = own[0] | own[1], []
    for each, lost in zip(values, losers, strict=True):
        names = {}
        for name in sorted(lost):
            names[name] = _unused(name, taken)
            taken.add(names[name])
        for value in each:
            value.name = names.get(value.name, value.name)
        renames.append(names)
    return renames


def _free_to_rename(graph: Graph) -> list[Value]:
    """An operator outside the standard may know its body's inputs and outputs by name."""
    fixed = {v for body in graph.graphs() if body.is_foreign for v in (*body.inputs, *body.outputs)}
    return [value for inner in graph.graphs() for value in inner.values() if value not in fixed]


def _unused(name: str, taken: Collection[str]) -> str:
    return next(new for number in count(2) if (new := f"{name}_{number}") not in taken)


def _join(first: Model, second: Model, links: Mapping[Value, Tip], interface: Sequence[Tip]) -> None:
    graph, other = first.graph, second.graph
    other.sink.detach()
    for value in list(other.values()):
        value.graph = graph
    for fed, tip in links.items():
        other.initializers.pop(fed, None)
        for reader, index in list(fed.uses):
            reader.set_input(index, tip.value)
        if fed in other.returned:
            graph.append(copy := Node(first.operator("Identity"), graph, [tip.value]))
            copy.outputs, copy.output, fed.producer, fed.stored = [fed], fed, copy, None
    for node in list(other):
        node.graph = graph
        graph.append(node)
    graph.initializers |= other.initializers
    graph.inputs = [tip.value for tip in interface if tip.is_input]
    outputs = [tip for tip in interface if not tip.is_input]
    graph.set_outputs([tip.value for tip in outputs], [tip.info for tip in outputs])
    separate_node_names(graph)
    first.proto = _metadata(first.proto, second.proto)
    first.weight_files += second.weight_files
    first.stamps = second.stamps | first.stamps
    Context(first, Plan([])).reset_facts()


def _metadata(first: ModelProto, second: ModelProto) -> ModelProto:
    both = ModelProto()
    copy_fields(first, both, without=("graph", "functions"))
    keys = {entry.key for entry in first.metadata_props}
    both.metadata_props.extend(entry for entry in second.metadata_props if entry.key not in keys)
    return both


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:8]))
