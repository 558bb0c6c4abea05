"""Tied weights, such as an embedding and the last layer, which exporters store once for each layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from onnxfold.ir import Tensor, Value, dtypes
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.passes.precision.storage.readers import can_be_computed
from onnxfold.rewrite import Builder, Context, Phase, define_pass
from onnxfold.rewrite.patch import Patch

_MOST_ALIKE = 8  # Weights that begin alike, as masks do, are not all compared with one another.

PASS = define_pass(
    "share-weights",
    Phase.SIMPLIFY,  # Before a fold changes one of the copies.
    "Store a weight once where the model also holds it transposed or reshaped.",
    default=False,
)


@PASS.step
def share_tied_weights(context: Context) -> bool:
    """A weight that is the Transpose or a Reshape of another is computed from that one."""
    build, main, changed = Builder(context), context.model.graph, False
    alike: dict[Hashable, list[Value]] = defaultdict(list)
    # A table stays as it is, since a Gather reads only a few of its rows.
    for value in sorted(main.initializers, key=lambda v: all(reader.op != "Gather" for reader, _ in v.uses)):
        tensor = value.const
        if (
            tensor is None
            or tensor.nbytes <= SMALL_BYTES
            or tensor.dtype not in dtypes.FLOATS | dtypes.INTEGERS
        ):
            continue
        kept = alike[tensor.dtype, tensor.size, tensor.head()[: dtypes.bits(tensor.dtype) // 8]]
        build.start(main.sink.next)
        others = kept if can_be_computed(value, context) else []
        copy = next(filter(None, (_as_copy(value, other, build) for other in others)), None)
        if copy is not None and (patch := Patch(build, {value: copy})).is_acceptable(lowering=False):
            patch.commit()
            changed = True
        elif value.uses and len(kept) < _MOST_ALIKE:
            kept.append(value)
    return changed


def _as_copy(value: Value, other: Value, build: Builder) -> Value | None:
    ours, theirs = value.const, other.const
    assert ours is not None and theirs is not None
    if ours.shape != theirs.shape and ours.head() == theirs.head() and ours.digest == theirs.digest:
        return build.reshape(other, ours.shape)
    if len(ours.shape) == 2 and ours.shape == theirs.shape[::-1] and _is_transpose(ours, theirs):
        return build.transpose(other, (1, 0))
    return None


def _is_transpose(ours: Tensor, theirs: Tensor) -> bool:
    """Compare bits, with only one of the two in memory."""
    bits = np.dtype(f"u{dtypes.bits(ours.dtype) // 8}")
    expected, start = theirs.numpy().view(bits).T.flat, 0
    for chunk in ours.chunks():
        part = np.frombuffer(chunk, bits)
        if not np.array_equal(part, expected[start : start + part.size]):
            return False
        start += part.size
    return True
