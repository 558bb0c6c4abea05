"""Older releases of onnxruntime get a few forms wrong, which the spec alone then judges."""

import onnxruntime

IS_OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)
