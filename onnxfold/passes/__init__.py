"""The built-in passes. Importing a topic registers its passes, and this order is their priority."""

from importlib import import_module

# isort: off
from onnxfold.passes import cleanup, shapes, algebra, layout, fuse

__all__ = ["OPTIONAL_TOPICS", "algebra", "cleanup", "fuse", "layout", "load_topics", "shapes"]

# None of their passes is on by default, so most runs start sooner without them.
OPTIONAL_TOPICS = ("edit", "convert", "lower")


def load_topics(*topics: str) -> None:
    """Register the passes of these optional topics, or of all."""
    for topic in topics or OPTIONAL_TOPICS:
        import_module(f"{__name__}.{topic}")
