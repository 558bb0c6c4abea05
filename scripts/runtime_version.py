"""Whether the installed onnxruntime can be the judge of every test."""

import onnxruntime

# Older releases end the process on some empty tensors, lack kernels of opset 23, and stray from the
# specification in Attention, the RNNs and Q/DQ.
IS_OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)
