"""Keep in float the products with dequantized weights that the runtime ran in float in the source.

onnxruntime packs such a product into a MatMulNBits, which rounds the activations to 8 bits. Small things stop
it, such as a Reshape of the weight or a matrix as the bias, and rules remove those.
"""

from __future__ import annotations

from collections.abc import Callable

from onnxfold.infer.onnx_inference import SourceView
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.value_types import Sizes, sizes_of
from onnxfold.ops.traits import COPYING, DEQUANTIZE, QUANTIZE, SHAPE_READERS, named
from onnxfold.rewrite.context import Context

# The runtime removes these where they do nothing, or moves them into the weight.
_REMOVED_ON_LOADING = named("Add Cast CastLike Div Dropout Expand Identity Mul Slice Sub Transpose")


class _RunInFloat(list[Node]):
    """The DequantizeLinear nodes of the source's weights that the runtime is sure not to pack."""

    outlives_facts = True


def note_float_weights(context: Context) -> None:
    """Look at the source, before any rule has."""
    if context.target.has_quirk("packed-product"):
        source = SourceView(context.model.proto)
        context.state(_RunInFloat).extend(
            node
            for node in context.model.graph.all_nodes()
            if _is_narrow_weight(node) and not _may_be_packed(node, lambda v: source.sizes.get(v.name))
        )


def newly_packed(context: Context) -> list[Node]:
    """Return the products that the runtime would pack only in the result. The weight is their input 1."""
    return [
        product
        for node in context.state(_RunInFloat)
        if node.attached and _is_narrow_weight(node) and node.inputs[0].rank == 2
        if (product := _reader(node.output)) is not None and _is_product_with(product, node.output)
        if product.graph is node.graph and _may_be_packed(node, sizes_of)
    ]


def _is_narrow_weight(node: Node) -> bool:
    weight = node.inputs[0].const if node.op in DEQUANTIZE and len(node.inputs) > 1 else None
    return weight is not None and weight.dtype not in (dtypes.INT16, dtypes.UINT16, dtypes.INT32)


def _may_be_packed(dequantize: Node, sizes: Callable[[Value], Sizes]) -> bool:
    """In doubt it may: a product that was packed must stay so, since it is far faster."""
    for stored in dequantize.inputs[:2]:  # It packs no weight or scale that is shared.
        if any(user.op in DEQUANTIZE and user is not dequantize for user, _ in stored.uses):
            return False
    weight, is_moved = dequantize.output, False
    while (reader := _reader(weight)) is not None and reader.op in _REMOVED_ON_LOADING:
        weight, is_moved = reader.output, True
    if reader is None:
        return False
    if reader.graph is not weight.graph or reader.operator.schema is None or not reader.op:
        # It inlines functions, and an If that it can decide.
        return bool(reader.op) or weight.graph.owner is not None
    if not _is_product_with(reader, weight):
        return False
    if reader.op == "Gemm":
        return is_moved or _is_plain_gemm(reader, sizes)
    return (
        not _becomes_other_gemm(reader, sizes) and reader.output.sole_user("Relu", "Clip", *QUANTIZE) is None
    )


def _reader(value: Value) -> Node | None:
    readers = [reader for reader, _ in value.uses if reader.op not in SHAPE_READERS]
    return readers[0] if len(readers) == 1 else None


def _is_product_with(node: Node, weight: Value) -> bool:
    """Beside a dequantized activation it takes an integer kernel, which rounds nothing more."""
    if node.op not in ("Gemm", "MatMul") or node.input(1) is not weight:
        return False
    maker = node.inputs[0].producer
    while maker is not None and maker.op in COPYING and maker.inputs:
        maker = maker.inputs[0].producer
    return maker is None or maker.op not in DEQUANTIZE


def _is_transposed(x: Value) -> bool:
    transpose = x.made_by("Transpose")
    return transpose is not None and transpose.inputs[0].made_by("Transpose") is None


def _is_plain_gemm(gemm: Node, sizes: Callable[[Value], Sizes]) -> bool:
    bias = gemm.input(2)
    if gemm.attr("alpha") != 1 or gemm.attr("transB"):
        return False
    if gemm.attr("transA") != _is_transposed(gemm.inputs[0]):
        return False
    return bias is None or (gemm.attr("beta") == 1 and _rank(bias, sizes) in (1, None))


def _becomes_other_gemm(matmul: Node, sizes: Callable[[Value], Sizes]) -> bool:
    """A MatMul of matrices and an Add become a Gemm first, which takes in a Transpose before it."""
    x, add = matmul.inputs[0], matmul.output.sole_user("Add")
    if add is None or _rank(x, sizes) != 2:
        return False
    bias = add.inputs[add.inputs[0] is matmul.output]
    return _rank(bias, sizes) == 2 or (_rank(bias, sizes) == 1 and _is_transposed(x))


def _rank(value: Value, sizes: Callable[[Value], Sizes]) -> int | None:
    shape = sizes(value) if value.const is None else value.const.shape
    return None if shape is None else len(shape)
