"""Limits on nesting and on what local functions expand to, checked before any work is done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto

from onnxfold.errors import ModelError
from onnxfold.io import wire
from onnxfold.ir import Graph
from onnxfold.ir.model import FunctionKey, canonical_domain

# Protobuf stops at 100 messages; a level takes three, and the shape of an output five more.
MAX_NESTING = 31
MAX_CALL_DEPTH = 100
MAX_EXPANDED_NODES = 1_000_000
MAX_EXPANDED_BYTES = 4 * 1024**3
MAX_RANK = 32  # That of numpy 1.

TOO_DEEP = f"its subgraphs nest more than {MAX_NESTING} deep, which protobuf cannot read. Flatten them."

# The field numbers that lead to subgraphs.
_INSIDE = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}


@dataclass(eq=False, repr=False)
class _Expansion:
    """What some nodes come to once every call among them is inlined."""

    nodes: int = 0
    nbytes: int = 0
    nesting: int = 0
    call_depth: int = 0
    # For each attribute of the enclosing function: how often it is copied, and how deep at most.
    copies: Counter[str] = field(default_factory=Counter)
    depths: dict[str, int] = field(default_factory=dict)

    def add(self, other: _Expansion, times: int, depth: int) -> None:
        self.nodes += times * other.nodes
        self.nbytes += times * other.nbytes
        self.nesting = max(self.nesting, depth + other.nesting)
        for name, count in other.copies.items():
            self.refer(name, times * count, depth + other.depths[name])

    def refer(self, name: str, times: int, depth: int) -> None:
        self.copies[name] += times
        self.depths[name] = max(self.depths.get(name, 0), depth)


def nests_too_deep(serialized: bytes) -> bool:
    """Tell whether depth is why protobuf refused a model, which its error need not say."""
    pending = [("model", 0, len(serialized), -1)]
    with suppress(wire.WireError, wire.UnusualEncodingError):
        for kind, position, end, depth in pending:
            if depth > MAX_NESTING:
                return True
            # Each further level takes at least six bytes.
            while end - position > 6 * (MAX_NESTING - depth):
                number, wire_kind, _, body, position = wire.read_field(serialized, position)
                if wire_kind == wire.BYTES and position <= end and (inner := _INSIDE[kind].get(number)):
                    pending.append((inner, body, position, depth + (inner in ("graph", "function"))))
    return False


def check_nesting(main: Graph) -> None:
    level = [main]
    for _ in range(MAX_NESTING + 1):
        level = [subgraph for graph in level for node in graph for subgraph in node.subgraphs]
    if level:
        raise ModelError(TOO_DEEP)


def check_functions(model: ModelProto) -> None:
    """Refuse functions that call themselves, or whose inlining would pass a limit."""
    if not model.functions:
        return
    functions: dict[FunctionKey, FunctionProto] = {}
    for function in model.functions:
        if functions.setdefault(_key(function), function) != function:
            raise ModelError(f"the function {function.name!r} is defined twice. Export the model again.")
    total = _expand(model.graph.node, _expand_functions(functions))
    if total.nodes - len(model.graph.node) > MAX_EXPANDED_NODES:
        excess = f"over {MAX_EXPANDED_NODES:,} nodes"
    elif total.nbytes > MAX_EXPANDED_BYTES:
        excess = f"over {MAX_EXPANDED_BYTES >> 30} GiB"
    elif total.nesting > MAX_NESTING:
        excess = f"subgraphs nested more than {MAX_NESTING} deep"
    else:
        return
    raise ModelError(f"its functions expand to {excess}, which is the limit. Use a Loop for what repeats.")


def _key(function: FunctionProto) -> FunctionKey:
    return canonical_domain(function.domain), function.name, function.overload


def _callee(node: NodeProto) -> FunctionKey:
    return canonical_domain(node.domain), node.op_type, node.overload


def _bodies(attribute: AttributeProto) -> list[Iterable[NodeProto]]:
    return [attribute.g.node] if attribute.HasField("g") else [graph.node for graph in attribute.graphs]


def _callees(function: FunctionProto, functions: dict[FunctionKey, FunctionProto]) -> list[FunctionKey]:
    bodies = [function.node, *(body for default in function.attribute_proto for body in _bodies(default))]
    found = []
    for body in bodies:
        for node in body:
            found.append(_callee(node))
            bodies.extend(inner for attribute in node.attribute for inner in _bodies(attribute))
    return [key for key in dict.fromkeys(found) if key in functions]


def _expand_functions(functions: dict[FunctionKey, FunctionProto]) -> dict[FunctionKey, _Expansion]:
    from graphlib import CycleError, TopologicalSorter

    callees = {key: _callees(function, functions) for key, function in functions.items()}
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        cycle = [name for _, name, _ in error.args[1]]
        through = f" through {cycle[-2]!r}" if len(cycle) > 2 else ""
        raise ModelError(
            f"the function {cycle[0]!r} calls itself{through}, which ONNX forbids. Use a Loop instead."
        ) from None
    known: dict[FunctionKey, _Expansion] = {}
    for key in order:
        function = functions[key]
        expansion = known[key] = _expand(function.node, known)
        expansion.nbytes += function.ByteSize()
        for default in function.attribute_proto:
            if times := expansion.copies[default.name]:
                _add_attribute(expansion, default, times, expansion.depths[default.name], known)
        expansion.call_depth = 1 + max((known[callee].call_depth for callee in callees[key]), default=0)
        if expansion.call_depth > MAX_CALL_DEPTH:
            raise ModelError(
                f"the calls in the function {function.name!r} nest more than {MAX_CALL_DEPTH} deep, "
                "which is the limit. Export the model with fewer levels of functions."
            )
    return known


def _expand(nodes: Iterable[NodeProto], known: dict[FunctionKey, _Expansion]) -> _Expansion:
    total = _Expansion()
    for node in nodes:
        total.nodes += 1
        called = known.get(_callee(node))
        if called is not None:
            total.add(_Expansion(called.nodes, called.nbytes, called.nesting), 1, 0)
        for attribute in node.attribute:
            if called is None:
                _add_attribute(total, attribute, 1, 0, known)
            elif times := called.copies[attribute.name]:
                total.nbytes += times * attribute.ByteSize()
                _add_attribute(total, attribute, times, called.depths[attribute.name], known)
    return total


def _add_attribute(
    total: _Expansion, attribute: AttributeProto, times: int, depth: int, known: dict[FunctionKey, _Expansion]
) -> None:
    if attribute.ref_attr_name:
        total.refer(attribute.ref_attr_name, times, depth)
    for body in _bodies(attribute):
        total.add(_expand(body, known), times, depth + 1)
