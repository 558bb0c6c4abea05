"""Changes to a feed that may flip the condition of an If."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from onnxfold.ir import Node, Value, dtypes
from onnxfold.tuples import NamedTuple
from onnxfold.verification.inputs.feeds import FeedMaker, FeedSpec, settings_of
from onnxfold.verification.inputs.roles import small_constant

_MOST_NUMBERS = 3
_LARGEST_SIZE = 4096

_Place = tuple[Node | Value, bool]  # A value's producer, or itself if it has none; whether only shapes count.


class Causes(NamedTuple):
    """What decides a value. Each mask has a bit for each input, in order."""

    by_value: int = 0
    by_shape: int = 0
    numbers: Mapping[float, int] = {}  # The nearest that are compared with, and how many nodes away.


class Conditions:
    """Follows values back to the inputs. Conditions share most of that way, so each step is taken once."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._known: dict[_Place, Causes] = {}
        for position, value in enumerate(inputs):
            self._known[value, False] = Causes(by_value=1 << position)
            self._known[value, True] = Causes(by_shape=1 << position)

    def causes_of(self, condition: Value) -> Causes:
        known, start = self._known, _place(condition, False)
        pending: list[tuple[_Place, list[_Place] | None]] = [(start, None)]
        while pending:
            place, sources = pending.pop()
            if sources is not None:
                known[place] = _merged(_compared(*place), [known[source] for source in sources])
            elif place not in known:
                sources = _sources(*place)
                pending += [(place, sources), *((source, None) for source in sources)]
        return known[start]


def variations_for(causes: Causes, maker: FeedMaker, spec: FeedSpec) -> Iterator[FeedSpec]:
    """Vary what the condition depends on, using the constants met on the way back to the inputs."""
    signature, constants = maker.signature, causes.numbers
    inputs = list(enumerate(signature.inputs))
    infos = [info for bit, info in inputs if causes.by_value >> bit & 1 and info.name not in maker.pins]
    for info in infos:
        settings = settings_of(info) or ((False, True) if info.dtype == dtypes.BOOL else ())
        yield from (replace(spec, choices={**spec.choices, info.name: value}) for value in settings)
    if flags := {info.name: True for info in infos if info.dtype == dtypes.BOOL}:
        yield replace(spec, choices={**spec.choices, **flags})
    if any(info.dtype in dtypes.FLOATS for info in infos):
        yield from (replace(spec, floats=style) for style in ("positive", "negative", "wide", "zeros"))
    if any(info.type.HasField("optional_type") for info in infos):
        yield replace(spec, draw=spec.draw + 1)
    near = [number + step for number in constants for step in (0, 1, -1)]
    for info in infos:
        if info.dtype in dtypes.FLOATS or info.dtype in dtypes.INTEGERS:
            values = dict.fromkeys([*near, *(2 * n for n in constants), 0, 1, 100, -100])
            yield from (replace(spec, choices={**spec.choices, info.name: value}) for value in values)
    measured = {dim for bit, info in inputs if causes.by_shape >> bit & 1 for dim in info.dims or ()}
    keys = [key for key in signature.free if key in measured]
    for size in dict.fromkeys([*(int(n) for n in near if 0 < n <= _LARGEST_SIZE), 1]):
        yield from (replace(spec, sizes=spec.sizes | {key: size}) for key in keys)
    for key in keys:
        for size in (spec.sizes[key] + 1, 2 * spec.sizes[key]):
            yield replace(spec, sizes=spec.sizes | {key: size})


def _place(value: Value, only_shape: bool) -> _Place:
    return value if value.producer is None else value.producer, only_shape


def _sources(at: Node | Value, only_shape: bool) -> list[_Place]:
    if isinstance(at, Value):
        owner = at.graph.owner  # A loop's variable comes from the loop's inputs.
        values = list(owner.inputs) if owner and at in at.graph.inputs else []
    else:
        values = [*at.inputs, *(at.captures() if at.subgraphs else ())]
        only_shape = only_shape or at.op in ("Shape", "Size")
    return [_place(value, only_shape) for value in values]


def _compared(at: Node | Value, only_shape: bool) -> list[float]:
    if (
        only_shape
        or isinstance(at, Value)
        or not at.op.startswith(("Equal", "Greater", "Less", "Sub", "Mod"))
    ):
        return []
    arrays = map(small_constant, at.inputs)
    numbers = [a.item() for a in arrays if a is not None and a.size == 1 and a.dtype.kind in "iuf"]
    return [number for number in numbers if abs(number) < 1e9]


def _merged(own: list[float], sources: list[Causes]) -> Causes:
    by_value = by_shape = 0
    found = [(number, 0) for number in own]
    for source in sources:
        by_value, by_shape = by_value | source.by_value, by_shape | source.by_shape
        found += [(number, distance + 1) for number, distance in source.numbers.items()]
    nearest: dict[float, int] = {}
    for number, distance in sorted(found, key=lambda item: item[1]):
        if len(nearest) < _MOST_NUMBERS:
            nearest.setdefault(number, distance)
    return Causes(by_value, by_shape, nearest)
