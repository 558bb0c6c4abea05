"""Exact alternatives that are faster in some runtimes, or at some sizes. `--tune` times them."""

from onnxfold.passes.tune import channels, conv_2d, conv_gemm, enlarged, fourier, gelu, unsigned, winograd
