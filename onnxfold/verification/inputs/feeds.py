"""Make a feed from a spec. The same spec and seed give the same feed."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from onnx import TypeProto

from onnxfold.ir import Array, dtypes
from onnxfold.runtimes import Values
from onnxfold.verification.inputs.mapping import in_callers_units
from onnxfold.verification.inputs.signature import InputInfo, Signature, Sizes

EdgeStyle = Literal["whole", "bounds", "signs", "flat", "offset"]
FloatStyle = (
    Literal["normal", "positive", "negative", "small", "wide", "zeros", "above one", "quiet"] | EdgeStyle
)
IntStyle = Literal["by role", "small", "ones", "zeros"]
Shape = tuple[int, ...]

_WORDS = ("the", "quick", "Brown", "fox", "a", "of", "état", "12", "")
_OPEN_SIZES = (3, 4, 5, 6, 2)  # For an input of unknown rank.
_FEW = 4  # An input this small is a setting, such as a speed, rather than data.
_MOST_SHUFFLED = 1 << 17  # Shuffling more takes as long as a run.
_SURE_DRAWS = 64  # With so many for each value, chance leaves none out.
_EDGE_STYLES = get_args(EdgeStyle)
_FLAT = 1024.0  # A power of two, whose sums and squares are exact.
_OFFSET = 1000.0
_QUIET = 0.1  # For what conditions a model, such as a voice. Louder noise there predicts far longer results.


@dataclass(frozen=True)
class FeedSpec:
    sizes: Sizes
    draw: int = 0
    floats: FloatStyle = "normal"
    ints: IntStyle = "by role"
    sums: bool = True  # Sizes that look like sums of others are.
    rank: int = 2  # Of inputs whose rank is unknown.
    length_axis: int = 0  # Which of the likely axes a length measures.
    choices: Mapping[str, Any] = field(default_factory=dict)  # Inputs filled with one value, or a cycle.
    dims: Mapping[tuple[str, int], int] = field(default_factory=dict)  # Single dims that leave their size.


class FeedMaker:
    def __init__(self, signature: Signature, seed: int, pins: Mapping[str, Any]) -> None:
        self.signature, self._seed, self.pins = signature, seed, pins

    def shapes(self, spec: FeedSpec) -> dict[str, Shape]:
        sizes = self.signature.with_sums(spec.sizes) if spec.sums else spec.sizes
        return {
            info.name: _OPEN_SIZES[: spec.rank] if info.dims is None else tuple(
                dim if isinstance(dim, int) else spec.dims.get((info.name, axis), sizes[dim])
                for axis, dim in enumerate(info.dims)
            )
            for info in self.signature.inputs
        }  # fmt: skip

    def elements(self, spec: FeedSpec) -> int:
        return sum(map(math.prod, self.shapes(spec).values()))

    def make(self, spec: FeedSpec) -> Values:
        shapes = self.shapes(spec)
        feed: Values = {}
        for info in self.signature.inputs:
            if info.name in self.pins:
                feed[info.name] = np.asarray(self.pins[info.name], dtypes.to_numpy(info.dtype))
                continue
            feed[info.name] = _Filler(self.signature, info, spec, shapes, self._seed).value(info.type)
        return feed


def takes_edge_values(info: InputInfo) -> bool:
    """Tell whether an input holds plain numbers, as opposed to indices, masks, sizes or categories."""
    role = info.role
    is_number = info.dtype in dtypes.FLOATS or (info.dtype in dtypes.INTEGERS and any(info.bounds))
    has_role = role.is_mask or role.is_length or role.is_position or role.indexes or role.operand_of
    return is_number and not (has_role or role.table_size or role.resizes or settings_of(info))


def settings_of(info: InputInfo) -> Sequence[Any]:
    """Return the values worth trying for a flag, or for a number that is compared with constants."""
    if info.dims is None or any(dim != 1 for dim in info.dims) or not info.type.HasField("tensor_type"):
        return ()
    if info.dtype == dtypes.BOOL:
        return (False, True)
    if info.dtype == dtypes.STRING or not info.role.compared or info.role.is_length:
        return ()
    values = info.role.compared[:12]
    # Half of a rate or a size is the likeliest to be valid too.
    others = (max(values) // 2, min(values) - 1, max(values) + 1)
    return [
        *values,
        next(other for other in others if other not in values and (other >= 0 or min(values) < 0)),
    ]


@dataclass
class _Filler:
    signature: Signature
    info: InputInfo
    spec: FeedSpec
    shapes: Mapping[str, Shape]
    seed: int

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.spec.draw, zlib.crc32(ascii(self.info.name).encode())])

    def value(self, declared: TypeProto) -> Any:
        kind = declared.WhichOneof("value")
        if kind == "optional_type":
            return None if self.spec.draw % 2 else self.value(declared.optional_type.elem_type)
        if kind == "sequence_type":
            return [self.value(declared.sequence_type.elem_type) for _ in range(3 + self.spec.draw % 2)]
        if kind == "map_type":
            return self._map(declared.map_type)
        dtype = dtypes.to_numpy(self.info.dtype or dtypes.FLOAT)
        with np.errstate(all="ignore"):
            array, port = np.asarray(self._tensor(self.shapes[self.info.name])).astype(dtype), self.info.port
            is_scaled = (port.mean or port.std) and dtype.kind == "f" and self.spec.floats not in _EDGE_STYLES
            return in_callers_units(port, array) if is_scaled else array

    def _map(self, declared: TypeProto.Map) -> dict[Any, Any]:
        known = self.info.columns[0].categories if self.info.columns else []
        keys = known or (_WORDS[:3] if declared.key_type == dtypes.STRING else range(3))
        kind = declared.value_type.tensor_type.elem_type
        convert = str if kind == dtypes.STRING else float if kind in dtypes.FLOATS else int
        return {key: convert(self.random.uniform(0, 5)) for key in keys}

    def _tensor(self, shape: Shape) -> Array:
        info = self.info
        if info.name in self.spec.choices:
            return np.resize(self.spec.choices[info.name], shape)
        if 0 in shape:
            return np.zeros(shape)
        if settings := settings_of(info):
            return np.full(shape, settings[0])
        if info.role.is_mask and self.spec.ints == "by role" and shape:
            return self._mask(shape)
        if info.role.resizes:
            return self._resize_operand(shape)
        if self.spec.floats in _EDGE_STYLES and takes_edge_values(info) and not self._is_setting(shape):
            return self._edge_values(shape)
        values = self._generic(shape)
        for position, column in enumerate(info.columns):
            part = values[..., position] if len(info.columns) > 1 else values
            if (sample := column.sample(part.size, self.random)) is not None:
                part[...] = sample.reshape(part.shape)
        return values

    def _generic(self, shape: Shape) -> Array:
        info, random = self.info, self.random
        if info.dtype == dtypes.BOOL:
            return np.array(random.random(shape) < 0.5)
        if info.dtype == dtypes.STRING:
            words = info.role.compared + list(_WORDS) if self.spec.ints == "by role" else list("1234")
            return np.array(random.choice(np.array(words, object), shape), object)
        is_whole = info.dtype in dtypes.INTEGERS or info.role.table_size is not None
        values = np.array(self._integers(shape) if is_whole else self._floats(shape))
        special = [*info.role.compared, *[math.nan] * (info.role.may_be_nan and not is_whole)]
        if special and not info.role.is_length and self.spec.ints == "by role":
            # Many constants are the categories of a one-hot code; a few are markers, such as padding.
            hits = random.random(shape) < (1 if len(special) > 16 else 0.2)
            hits = hits | (np.arange(values.size).reshape(shape) == values.size - 1)
            values = np.where(hits, random.choice(special, shape), values)
        return values

    def _floats(self, shape: Shape) -> Array:
        style = self.spec.floats
        if style == "above one":
            return self.random.uniform(1, 3, shape)
        if style in ("positive", "negative"):
            return self.random.uniform(0.05, 1, shape) * (1 if style == "positive" else -1)
        if style in ("normal", "quiet", *_EDGE_STYLES) and self._is_few(shape):
            return self.random.uniform(0.6, 1.2, shape)
        scale = {"small": 0.03, "wide": 8, "zeros": 0}.get(style, 1)
        if style == "quiet" and all(isinstance(dim, int) for dim in self.info.dims or ("",)):
            scale = _QUIET
        kind = np.float64 if self.info.dtype == dtypes.DOUBLE else np.float32
        return self.random.standard_normal(shape, kind) * scale

    def _is_few(self, shape: Shape) -> bool:
        return math.prod(shape) <= _FEW and len(self.shapes) > 1 and len(shape) < 2

    def _is_setting(self, shape: Shape) -> bool:
        """A speed or a count of 1000 could ask for any amount of memory."""
        return self._is_few(shape) and self.spec.floats in ("flat", "offset", "whole")

    def _edge_values(self, shape: Shape) -> Array:
        style, random = self.spec.floats, self.random
        if style == "flat":
            values = np.full(shape, _FLAT)
        elif style == "offset":
            values = _OFFSET + random.standard_normal(shape)
        elif style == "signs":
            values = random.choice((-1, 1), shape)
        elif style == "bounds" and self.info.bounds:
            values = self._around(self.info.bounds, shape)
        else:  # Pixels, and counts.
            is_pixel = random.random(shape) < 0.5
            values = np.where(is_pixel, self._spanning(256, shape), self._spanning(17, shape))
        if self.info.dtype in dtypes.INTEGERS:
            limits = np.iinfo(dtypes.to_numpy(self.info.dtype))
            values = np.clip(np.rint(values), limits.min, limits.max)
        return np.asarray(values)

    def _around(self, bounds: Sequence[float], shape: Shape) -> Array:
        """Return the bounds, a value beyond each end, and round numbers between them."""
        low, high = bounds[0], bounds[-1]
        span = high - low or abs(high) or 1.0
        step = 1.0 if span >= 8 else 2.0 ** math.floor(math.log2(span / 16))
        count = math.prod(shape)
        values = (math.floor(low / step) + self._spanning(int(span / step) + 2, (count,))) * step
        marks = self.random.permutation([*bounds, low - span, high + span])[: max(count * 2 // 3, 1)]
        values[: len(marks)] = marks
        return self.random.permutation(values).reshape(shape)

    def _resize_operand(self, shape: Shape) -> Array:
        """Return scales or sizes that leave the batch and the channels alone, as most modes require."""
        count, draw = math.prod(shape), self.spec.draw
        data = self.shapes.get(self.info.role.resizes or "", ())
        factors = np.ones(count)
        inner = slice(2 if count > 2 else 0, None)
        factors[inner] = np.resize(np.roll((2, 3, 1.5), draw), factors[inner].size)
        if self.info.dtype in dtypes.INTEGERS:
            factors = np.ceil(factors * (data if len(data) == count else self.spec.length_axis + 1))
        return factors.reshape(shape)

    def _integers(self, shape: Shape) -> Array:
        role, style, random = self.info.role, self.spec.ints, self.random
        if style in ("ones", "zeros"):
            return np.full(shape, int(style == "ones"))
        if style == "small":
            return random.integers(0, 2, shape)
        if role.is_length:
            longest = self._measured_length()
            lengths = random.integers((longest + 1) // 2, max(longest, 2), math.prod(shape))
            lengths[0] = longest
            return np.minimum(lengths, longest).reshape(shape)
        if role.is_position and shape:
            return np.broadcast_to(
                (self._past() + np.arange(shape[-1])) % (role.table_size or 1 << 30), shape
            )
        if role.indexes or role.table_size:
            return self._spanning(role.table_size or self._open_table_size(), shape)
        if role.operand_of:
            return self._operand(*role.operand_of, shape)
        if (
            dtypes.bits(self.info.dtype) <= 16 and math.prod(shape) > _FEW
        ):  # Pixels, samples or quantized data.
            limits = np.iinfo(dtypes.to_numpy(self.info.dtype))
            return random.integers(limits.min, limits.max, shape, endpoint=True)
        if math.prod(shape) <= _FEW:
            return random.integers(2, 5, shape)
        is_signed = self.spec.floats in ("wide", "negative") and self.info.dtype in dtypes.SIGNED
        return random.integers(1, 10, shape) * (random.choice((-1, 1), shape) if is_signed else 1)

    def _spanning(self, size: int, shape: Shape) -> Array:
        """Draw one index from each equal part of a table."""
        count = math.prod(shape)
        if count > _MOST_SHUFFLED and 0 < size < count // _SURE_DRAWS:
            return self.random.integers(0, size, shape)
        spread = (np.arange(count) + self.random.random(count)) * size / count
        return self.random.permutation(spread.astype(np.int64)).reshape(shape)

    def _open_table_size(self) -> int:
        sizes = [
            shape[axis]
            for table, axis in self.info.role.indexes
            if (shape := self.shapes.get(table.name)) and -len(shape) <= axis < len(shape)
        ]
        return min(sizes, default=2)

    def _operand(self, op: str, index: int, shape: Shape) -> Array:
        """Return a shape, axes or bounds that suit any data."""
        count = math.prod(shape)
        if op == "Reshape":
            return np.roll([-1] + [1] * (count - 1), self.spec.draw).reshape(shape)
        if op in ("Squeeze", "Unsqueeze") or index == 3:
            return np.arange(count).reshape(shape)
        return np.full(shape, 3 if index == 2 else self.spec.draw % 2 if (op, index) == ("Slice", 1) else 1)

    def _measured_length(self) -> int:
        """Choose among the axes of the larger inputs: dynamic ones first, and not the batch."""
        own = self.shapes[self.info.name]
        ranked = [
            (size in own, isinstance(dim, int), size)
            for info in self.signature.inputs
            if info.dims and len(info.dims) > max(len(own), 1)
            for dim, size in zip(info.dims, self.shapes[info.name], strict=True)
        ]
        likely = [size for *_, size in sorted(ranked, key=lambda entry: entry[:2]) if size] or [4]
        longest = likely[self.spec.length_axis % len(likely)]
        return min(longest, (self.info.role.table_size or longest + 1) - 1)

    def _mask(self, shape: Shape) -> Array:
        """Mostly ones, with a padded tail. Beside a filled cache the padding comes first."""
        length = shape[-1]
        rows = np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
        kept = np.where(rows > 0, length - 1 - (rows - 1) % max(length // 2, 1), length)
        if rows.size == 1 and self.spec.draw % 2:
            kept = kept - length // 4
        mask = np.arange(length) < np.maximum(kept, 1)
        return mask[..., ::-1] if self._past() else mask

    def _past(self) -> int:
        sizes = self.signature.sizes
        return max((n for key, n in self.spec.sizes.items() if sizes[key].kind == "past"), default=0)
