"""The traits of operators. Each is a set of keys as in `Node.op`, and its comment is its whole promise.

An operator without a trait is left alone, so a missing name costs a rewrite and a wrong one a wrong model.
"""

from __future__ import annotations


def named(names: str, domain: str = "") -> frozenset[str]:
    """Return the keys of the operators that one string lists."""
    return frozenset(f"{domain}::{name}" if domain else name for name in names.split())


MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"

# --- Moving data. Each of these traits includes the one before it.

# The elements keep their order; only the shape changes.
RESHAPES = named("Flatten Reshape Squeeze Unsqueeze")
# Only the shape or the order of the axes changes.
REORDERING = RESHAPES | {"Transpose"}
# Each element of each output is one of the first input's. Which one depends on positions, never on its value.
COPYING = REORDERING | named(
    """Compress DepthToSpace Expand Gather GatherElements GatherND Identity ReverseSequence Slice SpaceToDepth
    Split Tile"""
)
# The same, but an element may also come from another input or be a constant fill.
MOVING = COPYING | named("CenterCropPad Concat Pad Trilu")

# A copy of the first input, with the elements of the third put where the second says.
SCATTERS = named("Scatter ScatterElements ScatterND")

# --- Elementwise

# Each output element depends on the same element of the first input alone.
UNARY = named(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Expm1 Floor
    Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"""
)
COMPARISONS = named("Equal Greater GreaterOrEqual Less LessOrEqual")
LOGICAL = named("And Or Xor")
# Any number of operands, of which a single one is the result.
VARIADIC = named("Max Mean Min Sum")
# The order of the two operands changes no result.
COMMUTATIVE = LOGICAL | named("Add BitwiseAnd BitwiseOr BitwiseXor Equal Mul")
# Elementwise over all inputs, which broadcast as in numpy. For old opsets, ask `broadcasts`.
BROADCASTING = COMMUTATIVE | COMPARISONS | VARIADIC | named("BitShift Div Mod Pow Sub Where")
ELEMENTWISE = UNARY | BROADCASTING
# The second operand with which the result equals the first.
NEUTRAL = {
    **dict.fromkeys(("Add", "Sub", "BitwiseOr", "BitwiseXor", "BitShift", "Or", "Xor"), 0),
    **dict.fromkeys(("Mul", "Div", "Pow", "And"), 1),
}

# --- Reductions, pools and norms

# Of a single element, these give that element.
PLAIN_REDUCTIONS = named("ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
REDUCTIONS = PLAIN_REDUCTIONS | named("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare")
ARG_REDUCTIONS = named("ArgMax ArgMin")
POOLS = named("AveragePool LpPool MaxPool")
GLOBAL_POOLS = named("GlobalAveragePool GlobalLpPool GlobalMaxPool")
# Each element of the first output is the largest or the smallest of some of the first input's, if any.
EXTREMES = named("GlobalMaxPool MaxPool ReduceMax ReduceMin")
# Each is a sum of elements of the first input, with positive weights; those of a mean add up to 1 at most.
MEANS = named("AveragePool GlobalAveragePool ReduceMean")
SUMS = MEANS | named("CumSum ReduceSum")
# They work along `axis`; before opset 13, along all axes from that one on.
SOFTMAXES = named("Hardmax LogSoftmax Softmax")
# They divide by their input's own spread: the first over all axes from `axis` on. Input 1 scales the result.
LAYER_NORMS = named("LayerNormalization RMSNormalization")
NORMS = LAYER_NORMS | named("GroupNormalization InstanceNormalization")

# --- Layers

RECURRENT = named("GRU LSTM RNN")
# Linear in each of their first two inputs, of which the second usually holds weights.
LINEAR_LAYERS = named("Conv ConvTranspose Gemm MatMul")
# Their work is sums of products, far more of them than they have elements.
FLOAT_PRODUCTS = LINEAR_LAYERS | RECURRENT | named("Attention DeformConv Einsum")
INTEGER_PRODUCTS = named("ConvInteger MatMulInteger QLinearConv QLinearMatMul")
QUANTIZE = named("QuantizeLinear") | named("QuantizeLinear", MICROSOFT)
DEQUANTIZE = named("DequantizeLinear") | named("DequantizeLinear", MICROSOFT)

# --- What the result depends on

RANDOM = named("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
SHAPE_READERS = named("Shape Size")
# No result depends on the elements of a float input, or on their rounding.
BLIND = SHAPE_READERS | named("EyeLike IsNaN RandomNormalLike RandomUniformLike SequenceLength")
# They pass values to and from their bodies, and do nothing else with them.
CONTROL_FLOW = named("If Loop Scan SequenceMap")
# They put whole tensors into a sequence, or take them out.
SEQUENCE_MOVES = named(
    "ConcatFromSequence SequenceAt SequenceConstruct SequenceErase SequenceInsert SplitToSequence"
)
# The only output has the shape of the first input.
SAME_SHAPE = UNARY | (NORMS - {"LayerNormalization"}) | QUANTIZE | DEQUANTIZE | named(
    """Bernoulli BitCast CastLike CumProd CumSum EyeLike Identity LRN LogCumSumExp LpNormalization
    MeanVarianceNormalization RandomNormalLike RandomUniformLike RegexFullMatch ReverseSequence
    RotaryEmbedding Scatter ScatterElements ScatterND TensorScatter Trilu"""
)  # fmt: skip
# The size of their outputs depends on the data, but stays within a small multiple of the inputs.
DATA_SIZED = named("Compress NonMaxSuppression NonZero StringNormalizer StringSplit Unique")

# --- The range of the result

# Never below 0, in any kernel. Sigmoid is missing on purpose: its fast kernels overshoot.
NONNEGATIVE = named("Abs HardSigmoid ReduceL1 ReduceL2 ReduceSumSquare Relu Sqrt")
# Above 0, short of an underflow.
POSITIVE = named("Cosh Exp Softmax Softplus")
# They overflow float32 from about 89, which ordinary data reach.
EXPONENTIAL = named("Cosh Exp Expm1 Sinh")
# Between -2 and 2, however large the input.
SQUASHING = named("Atan Cos Erf HardSigmoid Sigmoid Sign Sin Softmax Softsign Tanh")
# These are 0 at 0, and level off at no other number.
RECTIFIERS = named("Abs Gelu HardSwish LeakyRelu Mish PRelu Relu Swish")
# The result is the same at -0 as at 0. Any other unary operator may pass the sign on.
UNSIGNED_AT_ZERO = named("Abs Acos Acosh Cos Cosh Exp HardSigmoid IsInf IsNaN Log Sigmoid Softplus")
# They give a whole number near their input.
ROUNDING = named("Ceil Floor Round")

# --- What a change in an input's last bit does. Without one of these traits, it may do anything.

# The result changes about as little.
CONTINUOUS = (
    MOVING | EXTREMES | SUMS | RECTIFIERS | FLOAT_PRODUCTS | BLIND | CONTROL_FLOW | SEQUENCE_MOVES | VARIADIC
    | named(
        """Add AffineGrid Asinh Atan BatchNormalization Celu Clip Col2Im Cosh DFT DequantizeLinear Det Dropout
        Elu Erf Exp Expm1 GlobalLpPool HardSigmoid LRN LogSoftmax LpPool MatMulInteger MaxUnpool Mul Neg
        Optional OptionalGetElement OptionalHasElement ReduceL1 ReduceL2 ReduceLogSumExp ReduceProd
        ReduceSumSquare STFT Scatter ScatterElements ScatterND Selu Sigmoid Sinh Softmax Softplus Softsign Sub
        Tanh TensorScatter Where ::SimplifiedLayerNormalization"""
    )
    | named("ArrayFeatureExtractor LinearRegressor Scaler ZipMap", ML)
    | named(
        """Attention BiasAdd BiasGelu BiasSplitGelu EmbedLayerNormalization FastGelu FusedConv FusedGemm
        FusedMatMul Gelu GroupNorm GroupQueryAttention MatMulNBits MultiHeadAttention QuickGelu
        RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization""",
        MICROSOFT,
    )
)  # fmt: skip
# The result jumps at a tie or a threshold.
DECIDING = COMPARISONS | ARG_REDUCTIONS | named(
    "Hardmax NonMaxSuppression NonZero Shrink Sign ThresholdedRelu TopK Unique"
)  # fmt: skip
# It jumps there, or at the edge of a domain. DynamicQuantizeLinear's steps move with the data, so nothing can
# rely on where they lie.
JUMPS_AT_POINTS = (
    DECIDING
    | named("Acos Acosh Asin Atanh DynamicQuantizeLinear IsInf LpNormalization MeanVarianceNormalization")
    | named("Binarizer Imputer LinearClassifier Normalizer", ML)
)
# Continuous while the first input is positive.
POLES = named("Log Log1p Reciprocal ReduceLogSum")
# Continuous in the first input, which they read at places that the others give as floats.
SAMPLING = named("GridSample MaxRoiPool Resize RoiAlign Upsample")

# --- Changes between opsets that the schemas do not show

# The meaning changed at this opset, though the inputs and attributes did not.
REDEFINED = {"GroupNormalization": 21, **dict.fromkeys(SOFTMAXES, 13)}
# `axes` is an attribute before this opset, and the second input since.
AXES_INPUT_SINCE = dict.fromkeys(REDUCTIONS, 18) | dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), 13)
# Their axes could be negative before opset 11.
EARLY_NEGATIVE_AXES = named("Gather LpNormalization OneHot TopK")
# The opset of an attribute's value that came later than the attribute did.
VALUE_SINCE = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "mode", "cubic"): 11,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{
        (op, "reduction", kind): since
        for op in ("ScatterElements", "ScatterND")
        for kind, since in (("max", 18), ("min", 18), ("mean", 29))
    },
}
