"""The check of a model whose inputs or outputs are renamed or converted, and the user's inputs for it.

The model with the edits alone stands in for the source, so every later stage meets one interface. The check
takes the outputs that it expects from the source itself.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TypeProto, helper

from onnxfold.ir import Array, Value, dtypes
from onnxfold.passes.edit.interface import edit_only
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.search import Replay
from onnxfold.rewrite import Plan
from onnxfold.settings.options import CheckOptions, Edits, Options
from onnxfold.settings.ports import Port
from onnxfold.verification import InterfaceEdits
from onnxfold.verification.inputs.mapping import caller_input, source_input
from onnxfold.verification.inputs.signature import declared_dims
from onnxfold.verification.inputs.user_data import check_test_shapes, converted, read_feeds
from onnxfold.verification.options import Origin, Part


class Converted:
    """`options` are the user's, with any data as the source takes it."""

    def __init__(self, replay: Replay, plan: Plan, options: Options) -> None:
        self._model = replay.load()
        inputs = [value for value in self._model.graph.inputs if value.const is None]
        self._old = {value.name: _type_of(value) for value in inputs}
        required = [v.name for v in inputs if v.stored is None and v.name not in options.pin]
        self._ports = edit_only(self._model, plan, options.part(Edits))
        self._new = {value.name: _type_of(value) for value in self._model.graph.inputs}
        self.options = options
        if options.data is not None:
            ports = {name: port for name, port in self._ports.inputs.items() if name in self._old}
            types = {
                name: TypeProto() if name in ports and ports[name].is_converted else self._loose(declared)
                for name, declared in self._old.items()
            }
            feeds = read_feeds(options.data, types, required, {p.new_name: n for n, p in ports.items()})
            data = [{n: self._for_source(origin, n, v) for n, v in f.items()} for origin, f in feeds.items()]
            self.options = replace(options, data=tuple(data))

    def stand_in(
        self, source: Path, edits: InterfaceEdits, resources: ExitStack
    ) -> tuple[Path, InterfaceEdits]:
        """Return what to check against, in place of this source with these edits."""
        parts = edits.origin.parts if edits.origin else [Part(source.absolute())]
        rest = InterfaceEdits(
            trust_dim_names=edits.trust_dim_names,
            test_sizes=edits.test_sizes,
            origin=Origin(parts, self._ports, edits.pin),
        )
        return resources.enter_context(temporary_file(self._model)), rest

    def fitted(self, options: CheckOptions) -> CheckOptions:
        """Turn test inputs for the source into ones for the result."""
        names = (*self._old, *self.options.inputs)
        ports = {name: self._port(name) for name in names if name not in self.options.pin}
        ports = {name: port for name, port in ports.items() if port.new_name in self._new}
        check_test_shapes(options.test_shape, {n: self._loose(t) for n, t in self._old.items()})
        shapes = {
            ports[n].new_name: ports[n].for_caller(s) for n, s in options.test_shape.items() if n in ports
        }
        cuts = set(self.options.inputs) - self._old.keys()  # A source that does not run gives them no data.
        feeds = [feed for feed in options.data or () if isinstance(feed, Mapping) and feed.keys() >= cuts]
        data = [
            {p.new_name: caller_input(p, feed[n]) for n, p in ports.items() if n in feed} for feed in feeds
        ]
        changed = {port.new_name: port for port in self._ports.inputs.values()}
        return replace(options, test_shape=shapes, data=tuple(data) or None, ports=changed)

    def _port(self, name: str) -> Port:
        return self._ports.inputs.get(name, Port(name, name))

    def _loose(self, declared: TypeProto) -> TypeProto:
        """Under --input-shape, data may have the old sizes or the new ones, which a later stage sorts out."""
        declared = TypeProto.FromString(declared.SerializeToString())
        for dim in declared.tensor_type.shape.dim if self.options.input_shape else ():
            dim.Clear()
        return declared

    def _for_source(self, origin: str, name: str, given: Any) -> Any:
        port = self._port(name)
        if not port.is_converted:
            return given
        old, new = self._old[name], self._new[port.new_name]
        is_callers = _is_callers(port, np.asarray(given), old, new)
        declared = self._loose(new if is_callers else old)
        if port.channel_count and declared.tensor_type.shape.dim:
            axis = port.layout.index("c") if is_callers and port.layout else port.channel_axis
            declared.tensor_type.shape.dim[axis].dim_value = port.channel_count
        array = converted(origin, name, given, declared)
        if is_callers:
            return source_input(port, array)
        if array.dtype.kind in "iu":  # Floats are rounded to what the caller can give, but ids must fit.
            converted(origin, name, array, helper.make_tensor_type_proto(new.tensor_type.elem_type, None))
        return array


def _type_of(value: Value) -> TypeProto:
    return TypeProto() if value.declared is None else value.declared.type


def _is_callers(port: Port, array: Array, old: TypeProto, new: TypeProto) -> bool:
    """Tell an array for the result from one for the source: by its shape, its type, or else its values."""
    signs: list[list[int]] = [
        [_misfits(array, declared) for declared in (old, new)] if port.layout else [],
        [array.dtype.name != name for name in (port.dtype, port.new_dtype)],
        [(array.dtype.kind == "f") != (t.tensor_type.elem_type in dtypes.FLOATS) for t in (old, new)],
    ]
    for against_old, against_new in filter(None, signs):
        if against_old != against_new:
            return against_old > against_new
    if not (port.mean or port.std) or array.dtype.kind not in "fiu":
        return False
    normalized = (array - np.mean(port.mean or 0)) / np.mean(port.std or 1)
    return _distance_from_unit(normalized) < _distance_from_unit(array.astype(float))


def _misfits(array: Array, declared: TypeProto) -> int:
    pairs = zip(declared_dims(declared) or (), array.shape, strict=False)
    return sum(isinstance(dim, int) and dim != size for dim, size in pairs)


def _distance_from_unit(array: Array) -> float:
    """Normalizing is meant to bring values near 1 in size, and their mean near 0."""
    return abs(math.log(float(np.abs(array).mean()) or 1)) + abs(float(array.mean())) if array.size else 0
