"""Constant tensors. Contents are read on demand, and only small ones are kept in memory."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxfold.ir import dtypes
from onnxfold.ir.dtypes import Array
from onnxfold.tuples import NamedTuple

SMALL_BYTES = 16 * 1024
CHUNK_BYTES = 1024 * 1024
HEAD_BYTES = 64
_COPIED_BYTES = 256
# A deferred tensor is recomputed on each read, so long recipes are computed once instead.
MAX_DEFERRED_STEPS = 24
# A large tensor that is read whole this often, as for one piece at a time, then stays in memory.
_MAX_WHOLE_READS = 64

_Answer = TypeVar("_Answer")


class Summary(NamedTuple):
    """The range of a tensor. A NaN anywhere makes both ends NaN; an empty tensor spans 0 to 0."""

    min: Any
    max: Any


class _SameBytes:
    """Compares like an array's bytes, without keeping a copy of them."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    def __hash__(self) -> int:
        return hash(self._array.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameBytes) and self._array.tobytes() == other._array.tobytes()


class Tensor(ABC):
    """An immutable constant. `header` is its source proto, which has the fields we only pass on."""

    __slots__ = ("_answers", "_array", "_digest", "_reads", "_summary", "dtype", "header", "shape", "size")
    steps = 0

    def __init__(self, dtype: int, shape: Sequence[int], header: TensorProto | None = None) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self.size = math.prod(self.shape)
        self.header = header
        self._array: Array | None = None
        self._summary: Summary | None = None
        self._digest: bytes | None = None
        self._reads = 0
        self._answers: dict[object, Any] | None = None

    @abstractmethod
    def _read(self) -> Array: ...

    @property
    def nbytes(self) -> int:
        return dtypes.byte_count(self.dtype, self.size)

    def numpy(self) -> Array:
        """Return the contents, which must not be changed. This costs the whole tensor's memory."""
        array = self._array
        if array is None:
            array = self._read()
            self._reads += 1
            if array.nbytes <= SMALL_BYTES or self._reads >= _MAX_WHOLE_READS:
                self._array = array
        return array

    def answer(self, question: Callable[[Tensor], _Answer]) -> _Answer:
        """Return `question(self)`, worked out once. It must depend on nothing else, and be small."""
        answers = self._answers = self._answers or {}
        if question not in answers:
            answers[question] = question(self)
        return answers[question]  # type: ignore[no-any-return]

    def stretch(self, start: int, shape: Sequence[int]) -> Tensor | None:
        """Return the elements from `start` on as a tensor, if they can be read without the rest."""
        return None

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the bytes that `raw_data` would hold, in whole elements. Not for strings."""
        yield to_raw(self.numpy())

    def head(self) -> bytes:
        """Return the leading bytes, which tell most tensors apart without a full read."""
        if self.dtype == dtypes.STRING:
            return self.digest
        return bytes(next(self.chunks(), b"")[:HEAD_BYTES])

    @property
    def digest(self) -> bytes:
        """A hash of the contents, leaving out type and shape."""
        if self._digest is None:
            from hashlib import sha256

            state = sha256()
            if self.dtype == dtypes.STRING:
                state.update(ascii(self.numpy().tolist()).encode())
            else:
                for chunk in self.chunks():
                    state.update(chunk)
            self._digest = state.digest()
        return self._digest

    def content_key(self) -> Hashable:
        """Return a key that is equal only for equal tensors. Small ones spare the import of hashlib."""
        nbytes = self.nbytes
        if nbytes > SMALL_BYTES or self.dtype == dtypes.STRING:
            return self.dtype, self.shape, self.digest
        array = self.numpy()
        return self.dtype, self.shape, array.tobytes() if nbytes <= _COPIED_BYTES else _SameBytes(array)

    @property
    def summary(self) -> Summary:
        if self._summary is None and self.size == 1 and self.dtype in _PLAIN:
            number = self.numpy().item()
            self._summary = Summary(number, number)
        if self._summary is None:
            with np.errstate(invalid="ignore"):
                ends = np.array([(part.min(), part.max()) for part in self.parts() if part.size] or [(0, 0)])
                self._summary = Summary(ends.min().item(), ends.max().item())
        return self._summary

    @property
    def all_finite(self) -> bool:
        return all(map(math.isfinite, self.summary))

    @property
    def max_abs(self) -> Any:
        return max(map(abs, self.summary))

    @property
    def uniform(self) -> Any:
        """The number that every element equals, else None. Zeros of both signs count as equal."""
        if not self.size or not (self.dtype in dtypes.FLOATS or self.dtype in _COUNTABLE):
            return None
        low, high = self.summary
        return low if low == high else None

    def parts(self) -> Iterator[Array]:
        """Yield the numbers a piece at a time, in a type that numpy reduces quickly."""
        kind = dtypes.to_numpy(self.dtype)
        whole = self.nbytes <= SMALL_BYTES or dtypes.is_packed(self.dtype) or type(self) is DeferredTensor
        for part in [self.numpy()] if whole else (np.frombuffer(chunk, kind) for chunk in self.chunks()):
            # numpy reduces float16 slowly, and the types of ml_dtypes not at all.
            native = kind.kind in "iub" or self.dtype in (dtypes.FLOAT, dtypes.DOUBLE)
            yield part if native else part.astype(np.float32)

    def __repr__(self) -> str:
        return f"{dtypes.name(self.dtype)}{list(self.shape)}"


_PLAIN = dtypes.INTEGERS | {dtypes.FLOAT, dtypes.DOUBLE}
_COUNTABLE = dtypes.INTEGERS | {dtypes.BOOL, dtypes.INT4, dtypes.UINT4}


class ArrayTensor(Tensor):
    """A tensor in memory. Strings are `str` objects."""

    __slots__ = ()

    def __init__(self, array: Array) -> None:
        super().__init__(dtypes.from_numpy(array.dtype), array.shape)
        self._array = array.astype(object) if array.dtype.kind == "U" else array

    def _read(self) -> Array:
        assert self._array is not None
        return self._array


class ProtoTensor(Tensor):
    """A tensor whose payload is still inside its proto, in whatever field the source chose."""

    __slots__ = ()
    header: TensorProto

    def __init__(self, proto: TensorProto) -> None:
        super().__init__(proto.data_type, proto.dims[:], proto)

    def _read(self) -> Array:
        if self.dtype == dtypes.STRING:
            texts = [item.decode(errors="surrogateescape") for item in self.header.string_data]
            return np.array(texts, object).reshape(self.shape)
        if self.header.HasField("raw_data"):
            return from_raw(self.header.raw_data, self.dtype, self.shape)
        if self.dtype in (dtypes.FLOAT, dtypes.INT64):  # Paddle writes its hundreds of small constants so.
            numbers = self.header.float_data if self.dtype == dtypes.FLOAT else self.header.int64_data
            return np.asarray(numbers, dtypes.to_numpy(self.dtype)).reshape(self.shape)
        return numpy_helper.to_array(self.header)


class DeferredTensor(Tensor):
    """A function of other tensors, computed when it is read. Make one with `derive`."""

    __slots__ = ("_compute", "sources", "steps")

    def __init__(
        self, dtype: int, shape: Sequence[int], compute: Callable[..., Any], sources: Sequence[Tensor]
    ) -> None:
        super().__init__(dtype, shape)
        self._compute = compute
        self.sources = sources
        self.steps = 1 + sum(source.steps for source in sources)

    def _read(self) -> Array:
        with np.errstate(all="ignore"):
            result = self._compute(*[source.numpy() for source in self.sources])
            array = np.asarray(result).astype(dtypes.to_numpy(self.dtype), copy=False)
        if array.shape != self.shape:
            raise ValueError(f"a deferred tensor promised shape {self.shape} and has {array.shape}")
        return array


class _ConvertedTensor(DeferredTensor):
    __slots__ = ()

    def chunks(self) -> Iterator[bytes | memoryview]:
        (source,) = self.sources
        old, new = dtypes.to_numpy(source.dtype), dtypes.to_numpy(self.dtype)
        for chunk in source.chunks():
            with np.errstate(all="ignore"):
                part = np.frombuffer(chunk, old).astype(new)
            yield to_raw(part)


def converted(source: Tensor, dtype: int) -> Tensor:
    """Return floats as another type of whole bytes. Unlike with `derive`, they are never all in memory."""
    return _settled(_ConvertedTensor(dtype, source.shape, np.asarray, [source]))


def derive(dtype: int, shape: Sequence[int], compute: Callable[..., Any], *sources: Tensor) -> Tensor:
    """Return `compute(*arrays of the sources)` as `dtype`; a large result waits until it is read."""
    return _settled(DeferredTensor(dtype, shape, compute, sources))


def _settled(tensor: DeferredTensor) -> Tensor:
    if tensor.nbytes <= SMALL_BYTES or tensor.steps > MAX_DEFERRED_STEPS:
        return ArrayTensor(tensor.numpy().copy())  # A view would keep its large base alive.
    return tensor


def to_raw(array: Array) -> bytes | memoryview:
    """Encode an array as `raw_data`."""
    if dtypes.is_packed(dtypes.from_numpy(array.dtype)):
        return bytes(numpy_helper.from_array(array).raw_data)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_raw(raw: bytes | bytearray | memoryview, dtype: int, shape: Sequence[int]) -> Array:
    """Decode `raw_data`."""
    if dtypes.is_packed(dtype):
        return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=bytes(raw)))
    return np.frombuffer(raw, dtypes.to_numpy(dtype)).reshape(shape)
