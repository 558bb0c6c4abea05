"""The folding of constant scales and shifts into weights, or into each other."""

from onnxfold.passes.scales import folding
