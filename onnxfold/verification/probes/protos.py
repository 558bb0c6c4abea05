"""Small tools for the protos that probes change. onnxruntime sorts the main graph's nodes itself."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper


def copy_of(proto: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(proto)
    return copy


def bodies(node: NodeProto) -> list[GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    """Return a graph and all inside it, outer ones first."""
    found = [graph]
    for outer in found:
        found.extend(body for node in outer.node if node.attribute for body in bodies(node))
    return found


def all_nodes(graph: GraphProto) -> list[NodeProto]:
    return [node for inner in all_graphs(graph) for node in inner.node]


def add_node(graph: GraphProto, op: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
    graph.node.append(helper.make_node(op, inputs, [output], **attributes))
    return output


def defined_names(graph: GraphProto) -> Iterator[str]:
    yield from {item.name for items in (graph.input, graph.initializer) for item in items}
    yield from (name for node in graph.node for name in node.output if name)


def rename_inside(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename definitions and reads alike, in subgraphs too, which keeps any shadowing as it is."""
    for inner in all_graphs(graph):
        for items in (inner.input, inner.output, inner.initializer, inner.value_info):
            for item in items:
                item.name = names.get(item.name, item.name)
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def rename_results(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Make nodes write other names, while their readers go on reading the old ones."""
    for node in graph.node:
        for index, name in enumerate(node.output):
            if name in names:
                node.output[index] = names[name]


def set_outputs(graph: GraphProto, names: Iterable[str]) -> None:
    """Replace the outputs. onnxruntime works out their types."""
    unique = dict.fromkeys(names)
    del graph.output[:]
    for name in unique:
        graph.output.add(name=name)


def names_read(node: NodeProto) -> list[str]:
    """Return the inputs of a node and of all inside it."""
    inputs = node.input[:]
    if not inputs or not node.attribute:  # Most nodes. One with a body has some input, if only an empty one.
        return list(filter(None, inputs))
    inside = [graph for body in bodies(node) for graph in all_graphs(body)]
    names = [*inputs, *(name for graph in inside for inner in graph.node for name in inner.input)]
    return [name for name in (*names, *(info.name for graph in inside for info in graph.output)) if name]


def prune(graph: GraphProto) -> None:
    """Remove the nodes that no output needs, which onnxruntime would run all the same."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needed: set[int] = set()
    pending = [info.name for info in graph.output]
    while pending:
        index = makers.get(pending.pop())
        if index is not None and index not in needed:
            needed.add(index)
            pending += names_read(graph.node[index])
    kept = [graph.node[index] for index in sorted(needed)]
    del graph.node[:]
    graph.node.extend(kept)


def pair_nodes(ours: Sequence[NodeProto], theirs: Sequence[NodeProto]) -> dict[int, int]:
    """Map positions in `ours` to positions in `theirs`: by output, else by name, else in order."""
    keys: list[Callable[[NodeProto], object]] = [
        lambda node: (node.op_type, *node.output[:1]),
        lambda node: (node.op_type, node.name),
        lambda node: node.op_type.removesuffix("Like"),  # A known shape can replace the template.
        lambda node: node.op_type.removesuffix("Like").replace(
            "Bernoulli", "RandomUniform"
        ),  # Its definition.
    ]
    pairs: dict[int, int] = {}
    for key in keys:
        taken = set(pairs.values())
        free: dict[object, deque[int]] = defaultdict(deque)
        for index, node in enumerate(theirs):
            if index not in taken:
                free[key(node)].append(index)
        for index, node in enumerate(ours):
            if index not in pairs and (partners := free[key(node)]):
                pairs[index] = partners.popleft()
    return pairs
