"""Types and shapes of onnxruntime's own operators, for which onnx has no schemas."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.infer.registry import Constraints, Partial, axis_in, number, shape_of, shape_rule, shapes_rule
from onnxfold.infer.shapes_math import gemm_shape, layer_normalization, matmul_shape, same_shape
from onnxfold.ir import Dim, Node, dtypes
from onnxfold.ir.dim_math import broadcast_shapes, floor_div
from onnxfold.ops.accessors import second_operand
from onnxfold.ops.traits import MICROSOFT, ML

_SAME_AS_INPUT = """BiasAdd BiasGelu BiasSoftmax FastGelu Gelu GroupNorm QLinearLeakyRelu QLinearSigmoid
    QLinearSoftmax QuickGelu RotaryEmbedding"""
_TYPED_BY_FIRST = f"""{_SAME_AS_INPUT} BiasSplitGelu FusedConv FusedGemm FusedMatMul MatMulNBits QLinearAdd
    QLinearMul QLinearGlobalAveragePool QLinearAveragePool"""

# For each output, the input whose type it has; None where it has none's.
TYPE_SOURCES: dict[str, tuple[int | None, ...]] = {
    f"{MICROSOFT}::{op}": sources
    for ops, sources in {
        _TYPED_BY_FIRST: (0,),
        "Attention MultiHeadAttention": (0, 0, 0),
        "GroupQueryAttention": (0, 3, 4),
        "SkipLayerNormalization SkipSimplifiedLayerNormalization": (0, None, None, 0),
        "DequantizeLinear": (1,),
        "DynamicQuantizeMatMul": (0,),
        "GatherBlockQuantized MatMulIntegerToFloat QuantizeLinear": (2,),
        "EmbedLayerNormalization": (2, 0, 2),
    }.items()
    for op in ops.split()
}
# onnxruntime registers these two in the default domain, at any opset.
TYPE_SOURCES |= {"::LayerNormalization": (1,), "::SimplifiedLayerNormalization": (1,)}

shape_rule(_SAME_AS_INPUT, MICROSOFT)(same_shape)
shape_rule("Binarizer CategoryMapper Imputer LabelEncoder Normalizer Scaler", ML)(same_shape)
shapes_rule("::LayerNormalization")(layer_normalization)
shape_rule("::SimplifiedLayerNormalization")(same_shape)


@shapes_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_normalization(node: Node, constraints: Constraints) -> Sequence[Partial]:
    return [node.inputs[0].shape, None, None, node.inputs[0].shape]


@shapes_rule("EmbedLayerNormalization", MICROSOFT)
def embed_normalization(node: Node, constraints: Constraints) -> Sequence[Partial]:
    batch, length = shape_of(node.inputs[0])
    embedded = [batch, length, shape_of(node.inputs[2])[1]]
    return [embedded, [batch], embedded]


@shape_rule("BiasSplitGelu", MICROSOFT)
def split_gelu(node: Node, constraints: Constraints) -> Partial:
    *lead, width = shape_of(node.inputs[0])
    return [*lead, floor_div(width, 2)]


@shape_rule("QLinearAdd QLinearMul", MICROSOFT)
def quantized_binary(node: Node, constraints: Constraints) -> Partial:
    return broadcast_shapes(node.inputs[0].shape, second_operand(node).shape)


@shape_rule("MatMulNBits", MICROSOFT)
def matmul_n_bits(node: Node, constraints: Constraints) -> Partial:
    return (*shape_of(node.inputs[0])[:-1], node.attr("N"))


@shape_rule("FusedGemm", MICROSOFT)
def fused_gemm(node: Node, constraints: Constraints) -> Partial:
    return gemm_shape(node, node.inputs[0].shape, node.inputs[1].shape, constraints)


@shape_rule("FusedMatMul", MICROSOFT)
def fused_matmul(node: Node, constraints: Constraints) -> Partial:
    if node.attr("transBatchA") or node.attr("transBatchB"):
        return None
    left, right = (
        (*shape[:-2], *shape[-2:][:: -1 if node.attr(flag) else 1])
        for shape, flag in zip(map(shape_of, node.inputs), ("transA", "transB"), strict=True)
    )
    return matmul_shape(left, right, constraints)


@shape_rule("GatherBlockQuantized", MICROSOFT)
def gather_quantized(node: Node, constraints: Constraints) -> Partial:
    data: list[Dim] = list(shape_of(node.inputs[0]))
    if node.inputs[0].dtype == dtypes.UINT8:
        data[-1] = data[-1] * (8 // node.attr("bits", 4))
    axis = axis_in(node.attr("gather_axis", 0), len(data))
    return (*data[:axis], *shape_of(node.inputs[1]), *data[axis + 1 :])


@shapes_rule("GroupQueryAttention", MICROSOFT)
def group_query_attention(node: Node, constraints: Constraints) -> Sequence[Partial]:
    batch, length, width = shape_of(node.inputs[0])
    heads, shared = number(node.attr("num_heads")), number(node.attr("kv_num_heads"))
    head_size = floor_div(width, heads if node.input(1) else heads + 2 * shared)
    # The cache may be a buffer of any length that is filled in place, and may be packed.
    present = [batch, shared, None, None if node.attr("kv_cache_bit_width") else head_size]
    return [[batch, length, head_size * heads], present, present]


@shape_rule("MultiHeadAttention", MICROSOFT)
def multi_head_attention(node: Node, constraints: Constraints) -> Partial:
    value = node.input(2)
    width = value.shape[2] if value is not None and value.shape and len(value.shape) == 3 else None
    return [*shape_of(node.inputs[0])[:2], width]


@shape_rule("Attention", MICROSOFT)
def attention(node: Node, constraints: Constraints) -> Partial:
    widths = node.attr("qkv_hidden_sizes")
    width = widths[2] if widths else floor_div(shape_of(node.inputs[1])[1], 3)
    return [*shape_of(node.inputs[0])[:2], width]


@shape_rule("OneHotEncoder", ML)
def one_hot_encoder(node: Node, constraints: Constraints) -> Partial:
    return (*shape_of(node.inputs[0]), len(node.attr("cats_int64s") or node.attr("cats_strings")))
