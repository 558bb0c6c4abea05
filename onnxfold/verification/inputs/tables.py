"""Aim feeds at the rows in which two models' lookup tables differ.

A few tokens read a tiny part of a vocabulary, so damage to other rows would go unseen.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxfold.ir import Model, Tensor, Value, dtypes
from onnxfold.verification.inputs.feeds import FeedSpec
from onnxfold.verification.inputs.signature import Signature

_MOST_ROWS = 8
_LONGEST = 2048
_SMALLEST_TABLE = 8


def tables_of(model: Model) -> list[tuple[Value, Tensor]]:
    """Return the indices and the constant table of each lookup by row."""
    found = []
    for node in model.graph.all_nodes():
        if node.operator.name in ("Gather", "GatherBlockQuantized") and node.attr("axis", 0) == 0:
            table = node.inputs[0]
            while maker := table.made_by("Cast", "Identity", "DequantizeLinear"):
                table = maker.inputs[0]
            tensor = table.const or table.stored
            is_table = isinstance(tensor, Tensor) and tensor.shape and tensor.shape[0] >= _SMALLEST_TABLE
            if is_table and isinstance(tensor, Tensor) and node.inputs[1].const is None:
                found.append((node.output, tensor))
    return found


def specs_for_changed_rows(
    source: Model, candidate: Model, signature: Signature, base: FeedSpec
) -> Iterator[FeedSpec]:
    """Both models must have weights that can be read."""
    theirs = tables_of(candidate)
    for looked_up, ours in tables_of(source):
        alike = [(v, t) for v, t in theirs if (t.dtype, t.shape) == (ours.dtype, ours.shape)]
        other = next(
            (t for v, t in alike if v.name == looked_up.name), alike[0][1] if len(alike) == 1 else None
        )
        rows = _changed_rows(ours, other) if other and ours.dtype != dtypes.STRING else []
        if not rows:
            continue
        takers = [info.name for info in signature.inputs if info.role.table_size == ours.shape[0]]
        if takers:
            yield replace(base, choices={**base.choices, **dict.fromkeys(takers, rows)})
        elif rows[0] < _LONGEST:  # Positions, which only a sequence of that length reaches.
            lengths = [key for key in signature.free if signature.sizes[key].kind == "plain"]
            longer = {key: max(base.sizes[key], min(rows[0] + 4, ours.shape[0])) for key in lengths[:1]}
            yield replace(base, sizes=base.sizes | longer)


def _changed_rows(ours: Tensor, theirs: Tensor) -> list[int]:
    """Return evenly spread rows among those whose bytes differ."""
    if all(bytes(a) == bytes(b) for a, b in zip(ours.chunks(), theirs.chunks(), strict=False)):
        return []
    a, b = (
        np.ascontiguousarray(t.numpy()).reshape(t.shape[0], math.prod(t.shape[1:])) for t in (ours, theirs)
    )
    changed = np.flatnonzero((a.view(np.uint8) != b.view(np.uint8)).any(axis=1))
    return [int(row) for row in changed[:: math.ceil(changed.size / _MOST_ROWS) or 1]]
