"""Short Fourier transforms as products with their basis: more arithmetic, in far faster kernels."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Node, derive, dtypes
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

_LONGEST = 1024  # The basis grows with the square of the length.

PASS = define_pass(
    "dft-to-gemm",
    Phase.TUNE,
    "Compute a DFT or STFT of up to 1,024 points from its basis, which the file then holds.",
    default=False,
)


@PASS.rule("STFT")
def stft_to_conv(node: Node, build: Builder) -> Outcome:
    """The STFT of a real signal is a strided Conv, whose filters are the windowed basis."""
    signal, step, window, given = node.inputs[0], node.inputs[1].scalar, node.input(2), node.input(3)
    if signal.dtype != dtypes.FLOAT or signal.shape is None or tuple(signal.shape[2:]) not in ((), (1,)):
        return None
    if signal.rank not in (2, 3) or (window and (window.const is None or not window.const.all_finite)):
        return None
    lengths = {*((window.shape or ()) if window else ()), *([given.scalar] if given else [])}
    length = lengths.pop() if len(lengths) == 1 else None
    if not isinstance(length, int) or not 1 < length <= _LONGEST or not step or step < 1:
        return None
    bins = length // 2 + 1 if node.attr("onesided") else length
    taper = window.array if window else np.ones(length)
    filters = derive(
        dtypes.FLOAT, (2 * bins, 1, length), lambda: (_basis(length, bins)[:, 0].T * taper)[:, None]
    )
    rows = build.unsqueeze(build.squeeze(signal, [2] if signal.rank == 3 else []), [1])
    spectra = build.op("Conv", rows, filters, kernel_shape=[length], strides=[step])
    return build.reshape(build.transpose(spectra, (0, 2, 1)), [0, 0, bins, 2])


@PASS.rule("DFT")
def dft_to_matmul(node: Node, build: Builder) -> Outcome:
    """A DFT along the last axis of a signal, of a fixed length, is a MatMul."""
    x, given, named = node.inputs[0], node.input(1), node.input(2)
    if x.dtype != dtypes.FLOAT or x.shape is None or len(x.shape) < 3:
        return None
    *batch, samples, parts = x.shape
    axis = named.scalar if named else node.attr("axis", -2)
    length, is_inverse = given.scalar if given else samples, bool(node.attr("inverse"))
    if axis not in (-2, len(batch)) or not isinstance(samples, int) or not isinstance(length, int):
        return None
    if not 1 < samples <= length <= _LONGEST or not isinstance(parts, int) or parts not in (1, 2):
        return None
    if node.attr("onesided") and (is_inverse or parts == 2):
        return None
    bins, kept = length // 2 + 1 if node.attr("onesided") else length, [0] * len(batch)
    shape = (samples * parts, 2 * bins)
    basis = derive(
        dtypes.FLOAT, shape, lambda: _basis(length, bins, is_inverse)[:samples, :parts].reshape(shape)
    )
    product = build.op("MatMul", build.reshape(x, [*kept, shape[0]]), basis)
    return build.reshape(product, [*kept, bins, 2])


def _basis(length: int, bins: int, is_inverse: bool = False) -> Array:
    """Return [sample, its real or imaginary part, the two parts of each bin]."""
    turns = np.outer(np.arange(length), np.arange(bins)) % length / length
    waves = np.exp(2j * np.pi * turns) / length if is_inverse else np.exp(-2j * np.pi * turns)
    basis = np.stack([waves, 1j * waves], 1).view(np.float64)
    return np.where(np.abs(basis) < 1e-12, 0, basis)  # So that a real bin has no imaginary part at all.
