"""Element types, as the integers of `onnx.TensorProto`."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

Array = NDArray[Any]

UNKNOWN = 0
FLOAT: int = TensorProto.FLOAT
DOUBLE: int = TensorProto.DOUBLE
FLOAT16: int = TensorProto.FLOAT16
BFLOAT16: int = TensorProto.BFLOAT16
INT4: int = TensorProto.INT4
INT8: int = TensorProto.INT8
INT16: int = TensorProto.INT16
INT32: int = TensorProto.INT32
INT64: int = TensorProto.INT64
UINT4: int = TensorProto.UINT4
UINT8: int = TensorProto.UINT8
UINT16: int = TensorProto.UINT16
UINT32: int = TensorProto.UINT32
UINT64: int = TensorProto.UINT64
BOOL: int = TensorProto.BOOL
STRING: int = TensorProto.STRING

FLOATS = frozenset({FLOAT, DOUBLE, FLOAT16, BFLOAT16})
SIGNED = frozenset({INT8, INT16, INT32, INT64})
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGERS = SIGNED | UNSIGNED
EXACT_IN_FLOAT = 2**24  # float32 holds every integer up to this.
# The rest, such as float8 and int4, have kernels for far fewer operators than the schemas allow.
ORDINARY = FLOATS | INTEGERS | {BOOL, STRING}

_NAMES: dict[int, str] = {number: name.lower() for name, number in TensorProto.DataType.items()}
_PACKED_BITS = {
    "int4": 4,
    "uint4": 4,
    "float4e2m1": 4,
    "int2": 2,
    "uint2": 2,
    "float6e2m3": 6,
    "float6e3m2": 6,
}


def is_known(dtype: int) -> bool:
    """Tell whether the installed onnx knows this element type."""
    return dtype != UNKNOWN and dtype in _NAMES


def is_rare(dtype: int) -> bool:
    """Tell whether a type is neither ordinary nor still unknown."""
    return dtype != UNKNOWN and dtype not in ORDINARY


def name(dtype: int) -> str:
    """Return the name that ONNX's schemas and text syntax use, such as `float16`."""
    return _NAMES.get(dtype) or f"type{dtype}"


@cache
def to_numpy(dtype: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(dtype))


@cache
def from_numpy(dtype: np.dtype[Any]) -> int:
    return STRING if dtype.kind in "OUS" else int(helper.np_dtype_to_tensor_dtype(dtype))


@cache
def bits(dtype: int) -> int:
    """Return the bits that one element takes in a file; a string counts as a pointer."""
    return _PACKED_BITS.get(name(dtype)) or 8 * to_numpy(dtype).itemsize


def is_packed(dtype: int) -> bool:
    """Tell whether several elements share a byte in a file. Arrays hold one a byte."""
    return bits(dtype) < 8


def byte_count(dtype: int, elements: int) -> int:
    return (elements * bits(dtype) + 7) // 8
