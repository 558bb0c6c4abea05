"""Values between the caller's interface and the source's, in numpy. It shares no code with the edit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxfold.ir import Array
from onnxfold.settings.ports import OTHER_LAYOUT, Port


def source_input(port: Port, given: Any) -> Any:
    """Return what the source gets where the caller gives this."""
    if not port.is_converted:
        return given
    x = np.einsum(f"{port.layout}->{OTHER_LAYOUT[port.layout]}", given) if port.layout else given
    if port.channels:
        x = x.take(port.channels, port.channel_axis)
    if port.mean or port.std:
        x = x.astype(port.working_dtype)
        x = (x - _per_channel(port, port.mean or [0], x)) / _per_channel(port, port.std or [1], x)
    return _as_type(x, port.dtype, port.new_dtype)


def caller_input(port: Port, x: Any) -> Any:
    """Return the nearest that a caller can give to an input of the source."""
    if not port.is_converted:
        return x
    if port.mean or port.std:
        x = x.astype(float)
        x = x * _per_channel(port, port.std or [1], x) + _per_channel(port, port.mean or [0], x)
    if port.channels:
        x = x.take(np.argsort(port.channels), port.channel_axis)
    if x.dtype.kind == "f" and not port.new_dtype.startswith("float"):
        x = np.rint(x)
    return _as_type(_in_layout(port, x), port.new_dtype, port.dtype)


def in_callers_units(port: Port, x: Array) -> Any:
    """Scale and shift a caller's floats so that the source gets them at the size that they have now."""
    return caller_input(port, source_input(port._replace(mean=(), std=()), x))


def caller_output(port: Port, y: Any) -> Any:
    """Return what the caller gets where the source gives this."""
    if not port.is_converted:
        return y
    if port.token_axis is not None:
        y = y.take(np.arange(y.shape[port.token_axis])[-1:], port.token_axis)
    return _as_type(_in_layout(port, y), port.new_dtype, port.dtype)


def _in_layout(port: Port, x: Array) -> Array:
    return np.einsum(f"{OTHER_LAYOUT[port.layout]}->{port.layout}", x) if port.layout else x


def _per_channel(port: Port, numbers: Sequence[float], x: Array) -> Array:
    shape = [len(numbers) if axis == port.channel_axis else 1 for axis in range(x.ndim)]
    return np.array(numbers, x.dtype).reshape(shape)


def _as_type(x: Array, dtype: str, other: str) -> Array:
    """`other` is the type on the other side. Types that numpy lacks pass as float32, and never change."""
    x = np.asarray(x)
    if dtype == other and not dtype.startswith("float"):
        return x.copy(order="C")
    if x.dtype.kind == "f" and "int" in dtype:
        x, limits = x.astype(np.result_type(x, np.float32)), np.iinfo(dtype)
        beyond = x.dtype.type(limits.max + 1)
        x = np.asarray(np.clip(x, limits.min, np.nextafter(beyond, -beyond)))
    with np.errstate(all="ignore"):
        return x.astype(dtype, order="C")
