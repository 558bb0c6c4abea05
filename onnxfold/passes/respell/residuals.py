"""Run the sums before a LayerNormalization as part of it, in an operator of onnxruntime's own."""

from __future__ import annotations

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.operators import operator
from onnxfold.ops.traits import MICROSOFT
from onnxfold.passes.common.matching import with_constant
from onnxfold.passes.fuse.offsets import has_small_mean
from onnxfold.rewrite import Builder, Context, Outcome, Phase, define_pass

_FUSED = operator(MICROSOFT, "SkipLayerNormalization", 1)
_WIDEST = 8192  # Its kernel keeps one running sum of the squares.

PASS = define_pass(
    "fuse-skip-norm",
    Phase.TUNE,
    "Fuse a residual Add and a LayerNormalization into com.microsoft's SkipLayerNormalization.",
    default=False,
)


class _Centred:
    """The normalizations whose input has a small mean, as the kernel's one-pass variance needs."""

    outlives_facts = True

    def __init__(self) -> None:
        self.nodes: set[Node] = set()


@PASS.step
def find_centred_inputs(context: Context) -> bool:
    """They are all found first, since the analysis cannot see through a fused node."""
    if all(selected.definition.name != "convert-fp16" for selected in context.plan.passes):
        norms = (node for node in context.model.graph.all_nodes() if node.op == "LayerNormalization")
        found = (node for node in norms if has_small_mean(context, node.inputs[0], [-1]))
        context.state(_Centred).nodes.update(found)
    return False


@PASS.rule("LayerNormalization")
def fuse_skip_norm(norm: Node, build: Builder) -> Outcome:
    """The Add of two tensors of one shape goes into the normalization, with the bias of either."""
    total = norm.inputs[0]
    add, shape = total.made_by("Add"), total.shape or ()
    if norm not in build.context.state(_Centred).nodes or add is None or add.graph is not norm.graph:
        return None
    if (
        total.dtype != dtypes.FLOAT
        or len(shape) not in (2, 3)
        or norm.attr("axis") not in (-1, len(shape) - 1)
    ):
        return None
    if any(value.uses for value in norm.outputs[1:]) or norm.attr("stash_type") != dtypes.FLOAT:
        return None
    if any(value.shape != shape for value in add.inputs) or len(norm.inputs) != 3:
        return None
    if not all(_is_row(value, total) for value in norm.inputs[1:]):
        return None
    x, skip, bias = _with_bias(*add.inputs) or _with_bias(*add.inputs[::-1]) or (*add.inputs, None)
    y, _, _, summed = build.vendor_ops(
        _FUSED, x, skip, *norm.inputs[1:], bias, named=(True, False, False, len(total.uses) > 1),
        epsilon=norm.attr("epsilon"),
    )  # fmt: skip
    return {norm.output: y, total: summed} if summed.name else y


def _is_row(value: Value, x: Value) -> bool:
    const = value.const
    return const is not None and const.shape == (x.shape or ())[-1:] and 0 < const.size <= _WIDEST


def _with_bias(biased: Value, skip: Value) -> tuple[Value, Value, Value] | None:
    add = biased.sole_producer("Add")
    x, bias = (add and with_constant(add)) or (None, None)
    return (x, skip, bias) if x and bias and x.shape == biased.shape and _is_row(bias, x) else None


@PASS.finish
def import_domain(context: Context) -> None:
    if any(node.operator is _FUSED for node in context.model.graph.all_nodes()):
        context.model.opsets.setdefault(MICROSOFT, _FUSED.opset)
