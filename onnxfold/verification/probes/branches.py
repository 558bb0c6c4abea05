"""See which If branches a run takes, and lift them into the main graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from onnxfold.ir import dtypes
from onnxfold.runtimes import Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification.probes.protos import (
    add_node,
    all_graphs,
    copy_of,
    defined_names,
    rename_inside,
)

_SIDES = ("then_branch", "else_branch")


class Branch(NamedTuple):
    """A side of an If, or the body of a Loop."""

    node: str  # The If's or the Loop's name.
    side: str

    @property
    def is_loop(self) -> bool:
        return self.side not in _SIDES

    def __str__(self) -> str:
        return f"the {self.side.replace('_', ' ')} of {'Loop' if self.is_loop else 'If'} {self.node!r}"


class BranchCounter:
    """Adds `outputs`, which say how often each of `branches` ran. Node names must be unique."""

    def __init__(self, graph: GraphProto, in_loops: bool = True) -> None:
        self._names = 0
        self._counted = ("If", "Loop", "Scan") if in_loops else ("If",)
        self.branches, parts = self._count_in(graph)
        self.outputs = [self._joined(graph, parts)] if parts else []
        graph.output.extend(helper.make_tensor_value_info(name, dtypes.FLOAT, None) for name in self.outputs)

    def read(self, values: Values) -> dict[Branch, float]:
        return dict(zip(self.branches, values[self.outputs[0]].tolist(), strict=True)) if self.outputs else {}

    def _count_in(self, graph: GraphProto) -> tuple[list[Branch], list[str]]:
        """Return the branches within a graph, and the tensors that count them in that order."""
        branches: list[Branch] = []
        parts = []
        for node in list(graph.node):
            if node.domain in ("", "ai.onnx") and node.op_type in self._counted:
                found, counts = (
                    self._count_if(node) if node.op_type == "If" else self._count_loop(graph, node)
                )
                branches += found
                parts += [counts] if found else []
        return branches, parts

    def _count_if(self, node: NodeProto) -> tuple[list[Branch], str]:
        then, other = (_body(node, side) for side in _SIDES)
        (in_then, then_parts), (in_other, other_parts) = self._count_in(then), self._count_in(other)
        then_parts = [self._filled(then, 1, 1), *then_parts, self._filled(then, 1 + len(in_other), 0)]
        other_parts = [self._filled(other, 1 + len(in_then), 0), self._filled(other, 1, 1), *other_parts]
        for body, parts in ((then, then_parts), (other, other_parts)):
            body.output.append(helper.make_tensor_value_info(self._joined(body, parts), dtypes.FLOAT, None))
        node.output.append(self._fresh())
        branches = [Branch(node.name, _SIDES[0]), *in_then, Branch(node.name, _SIDES[1]), *in_other]
        return branches, node.output[-1]

    def _count_loop(self, graph: GraphProto, node: NodeProto) -> tuple[list[Branch], str]:
        """Carry the counts as the first of the loop's variables."""
        body = _body(node, "body")
        if node.op_type == "Scan" and len(node.input) != len(body.input):
            return [], ""  # Opset 8's Scan, whose variables have a batch axis.
        branches, parts = self._count_in(body)
        is_loop = node.op_type == "Loop"
        if is_loop:
            branches, parts = [Branch(node.name, "body"), *branches], [self._filled(body, 1, 1), *parts]
        if not branches:
            return [], ""
        before, after = self._fresh(), self._fresh()
        add_node(body, "Add", [before, self._joined(body, parts)], after)
        body.input.insert(2 * is_loop, helper.make_tensor_value_info(before, dtypes.FLOAT, [len(branches)]))
        body.output.insert(int(is_loop), helper.make_tensor_value_info(after, dtypes.FLOAT, [len(branches)]))
        node.input.extend([""] * (2 * is_loop - len(node.input)))
        node.input.insert(2 * is_loop, self._filled(graph, len(branches), 0))
        node.output.insert(0, self._fresh())
        return branches, node.output[0]

    def _fresh(self) -> str:
        self._names += 1
        return f"(branch counts {self._names})"

    def _filled(self, graph: GraphProto, count: int, value: float) -> str:
        tensor = numpy_helper.from_array(np.full(count, value, np.float32))
        name = self._fresh()
        graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))  # A body must be sorted.
        return name

    def _joined(self, graph: GraphProto, parts: list[str]) -> str:
        return add_node(graph, "Concat", parts, self._fresh(), axis=0)


def with_branches_inlined(proto: ModelProto, taken: Collection[Branch]) -> ModelProto:
    """Return a copy in which each If outside loops is replaced by the branch that it took."""
    flat = copy_of(proto)
    graph = flat.graph
    chosen: list[tuple[NodeProto, GraphProto]] = []
    scopes = [graph]
    for scope in scopes:
        for node in scope.node:
            for side, other in (_SIDES, _SIDES[::-1]) if node.op_type == "If" else ():
                if Branch(node.name, side) in taken:
                    _body(node, other).Clear()
                    chosen.append((node, _body(node, side)))
                    scopes.append(chosen[-1][1])
    definitions = Counter(name for inner in all_graphs(graph) for name in defined_names(inner))
    # Inner ones first, so that a body is flat by the time that it moves.
    for number, (node, body) in reversed(list(enumerate(chosen))):
        _remove_inlined(body, taken)
        rename_inside(
            body, {name: f"{name} ({number})" for name in defined_names(body) if definitions[name] > 1}
        )
        for info, name in zip(body.output, node.output, strict=True):
            if name and info.type.WhichOneof("value") in (None, "tensor_type"):
                add_node(body, "Identity", [info.name], name)
            elif name:  # Identity takes sequences only from opset 14.
                rename_inside(body, {info.name: name})
        del body.output[:]
    _remove_inlined(graph, taken)
    return flat


def _remove_inlined(graph: GraphProto, taken: Collection[Branch]) -> None:
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        for side in _SIDES if node.op_type == "If" else ():
            if Branch(node.name, side) in taken:
                body = _body(node, side)
                graph.node.extend(body.node)
                graph.initializer.extend(body.initializer)
                graph.sparse_initializer.extend(body.sparse_initializer)
                del graph.node[index]


def _body(node: NodeProto, name: str) -> GraphProto:
    return next(attribute.g for attribute in node.attribute if attribute.name == name)
