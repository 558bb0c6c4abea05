"""The built-in passes. Importing a topic registers its passes, and this order is their priority."""

from importlib import import_module

# isort: off
from onnxfold.passes import edit, cleanup, shapes, algebra, layout, convert, fuse

__all__ = ["algebra", "cleanup", "convert", "edit", "fuse", "layout", "load_lowerings", "shapes"]


def load_lowerings() -> None:
    """Register the lowerings too. Most runs use none, and start sooner without them."""
    import_module(f"{__name__}.lower")
