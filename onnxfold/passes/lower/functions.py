"""Lower an operator through the function body in its ONNX schema."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from onnx import FunctionProto, NodeProto, TypeProto, defs, helper

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir import Node, Value
from onnxfold.ir.to_proto import GraphWriter
from onnxfold.rewrite import ANY_OPERATOR, Builder, Context, Outcome, Phase, define_pass
from onnxfold.rewrite.functions import expand_call

_COMPOSITES = (
    "Attention", "Celu", "Gelu", "GroupNormalization", "HardSwish", "LayerNormalization",
    "MeanVarianceNormalization", "Mish", "RMSNormalization", "RotaryEmbedding", "Swish",
)  # fmt: skip
# lower-qdq keeps the bits that onnxruntime gives, and the body does not.
_LEFT_TO_OTHERS = frozenset({"DynamicQuantizeLinear"})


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


@PASS.rule(ANY_OPERATOR)
def expand_schema_function(node: Node, build: Builder) -> Outcome:
    """An unwanted operator becomes the function body of its schema, for the node's attributes and types."""
    context = build.context
    if node.operator.schema is None or node.op in _LEFT_TO_OTHERS or not context.is_unwanted(node):
        return None
    if node.op in context.lowered and node.op not in context.options(FunctionOptions).operators:
        return None
    function = _body_of(node, build.opset)
    if function is None or isinstance(function, str):
        return function
    outcome = expand_call(node, function, build)
    for staged in build.staged:
        staged.name = f"{node.name}/{staged.operator.name}" if node.name else ""
    return outcome


def _body_of(node: Node, opset: int) -> FunctionProto | str | None:
    """Return the newest body that the opset allows, or why there is none; None if no opset has one."""
    schema: Any = node.operator.schema  # Its stubs lack the calls that are needed here.
    plain, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    if not plain and not dependent:
        return None
    version = max((number for number in (*plain, *dependent) if number <= opset), default=None)
    if version is None:
        # Written for a later opset, a body often uses only operators that the earlier one has too.
        version = min((*plain, *dependent))
    if version in plain:
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    if not all(value.dtype or value.container for value in node.inputs if value.name):
        return "its function body depends on the types of its inputs, which are not known"
    proto = NodeProto()
    GraphWriter().node(node, proto)
    types = [_type_of(value).SerializeToString() for value in node.inputs]
    body = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
    function = FunctionProto.FromString(body)
    return function if function.node else "ONNX defines no function body for these attributes and inputs"


def _type_of(value: Value) -> TypeProto:
    if value.container is not None or not value.name:
        return value.container or TypeProto()
    sizes = None if value.shape is None else [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(value.dtype, sizes)
