"""Stand in for the operators that onnxruntime lacks, so that all around them can still be compared.

The inputs of such a node become outputs. Its outputs get generated values, or its first input.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum

from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, defs, helper

from onnxfold.ir import dtypes
from onnxfold.ops.traits import named
from onnxfold.verification.probes.protos import (
    add_node,
    all_graphs,
    names_read,
    pair_nodes,
    prune,
    set_outputs,
)

# Early operators that onnx has no schema for, though optimizers know them.
_EXPERIMENTAL = named("Affine Crop DynamicSlice ImageScaler ParametricSoftplus Scale ScaledTanh")


class NotComparableError(Exception):
    """The second model has a node that cannot run, and the first has none like it."""


class Guess(IntEnum):
    """What stands in for an output of unknown shape, in the order of trying."""

    FIRST_INPUT = 0
    GENERATED = 1  # Shaped for its readers.
    NONE = 2  # All that follows the node is left out.


@dataclass
class Stubs:
    """What replaces the nodes of `operators`, worked out on the source and repeated on candidates."""

    operators: list[str] = field(default_factory=list)
    guess: Guess = Guess.FIRST_INPUT
    nodes: list[NodeProto] = field(default_factory=list)
    _types: dict[str, TypeProto] = field(default_factory=dict)
    _weights: set[str] = field(default_factory=set)

    @property
    def are_opaque(self) -> bool:
        """Whether no optimizer can know what these nodes compute, so that their inputs must stay."""
        return not any(
            defs.has(node.op_type, node.domain) or node.op_type in _EXPERIMENTAL for node in self.nodes
        )

    def plan(self, graph: GraphProto) -> None:
        graphs = all_graphs(graph)
        self.nodes = [_copy(node) for _, node in self._lacking(graph)]
        self._types = {info.name: info.type for g in graphs for info in (*g.value_info, *g.output)}
        self._weights = {t.name for t in graph.initializer if t.data_location == TensorProto.EXTERNAL}

    def apply(self, graph: GraphProto) -> list[str]:
        """Replace the nodes, and return the new outputs."""
        found = self._lacking(graph)
        pairs = pair_nodes([node for _, node in found], self.nodes)
        given, exposed = len(graph.input), []
        for index, (owner, node) in enumerate(found):
            model = self.nodes[pairs[index]] if index in pairs else None
            if model is None or _signature(node) != _signature(model):
                raise NotComparableError(f"its {node.op_type} node {node.name!r} is new or has changed")
            label = f"{model.op_type} {model.name!r}"
            for position, name in enumerate(node.input):
                if name and owner is graph and model.input[position] not in self._weights:
                    exposed.append(add_node(graph, "Identity", [name], f"input {position} of {label}"))
            for position, name in enumerate(node.output):
                if name:
                    declared = self._types.get(model.output[position], TypeProto())
                    self._supply(graph, owner, node, name, declared, f"output {position} of {label}")
        for owner in all_graphs(graph):
            for index in reversed(range(len(owner.node))):
                if owner.node[index].op_type in self.operators:
                    del owner.node[index]
        outputs = [*(info.name for info in graph.output), *exposed]
        if self.guess is Guess.NONE:
            unknown = _computed_from(graph, [info.name for info in graph.input[given:]])
            set_outputs(graph, (name for name in outputs if name not in unknown))
            prune(graph)
            del graph.input[given:]
            return [name for name in exposed if name not in unknown]
        graph.output.extend(ValueInfoProto(name=name) for name in exposed)
        return exposed

    def _supply(
        self, main: GraphProto, owner: GraphProto, node: NodeProto, name: str, declared: TypeProto, label: str
    ) -> None:
        kind = declared.tensor_type.elem_type
        first = next(filter(None, node.input), None)
        if self.guess is Guess.FIRST_INPUT and first and not declared.tensor_type.HasField("shape"):
            add_node(owner, "Cast" if kind else "Identity", [first], name, to=kind or None)
            return
        known = (
            declared if declared.WhichOneof("value") else helper.make_tensor_type_proto(dtypes.FLOAT, None)
        )
        main.input.append(helper.make_value_info(label, known))
        add_node(owner, "Identity", [label], name)

    def _lacking(self, graph: GraphProto) -> list[tuple[GraphProto, NodeProto]]:
        return [(g, node) for g in all_graphs(graph) for node in g.node if node.op_type in self.operators]


def _computed_from(graph: GraphProto, names: list[str]) -> set[str]:
    readers: dict[str, list[str]] = defaultdict(list)
    for node in graph.node:
        for name in names_read(node):
            readers[name] += node.output
    found = set(names)
    for name in names:
        names += [later for later in readers[name] if later not in found]
        found.update(readers[name])
    return found


def _copy(node: NodeProto) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    return copy


def _signature(node: NodeProto) -> object:
    plain = [a for a in node.attribute if not (a.HasField("g") or a.HasField("t") or a.graphs)]
    attributes = sorted(attribute.SerializeToString() for attribute in plain)
    return node.domain, [bool(name) for name in node.input], len(node.output), attributes
