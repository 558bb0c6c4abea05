"""Choose the lowerings that a target calls for."""

from __future__ import annotations

from onnxfold.target import Target


def lowerings_for(target: Target) -> list[str]:
    """Return one lowering for each operator. Selected `by_target`, each touches only what is lacking."""
    names = ["unroll-rnn", "lower-qdq", _batchnorm_lowering(target), "lower-functions"]
    if target.has("Conv"):
        names.insert(-1, "matmul-to-conv")
    return names


def _batchnorm_lowering(target: Target) -> str:
    if target.prefer:
        return target.prefer[0]
    limits = target.limits.get("BatchNormalization")
    if limits is not None and limits.rank is not None and limits.rank.admits(4):
        return "batchnorm-4d"
    lacks_arithmetic = not (target.has("Mul") and target.has("Add"))
    return "batchnorm-to-conv" if lacks_arithmetic and target.has("Conv") else "lower-batchnorm"
