"""Lower an operator through the function body in its ONNX schema."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx import defs

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir import Node, dtypes
from onnxfold.ir.dim_bounds import at_least
from onnxfold.passes.common.advice import how_to_fix
from onnxfold.passes.convert.expansions import gemm_as_matmul
from onnxfold.passes.lower.function_bodies import body_for, has_stable_body, stable_body
from onnxfold.rewrite import ANY_OPERATOR, Builder, Context, Outcome, Phase, define_pass
from onnxfold.rewrite.functions import expand_call

_COMPOSITES = (
    "Attention", "Celu", "Gelu", "GroupNormalization", "HardSwish", "LayerNormalization",
    "MeanVarianceNormalization", "Mish", "RMSNormalization", "RotaryEmbedding", "Swish",
)  # fmt: skip
# These have rules of their own, which serve every opset.
_LEFT_TO_OTHERS = frozenset({"DynamicQuantizeLinear", "Gemm"})


@dataclass(frozen=True)
class FunctionOptions:
    operators: tuple[str, ...] = field(
        default=_COMPOSITES, metadata={"help": "The operators to expand, besides those that a target lacks."}
    )


PASS = define_pass(
    "lower-functions",
    Phase.LOWER,
    "Replace composite operators, such as Gelu, with the bodies that ONNX defines for them.",
    default=False,
    options=FunctionOptions,
)


@PASS.step
def choose_functions(context: Context) -> bool:
    """The operators named in the options count as unwanted from here on, so that no fusion restores them."""
    if any(selected.definition is PASS and not selected.by_target for selected in context.plan.passes):
        names = context.options(FunctionOptions).operators
        for name in names:
            if name not in _COMPOSITES and not defs.has(name):
                hint = did_you_mean(name, [schema.name for schema in defs.get_all_schemas()])
                raise OptionError(
                    f"[passes.lower-functions] names {name!r}, which is no ONNX operator.{hint}"
                )
        context.lowered.update(names)
    return False


@PASS.rule("Gemm")
def gemm_to_matmul(node: Node, build: Builder) -> Outcome:
    """An unwanted Gemm becomes MatMul, with Transpose, Mul and Add as its attributes need."""
    if not _is_chosen(node, build.context):
        return None
    a = node.inputs[0]
    rank = a.rank if node.version >= 29 else 2
    factors = node.attr("alpha"), node.attr("beta")
    if rank is None or (a.dtype not in dtypes.FLOATS and not set(factors) <= {0, 1}):
        return "its rank is not known, or it scales integers"
    return gemm_as_matmul(node, rank, build)


@PASS.rule("Squeeze", keeps_bits=True)
def name_squeezed_axes(node: Node, build: Builder) -> Outcome:
    """For a target, a Squeeze without axes names those that the shape proves, as small runtimes demand."""
    if not build.target.is_gate or node.ints("axes", 1) != [] or node.input(1) is not None:
        return None
    x = node.inputs[0]
    open_sizes = [size for size in x.shape or () if not isinstance(size, int) and not at_least(size, 2)]
    if x.shape is None or open_sizes:
        flag = how_to_fix(build.model, x, open_sizes)
        return "it names no axes, and which sizes are 1 is not known" + (
            f"; {flag} would fix it" if flag else ""
        )
    return build.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1])


@PASS.rule(ANY_OPERATOR)
def expand_schema_function(node: Node, build: Builder) -> Outcome:
    """An unwanted operator becomes the function body of its schema, for the node's attributes and types."""
    if node.op in _LEFT_TO_OTHERS or not _is_chosen(node, build.context):
        return None
    if has_stable_body(node):
        outcome = stable_body(node, build)
    else:
        function = body_for(node, build.model)
        if function is None or isinstance(function, str):
            return function
        outcome = expand_call(node, function, build)
    for staged in build.staged:
        staged.name = f"{node.name}/{staged.operator.name}" if node.name else ""
    return outcome


def _is_chosen(node: Node, context: Context) -> bool:
    if node.op in context.lowered:  # Perhaps by another pass, which has then left it alone on purpose.
        return node.op in context.options(FunctionOptions).operators
    return node.operator.schema is not None and context.target.objects_to_operator(node)
