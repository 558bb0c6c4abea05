"""Give the random operators of two models the same draws."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto, helper

from onnxfold.ops.traits import RANDOM
from onnxfold.verification.probes.protos import pair_nodes


def is_random(node: NodeProto) -> bool:
    """Tell whether a node may draw: a Dropout does only with its `training_mode` input."""
    if node.op_type == "Dropout":
        return len(node.input) > 2 and bool(node.input[2])
    return node.op_type in RANDOM and node.domain in ("", "ai.onnx")


def seed_like(nodes: Sequence[NodeProto], source_nodes: Sequence[NodeProto], seed: int) -> None:
    """Seed each node that has no seed by the position of its counterpart in the source.

    Only the attribute repeats a draw: onnxruntime adds a node's index to its global seed.
    """
    pairs = pair_nodes(nodes, source_nodes)
    for index, node in enumerate(nodes):
        if all(attribute.name != "seed" for attribute in node.attribute):
            value = _scattered(7919 * (seed + 1) + pairs.get(index, len(source_nodes) + index))
            node.attribute.append(
                helper.make_attribute("seed", int(value) if node.op_type == "Dropout" else value)
            )


def _scattered(number: int) -> float:
    """Return a seed that a float holds exactly. Near seeds would start onnxruntime on near draws."""
    return float(2**22 + number * 2654435761 % (2**24 - 2**22))
