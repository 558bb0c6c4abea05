"""Find nodes by a glob, and describe their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import TypeProto, ValueInfoProto

from onnxfold.analysis.ports import port
from onnxfold.ir import Dim, Graph, Node, Value
from onnxfold.ir.value_types import inferred_type
from onnxfold.settings.globs import matching_names

_LONGEST_DIM = 60


def matching_nodes(graph: Graph, globs: Sequence[str]) -> list[dict[str, Any]]:
    """A glob is tried on a node's name, its operator and its outputs. The facts must have been inferred."""
    nodes = [inner for node in graph for inner in node.walk() if inner.op]
    names = {name for node in nodes for name in _names_of(node)}
    wanted = {name for glob in globs for name in matching_names(glob, names)}
    return [_describe(node) for node in nodes if not wanted.isdisjoint(_names_of(node))]


def _names_of(node: Node) -> list[str]:
    return [
        name for name in (node.name, node.op, node.operator.name, *(v.name for v in node.outputs)) if name
    ]


def _describe(node: Node) -> dict[str, Any]:
    return {
        "name": node.name,
        "operator": node.op,
        "inside": node.graph.owner and node.graph.owner.label,
        "inputs": [_value(value) for value in node.inputs if value.name],
        "outputs": [_value(value) for value in node.outputs if value.name],
    }


def _value(value: Value) -> dict[str, Any]:
    """The file's own claim serves where nothing is proved, as behind an unknown operator."""
    described = port(value.name, inferred_type(value) or TypeProto())
    is_claim = False
    if value.shape is not None:
        described["shape"] = [_size(dim) for dim in value.shape]
    elif value.container is None and (declared := _declaration(value)) is not None:
        claim = port(value.name, declared.type)
        if claim["shape"] is not None or (described["type"] == "unknown" and claim != described):
            described, is_claim = claim, True
    return described | {"constant": value.const is not None, "declared": is_claim}


def _declaration(value: Value) -> ValueInfoProto | None:
    infos = value.graph.output_infos if value.is_output else ()
    return next((info for info in infos if info.name == value.name), value.declared)


def _size(dim: Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim
    formula = repr(dim).replace("+-", "-")
    return None if "?" in formula or len(formula) > _LONGEST_DIM else formula
