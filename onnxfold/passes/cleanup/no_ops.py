"""Remove nodes whose attributes alone show that they return their input."""

from __future__ import annotations

from onnxfold.ir import Node, dtypes
from onnxfold.ops.accessors import is_inference_dropout
from onnxfold.ops.traits import PLAIN_REDUCTIONS, VARIADIC
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass("remove-no-ops", Phase.SIMPLIFY, "Remove Identity, inference Dropout and the like.")

# A Cast within a float8 type is missing here, since it saturates infinities.
_UNCHANGED_BY_CAST = dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL, dtypes.STRING, dtypes.INT4, dtypes.UINT4}


@PASS.rule("Identity", keeps_bits=True)
def remove_identity(node: Node, build: Builder) -> Outcome:
    """Identity goes, unless an output needs it for its name."""
    return node.inputs[0]


@PASS.rule("Dropout", keeps_bits=True)
def remove_inference_dropout(node: Node, build: Builder) -> Outcome:
    """Dropout outside training passes its input on."""
    return node.inputs[0] if is_inference_dropout(node) and node.used_output(1) is None else None


@PASS.rule("Cast", keeps_bits=True)
def remove_same_type_cast(node: Node, build: Builder) -> Outcome:
    """A Cast to the type that its input has goes."""
    x = node.inputs[0]
    return x if x.dtype == node.attr("to") and x.dtype in _UNCHANGED_BY_CAST else None


@PASS.rule("CastLike", keeps_bits=True)
def resolve_cast_like(node: Node, build: Builder) -> Outcome:
    """CastLike with a known target type becomes Cast, and lets go of its second input."""
    x, like = node.inputs
    return build.op("Cast", x, to=like.dtype, **node.attributes) if like.dtype else None


@PASS.rule("Transpose", keeps_bits=True)
def remove_identity_transpose(node: Node, build: Builder) -> Outcome:
    """A Transpose that keeps every axis in place goes."""
    x, perm = node.inputs[0], node.attr("perm")
    return x if (x.rank in (0, 1) if perm is None else perm == tuple(range(len(perm)))) else None


@PASS.rule("Concat", *VARIADIC, keeps_bits=True)
def remove_single_operand(node: Node, build: Builder) -> Outcome:
    """Concat, Sum, Mean, Max or Min of one tensor is that tensor."""
    return node.inputs[0] if len(node.inputs) == 1 else None


@PASS.rule("Split", keeps_bits=True)
def remove_single_split(node: Node, build: Builder) -> Outcome:
    """A Split into one piece goes."""
    return node.inputs[0] if len(node.outputs) == 1 else None


@PASS.rule("MaxPool", "AveragePool", exact=True)
def remove_unit_pool(node: Node, build: Builder) -> Outcome:
    """A pool over single elements, without stride or padding, goes."""
    window = (*node.attr("kernel_shape"), *node.attr("strides", ()))
    trivial = all(size == 1 for size in window) and not any(node.attr("pads", ()))
    return node.inputs[0] if trivial and node.used_output(1) is None else None


@PASS.rule(*PLAIN_REDUCTIONS, keeps_bits=True)
def remove_empty_reduction(node: Node, build: Builder) -> Outcome:
    """A reduction that is told to do nothing without axes, and has none, goes."""
    return node.inputs[0] if node.attr("noop_with_empty_axes") and node.ints("axes", 1) == [] else None
