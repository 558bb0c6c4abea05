"""Find what two models compute by the same nodes from the same numbers, which no run could tell apart."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from onnx import TensorProto

from onnxfold.ir import Node, Tensor
from onnxfold.ir.tensor import CHUNK_BYTES
from onnxfold.verification.probes.model import ModelUnderTest
from onnxfold.verification.probes.randomness import is_random


def untouched(
    source: ModelUnderTest, candidate: ModelUnderTest, names: Iterable[str], fed: Collection[str] = ()
) -> set[str]:
    """Return those of `names` that must be equal, where both models get the same inputs and `fed` tensors."""
    ours, theirs = ({v.name: node for node in m.ir.graph for v in node.outputs} for m in (source, candidate))
    wanted = set(names)
    on_the_way = set(wanted)
    for name, node in reversed(ours.items()):
        if name in on_the_way:
            on_the_way.update(value.name for value in node.inputs if value.name not in fed)
    given = {"", *fed, *_required(source) & _required(candidate)}
    same: set[str] = set()
    for name, node in ours.items():
        other = theirs.get(name)
        if name not in on_the_way or other is None or not _is_same_work(node, other):
            continue
        operands = [
            (a, b)
            for a, b in zip(node.inputs, other.inputs, strict=True)
            if a.name != b.name or not (a.name in given or a.name in same)
        ]
        if all(_is_same_weight(a.const, source.folder, b.const, candidate.folder) for a, b in operands):
            same.add(name)
    return same & wanted


def _required(model: ModelUnderTest) -> set[str]:
    return {value.name for value in model.ir.graph.inputs if value.stored is None}


def _is_same_work(node: Node, other: Node) -> bool:
    """An operator outside the standard may be the model's own function. A Constant counts as a weight."""
    if (
        "::" in node.op
        or node.op == "Constant"
        or node.subgraphs
        or node.proto is None
        or is_random(node.proto)
    ):
        return False
    ours, theirs = (
        (n.op, n.version, len(n.inputs), [value.name for value in n.outputs]) for n in (node, other)
    )
    return ours == theirs and node.attribute_key() == other.attribute_key()


def _is_same_weight(ours: Tensor | None, here: str | None, theirs: Tensor | None, there: str | None) -> bool:
    if ours is None or theirs is None or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    first, second = _place(ours), _place(theirs)
    if not first and not second:
        return ours.content_key() == theirs.content_key()
    if not (first and second and here and there):
        return False
    return all(a == b for a, b in zip_longest(_chunks(here, first), _chunks(there, second)))


def _place(tensor: Tensor) -> dict[str, str]:
    """Where a weight lies that was left in its file."""
    if tensor.header is None or tensor.header.data_location != TensorProto.EXTERNAL:
        return {}
    return {entry.key: entry.value for entry in tensor.header.external_data}


def _chunks(folder: str, place: dict[str, str]) -> Iterator[bytes]:
    with Path(folder, place["location"]).open("rb") as file:
        file.seek(int(place["offset"]))
        for left in range(int(place["length"]), 0, -CHUNK_BYTES):
            yield file.read(min(left, CHUNK_BYTES))
