"""Flags speak of the source. One that plainly speaks of the result is put in the source's terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnxfold.errors import OptionError
from onnxfold.ir import Graph
from onnxfold.settings.options import Options, flag_of
from onnxfold.settings.parsing import ShapeSpec
from onnxfold.settings.ports import OTHER_LAYOUT, reordering

_TABLES = (
    "input_shape", "test_shape", "pin", "input_type", "output_type", "input_layout", "output_layout", "mean",
    "std",
)  # fmt: skip
_LISTS = ("inputs", "outputs", "swap_channels", "last_token")


def in_source_terms(graph: Graph, options: Options) -> Options:
    """A name that an input or output of the source has always means that one."""
    taken = {value.name for value in (*graph.inputs, *graph.outputs)} | options.rename.keys()
    olds = {new: old for old, new in options.rename.items() if new not in taken}
    changes: dict[str, Any] = {field: _rekeyed(field, getattr(options, field), olds) for field in _TABLES}
    changes |= {field: tuple(olds.get(name, name) for name in getattr(options, field)) for field in _LISTS}
    changes["last_token"] = tuple(_before_axis(text, olds, taken) for text in changes["last_token"])
    for field in ("input_shape", "test_shape"):
        renamed = {olds[name] for name in getattr(options, field) if name in olds}
        changes[field] = {
            name: _in_source_layout(graph, name, shape, changes["input_layout"], name in renamed)
            for name, shape in changes[field].items()
        }
    # A budget is spent on the result, under its names.
    changes["max_error"] = {options.rename.get(name, name): most for name, most in options.max_error.items()}
    return replace(options, **changes)


def _rekeyed(field: str, table: Mapping[str, Any], olds: Mapping[str, str]) -> dict[str, Any]:
    for name in table:
        if olds.get(name) in table:
            raise OptionError(f"{flag_of(field)}: {olds[name]!r} is given twice, once as {name!r}.")
    return {olds.get(name, name): value for name, value in table.items()}


def _before_axis(text: str, olds: Mapping[str, str], taken: set[str]) -> str:
    name, _, axis = text.rpartition(":")
    return f"{olds[name]}:{axis}" if name in olds and text not in taken else text


def _in_source_layout(
    graph: Graph, name: str, shape: ShapeSpec, layouts: Mapping[str, str], has_new_name: bool
) -> ShapeSpec:
    """The place of the channels tells which layout a shape is in. Where it does not, the name does."""
    required = [value for value in graph.inputs if value.stored is None]
    value = next((v for v in required if v.name == name or (not name and len(required) == 1)), None)
    layout = layouts.get(value.name if value else name) or layouts.get("", "")
    if len(shape) != len(layout) or not layout:
        return shape
    own = OTHER_LAYOUT[layout]
    dims = value.declared.type.tensor_type.shape.dim if value and value.declared else ()
    count = dims[own.index("c")].dim_value if len(dims) == len(own) else 0
    fits_old, fits_new = (shape[order.index("c")] == (count if count > 0 else 3) for order in (own, layout))
    is_new = has_new_name if fits_old == fits_new else fits_new
    return tuple(shape[axis] for axis in reordering(layout, own)) if is_new else shape
