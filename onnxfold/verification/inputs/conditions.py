"""Changes to a feed that may flip the condition of an If."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from onnxfold.ir import Value, dtypes
from onnxfold.verification.inputs.feeds import FeedMaker, FeedSpec, settings_of
from onnxfold.verification.inputs.roles import small_constant

_MOST_VISITS = 10_000
_LARGEST_SIZE = 4096


def variations_for(condition: Value, maker: FeedMaker, spec: FeedSpec) -> Iterator[FeedSpec]:
    """Vary what the condition depends on, using the constants met on the way back to the inputs."""
    by_value, by_shape, constants = _origins(condition)
    signature = maker.signature
    infos = [info for info in signature.inputs if info.value in by_value and info.name not in maker.pins]
    for info in infos:
        settings = settings_of(info) or ((False, True) if info.dtype == dtypes.BOOL else ())
        yield from (replace(spec, choices={**spec.choices, info.name: value}) for value in settings)
    if flags := {info.name: True for info in infos if info.dtype == dtypes.BOOL}:
        yield replace(spec, choices={**spec.choices, **flags})
    if any(info.dtype in dtypes.FLOATS for info in infos):
        yield from (replace(spec, floats=style) for style in ("positive", "negative", "wide", "zeros"))
    if any(info.type.HasField("optional_type") for info in infos):
        yield replace(spec, draw=spec.draw + 1)
    near = [number + step for number in constants[:3] for step in (0, 1, -1)]
    for info in infos:
        if info.dtype in dtypes.FLOATS or info.dtype in dtypes.INTEGERS:
            values = dict.fromkeys([*near, *(2 * n for n in constants[:3]), 0, 1, 100, -100])
            yield from (replace(spec, choices={**spec.choices, info.name: value}) for value in values)
    measured = [dim for info in signature.inputs if info.value in by_shape for dim in info.dims or ()]
    keys = [key for key in signature.free if key in measured]
    for size in dict.fromkeys([*(int(n) for n in near if 0 < n <= _LARGEST_SIZE), 1]):
        yield from (replace(spec, sizes=spec.sizes | {key: size}) for key in keys)
    for key in keys:
        for size in (spec.sizes[key] + 1, 2 * spec.sizes[key]):
            yield replace(spec, sizes=spec.sizes | {key: size})


def _origins(condition: Value) -> tuple[set[Value], set[Value], list[float]]:
    """Return the values whose contents decide, those whose shapes do, and the numbers compared with."""
    by_value: set[Value] = set()
    by_shape: set[Value] = set()
    constants: list[float] = []
    pending, seen = [(condition, False)], {(condition, False)}
    for value, only_shape in pending:
        (by_shape if only_shape else by_value).add(value)
        node = value.producer
        if node is None:
            owner = value.graph.owner  # A loop's variable comes from the loop's inputs.
            sources = list(owner.inputs) if owner and value in value.graph.inputs else []
        else:
            sources = [*node.inputs, *(node.captures() if node.subgraphs else ())]
            if not only_shape and node.op.startswith(("Equal", "Greater", "Less", "Sub", "Mod")):
                arrays = [small_constant(source) for source in sources]
                numbers = [
                    a.item() for a in arrays if a is not None and a.size == 1 and a.dtype.kind in "iuf"
                ]
                constants += [number for number in numbers if abs(number) < 1e9]
            only_shape = only_shape or node.op in ("Shape", "Size")
        for source in sources:
            if (source, only_shape) not in seen and (not only_shape or len(seen) < _MOST_VISITS):
                seen.add((source, only_shape))
                pending.append((source, only_shape))
    return by_value, by_shape, list(dict.fromkeys(constants))
