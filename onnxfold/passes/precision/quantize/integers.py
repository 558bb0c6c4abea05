"""The arithmetic that turns weights into int8. It works a piece at a time, so as to copy no whole weight."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from onnxfold.ir import Array
from onnxfold.tuples import NamedTuple

LARGEST = 127
# Without VNNI, x86 adds two neighbouring products of a uint8 and an int8 in 16 bits: 255 * 128 still fits.
_LARGEST_PAIR = 128
_BLOCK_STEPS = 255
_PIECE_ELEMENTS = 1 << 17
_TINY = np.finfo(np.float32).tiny


def _pieces(rows: Array) -> Iterator[tuple[slice, Array]]:
    step = max(_PIECE_ELEMENTS * len(rows) // max(rows.size, 1), 16)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        yield part, np.ascontiguousarray(rows[part], np.float32)


class BlockScales(NamedTuple):
    """Each block of each row has the scale `rows * steps`, which takes one byte for a block."""

    rows: Array  # float32 [row, 1, 1]
    steps: Array  # uint8 [row, block, 1]


def block_scales(rows: Array, blocks: int) -> BlockScales:
    peaks = np.concatenate(
        [np.abs(piece).reshape(len(piece), blocks, -1).max(2, keepdims=True) for _, piece in _pieces(rows)]
    )
    unit = np.maximum(peaks.max(1, keepdims=True) / (LARGEST * _BLOCK_STEPS), _TINY)
    return BlockScales(unit, np.clip(np.ceil(peaks / LARGEST / unit), 1, _BLOCK_STEPS).astype(np.uint8))


def in_blocks(rows: Array, scales: BlockScales) -> Array:
    """Return int8 of shape [row, block, element]."""
    result = np.empty(rows.shape, np.int8).reshape(*scales.steps.shape[:2], -1)
    for part, piece in _pieces(rows):
        scaled = piece.reshape(result[part].shape) / (scales.rows[part] * scales.steps[part])
        result[part] = np.rint(scaled, out=scaled)
    return result


@cache
def hadamard(size: int) -> Array:
    """Return a matrix of 1 and -1 with orthogonal columns. The size is a power of two.

    Its rows have mixed signs: the plain matrix would make one outlier of the mean that a Relu leaves.
    """
    index = np.arange(size)
    matrix = np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)], np.float32)
    signs = (index & index >> 1 & 1) ^ (index >> 2 & index >> 3 & 1)
    return matrix * (1 - 2 * signs[:, None]).astype(np.float32)


def rotated(rows: Array, block: int) -> Array:
    """Pad each row with zeros to whole blocks, and multiply each block by the Hadamard matrix."""
    if missing := -rows.shape[1] % block:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return (rows.reshape(-1, block) @ hadamard(block)).reshape(rows.shape)


def column_powers(weight: Array) -> Array:
    """Return the sum of the squares at each place of the second axis."""
    others = (0, *range(2, weight.ndim))
    return np.asarray(sum(np.square(piece).sum(others, np.float64) for _, piece in _pieces(weight)))


def product_scales(rows: Array, prepare: Callable[[Array], Array], saturates: bool) -> Array:
    """Return a scale for each row of weights, which a kernel multiplies with uint8 activations.

    Where kernels saturate, no two neighbours may add up to more than a pair can hold. That costs half a bit.
    """
    scales = np.empty(len(rows), np.float32)
    for part, piece in _pieces(rows):
        piece = prepare(piece)
        scales[part] = np.abs(piece).max(1) / LARGEST
        if saturates:  # Rounding adds less than 1 to a pair, which stays a whole number.
            pairs = np.abs(piece[:, 1:] + piece[:, :-1]).max(1, initial=0)
            scales[part] = np.maximum(scales[part], pairs / (_LARGEST_PAIR - 0.1))
    return np.maximum(scales, _TINY)


def in_rows(rows: Array, prepare: Callable[[Array], Array], scales: Array) -> Array:
    parts = [np.rint(prepare(piece) / scales[part, None]).astype(np.int8) for part, piece in _pieces(rows)]
    return np.concatenate(parts)
