"""Inline local functions, and the branch that an If is known to take."""

from __future__ import annotations

from onnxfold.ir import Node
from onnxfold.ir.model import canonical_domain
from onnxfold.rewrite import ANY_OPERATOR, Builder, Context, Outcome, Phase, define_pass
from onnxfold.rewrite.functions import drop_uncalled_functions, expand_call

FUNCTIONS = define_pass(
    "inline-functions", Phase.SIMPLIFY, "Replace calls of local functions with their bodies."
)
BRANCHES = define_pass("inline-if", Phase.SIMPLIFY, "Replace an If whose condition is known with its branch.")
FUNCTIONS.finish(drop_uncalled_functions)


@FUNCTIONS.step
def import_function_domains(context: Context) -> bool:
    """The model imports the domains that only its functions did, so that their bodies can move into it."""
    model = context.model
    before = len(model.opsets)
    for function in model.functions.values():
        for entry in function.opset_import:
            model.opsets.setdefault(canonical_domain(entry.domain), entry.version)
    return len(model.opsets) > before


@FUNCTIONS.rule(ANY_OPERATOR, keeps_bits=True)
def inline_function(call: Node, build: Builder) -> Outcome:
    """A call becomes the function's body, with the call's attributes or the function's defaults."""
    function = build.model.function_of(call) if call.operator.schema is None else None
    return None if function is None else expand_call(call, function, build)


@BRANCHES.rule("If", keeps_bits=True)
def inline_known_branch(node: Node, build: Builder) -> Outcome:
    """An If on a constant becomes the branch that it takes."""
    condition = node.inputs[0].scalar
    if condition is None:
        return None
    branch = node.attr("then_branch" if condition else "else_branch")
    if branch.initializers:
        return "its branch holds an initializer that cannot be moved"
    return dict(zip(node.outputs, build.inline(branch, {}, keep_names=True), strict=True))
