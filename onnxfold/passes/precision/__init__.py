"""Computing and storing in fewer bits."""

from onnxfold.passes.precision.float16 import convert
from onnxfold.passes.precision.quantize import writing
from onnxfold.passes.precision.storage import narrow, tied

__all__ = ["convert", "narrow", "tied", "writing"]
