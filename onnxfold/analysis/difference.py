"""What differs between two models in interface, structure and weights. Nothing is run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxfold.analysis.correspondence import (
    Correspondence,
    aligned_outputs,
    bodies_of,
    computing,
    is_weight,
    settings_of,
)
from onnxfold.analysis.ports import header, interface
from onnxfold.analysis.weight_difference import content_of, form_of, weight_difference
from onnxfold.io import load_model
from onnxfold.ir import Graph, Model, Node, Tensor, Value
from onnxfold.version import __version__

SCHEMA = 1
_LONGEST_LIST = 16

Data = dict[str, Any]


def diff_models(first: Path, second: Path, allow_outside_weights: bool = False) -> Data:
    """Return plain data. Inner names, the order of nodes and how weights are stored make no difference."""
    a, b = (load_model(path, allow_outside_weights=allow_outside_weights) for path in (first, second))
    pairs = Correspondence(a.graph, b.graph)
    weights, equal = _weights(a.graph, b.graph, pairs)
    parts = {"interface": _interface(a, b), "structure": _structure(a, b, pairs), "weights": weights}
    differs = [name for name, part in parts.items() if any(part.values())]
    return {
        "schema": SCHEMA,
        "version": __version__,
        "a": str(first),
        "b": str(second),
        "same": not differs,
        "differs": differs,
        "equal_weights": equal,
        **parts,
    }


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Data]:
    """A side is None where it lacks the name."""
    names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return [{"name": name, "a": old.get(name), "b": new.get(name)} for name in names]


def _interface(a: Model, b: Model) -> Data:
    old, new = interface(a), interface(b)
    found: Data = {"reordered": []}
    for kind in ("inputs", "outputs"):
        mine, theirs = ({port["name"]: port for port in side[kind]} for side in (old, new))
        found[kind] = _changes(mine, theirs)
        if [name for name in mine if name in theirs] != [name for name in theirs if name in mine]:
            found["reordered"].append(kind)
    defaults = (dict.fromkeys(side["inputs_with_defaults"], True) for side in (old, new))
    metadata = _changes(header(a)["metadata"], header(b)["metadata"])
    return found | {"inputs_with_defaults": _changes(*defaults), "metadata": metadata}


def _structure(a: Model, b: Model, pairs: Correspondence) -> Data:
    versions = ({"IR": model.ir_version, **header(model)["opsets"]} for model in (a, b))
    counts = (dict(sorted(model.operator_counts().items())) for model in (a, b))
    mine, theirs = ([n for graph in model.graph.graphs() for n in computing(graph)] for model in (a, b))
    paired = set(pairs.nodes.values())
    changed = [_node_change(node, pairs.nodes[node], pairs) for node in mine if node in pairs.nodes]
    return {
        "versions": _changes(*versions),
        "operators": [each | {"a": each["a"] or 0, "b": each["b"] or 0} for each in _changes(*counts)],
        "removed": [_node(node) for node in mine if node not in pairs.nodes],
        "added": [_node(node) for node in theirs if node not in paired],
        "changed": [change for change in changed if change["changes"]],
        "rewired_outputs": [
            {"name": value.name, "inside": first.owner and first.owner.label}
            for first, second in pairs.graphs
            for value, other in aligned_outputs(first, second)
            if not _is_same_operand(value, other, pairs)
        ],
        "functions": [
            {"name": f"{key[0]}::{key[1]}", "a": key in a.functions, "b": key in b.functions}
            for key in {**a.functions, **b.functions}
            if a.functions.get(key) != b.functions.get(key)
        ],
    }


def _node(node: Node) -> Data:
    return {"name": node.label, "operator": node.op, "inside": node.graph.owner and node.graph.owner.label}


def _is_same_operand(value: Value | None, other: Value | None, pairs: Correspondence) -> bool:
    """Two weights in one place are compared as weights."""
    if value is None or other is None:
        return value is other
    return (is_weight(value) and is_weight(other)) or pairs.values.get(value) is other


def _node_change(node: Node, other: Node, pairs: Correspondence) -> Data:
    changes = [
        {"name": name, "a": _attribute(node, name), "b": _attribute(other, name)}
        for name in (each["name"] for each in _changes(_settings(node), _settings(other)))
    ]
    for index in range(max(len(node.inputs), len(other.inputs))):
        value, theirs = node.input(index), other.input(index)
        if not _is_same_operand(value, theirs, pairs):
            changes.append({"name": f"input {index}", "a": _operand(value), "b": _operand(theirs)})
    made = [[index for index, value in enumerate(each.outputs) if value.name] for each in (node, other)]
    if made[0] != made[1]:
        changes.append({"name": "outputs", "a": made[0], "b": made[1]})
    return _node(node) | {"name_in_b": other.label, "changes": changes}


def _operand(value: Value | None) -> str | None:
    """One name may stand for the results of different nodes."""
    if value is None:
        return None
    return f"{value.name} ({value.producer.op})" if value.producer else value.name


def _settings(node: Node) -> Data:
    overload = {"overload": node.proto.overload} if node.proto and node.proto.overload else {}
    return settings_of(node) | overload | {name: _ends(bodies) for name, bodies in bodies_of(node).items()}


def _ends(bodies: Sequence[Graph]) -> str:
    return "; ".join(f"{len(body.inputs)} inputs, {len(body.outputs)} outputs" for body in bodies)


def _attribute(node: Node, name: str) -> Any:
    bodies = bodies_of(node)
    return _ends(bodies[name]) if name in bodies else _plain(node.attr(name))


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return f"{value!r} {value.numpy().reshape(-1).tolist()}" if value.size == 1 else repr(value)
    if isinstance(value, tuple):
        return list(map(_plain, value)) if len(value) <= _LONGEST_LIST else f"{len(value):,} items"
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else type(value).__name__


def _weights(first: Graph, second: Graph, pairs: Correspondence) -> tuple[Data, int]:
    """Weights pair up by where they are read, else by name, else by content."""
    operands = [pair for graphs in pairs.graphs for pair in aligned_outputs(*graphs)]
    operands += (
        pair for n, other in pairs.nodes.items() for pair in zip(n.inputs, other.inputs, strict=False)
    )
    matches = dict.fromkeys(pair for pair in operands if all(map(is_weight, pair)))
    mine, theirs = ([v for g in top.graphs() for v in g.values() if is_weight(v)] for top in (first, second))
    for key in (lambda value: value.name, content_of):
        matched = {value for pair in matches for value in pair}
        mine, theirs = ([value for value in side if value not in matched] for side in (mine, theirs))
        if mine and theirs:
            keys = {key(value): value for value in theirs}
            matches |= {(value, keys[label]): None for value in mine if (label := key(value)) in keys}
    matched = {value for pair in matches for value in pair}
    changed = [change for pair in matches if (change := weight_difference(*pair))]
    removed, added = ([form_of(value) for value in side if value not in matched] for side in (mine, theirs))
    return {"changed": changed, "removed": removed, "added": added}, len(matches) - len(changed)
