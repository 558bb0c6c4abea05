"""Use a fused Attention only on the inputs that its kernel takes, gets right and is fast on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto

from onnxfold.ir import Graph, Node, Value, dtypes
from onnxfold.passes.convert.expansions import rotated_heads
from onnxfold.passes.fuse.attention import masks
from onnxfold.passes.fuse.guarding import (
    GUARD,
    GUARDED,
    GuardOptions,
    SourceNodes,
    most_scores,
)
from onnxfold.rewrite import Builder, Context, Outcome, Phase, define_pass

_LONGEST_AXIS = 65_535  # Of a CUDA grid.

PASS = define_pass(
    GUARD,
    Phase.TUNE,
    "Put each fused Attention and RotaryEmbedding in an If, so that every input keeps working.",
    default=False,
    options=GuardOptions,
)


@PASS.rule(*GUARDED, exact=True)
def guard_attention(node: Node, build: Builder) -> Outcome:
    """The other branch has the spelt-out form, for empty and large inputs and for wholly masked rows."""
    if not _is_new(node, build.context) or _attention_after(node, build.context):
        return None
    rotations = [
        maker
        for value in node.inputs[:2]
        if (maker := value.made_by("RotaryEmbedding")) and _attention_after(maker, build.context) is node
    ]
    nodes = [*dict.fromkeys(rotations), node]
    conditions = [*_size_conditions(nodes, build), *_mask_conditions(node, build)]
    if not conditions:
        return None
    condition = conditions[0]
    for other in conditions[1:]:
        condition = build.op("And", condition, other)
    build.freeze()
    fused = _branch(nodes, build, lambda each, inputs: build.like_all(each, *inputs))
    spelt = _branch(nodes, build, lambda each, inputs: _spelt_out(each, inputs, build))
    build.freeze(False)
    results = build.ops("If", condition, outputs=len(node.outputs), then_branch=fused, else_branch=spelt)
    return dict(zip(node.outputs, results, strict=True))


@PASS.finish
def warn_of_unguarded(context: Context) -> None:
    """A guard is refused if the target lacks one of its operators."""
    for node in context.model.graph.all_nodes():
        if node.op in GUARDED and _is_new(node, context) and not node.frozen and not node.output.static_shape:
            context.warn(f"{node.op} could not be guarded, so it refuses an empty batch or sequence.")


def _is_new(node: Node, context: Context) -> bool:
    is_fused_here = any(each.definition.name == "fuse-attention" for each in context.plan.passes)
    return is_fused_here and node.origin not in context.state(SourceNodes).origins


def _attention_after(node: Node, context: Context) -> Node | None:
    """Return the Attention whose If will hold this rotation too."""
    reader = node.output.sole_user("Attention") if node.op == "RotaryEmbedding" else None
    if reader is None or reader.graph is not node.graph or node.output not in reader.inputs[:2]:
        return None
    return reader if _is_new(node, context) and _is_new(reader, context) else None


def _branch(
    nodes: Sequence[Node], build: Builder, stage: Callable[[Node, list[Value]], Sequence[Value]]
) -> Graph:
    copies: dict[Value, Value] = {}
    with build.inside(Graph(GraphProto(name=GUARD))) as graph:
        for node in nodes:
            results = stage(node, [copies.get(value, value) for value in node.inputs])
            copies.update(zip(node.outputs, results, strict=True))
        graph.set_outputs([copies[value] for value in nodes[-1].outputs])
    return graph


def _size_conditions(nodes: Sequence[Node], build: Builder) -> list[Value]:
    node, unrotated = nodes[-1], {each.output: each.inputs[0] for each in nodes[:-1]}
    query, key = (unrotated.get(value, value) for value in node.inputs[:2])
    places = [(query, 0), (query, -2), *[(key, -2)] * (node.op == "Attention")]
    limit = most_scores(build.context, query.dtype) if node.op == "Attention" else None
    sizes = [(value.shape or ())[axis] for value, axis in places]
    if all(isinstance(size, int) and 0 < size <= _LONGEST_AXIS for size in sizes):
        return []
    parts = [build.op("Shape", value, start=axis, end=axis + 1) for value, axis in places]
    listed = build.concat(parts, 0)
    tests = [("ReduceMin", "Greater", 0), ("ReduceMax", "Less", _LONGEST_AXIS + 1)]
    if limit is not None:
        tests.append(("ReduceProd", "Less", limit // _heads(node, 0) + 1))
    return [
        build.op(compare, build.reduce(op, listed, [], keepdims=False), build.const(bound))
        for op, compare, bound in tests
    ]


def _mask_conditions(node: Node, build: Builder) -> list[Value]:
    """Each row needs a key that the kernel does not take for hidden."""
    mask = node.input(3) if node.op == "Attention" else None
    if mask is None or not build.target.has_quirk("attention-huge-mask") or masks.has_no_huge_row(mask):
        return []
    is_shown = build.op("Greater", mask, build.const(masks.huge(mask.dtype), mask.dtype))
    rows = build.reduce("ReduceMax", build.cast(is_shown, dtypes.FLOAT), [-1])
    # CUDA reduces no empty tensor to a scalar.
    listed = build.concat([build.reshape(rows, [-1]), build.const([1], dtypes.FLOAT)], 0)
    return [build.cast(build.reduce("ReduceMin", listed, [], keepdims=False), dtypes.BOOL)]


def _heads(node: Node, operand: int) -> int:
    """The fusions make sure that the heads and their sizes are fixed."""
    name = "num_heads" if node.op == "RotaryEmbedding" else "kv_num_heads" if operand else "q_num_heads"
    shape = node.inputs[operand].shape or ()
    count = node.attr(name) if len(shape) == 3 else shape[1]
    assert isinstance(count, int)
    return count


def _head_size(node: Node, operand: int) -> int:
    shape = node.inputs[operand].shape or ()
    assert isinstance(shape[-1], int)
    return shape[-1] // _heads(node, operand) if len(shape) == 3 else shape[-1]


def _spelt_out(node: Node, inputs: list[Value], build: Builder) -> list[Value]:
    """ONNX's own bodies reshape with -1, which fails on empty tensors."""
    if node.op == "Attention":
        return _spelt_attention(node, inputs, build)
    x, heads, size = inputs[0], _heads(node, 0), _head_size(node, 0)
    if x.rank == 3:
        turned = rotated_heads(node, build.reshape(x, [0, 0, heads, size]), size, build)
        return [build.reshape(turned, [0, 0, heads * size])]
    return [_swapped(rotated_heads(node, _swapped(x, build), size, build), build)]


