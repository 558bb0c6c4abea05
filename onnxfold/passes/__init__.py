"""The built-in passes. Importing a topic registers its passes; `order.py` gives their priority."""

from functools import cache, partial
from importlib import import_module
from threading import RLock

from onnxfold.ops.traits import ML, SCATTERS, SEQUENCE_MOVES, named
from onnxfold.passes.order import put_in_order, put_rules_in_order
from onnxfold.rewrite.registry import DEFERRED

DEFAULT_TOPICS = ("algebra", "cleanup", "control_flow", "fuse", "layers", "layout", "scales", "shapes")
# None of their passes is on by default, so most runs start sooner without them.
OPTIONAL_TOPICS = ("edit", "convert", "lower", "tune", "precision", "respell")
# Files that few models need, and that their topics do not import. Each comes with the operators of its rules,
# and the opset before which they cannot fire. Its passes are defined elsewhere.
RARE_RULES = {
    "algebra.preprocessing": (
        named("LinearClassifier LinearRegressor TreeEnsembleClassifier TreeEnsembleRegressor", ML),
        0,
    ),
    "algebra.quantization": (named("QuantizeLinear"), 0),
    "control_flow.branches": (named("If"), 0),
    "control_flow.loops": (named("Loop Scan"), 0),
    "control_flow.sequences": (SEQUENCE_MOVES - {"SequenceConstruct"} | {"SequenceLength"}, 0),
    "fuse.attention.dot_product": (named("Softmax"), 23),
    "fuse.attention.rotary": (named("Add Concat"), 23),
    "layout.einsums": (named("Einsum"), 0),
    "shapes.masks": (named("NonZero ScatterND"), 0),
    "shapes.scatters": (SCATTERS, 0),
    "shapes.squeezes": (named("If"), 0),
}
_LOADING = RLock()  # Sorting would lose a rule that another thread adds meanwhile.


def load_topics(*topics: str) -> None:
    """Register the passes of these topics, or all passes with all their rules."""
    with _LOADING:
        for topic in topics or (*OPTIONAL_TOPICS, *RARE_RULES):
            import_module(f"{__name__}.{topic}")
        put_in_order()


@cache
def _load_rules(file: str) -> None:
    with _LOADING:
        import_module(f"{__name__}.{file}")
        put_rules_in_order()


def _defer_rare_rules() -> None:
    for file, (operators, since) in RARE_RULES.items():
        for op in operators:
            DEFERRED.setdefault(op, []).append((partial(_load_rules, file), since))


load_topics(*DEFAULT_TOPICS)
_defer_rare_rules()
