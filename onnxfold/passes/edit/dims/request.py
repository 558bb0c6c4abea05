"""Work out from `--input-shape` which fixed dims change, which go together, and which is the batch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from onnxfold.errors import OptionError
from onnxfold.ir import Value
from onnxfold.ops.traits import ELEMENTWISE, RECURRENT
from onnxfold.tuples import NamedTuple

Wish = int | str | None  # A size, the name of a dynamic dim, or no change.
_LENGTH_NAME = re.compile(r"seq|len|time|step|frame|token|^[ST]$", re.IGNORECASE)


class Change(NamedTuple):
    """Axes of the inputs that had one size, and get another or become dynamic together."""

    old: int
    new: int | str
    axes: tuple[tuple[Value, int], ...]
    is_batch: bool


def declared_sizes(value: Value) -> list[int | str]:
    """Return numbers and names, with "" for a dim that has neither."""
    dims = value.declared.type.tensor_type.shape.dim if value.declared else ()
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param for dim in dims
    ]


def find_changes(wishes: Mapping[Value, Sequence[Wish]], inputs: Sequence[Value]) -> list[Change]:
    groups: dict[tuple[int, int | str, bool], list[tuple[Value, int]]] = {}
    changed = {value: dict(_changed_axes(value, wished)) for value, wished in wishes.items()}
    batch_axes = {value: _batch_axis(value, axes) for value, axes in changed.items()}
    batches = {changed[value][axis] for value, axis in batch_axes.items() if axis is not None}
    if len(batches) > 1:
        spelt = " and ".join(sorted(f"{old} to {new}" for old, new in batches))
        raise OptionError(
            f"--input-shape: the inputs' batches would change from {spelt}, but a model has one. Name an "
            "axis that is no batch `length`, and fix it with --dim."
        )
    for value, axes in changed.items():
        # A recurrent state has the batch of the data, on another axis.
        batch = batch_axes[value]
        batch = (
            next((axis for axis, sizes in axes.items() if sizes in batches), None) if batch is None else batch
        )
        for axis, (old, new) in axes.items():
            groups.setdefault((old, new, axis == batch), []).append((value, axis))
    names = [new for _, new, _ in groups if isinstance(new, str)]
    for name in names:
        if names.count(name) > 1:
            raise OptionError(
                f"--input-shape: {name!r} names axes that do not go together. Give each its own name."
            )
    return [
        Change(old, new, (*axes, *_dynamic_twins(new, axes, wishes, inputs)), is_batch)
        for (old, new, is_batch), axes in groups.items()
    ]


def _changed_axes(value: Value, wished: Sequence[Wish]) -> Iterator[tuple[int, tuple[int, int | str]]]:
    sizes = declared_sizes(value)
    for axis, (old, new) in enumerate(zip(sizes, wished, strict=True) if len(sizes) == len(wished) else ()):
        if isinstance(old, int) and new is not None and new != old:
            if 0 in (old, new):
                raise OptionError(
                    f"--input-shape: axis {axis} of {value.name!r} cannot change from {old} to {new}."
                )
            yield axis, (old, new)


def _batch_axis(value: Value, changed: Mapping[int, tuple[int, int | str]]) -> int | None:
    """The batch is the axis of that name. Else it is the first, unless the input has its time steps there."""
    sizes = declared_sizes(value)
    names = [changed[axis][1] if axis in changed else size for axis, size in enumerate(sizes)]
    named = [axis for axis, name in enumerate(names) if "batch" in str(name).lower()]
    if named:
        axis = named[0]
    elif len(sizes) > 1 and (_is_sequence_first(value) or (1 in changed and sizes[1] == 1 != sizes[0])):
        axis = 1
    elif len(sizes) > 1 or sizes == [1]:
        axis = 0
    else:
        return None
    return axis if axis in changed and (named or not _LENGTH_NAME.search(str(names[axis]))) else None


def _is_sequence_first(value: Value) -> bool:
    """Tell whether a recurrent layer takes the input's axes as they are, as its data or its state."""
    pending, seen = [value], {value}
    while pending:
        for reader, index in pending.pop().uses:
            if reader.op in RECURRENT and not reader.attr("layout"):
                return True
            keeps_axes = reader.op in ELEMENTWISE or (reader.op, index) in (("MatMul", 0), ("Gather", 1))
            if keeps_axes and reader.output not in seen:
                seen.add(reader.output)
                pending.append(reader.output)
    return False


def _dynamic_twins(
    new: int | str,
    axes: Sequence[tuple[Value, int]],
    wishes: Mapping[Value, Sequence[Wish]],
    inputs: Sequence[Value],
) -> Iterator[tuple[Value, int]]:
    """Yield the dims of other inputs that are dynamic already, and get the same name or the same size."""
    for value in inputs:
        wished = dict(enumerate(wishes.get(value, ())))
        for axis, size in enumerate(declared_sizes(value) if value not in dict(axes) else ()):
            is_same = (wished.get(axis) or size) == new
            if isinstance(size, str) and is_same and (isinstance(new, str) or axis in dict(axes).values()):
                yield value, axis


def dim_names(changes: Sequence[Change], inputs: Sequence[Value]) -> list[str]:
    """Return the name of each dim while it is dynamic. One that gets a size has a name that no other has."""
    taken = {size for value in inputs for size in declared_sizes(value)} | {change.new for change in changes}
    names = []
    for change in changes:
        value, axis = change.axes[0]
        name = (
            change.new
            if isinstance(change.new, str)
            else "batch"
            if change.is_batch
            else f"{value.name}_{axis}"
        )
        while name in taken and name != change.new:
            name += "_"
        names.append(name)
    return names
