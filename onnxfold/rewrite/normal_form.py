"""Bring a model into the form that rules rely on, and back into one that ONNX accepts.

While passes run, value names are unique across graphs, every constant is an initializer of the
main graph, and an output may be any value.
"""

from __future__ import annotations

from onnx import GraphProto

from onnxfold.infer.onnx_inference import SourceView
from onnxfold.ir import Graph, Node, Tensor, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.rewrite.context import Context
from onnxfold.rewrite.loadable import keep_loadable
from onnxfold.rewrite.names import separate_node_names
from onnxfold.rewrite.packed_products import note_float_weights
from onnxfold.rewrite.removal import drop_if_unused, sweep
from onnxfold.rewrite.separators import separate_misfused


class _ClosedBodies(list[GraphProto]):
    """The sources of the foreign bodies that read no outer value. Their operator may offer them none."""

    outlives_facts = True


def enter(context: Context) -> None:
    main, plan = context.model.graph, context.plan
    context.model.rewritten = True
    context.names.separate(main)
    if context.model.ir_version < 4:
        main.inputs = [value for value in main.inputs if value.const is None]
    for graph in main.graphs():
        if graph.is_foreign and graph.proto is not None and not _captures(graph):
            context.state(_ClosedBodies).append(graph.proto)
    for graph in main.graphs():
        if graph is not main:
            for value in [value for value in graph.initializers if value.const is not None]:
                main.add_initializer(value)
        for node in graph:
            context.source_names[node.origin] = node.name
            if node.op == "Constant" and node.outputs and node.output.const is not None:
                graph.remove(node)
                main.add_initializer(node.output)
            elif (
                node.name in plan.keep_nodes
                or node.operator.name in plan.keep_operators
                or _is_malformed(node)
            ):
                node.frozen = True
                context.kept.add(node)
    for name in sorted(plan.keep_nodes.difference(node.name for node in context.kept)):
        context.warn(f"--keep-nodes: no node that a rule could change is named {name!r}.")
    context.log.dead_nodes += sweep(main)
    note_float_weights(context)


def _is_malformed(node: Node) -> bool:
    """Rules take a node's schema for granted, so one that breaks it is left alone."""
    if node.op == "If" and any(len(body.outputs) != len(node.outputs) for body in node.subgraphs):
        return True
    return not node.operator.suits(len(node.inputs), lambda: node.attributes)


def leave(context: Context) -> None:
    main = context.model.graph
    source = SourceView(context.model.proto)
    separate_misfused(context, source)
    keep_loadable(context, source)
    graphs = main.graphs()
    foreign = [graph for graph in graphs if graph.is_foreign]
    for value in (value for body in foreign for value in body.inputs):
        value.name = value.declared.name if value.declared else value.name
    for graph in graphs:
        _name_outputs(context, graph)
    sweep(main)
    if len(graphs) > 1 and context.model.ir_version >= 4:
        _lower_constants(main)
        closed = set(map(id, context.state(_ClosedBodies)))
        for body in foreign:
            if id(body.proto) in closed:
                _copy_constants_into(context, body)
    context.names.separate(main, foreign)
    for graph in graphs:
        separate_node_names(graph)


def _name_outputs(context: Context, graph: Graph) -> None:
    """Give each output a value of its own, defined in this graph, and its name where callers use it."""
    is_named = graph.owner is None or graph.is_foreign
    names: dict[Value, str] = {}
    by_name: dict[str, Value] = {}
    inputs = set(graph.inputs)
    for index, (value, info) in enumerate(zip(list(graph.outputs), graph.output_infos, strict=True)):
        if is_named and info.name in by_name:
            value = by_name[info.name]
        elif is_named and value in inputs:
            value = value if value.name == info.name else _copy(context, graph, value)
        elif value in names or value.graph is not graph:
            value = _copy(context, graph, value)
        graph.sink.set_input(index, value)
        names[value], by_name[info.name] = info.name, value
        if is_named:
            value.name = info.name


def _copy(context: Context, graph: Graph, value: Value) -> Value:
    tensor = value.const
    if tensor is not None and graph.owner is None and tensor.nbytes <= SMALL_BYTES:
        return graph.add_constant(context.names.fresh(value.name), tensor)
    if tensor is not None and _fits_constant_node(context, tensor, value):
        node = Node(context.model.operator("Constant"), graph, [], overrides={"value": tensor})
    else:
        node = Node(context.model.operator("Identity"), graph, [value])
    # A second run reads such a Constant as the value itself, which must lead to the same name.
    alone = node.op == "Constant" and len(value.uses) == 1
    copy = node.add_output(value.name if alone else context.names.fresh(value.name))
    copy.dtype, copy.shape, copy.container = value.dtype, value.shape, value.container
    graph.append(node)
    return copy


def _fits_constant_node(context: Context, tensor: Tensor, value: Value) -> bool:
    allowed = context.model.opset >= 9 or tensor.dtype in dtypes.FLOATS
    return allowed and (tensor.nbytes <= SMALL_BYTES or len(value.uses) == 1)


def _lower_constants(main: Graph) -> None:
    """Move each constant into the innermost graph that holds all its readers."""
    for value in list(main.initializers):
        if value.const is None or not value.uses:
            continue
        readers = list({reader.graph: reader for reader, _ in value.uses}.values())
        home = readers[0].graph
        while home.parent is not None and any(reader.within(home) is None for reader in readers):
            home = home.parent
        if home is not main:
            home.add_initializer(value)


def _captures(body: Graph) -> list[tuple[Node, int]]:
    """Return the places where a body reads an outer value."""
    graphs = dict.fromkeys(body.graphs())
    return [
        (node, index)
        for graph in graphs
        for node in (*graph, graph.sink)
        for index, value in enumerate(node.inputs)
        if value.name and value.graph not in graphs
    ]


def _copy_constants_into(context: Context, body: Graph) -> None:
    """Give a body its own copy of each constant that it has come to share."""
    copies: dict[Value, Value] = {}
    for reader, index in _captures(body):
        value = reader.inputs[index]
        if value.const is not None:
            if value not in copies:
                copies[value] = body.add_constant(context.names.fresh(value.name), value.const)
            reader.set_input(index, copies[value])
            drop_if_unused(value)
