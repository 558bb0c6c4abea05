"""Changes to a feed that may flip the condition of an If."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from onnxfold.ir import Value, dtypes
from onnxfold.verification.inputs.roles import small_constant
from onnxfold.verification.inputs.values import FeedMaker, Recipe, settings_of

_MOST_VISITS = 10_000
_LARGEST_SIZE = 4096


def variations_for(condition: Value, maker: FeedMaker, recipe: Recipe) -> Iterator[Recipe]:
    """Vary what the condition depends on, using the constants met on the way back to the inputs."""
    by_value, by_shape, constants = _origins(condition)
    signature = maker.signature
    specs = [spec for spec in signature.inputs if spec.value in by_value and spec.name not in maker.pins]
    for spec in specs:
        settings = settings_of(spec) or ((False, True) if spec.dtype == dtypes.BOOL else ())
        yield from (replace(recipe, choices={**recipe.choices, spec.name: value}) for value in settings)
    if flags := {spec.name: True for spec in specs if spec.dtype == dtypes.BOOL}:
        yield replace(recipe, choices={**recipe.choices, **flags})
    if any(spec.dtype in dtypes.FLOATS for spec in specs):
        yield from (replace(recipe, floats=style) for style in ("positive", "negative", "wide", "zeros"))
    if any(spec.type.HasField("optional_type") for spec in specs):
        yield replace(recipe, draw=recipe.draw + 1)
    near = [number + step for number in constants[:3] for step in (0, 1, -1)]
    for spec in specs:
        if spec.dtype in dtypes.FLOATS or spec.dtype in dtypes.INTEGERS:
            values = dict.fromkeys([*near, *(2 * n for n in constants[:3]), 0, 1, 100, -100])
            yield from (replace(recipe, choices={**recipe.choices, spec.name: value}) for value in values)
    measured = [dim for spec in signature.inputs if spec.value in by_shape for dim in spec.dims or ()]
    keys = [key for key in signature.free if key in measured]
    for size in dict.fromkeys([*(int(n) for n in near if 0 < n <= _LARGEST_SIZE), 1]):
        yield from (replace(recipe, sizes=recipe.sizes | {key: size}) for key in keys)
    for key in keys:
        for size in (recipe.sizes[key] + 1, 2 * recipe.sizes[key]):
            yield replace(recipe, sizes=recipe.sizes | {key: size})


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
