"""The pass, and how a rule is tied to its quirk."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps

from onnxfold.ir import Node
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass
from onnxfold.rewrite.registry import RuleFunction
from onnxfold.target.fragile import FORMS

RESPELL = define_pass(
    "respell", Phase.LOWER, "Spell a node otherwise where a quirk of the target calls for it.", default=False
)


def respells(quirk: str) -> Callable[[RuleFunction], RuleFunction]:
    """Add a rule for the nodes of this form. The driver keeps other rules from bringing the form back."""
    form = FORMS[quirk]

    def register(function: RuleFunction) -> RuleFunction:
        @wraps(function)
        def rule(node: Node, build: Builder) -> Outcome:
            return function(node, build) if build.target.has_quirk(quirk) and form.matches(node) else None

        return RESPELL.rule(*sorted(form.operators))(rule)

    return register
