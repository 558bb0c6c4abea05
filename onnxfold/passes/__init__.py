"""The built-in passes. Importing a topic registers its passes, and this order is their priority."""

# isort: off
from onnxfold.passes import edit, cleanup, shapes, algebra, layout, convert, lower, fuse

__all__ = ["algebra", "cleanup", "convert", "edit", "fuse", "layout", "lower", "shapes"]
