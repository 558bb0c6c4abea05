"""The merging of linear layers that follow each other or read one input."""

from onnxfold.passes.layers import merging, siblings
