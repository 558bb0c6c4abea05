"""Compare two stored tensors, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from onnx import SparseTensorProto

from onnxfold.ir import Array, Tensor, Value, dtypes
from onnxfold.ir.tensor import ProtoTensor, from_raw

_BLOCK = 1 << 16  # Elements. Packed ones of any width fill whole bytes at this count.


def _stored(value: Value) -> Tensor | SparseTensorProto:
    stored = value.const if value.stored is None else value.stored
    assert stored is not None
    return stored


def form_of(value: Value) -> dict[str, Any]:
    stored = _stored(value)
    if isinstance(stored, Tensor):
        kind, shape = dtypes.name(stored.dtype), stored.shape
    else:
        kind, shape = f"sparse({dtypes.name(stored.values.data_type)})", tuple(stored.dims)
    return {"name": value.name, "type": kind, "shape": list(shape)}


def content_of(value: Value) -> Hashable:
    stored = _stored(value)
    if isinstance(stored, ProtoTensor) and not dtypes.is_known(stored.dtype):
        return stored.dtype, stored.shape, stored.header.raw_data, tuple(stored.header.int32_data)
    if isinstance(stored, Tensor):
        return stored.dtype, stored.shape, stored.digest
    unnamed = SparseTensorProto.FromString(stored.SerializeToString())
    unnamed.values.name = unnamed.indices.name = ""
    return unnamed.SerializeToString()


def weight_difference(first: Value, second: Value) -> dict[str, Any] | None:
    """Return None if type, shape and bits are the same. Figures that make no sense for a pair are None."""
    a, b = _stored(first), _stored(second)
    change = {"a": form_of(first), "b": form_of(second), "elements": None, "largest": None}
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and _is_numeric(a) and _is_numeric(b)):
        return None if content_of(first) == content_of(second) else change
    if a.shape != b.shape:
        return change
    count, largest = 0, 0.0
    for mine, theirs in zip(_blocks(a), _blocks(b), strict=True):
        if a.dtype == b.dtype:
            if mine.tobytes() == theirs.tobytes():
                continue
            differs = (mine.view(np.uint8) != theirs.view(np.uint8)).reshape(len(mine), -1).any(1)
        wide = np.complex128 if "c" in (mine.dtype.kind, theirs.dtype.kind) else np.float64
        with np.errstate(all="ignore"):
            x, y = mine.astype(wide), theirs.astype(wide)
            unequal = (x != y) & ~(np.isnan(x) & np.isnan(y))
            gaps = np.abs(x[unequal] - y[unequal])
        count += int((differs if a.dtype == b.dtype else unequal).sum())
        largest = max(largest, math.inf if np.isnan(gaps).any() else float(gaps.max(initial=0)))
    if not count and a.dtype == b.dtype:
        return None
    return change | {"elements": count, "largest": largest if math.isfinite(largest) else None}


def _is_numeric(tensor: Tensor) -> bool:
    return dtypes.is_known(tensor.dtype) and tensor.dtype != dtypes.STRING


def _blocks(tensor: Tensor) -> Iterator[Array]:
    """Chunks differ in length with how a tensor is stored, and blocks do not."""
    held, left = bytearray(), tensor.size
    for chunk in tensor.chunks():
        held += chunk
        while left and len(held) >= (length := dtypes.byte_count(tensor.dtype, min(left, _BLOCK))):
            yield from_raw(held[:length], tensor.dtype, [min(left, _BLOCK)])
            del held[:length]
            left -= min(left, _BLOCK)
