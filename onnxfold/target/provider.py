"""The kernels of one of onnxruntime's providers. A node without one runs on the CPU, between two copies.

A table lists, by operator, the first and last version that each kernel serves, and its parameters' types.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from onnxfold.ir import Model, Node, Value, dtypes
from onnxfold.ir.operators import NEWEST_OPSET, OLDEST_OPSET, Operator, operator
from onnxfold.target.target import BUILTIN, Target, qualified_name

FORMAT_VERSION = 1
PROVIDERS = BUILTIN / "providers"
_FUSING_OPSET = 23  # The last that adds an operator which makes a model faster.


def known_providers() -> list[str]:
    return sorted(path.stem for path in PROVIDERS.glob("*.json"))


@cache
def _kernels(provider: str) -> Mapping[str, Sequence[Any]]:
    return json.loads((PROVIDERS / f"{provider}.json").read_bytes())["kernels"]  # type: ignore[no-any-return]


def falls_back(provider: str, node: Node, op: Operator | None = None) -> bool:
    """Tell whether data would go to the CPU for this node, or for it as another version of its operator."""
    op = op or node.operator
    if op.schema is None or op.name == "Constant" or _works_on_sizes(node):
        return False
    used = list(_typed_parameters(node, op.schema))
    return not any(
        first <= op.version <= last and all(kind in types[key].split() for key, kind in used if key in types)
        for first, last, types in _kernels(provider).get(qualified_name(op.domain, op.name), ())
    )


def is_worth_lowering(provider: str, node: Node) -> bool:
    """It is not if its result must go to the CPU anyway."""
    if not falls_back(provider, node):
        return False
    readers = node.outputs[0].users if node.outputs else []
    return not readers or not all(reader.op and falls_back(provider, reader) for reader in readers)


def best_opset(target: Target, model: Model) -> int:
    """Return the opset that leaves the fewest nodes to the CPU, and of those the one that fuses most."""
    nodes = [node for node in model.graph.all_nodes() if node.operator.schema and "::" not in node.op]
    provider, present = target.provider, {node.op for node in nodes}
    if provider is None or not nodes:
        return model.opset
    limits = [target.kernels.get(op, {}).get("until", NEWEST_OPSET) for op in present]
    highest = min(max(_FUSING_OPSET, model.opset), target.max_opset or NEWEST_OPSET, NEWEST_OPSET)
    highest = min([highest, *(limit for limit in limits if limit >= model.opset)])
    kinds: dict[object, list[Node]] = {}
    for node in nodes:
        kind = node.op, _works_on_sizes(node), *(value.dtype for value in node.inputs + node.outputs)
        kinds.setdefault(kind, []).append(node)

    def left_to_cpu(node: Node, opset: int) -> bool:
        op = operator("", node.op, opset)
        return falls_back(provider, node, op if op.schema else None)  # Else it is spelt out, at no gain.

    def cost(opset: int) -> int:
        return sum(len(alike) for alike in kinds.values() if left_to_cpu(alike[0], opset))

    # Older opsets lack too much to be worth a kernel.
    lowest = max(OLDEST_OPSET, min(model.opset, highest, _FUSING_OPSET - 2))
    return min(range(highest, lowest - 1, -1), key=cost, default=model.opset)


def _works_on_sizes(node: Node) -> bool:
    """onnxruntime keeps arithmetic on shapes on the CPU by design."""
    return all(_is_size(value) for value in node.inputs + node.outputs if value.name)


def _is_size(value: Value) -> bool:
    return value.rank == 0 or (value.rank == 1 and value.dtype not in dtypes.FLOATS)


def _typed_parameters(node: Node, schema: Any) -> Iterator[tuple[str, str]]:
    """A kernel names a parameter by its type variable, or by its own name."""
    for values, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, value in enumerate(values if formals else ()):
            if value.name and value.dtype and value.container is None:
                formal = formals[min(index, len(formals) - 1)]
                yield from ((key, dtypes.name(value.dtype)) for key in (formal.type_str, formal.name))
