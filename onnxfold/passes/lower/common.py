"""What the lowerings share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxfold.ir import Node, Value, dtypes
from onnxfold.rewrite import Builder, Context

# For each axis of a result, the axis of the source that it is; None for a new axis of size 1.
Axes: TypeAlias = Sequence[int | None]
# Below this, a change in the size of the weights is not worth a note.
_NOTABLE_BYTES = 1024


def is_lacking(node: Node, build: Builder) -> bool:
    """A rank or a type that the target lacks for every operator is no reason to replace this one."""
    return node.op in build.context.lowered or build.target.objects_to_operator(node)


def why_no_conv(build: Builder, dtype: int) -> str | None:
    if not dtype:
        return "the type of its input is not known"
    if build.has("Conv", dtype) and not build.target.has_kernel("Conv", dtype, build.opset):
        return f"{build.target.runtime} has no Conv for {dtypes.name(dtype)}"
    return None if build.has("Conv", dtype) else f"opset {build.opset} has no Conv for {dtypes.name(dtype)}"


class _Arranged(dict[tuple[Value, tuple[int | None, ...]], Value]):
    """Constants that were arranged before, so that the layers which shared one go on sharing."""


def arranged(build: Builder, value: Value, axes: Axes, rank: int) -> Value:
    """Reorder the axes of a value of this rank. Those that `axes` leaves out must have size 1, and go."""
    if list(axes) == list(range(rank)):
        return value
    kept = [axis for axis in axes if axis is not None]
    dropped = [axis for axis in range(rank) if axis not in kept]
    if value.const is not None:
        known, key = build.context.state(_Arranged), (value, tuple(axes))
        if key not in known:
            shape = [1 if axis is None else value.const.shape[axis] for axis in axes]
            known[key] = build.derive(
                lambda x: x.transpose(kept + dropped).reshape(shape), value, shape=shape
            )
        return known[key]
    if len(axes) > len(kept) and not dropped and kept != sorted(kept):
        # Add the axes first, before the last but one: that gives the usual Transpose from channels-last.
        extra, place = len(axes) - len(kept), max(rank - 2, 0)
        spare = iter(range(place, place + extra))
        perm = [next(spare) if axis is None else axis + extra * (axis >= place) for axis in axes]
        return build.transpose(build.unsqueeze(value, range(place, place + extra)), perm)
    if kept != sorted(kept):
        place = max(len(kept) - 2, 0)
        value = build.transpose(value, kept[:place] + dropped + kept[place:])
        dropped = list(range(place, place + len(dropped)))
    value = build.squeeze(value, dropped)
    return build.unsqueeze(value, [place for place, axis in enumerate(axes) if axis is None])


def converted(build: Builder, value: Value, dtype: int) -> Value:
    """Cast; a constant is converted at once."""
    if value.const is not None and value.dtype != dtype:
        return build.derive(lambda x: x, value, dtype=dtype)
    return build.cast(value, dtype)


@dataclass
class _Growth:
    outlives_facts = True
    totals: dict[str, int] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


def count_growth(context: Context, cause: str, size: int) -> None:
    """Add bytes to a running total, and keep the note about it up to date."""
    growth = context.state(_Growth)
    total = growth.totals[cause] = growth.totals.get(cause, 0) + size
    context.log.notes.pop(growth.notes.pop(cause, ""), None)
    if total >= _NOTABLE_BYTES:
        amount = f"{total / 2**20:.1f} MiB" if total >= 2**20 else f"{total / 2**10:.1f} KiB"
        growth.notes[cause] = f"{cause}: the file grows by {amount}."
        context.note(growth.notes[cause])
