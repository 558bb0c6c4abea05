"""A model: the main graph, the opsets it imports and its local functions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from onnx import FunctionProto, ModelProto, NodeProto

from onnxfold.ir.graph import Graph
from onnxfold.ir.node import Node
from onnxfold.ir.operators import DEFAULT_DOMAINS, Operator, operator

FunctionKey = tuple[str, str, str]  # Domain, name and overload.


def canonical_domain(domain: str) -> str:
    return "" if domain in DEFAULT_DOMAINS else domain


def function_key(node: NodeProto) -> FunctionKey:
    return canonical_domain(node.domain), node.op_type, node.overload


def _key_of(node: Node) -> FunctionKey:
    op = node.operator
    return canonical_domain(op.domain), op.name, node.proto.overload if node.proto and not op.schema else ""


def walk_protos(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes and all inside their bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from walk_protos(graph.node)


@dataclass(eq=False, repr=False)
class Model:
    """Functions stay protos: they are either inlined or written back as they came."""

    proto: ModelProto  # Source of the metadata and of the fields we only pass on.
    graph: Graph
    ir_version: int
    opsets: dict[str, int]  # The default domain is "".
    functions: dict[FunctionKey, FunctionProto]
    path: Path | None = None
    weight_files: list[Path] = field(default_factory=list)  # The external data that it was read from.
    stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict)  # How its files stood at loading.
    # Set once passes have run: the source's `value_info` then gives way to what was inferred.
    rewritten: bool = False

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    def operator(self, name: str, domain: str = "", overload: str = "") -> Operator:
        """Return an operator as this model imports it."""
        key = canonical_domain(domain)
        is_call = bool(self.functions) and (key, name, overload) in self.functions
        return operator(domain, name, self.opsets.get(key, 0), is_call)

    def function_of(self, node: Node) -> FunctionProto | None:
        """Return the local function that a node calls."""
        return self.functions.get(_key_of(node))

    def operator_counts(self) -> Counter[str]:
        """Count the nodes by operator, leaving out Constant. Bodies count, and a call as its function."""
        expansions: dict[FunctionKey, Counter[str]] = {}

        def expand(calls: Counter[FunctionKey]) -> Counter[str]:
            counts: Counter[str] = Counter()
            for key, times in calls.items():
                if key not in self.functions:
                    counts[f"{key[0]}::{key[1]}" if key[0] else key[1]] += times
                    continue
                if key not in expansions:
                    expansions[key] = expand(
                        Counter(map(function_key, walk_protos(self.functions[key].node)))
                    )
                counts.update({name: count * times for name, count in expansions[key].items()})
            return counts

        total = expand(Counter(map(_key_of, self.graph.all_nodes())))
        del total["Constant"]
        return total
