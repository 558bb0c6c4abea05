"""A model: the main graph, the opsets it imports and its local functions."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from onnx import FunctionProto, ModelProto

from onnxfold.ir.graph import Graph
from onnxfold.ir.node import Node
from onnxfold.ir.operators import DEFAULT_DOMAINS, Operator, operator

FunctionKey = tuple[str, str, str]  # Domain, name and overload.


def canonical_domain(domain: str) -> str:
    return "" if domain in DEFAULT_DOMAINS else domain


@dataclass(eq=False)
class Model:
    """Functions stay protos: they are either inlined or written back as they came."""

    proto: ModelProto  # Source of the metadata and of the fields we only pass on.
    graph: Graph
    ir_version: int
    opsets: dict[str, int]  # The default domain is "".
    functions: dict[FunctionKey, FunctionProto]
    path: Path | None = None
    weight_files: list[Path] = field(default_factory=list)  # The external data that it was read from.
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
        overload = node.proto.overload if node.proto else ""
        return self.functions.get((canonical_domain(node.operator.domain), node.operator.name, overload))

    def operator_counts(self) -> Counter[str]:
        """Count the nodes by operator, in subgraphs too, leaving out Constant."""
        counts: Counter[str] = Counter()
        for op, count in Counter(node.operator for node in self.graph.all_nodes()).items():
            counts[op.name if op.domain in DEFAULT_DOMAINS else f"{op.domain}::{op.name}"] += count
        del counts["Constant"]
        return counts