def _swapped(x: Value, build: Builder) -> Value:
    return build.transpose(x, [0, 2, 1, 3])


def _spelt_attention(node: Node, inputs: Sequence[Value], build: Builder) -> list[Value]:
    op, dtype, is_packed = build.op, node.output.dtype, node.inputs[0].rank == 3
    q, k, v = (
        _swapped(build.reshape(inputs[at], [0, 0, _heads(node, at), _head_size(node, at)]), build)
        if is_packed
        else inputs[at]
        for at in range(3)
    )
    present = [build.concat([inputs[at], new], 2) for at, new in ((4, k), (5, v)) if node.input(at)]
    k, v = present or (k, v)
    swap = k.producer if is_packed and not present else None
    k = build.transpose(swap.inputs[0], [0, 2, 3, 1]) if swap else build.transpose(k, [0, 1, 3, 2])
    heads, groups = _heads(node, 0), _heads(node, 1)
    if groups not in (1, heads):
        k, v = (op("Gather", x, np.arange(heads) // (heads // groups), axis=1) for x in (k, v))
    scale = node.attr("scale") or _head_size(node, 0) ** -0.5
    scores = op("Mul", op("MatMul", q, k), build.const(scale, dtype))
    if cap := node.attr("softcap"):
        scores = op("Mul", op("Tanh", op("Div", scores, build.const(cap, dtype))), build.const(cap, dtype))
    y = op("MatMul", _weights(node, scores, build), v)
    y = _swapped(y, build) if is_packed else y
    # With the queries' own sizes, both branches are known to give one shape.
    leading = op("Shape", inputs[0], end=-1)
    width = build.const([_head_size(node, 2) * (heads if is_packed else 1)])
    return [op("Reshape", y, build.concat([leading, width], 0), allowzero=1), *present]


def _weights(node: Node, scores: Value, build: Builder) -> Value:
    op, dtype, mask = build.op, scores.dtype, node.input(3)
    hidden = build.const(-np.inf, dtype)
    if node.attr("is_causal"):
        square = op("Expand", hidden, op("Shape", scores, start=2))
        scores = op("Add", scores, op("Trilu", square, build.const(1)))
    if mask is not None:
        scores = op("Add", scores, mask)
    weights = build.cast(op("Softmax", build.cast(scores, node.attr("softmax_precision") or dtype)), dtype)
    if mask is None or not masks.may_be_infinite(mask):
        return weights
    is_hidden = build.reduce("ReduceMin", build.cast(op("Equal", mask, hidden), dtypes.FLOAT), [-1])
    return op("Where", build.cast(is_hidden, dtypes.BOOL), build.const(0, dtype), weights)
