"""For the passes of onnxsim and the patterns of onnxslim: a small model on which each would act."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper, parser

_RANDOM = np.random.default_rng(0)
_WEIGHTS = {
    **{name: _RANDOM.standard_normal((8, 8)) for name in ("w", "w2", "w3")},
    "k": _RANDOM.standard_normal((4, 4, 3, 3)),
    "c": _RANDOM.standard_normal((4, 1, 1)),
    "b": _RANDOM.standard_normal(8),
    "b2": _RANDOM.standard_normal(8),
    "v": _RANDOM.uniform(1, 2, 4),
    "one": np.ones(()),
    "tiny": np.array(1e-5),
    "twin1": np.arange(8.0),
    "twin2": np.arange(8.0),
}
_INTEGERS = {
    "i0": [0], "i1": [1], "i2": [2], "i3": [3], "i4": [4], "same": [2, 4, 8, 8], "flat": [2, 256],
    "half": [2, 128, 2], "rest": [-1], "none": [0] * 8, "border": [0, 0, 1, 1, 0, 0, 1, 1],
    "first": 0, "once": 1,
}  # fmt: skip
_INPUTS = {
    "x": "float[2,4,8,8]", "d": "float[N,4,8,8]", "m": "float[2,8]", "t": "float[2,3,8]",
    "u": "float[2,1,1,8]", "p": "bool[2,8]",
}  # fmt: skip

# The names, and nodes that compute `r`. With any of these names skipped, all of the nodes must stay.
_TABLE = {
    "eliminate_identity dead_node_elimination": "r = Identity(x)",
    "eliminate_nop_cast": "r = Cast<to=1>(x)",
    "eliminate_nop_dropout": "r = Dropout(x)",
    "eliminate_nop_flatten": "r = Flatten(m)",
    "eliminate_nop_pad": "r = Pad(x, none)",
    "eliminate_nop_concat": "r = Concat<axis=0>(x)",
    "eliminate_nop_split": "r = Split<num_outputs=1>(x)",
    "eliminate_nop_expand": "r = Expand(x, same)",
    "eliminate_nop_transpose": "r = Transpose<perm=[0,1,2,3]>(x)",
    "eliminate_nop_reshape": "r = Reshape(x, same)",
    "eliminate_nop_with_unit": "r = Mul(x, one)",
    "eliminate_consecutive_idempotent_ops": "a = Relu(x) r = Relu(a)",
    "eliminate_nop_monotone_argmax": "a = Exp(m) e = ArgMax(a) r = Cast<to=1>(e)",
    "eliminate_shape_op": "s = Shape(x) r = Cast<to=1>(s)",
    "eliminate_shape_gather": "s = Shape(d) a = Gather(s, i1) r = Cast<to=1>(a)",
    "eliminate_slice_after_shape": "s = Shape(d) a = Slice(s, i1, i3) r = Cast<to=1>(a)",
    "eliminate_deadend": "a = Cos(x) r = Sin(x)",
    "eliminate_unused_initializer": "r = Sin(x)",
    "eliminate_if_with_const_cond": "r = If(yes) <then_branch = g1() => (float[2,8] a) { a = Sin(m) }, "
    "else_branch = g2() => (float[2,8] e) { e = Cos(m) }>",
    "eliminate_common_subexpression subexpression_elimination": "a = Sin(x) e = Sin(x) r = Pow(a, e)",
    "eliminate_duplicate_initializer weight_tying": "a = Pow(m, twin1) r = PRelu(a, twin2)",
    "constant_folding": "a = Sin(b) r = Add(m, a)",
    "fuse_bn_into_conv FusionConvBN graph_fusion": "a = Conv(x, k) r = BatchNormalization(a, v, v, v, v)",
    "FusionConvTransposeBN": "a = ConvTranspose(x, k) r = BatchNormalization(a, v, v, v, v)",
    "fuse_add_bias_into_conv FusionConvAdd": "a = Conv(x, k) r = Add(a, c)",
    "fuse_mul_into_conv FusionConvMul": "a = Conv(x, k) r = Mul(a, c)",
    "FusionConvTransposeAdd": "a = ConvTranspose(x, k) r = Add(a, c)",
    "FusionConvTransposeMul": "a = ConvTranspose(x, k) r = Mul(a, c)",
    "fuse_pad_into_conv FusionPadConv": "a = Pad(x, border) r = Conv(a, k)",
    "fuse_pad_into_pool": "a = Pad(x, border) r = AveragePool<kernel_shape=[3,3]>(a)",
    "fuse_matmul_add_bias_into_gemm FusionGemm": "a = MatMul(m, w) r = Add(a, b)",
    "FusionGemmAdd": "a = Gemm(m, w, b) r = Add(a, b2)",
    "FusionGemmMul": "a = Gemm(m, w, b) r = Mul(a, b2)",
    "fuse_transpose_into_gemm": "a = Transpose(m) r = Gemm<transA=1>(a, w)",
    "fuse_qkv": "a = MatMul(t, w) e = MatMul(t, w2) f = MatMul(t, w3) r = Max(a, e, f)",
    "fuse_consecutive_concats EliminationConcat": "a = Concat<axis=0>(x, x) r = Concat<axis=0>(a, x)",
    "fuse_consecutive_log_softmax": "a = Softmax(m) r = Log(a)",
    "fuse_consecutive_reduce_unsqueeze FusionReduce": "a = ReduceSum<keepdims=0>(x, i1) r = Unsqueeze(a, i1)",
    "fuse_consecutive_squeezes": "a = Squeeze(u, i1) r = Squeeze(a, i1)",
    "fuse_consecutive_squeeze_unsqueeze": "a = Squeeze(u, i1) r = Unsqueeze(a, i1)",
    "fuse_consecutive_unsqueezes EliminationUnsqueeze": "a = Unsqueeze(m, i0) r = Unsqueeze(a, i0)",
    "fuse_consecutive_transposes EliminationTranspose": "a = Transpose(x) r = Transpose<perm=[1,0,2,3]>(a)",
    "EliminationTransposeAsReshape": "a = Transpose<perm=[1,0,2,3]>(u) r = Reshape(a, rest)",
    "EliminationTransposeViewTranspose": "a = Transpose<perm=[0,2,3,1]>(x) e = Unsqueeze(a, i0) "
    "r = Transpose<perm=[0,1,4,2,3]>(e)",
    "fuse_consecutive_slices EliminationSlice": "a = Slice(x, i1, i4, i2) r = Slice(a, i1, i4, i3)",
    "fuse_consecutive_reshapes EliminationReshape": "a = Reshape(x, half) r = Reshape(a, flat)",
    "fuse_concat_into_reshape FusionConcatReshape EliminationReshapeAs": "s = Shape<end=1>(d) "
    "a = Concat<axis=0>(s, rest) r = Reshape(d, a)",
    "eliminate_nop_reduce": "r = ReduceSum(u, i1)",
    "eliminate_nop_softmax": "r = Softmax<axis=1>(u)",
    "eliminate_reshape_around_elementwise": "a = Reshape(x, flat) e = Sin(a) r = Reshape(e, same)",
    "eliminate_reshape_family_on_constant": "a = Unsqueeze(b, i0) r = Add(m, a)",
    "eliminate_sequence_at_construct": "s = SequenceConstruct(x, x) r = SequenceAt(s, first)",
    "eliminate_sequence_length_construct": "s = SequenceConstruct(x, x) a = SequenceLength(s) "
    "r = Cast<to=1>(a)",
    "eliminate_optional_get_element": "a = Optional(x) r = OptionalGetElement(a)",
    "eliminate_optional_has_element": "a = Optional(x) e = OptionalHasElement(a) r = Cast<to=1>(e)",
    "eliminate_loop_with_const_trip_count": "r = Loop(once, yes, m) "
    "<body = g1(int64 i, bool go, float[2,8] a) => (bool on, float[2,8] e) { on = Identity(go) e = Sin(a) }>",
    "fuse_consecutive_mul": "a = Mul(m, b) r = Mul(a, b2)",
    "fuse_consecutive_reduce": "a = ReduceSum(x, i1) r = ReduceSum(a, i2)",
    "fuse_layer_norm": "l = MatMul(t, w) a = ReduceMean(l, rest) e = Sub(l, a) f = Mul(e, e) "
    "g = ReduceMean(f, rest) h = Add(g, tiny) s = Sqrt(h) n = Div(e, s) o = Mul(n, b) r = Add(o, b2)",
    "fuse_preceding_mul_into_conv": "a = Mul(x, c) r = Conv(a, k)",
    "fuse_reshape_family": "a = Unsqueeze(x, i0) r = Reshape(a, flat)",
    "rewrite_where": "a = Not(p) r = Where(a, m, b)",
}
PROBES = {name: nodes for names, nodes in _TABLE.items() for name in names.split()}


def _model(inputs: str, outputs: str, nodes: str) -> onnx.ModelProto:
    model = parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => ({outputs}) {{ {nodes} }}'
    )
    arrays: dict[str, Any] = {name: array.astype(np.float32) for name, array in _WEIGHTS.items()}
    arrays |= {name: np.array(values, np.int64) for name, values in _INTEGERS.items()} | {
        "yes": np.array(True)
    }
    read = {name for node in model.graph.node for name in node.input} | {"b2"}
    model.graph.initializer.extend(
        numpy_helper.from_array(arrays[name], name) for name in arrays if name in read
    )
    return model


def dense_model() -> onnx.ModelProto:
    return _model("float[1,8] x", "float[1,8] y, float[1,8] z", "a = MatMul(x, w) y = Add(a, b) z = Tanh(y)")


def probe(name: str) -> onnx.ModelProto:
    inputs = ", ".join(f"{kind} {input_name}" for input_name, kind in _INPUTS.items())
    model = _model(inputs, "float[] y", f"{PROBES[name]} y = Tanh(r)")
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def shows(name: str, result: onnx.ModelProto) -> bool:
    """Tell whether the result still has what the pass of this name would have taken from its probe."""
    source = probe(name)
    if name in ("eliminate_unused_initializer", "eliminate_duplicate_initializer", "weight_tying"):
        wanted = {"b2"} if "unused" in name else {"twin1", "twin2"}
        return wanted <= {tensor.name for tensor in result.graph.initializer}
    before, after = (Counter(node.op_type for node in model.graph.node) for model in (source, result))
    return not before - after
