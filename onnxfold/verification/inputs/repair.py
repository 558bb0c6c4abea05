"""Learn from a failed run: the sizes that its error quotes suggest sizes that may work."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxfold.ir import Node, dtypes
from onnxfold.runtimes import BadValueError, RunError
from onnxfold.verification.inputs.feeds import FeedSpec
from onnxfold.verification.inputs.roles import small_constant, stated_shape
from onnxfold.verification.inputs.signature import Signature

_COMMON_SIZES = (16, 32, 64, 128, 224, 256, 512, 28, 48, 96, 112, 160, 192, 299, 320, 384, 416, 448, 640)
_SIGNAL_SIZES = (2048, 4096, 16000, 48000)
_LARGEST = {"batch": 512, "past": 4096, "plain": 4096, "spatial": 1 << 19}
_MOST_NUMBERS = 10
_MOST_CHANGES = 2000  # Far more than are ever tried. Each costs time for every dim of the model.


def repairs(signature: Signature, spec: FeedSpec, error: RunError, node: Node | None) -> Iterator[FeedSpec]:
    """Yield changes to a spec that failed at `node`, the likeliest first."""
    keys = [key for key in signature.free if not (spec.sums and signature.sizes[key].terms)]
    numbers = _numbers(error.sizes, node)
    changes = [
        change
        for change in itertools.islice(_size_changes(signature, spec, keys, numbers), _MOST_CHANGES)
        if all(0 < size <= _LARGEST[signature.sizes[key].kind] for key, size in change.items())
    ]
    # Large batches and images are slow to try, and rarely what is wanted.
    changes.sort(key=lambda change: _is_costly(signature, spec, change))
    sized = (replace(spec, sizes=spec.sizes | change) for change in changes)
    if not isinstance(error, BadValueError):
        yield from itertools.islice(sized, 12)
    yield from _value_changes(signature, spec)
    yield from itertools.islice(_single_dim_changes(signature, spec, numbers), 30)
    yield from sized


def _single_dim_changes(signature: Signature, spec: FeedSpec, numbers: list[int]) -> Iterator[FeedSpec]:
    """Dims that share a name, or have none, need not be equal."""
    places = signature.places
    counts = Counter(key for *_, key in places)
    for name, axis, key in reversed(places):
        size = spec.dims.get((name, axis), spec.sizes[key])
        for number in numbers if counts[key] > 1 and size in numbers else ():
            if number <= _LARGEST[signature.sizes[key].kind]:
                yield replace(spec, dims={**spec.dims, (name, axis): number})


def _is_costly(signature: Signature, spec: FeedSpec, change: dict[str, int]) -> bool:
    batches = [size for key, size in change.items() if signature.sizes[key].kind == "batch"]
    others = [size for key, size in (spec.sizes | change).items() if signature.sizes[key].kind == "spatial"]
    return max(batches, default=0) > 8 or math.prod(others) > 512 * 512


def _value_changes(signature: Signature, spec: FeedSpec) -> Iterator[FeedSpec]:
    inputs = signature.inputs
    if any(info.role.is_length for info in inputs):
        yield from (replace(spec, length_axis=axis) for axis in (1, 2))
    if any(size.terms for size in signature.sizes.values()):
        yield replace(spec, sums=not spec.sums)
    if any(info.dims is None for info in inputs):
        yield from (replace(spec, rank=rank) for rank in (1, 3, 4, 0, 5))
    if any(info.dtype not in dtypes.FLOATS or info.role.is_mask for info in inputs):
        yield from (replace(spec, ints=style) for style in ("small", "ones", "zeros"))
    yield from (replace(spec, floats=style) for style in ("positive", "above one"))


def _size_changes(
    signature: Signature, spec: FeedSpec, keys: list[str], numbers: list[int]
) -> Iterator[dict[str, int]]:
    now = spec.sizes
    inner = [key for key in keys if signature.sizes[key].kind in ("plain", "spatial")]
    spatial = [key for key in keys if signature.sizes[key].kind == "spatial"]
    # A size that the message quotes may have to equal another number in it.
    quoted = [key for key in keys if now[key] in numbers and (now[key] != 1 or len(numbers) == 2)]
    for number in numbers:
        yield from ({key: number} for key in quoted if number != 1)
    yield _aligned(signature, spec)
    if spatial:
        yield from ({key: now[key] // 2} for key in spatial[:3])
        yield {key: 2 * now[key] for key in spatial}
    for key in quoted:
        yield from ({key: math.ceil(now[key] / number) * number} for number in numbers)
    for ours, wanted in itertools.permutations(numbers, 2):
        for key in inner:
            if ours > 1 and now[key] * wanted % ours == 0:
                yield {key: now[key] * wanted // ours}
        if len(inner) == 2:  # An image, whose patches may have a class token beside them.
            areas = (now[inner[0]] * now[inner[1]] * (wanted - n) / max(ours - n, 1) for n in (0, 1))
            yield from (dict.fromkeys(inner, int(area**0.5)) for area in areas if (area**0.5).is_integer())
    yield from (dict.fromkeys(group, size) for group, size in ((inner, 12), (keys, 4), (keys, 1)))
    yield from ({key: 1} for key in keys if now[key] != 1)
    for size in (*_COMMON_SIZES, 1024, *(_SIGNAL_SIZES if len(spatial) == 1 else ())):
        yield dict.fromkeys(inner, size)
    for size in (*numbers, 2, 3, 4, 8, *_COMMON_SIZES[:7]):
        yield from ({key: size} for key in keys)


def _aligned(signature: Signature, spec: FeedSpec) -> dict[str, int]:
    """Make the dims in the same place of all inputs agree, whatever their names."""
    first: dict[int, int] = {}
    return {
        key: first.setdefault(axis, spec.sizes[key])
        for _, axis, key in signature.places
        if signature.sizes[key].kind != "past"
    }


def _numbers(quoted: Sequence[int], node: Node | None) -> list[int]:
    """Return the sizes in an error, then those in the failed node's constants and attributes."""
    found = list(quoted)
    if node is not None and node.op in ("Split", "SplitToSequence"):  # The pieces add up to the axis.
        pieces = small_constant(node.input(1))
        found.insert(0, int(sum(node.attr("split", ()) if pieces is None else pieces.flat)))
        found.append(len(node.outputs))
    for value in node.inputs if node else ():
        constant = small_constant(value)
        if constant is not None and constant.dtype.kind == "i" and constant.size <= 8:
            found += constant.ravel().tolist()
        elif value.const is not None or value.stored is not None:
            found += [size for size in stated_shape(value) or () if size]
    found += [value for value in (node.attributes.values() if node else ()) if isinstance(value, int)]
    return [number for number in dict.fromkeys(found) if number > 0][:_MOST_NUMBERS]
