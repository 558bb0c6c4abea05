"""The ranges of a source's tensors, and overflow in its float16 form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from onnxfold.ir import Array
from onnxfold.ops.traits import RECURRENT
from onnxfold.runtimes import Values
from onnxfold.verification.acceptance import FLOAT16
from onnxfold.verification.probes.model import ModelUnderTest
from onnxfold.verification.tolerance import is_float, largest_finite

_LARGEST_HALF = 65504.0
_FILL_VALUE = 1e8  # A mask's stand-in for minus infinity, which may as well become that.
_BATCH_ELEMENTS = 120_000_000


def float_tensors(model: ModelUnderTest, feed: Values) -> Iterator[tuple[str, Array]]:
    """Yield every float tensor that the model computes, in order, a memory's worth at a time."""
    flat = model.along_path_of(feed)
    constants = {value.name for value in flat.ir.graph.values() if value.const is not None}
    computed = [value.name for node in flat.ir.graph for value in node.outputs if value.name]
    names = [name for name in computed if name not in constants and name not in flat.flow.containers]
    batches: list[list[str]] = [[]]
    held = 0
    for name, size in flat.sizes(feed, names).items():
        if (held := held + size) > _BATCH_ELEMENTS and batches[-1]:
            batches.append([])
            held = size
        batches[-1].append(name)
    for batch in filter(None, batches):
        yield from ((name, value) for name, value in flat.fetch(feed, batch).items() if is_float(value))


def ranges_on(model: ModelUnderTest, feeds: Iterable[Values]) -> dict[str, float]:
    """Return the largest finite magnitude of each float tensor."""
    ranges: dict[str, float] = {}
    for feed in feeds:
        for name, value in chain(feed.items(), float_tensors(model, feed)):
            if is_float(value):
                ranges[name] = max(largest_finite(value), ranges.get(name, 0.0))
    return ranges


def follows_overflow(model: ModelUnderTest, name: str, feed: Values, ordinary: Values) -> bool:
    """Tell whether a tensor is computed from one that overflows float16 on `feed`, though not on `ordinary`.

    Whether a run shows that depends on the nodes around it, so its result there is worth nothing.
    """

    def infinite(values: Values) -> set[str]:
        return {n for n, v in float_tensors(model, values) if v.dtype == np.float16 and np.isinf(v).any()}

    if model.flow.rounding.get(name, 0.0) < FLOAT16.rounding:
        return False
    flat = model.along_path_of(feed).flow
    return not (infinite(feed) - infinite(ordinary)).isdisjoint({name, *flat.above([name])})


def follows_hidden_nan(model: ModelUnderTest, name: str, feed: Values) -> bool:
    """Tell whether a tensor is computed from a recurrent layer that gets NaN or Inf on `feed`.

    onnxruntime's LSTM and GRU with a bias make numbers of those, where their formulas give NaN.
    """
    if all(node.op not in RECURRENT for node in model.ir.graph.all_nodes()):
        return False
    flat = model.along_path_of(feed).flow
    nodes = filter(None, map(flat.producers.get, {name, *flat.above([name])}))
    read = {node.inputs[0].name for node in nodes if node.op in RECURRENT}
    tensors = chain(feed.items(), float_tensors(model, feed)) if read else ()
    return any(n in read and not np.isfinite(value).all() for n, value in tensors)


def first_overflow(
    candidate: ModelUnderTest, feed: Values, ranges: dict[str, float]
) -> tuple[str, str] | None:
    """Return the first float16 tensor that overflows, and how.

    The CPU provider computes in float32 between float16 nodes, so outputs hide overflow. A tensor
    that is fetched gets rounded, and shows it.
    """
    after_infinity = False  # Then later ones may only be passing it on.
    for name, value in float_tensors(candidate, feed):
        if value.dtype != np.float16 or np.isfinite(value).all():
            continue
        largest = ranges.get(name)
        if largest is not None and _LARGEST_HALF < largest < _FILL_VALUE:
            return name, f"it reaches {largest:.3g}, beyond float16's {_LARGEST_HALF:.0f}"
        if np.isposinf(value).any() and (not after_infinity if largest is None else largest > _LARGEST_HALF):
            return name, "it overflows float16"
        after_infinity = True
    return None
