"""The rule registry, the builder and the worklist driver."""

from onnxfold.rewrite.builder import END, Builder
from onnxfold.rewrite.context import Context
from onnxfold.rewrite.driver import rewrite
from onnxfold.rewrite.plan import Plan, Selected
from onnxfold.rewrite.registry import ANY_OPERATOR, Outcome, Pass, Phase, define_pass

__all__ = [
    "ANY_OPERATOR", "END", "Builder", "Context", "Outcome", "Pass", "Phase", "Plan", "Selected",
    "define_pass", "rewrite",
]  # fmt: skip
