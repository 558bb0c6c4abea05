"""Store weights in the narrowest float type that holds them, behind a Cast that runtimes fold at load."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxfold.ir import Array, Tensor, dtypes
from onnxfold.ir.tensor import CHUNK_BYTES, SMALL_BYTES, DeferredTensor, from_raw, to_raw
from onnxfold.passes.precision.storage.readers import can_be_computed
from onnxfold.rewrite import Builder, Context, Phase, define_pass
from onnxfold.rewrite.patch import Patch

_NARROWER = {
    dtypes.FLOAT: (dtypes.FLOAT16, dtypes.BFLOAT16),
    dtypes.DOUBLE: (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT),
}
_FEWEST_ELEMENTS = 256  # Else the Cast takes about the bytes that it saves.

PASS = define_pass(
    "narrow-weights",
    Phase.PRECISION,
    "Store weights that hold 16-bit values in 16 bits, and keep other passes from scaling them.",
    default=False,
)


@PASS.step
def narrow_weights(context: Context) -> bool:
    """A weight that float16 or bfloat16 holds bit for bit is stored so, behind a Cast."""
    build, main, changed = Builder(context), context.model.graph, False
    for value in list(main.initializers):
        if value.const is None or not can_be_computed(value, context):
            continue
        if dtype := _narrowest(value.const, context):
            build.start(main.sink.next)
            build.freeze()
            wide = build.cast(build.const(_Narrowed(value.const, dtype), stem=value.name), value.dtype)
            patch = Patch(build, {value: wide})
            if patch.is_acceptable(lowering=False):
                context.kept.update(patch.commit().added)  # Else a small one would be folded again.
                changed = True
    return changed


@PASS.guard
def leaves_weights_narrow(patch: Patch, context: Context) -> bool:
    """A scale or a sum that is folded into 16-bit weights would give them all 32 bits."""
    for tensor in patch.new_constants():
        if tensor.nbytes <= SMALL_BYTES or tensor.dtype not in _NARROWER:
            continue
        sources = tensor.sources if isinstance(tensor, DeferredTensor) else patch.old_constants()
        narrow = sum(size for source in sources for size in _narrow_sizes(source, context))
        if 2 * narrow >= tensor.size and not _narrowest(tensor, context):
            return False
    return True


def _narrow_sizes(tensor: Tensor, context: Context) -> Iterator[int]:
    """Yield the sizes of the weights that it is, or that one rewrite derives it from in several steps."""
    if _narrowest(tensor, context):
        yield tensor.size
    elif isinstance(tensor, DeferredTensor):
        for source in tensor.sources:
            yield from _narrow_sizes(source, context)


class _Types(dict[Tensor, int | None]):
    """The narrowest type of each tensor that was read."""

    outlives_facts = True


def _narrowest(tensor: Tensor, context: Context) -> int | None:
    if tensor.size < _FEWEST_ELEMENTS or tensor.dtype not in _NARROWER:
        return None
    known = context.state(_Types)
    if tensor not in known:
        fitting = [dtype for dtype in _NARROWER[tensor.dtype] if _can_widen(dtype, context)]
        for part in _parts(tensor):
            if not (fitting := [dtype for dtype in fitting if _holds(part, dtype)]):
                break
        known[tensor] = next(iter(fitting), None)
    return known[tensor]


def _can_widen(dtype: int, context: Context) -> bool:
    target = context.target
    return Builder(context).can_use("Cast", dtype) and (target.types is None or dtype in target.types)


def _holds(part: Array, dtype: int) -> bool:
    with np.errstate(all="ignore"):
        return part.astype(dtypes.to_numpy(dtype)).astype(part.dtype).tobytes() == part.tobytes()


def _parts(tensor: Tensor) -> Iterator[Array]:
    for chunk in tensor.chunks():
        elements = np.frombuffer(chunk, dtypes.to_numpy(tensor.dtype))
        step = CHUNK_BYTES // elements.itemsize
        yield from (elements[start : start + step] for start in range(0, elements.size, step))


class _Narrowed(Tensor):
    """It is converted piece by piece as it is written, so that the weight stays on disk."""

    __slots__ = ("_wide",)

    def __init__(self, wide: Tensor, dtype: int) -> None:
        super().__init__(dtype, wide.shape)
        self._wide = wide

    def chunks(self) -> Iterator[bytes | memoryview]:
        return (to_raw(part.astype(dtypes.to_numpy(self.dtype))) for part in _parts(self._wide))

    def _read(self) -> Array:
        return from_raw(b"".join(self.chunks()), self.dtype, self.shape)
