"""The built-in passes. Importing a topic registers its passes; `order.py` gives their priority."""

from importlib import import_module

from onnxfold.passes.order import put_in_order

DEFAULT_TOPICS = ("algebra", "cleanup", "control_flow", "fuse", "layers", "layout", "scales", "shapes")
# None of their passes is on by default, so most runs start sooner without them.
OPTIONAL_TOPICS = ("edit", "convert", "lower", "tune", "precision", "respell")


def load_topics(*topics: str) -> None:
    """Register the passes of these topics, or of all."""
    for topic in topics or OPTIONAL_TOPICS:
        import_module(f"{__name__}.{topic}")
    put_in_order()


load_topics(*DEFAULT_TOPICS)
