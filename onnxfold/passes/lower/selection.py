"""Choose the lowerings that a target calls for."""

from __future__ import annotations

from onnxfold.target import Target

_SPELT = (
    "lower-einsum", "lower-scatter", "lower-mod", "lower-pow", "lower-erf", "lower-reduce-max", "lower-range",
)  # fmt: skip


def lowerings_for(target: Target) -> list[str]:
    """Return one lowering for each operator. Selected `by_target`, each touches only what is lacking."""
    names = [
        "unroll-rnn",
        "unroll-loops",
        "lower-qdq",
        _batchnorm_lowering(target),
        *_SPELT,
        "lower-functions",
    ]
    # Where only Gemm is lacking, lower-functions makes it a MatMul, which is the smaller change.
    limits_matmul = not target.has("MatMul") or "MatMul" in target.limits
    if target.has("Conv") and (limits_matmul or "matmul-to-conv" in target.prefer):
        names.insert(-1, "matmul-to-conv")
    if target.max_rank is not None or any(limits.rank is not None for limits in target.limits.values()):
        names.append("lower-ranks")
    return [*names, "lower-int64"] if target.prefers_int32 else names


def _batchnorm_lowering(target: Target) -> str:
    if preferred := [name for name in target.prefer if "batchnorm" in name]:
        return preferred[0]
    limits = target.limits.get("BatchNormalization")
    if limits is not None and limits.rank is not None and limits.rank.admits(4):
        return "batchnorm-4d"
    lacks_arithmetic = not (target.has("Mul") and target.has("Add"))
    return "batchnorm-to-conv" if lacks_arithmetic and target.has("Conv") else "lower-batchnorm"
