"""The nodes that a probe tries.

An operator's first form is as models have it, and each other is one change away.
Where a keyword attribute or a rank varies, all its values are there: a condition lists those that passed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
from onnx import numpy_helper, parser

from onnxfold.ir import Array
from onnxfold.ops.traits import named
from onnxfold.tuples import NamedTuple


class Fed(NamedTuple):
    """An input of the model. Other operands are constants."""

    array: Array


class Case(NamedTuple):
    op: str
    operands: tuple[Any, ...]
    attributes: dict[str, Any]
    opset: int
    outputs: int
    unread: int = 0  # Further outputs, which the model does not return.


def case(op: str, *operands: Any, opset: int = 17, outputs: int = 1, **attributes: Any) -> Case:
    """The opset rises to the operator's first."""
    return Case(op, operands, attributes, opset, outputs)


def weights(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def fed(*shape: int, dtype: Any = np.float32, seed: int = 1) -> Fed:
    noise = weights(*shape, seed=seed)
    kind = np.dtype(dtype).kind
    return Fed((noise > 0 if kind == "b" else np.abs(noise) * 9 + 1 if kind in "iu" else noise).astype(dtype))


def image(rank: int) -> Fed:
    return fed(1, 4, *[6] * (rank - 2))


X, Y = image(4), fed(1, 4, 6, 6, seed=2)
POSITIVE, UNIT = Fed(np.abs(X.array) + 1.5), Fed(np.tanh(X.array) * np.float32(0.9))
TOKENS, MATRIX = fed(1, 5, 8), fed(3, 8)
FLAGS, BYTES = fed(1, 4, 6, 6, dtype=bool), fed(1, 4, 6, 6, dtype=np.uint8)
INTEGERS = [fed(1, 4, 6, 6, dtype=dtype) for dtype in (np.int32, np.int64)]
SCALE, ZERO = np.float32(0.07), np.uint8(3)
RANKS = (4, 3, 5)


def all_cases() -> Iterator[Case]:
    for group in (
        _elementwise,
        _reductions,
        _layers,
        _norms,
        _recurrent,
        _moves,
        _indexing,
        _quantized,
        _others,
    ):
        yield from group()


def _elementwise() -> Iterator[Case]:
    unary = """Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor HardSigmoid HardSwish Identity
        IsInf IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Swish
        Tanh ThresholdedRelu"""
    yield from (case(op, X) for op in named(unary))
    yield from (case(op, POSITIVE) for op in named("Acosh Log Reciprocal Sqrt"))
    yield from (case(op, UNIT) for op in named("Acos Asin Atanh Tan"))
    yield from (case("Gelu", X, approximate=how) for how in ("none", "tanh"))
    binary = "Add Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum"
    yield from (case(op, X, Y) for op in named(binary))
    yield from (case(op, FLAGS, fed(1, 4, 6, 6, dtype=bool, seed=2)) for op in named("And Or Xor"))
    yield from (case(op, INTEGERS[0], np.int32(5)) for op in named("BitwiseAnd BitwiseOr BitwiseXor Mod"))
    yield from (case("BitShift", BYTES, np.uint8(1), direction=way) for way in ("LEFT", "RIGHT"))
    yield from (case("Clip", x, x.array.dtype.type(0), x.array.dtype.type(6)) for x in (X, *INTEGERS))
    yield from (case("Cast", Fed(X.array * 4), to=kind) for kind in (6, 9))
    yield case("Cast", INTEGERS[1], to=1)
    yield case("CastLike", INTEGERS[1], SCALE)
    yield case("BitwiseNot", INTEGERS[0])
    yield case("Not", FLAGS)
    yield case("Div", X, POSITIVE)
    yield case("Mod", X, np.float32(0.7), fmod=1)
    yield case("Pow", POSITIVE, np.float32(1.5))
    yield case("PRelu", X, weights(4, 1, 1))
    yield case("Where", FLAGS, X, Y)


def _reductions() -> Iterator[Case]:
    for op in named("L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"):
        yield case(f"Reduce{op}", POSITIVE, axes=[3])
    yield case("ReduceSum", X, [3])
    for op in ("ArgMax", "ArgMin"):
        yield case(op, X, axis=3)
        yield case(op, Fed(np.round(X.array)), axis=3, select_last_index=1)
    yield from (case(op, TOKENS, axis=-1) for op in named("Hardmax LogSoftmax LpNormalization Softmax"))
    yield from (case(op, UNIT, np.int64(3)) for op in ("CumSum", "CumProd"))
    yield from (case("CumSum", UNIT, np.int64(3), **{flag: 1}) for flag in ("exclusive", "reverse"))
    yield case("TopK", TOKENS, [3], outputs=2)
    yield case("TopK", TOKENS, [3], outputs=2, largest=0)


def _layers() -> Iterator[Case]:
    for rank in RANKS:
        x, ones = image(rank), [1] * (rank - 2)
        window: dict[str, Any] = {"kernel_shape": [3] * len(ones), "strides": ones, "pads": ones * 2}
        for op in ("Conv", "ConvTranspose"):
            yield case(op, x, weights(4, 4, *window["kernel_shape"]), weights(4), dilations=ones, **window)
        yield from (case(op, x, **window) for op in named("AveragePool LpPool MaxPool"))
        yield from (case(op, x) for op in named("GlobalAveragePool GlobalLpPool GlobalMaxPool"))
    for padding in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        window = {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": padding}
        yield from (
            case(op, X, weights(4, 4, 3, 3), weights(4), **window) for op in ("Conv", "ConvTranspose")
        )
        yield from (case(op, X, **window) for op in named("AveragePool LpPool MaxPool"))
    yield from (case(op, X, fed(4, 4, 3, 3), kernel_shape=[3, 3]) for op in ("Conv", "ConvTranspose"))
    yield from (
        case(op, X, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1) for op in ("AveragePool", "MaxPool")
    )
    yield case("AveragePool", X, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    yield case("DeformConv", X, weights(4, 4, 3, 3), fed(1, 18, 4, 4), kernel_shape=[3, 3])
    yield from (case("Gemm", MATRIX, b, weights(8)) for b in (weights(8, 8), fed(8, 8)))
    yield case("Gemm", MATRIX, weights(5, 8), weights(5), transB=1)
    yield case("Gemm", MATRIX, weights(3, 5), weights(5), transA=1)
    yield case("Gemm", MATRIX, weights(8, 5), weights(5), alpha=0.5)
    yield case("Gemm", MATRIX, weights(8, 5), weights(5), beta=0.5)
    yield from (case("MatMul", TOKENS, b) for b in (weights(8, 3), fed(1, 8, 3)))
    yield case("Einsum", TOKENS, fed(1, 8, 3), equation="bij,bjk->bik")
    heads = [fed(1, 2, 5, 4, seed=seed) for seed in (1, 2, 3)]
    yield from (case("Attention", *heads, is_causal=flag) for flag in (0, 1))
    yield case("Attention", *heads, fed(5, 5))
    yield case("Attention", *heads, softcap=0.5)
    for flag in (0, 1):
        yield case("RotaryEmbedding", heads[0], weights(1, 5, 2), weights(1, 5, 2, seed=4), interleaved=flag)


def _norms() -> Iterator[Case]:
    scale, bias = weights(4), weights(4, seed=3)
    yield from (
        case("BatchNormalization", image(rank), scale, bias, bias, np.abs(scale)) for rank in (*RANKS, 2)
    )
    yield from (case("InstanceNormalization", image(rank), scale, bias) for rank in RANKS)
    yield case("GroupNormalization", X, scale, bias, num_groups=2, opset=21)
    yield case("LayerNormalization", TOKENS, weights(8), weights(8, seed=3))
    yield case("LayerNormalization", TOKENS, weights(8))
    yield case("RMSNormalization", TOKENS, weights(8))
    yield case("LRN", X, size=3, alpha=0.5)
    yield case("MeanVarianceNormalization", X)


def _recurrent() -> Iterator[Case]:
    for op, first in (("RNN", []), ("GRU", ["Sigmoid"]), ("LSTM", ["Sigmoid", "Tanh"])):
        yield from (_rnn(op, direction=way) for way in ("forward", "reverse", "bidirectional"))
        yield from (_rnn(op, activations=[*first, last]) for last in ("Tanh", "Relu"))
        yield _rnn(op, clip=0.5)
        yield _rnn(op, lengths=Fed(np.array([2], np.int32)))
        yield _rnn(op, state=lambda *shape: None)
        yield _rnn(op, state=fed)
    yield _rnn("GRU", linear_before_reset=0)
    yield _rnn("LSTM", input_forget=1)


def _rnn(op: str, lengths: Fed | None = None, state: Callable[..., Any] = weights, **attributes: Any) -> Case:
    """As PyTorch writes it, since some runtimes know no other form."""
    ways, rows = 1 + (attributes.get("direction") == "bidirectional"), 5 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    stored = weights(ways, rows, 3), weights(ways, rows, 5), weights(ways, 2 * rows)
    states = [state(ways, 1, 5)] * (1 + (op == "LSTM"))
    usual: dict[str, Any] = {"hidden_size": 5} | ({"linear_before_reset": 1} if op == "GRU" else {})
    return case(op, fed(4, 1, 3), *stored, lengths, *states, **usual | attributes)._replace(
        unread=len(states)
    )


def _moves() -> Iterator[Case]:
    yield case("Reshape", X, [1, 4, 36])
    yield case("Flatten", X)
    yield case("Squeeze", fed(1, 4, 1, 6), [2])
    yield case("Unsqueeze", TOKENS, [2])
    yield case("Transpose", X, perm=[0, 2, 3, 1])
    yield case("Concat", X, Y, axis=1)
    yield case("Split", X, [1, 3], axis=1, outputs=2)
    yield case("Slice", X, [1], [5], [2], [1])
    yield case("Expand", fed(1, 4, 1, 6), [1, 4, 6, 6])
    yield case("Tile", X, [1, 1, 2, 1])
    yield from (case("DepthToSpace", fed(1, 8, 3, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield case("SpaceToDepth", X, blocksize=2)
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield case("Pad", X, [0, 0, 1, 2] * 2, np.float32(0), mode=mode, opset=19 if mode == "wrap" else 17)
    yield from (case("Pad", X, [0, 0, 0, 2] * 2, mode=mode) for mode in ("reflect", "edge"))
    yield case("CenterCropPad", X, [4, 8], axes=[2, 3])
    yield case("Col2Im", fed(1, 4, 9), [4, 4], [2, 2])
    yield case("Trilu", X)
    yield case("ReverseSequence", MATRIX, [2, 8, 5], batch_axis=0, time_axis=1)
    scales = np.array([1, 1, 2, 2], np.float32)
    usual = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    yield case("Resize", X, None, scales, mode="nearest", **usual)  # type: ignore[arg-type]
    yield from (case("Resize", X, None, scales, mode=mode) for mode in ("linear", "cubic"))
    yield case("Upsample", X, scales, mode="nearest", opset=9)
    yield case("GridSample", X, Fed(UNIT.array[..., :2].copy()))
    yield case("AffineGrid", fed(1, 2, 3), [1, 4, 6, 6])


def _indexing() -> Iterator[Case]:
    places = np.argsort(weights(3, 8))[:, :2]
    yield case("Gather", weights(32, 8), fed(1, 5, dtype=np.int64))
    yield case("Gather", TOKENS, np.int64(2), axis=1)
    yield case("GatherElements", MATRIX, places, axis=1)
    yield case("GatherND", MATRIX, [[2], [0]])
    yield case("Scatter", MATRIX, places, fed(3, 2), axis=1, opset=9)
    for how in ("none", "add", "mul", "max", "min"):
        opset = 18 if how in ("max", "min") else 17
        yield case("ScatterElements", MATRIX, places, fed(3, 2), axis=1, reduction=how, opset=opset)
        yield case("ScatterND", MATRIX, [[2], [0]], fed(2, 8), reduction=how, opset=opset)
    yield case("TensorScatter", X, fed(1, 4, 2, 6), [1])
    yield case("OneHot", fed(1, 5, dtype=np.int64), np.int64(32), np.array([0, 1], np.float32))
    yield case("Compress", MATRIX, [True, False, True], axis=0)
    yield case("NonZero", fed(3, 8, dtype=bool))
    yield case("Unique", fed(8))


def _quantized() -> Iterator[Case]:
    levels = np.clip(weights(4, 32) * 3, -7, 7).astype(np.int8)
    yield case("DequantizeLinear", levels, SCALE, np.int8(0))
    for dtype in (np.uint8, np.int8, np.int16, np.uint16):
        opset, zero = 21 if np.dtype(dtype).itemsize > 1 else 17, dtype(3)
        yield case("QuantizeLinear", X, SCALE, zero, opset=opset)
        yield case("DequantizeLinear", fed(1, 4, 6, 6, dtype=dtype), SCALE, zero, opset=opset)
    yield case("DequantizeLinear", levels.astype(np.int32), SCALE)
    yield case("DequantizeLinear", levels.astype(ml_dtypes.int4), SCALE, opset=21)
    yield case("DequantizeLinear", levels, np.abs(weights(4, 2)), block_size=16, opset=21)
    yield case(
        "QuantizeLinear",
        fed(4, 32),
        np.abs(weights(4, 2)),
        np.zeros((4, 2), np.int8),
        block_size=16,
        opset=21,
    )
    yield case("DynamicQuantizeLinear", X, outputs=3)
    kernel, matrix = fed(4, 4, 3, 3, dtype=np.int8).array, fed(6, 5, dtype=np.int8).array
    yield case("ConvInteger", BYTES, kernel.astype(np.uint8), ZERO, kernel_shape=[3, 3])
    yield case("MatMulInteger", BYTES, matrix, ZERO)
    rest = SCALE, np.int8(0), np.float32(0.13), ZERO
    yield case("QLinearConv", BYTES, SCALE, ZERO, kernel, *rest, kernel_shape=[3, 3])
    yield case("QLinearMatMul", BYTES, SCALE, ZERO, matrix, *rest)


def _others() -> Iterator[Case]:
    yield from (case(op, MATRIX) for op in named("EyeLike Shape Size"))
    yield from (case(f"{name}Window", np.int64(8)) for name in ("Blackman", "Hamming", "Hann"))
    yield case("ConstantOfShape", [3, 8], value=numpy_helper.from_array(weights(1)))
    yield case("Range", np.int64(0), np.int64(8), np.int64(1))
    yield case("Det", fed(2, 3, 3))
    yield case("DFT", fed(1, 8, 2))
    yield case("STFT", fed(1, 32, 1), np.int64(4), weights(8), np.int64(8))
    yield case("MelWeightMatrix", np.int64(4), np.int64(16), np.int64(8192), np.float32(0), np.float32(4096))
    corners = np.abs(weights(1, 6, 2))
    boxes = Fed(np.concatenate([corners, corners + 1], axis=-1))
    yield case(
        "NonMaxSuppression",
        boxes,
        Fed(np.abs(weights(1, 1, 6))),
        [6],
        np.array([0.3], np.float32),
        np.zeros(1, np.float32),
    )
    yield case("RoiAlign", X, Fed(boxes.array[0]), [0] * 6, output_height=2, output_width=2, sampling_ratio=2)
    yield case("MaxRoiPool", X, Fed(np.array([[0, 1, 1, 4, 4]], np.float32)), pooled_shape=[2, 2])
    yield case("MaxUnpool", fed(1, 1, 1, 2), [[[[1, 6]]]], kernel_shape=[2, 2], strides=[2, 2])
    # Bodies read the operands, which are named by their positions.
    branches = {
        f"{side}_branch": parser.parse_graph(f"{side} () => (float[3,8] {side}_y) {{ {side}_y = {op}(in0) }}")
        for side, op in (("then", "Relu"), ("else", "Neg"))
    }
    yield case("If", MATRIX, Fed(np.array(True)), **branches)  # type: ignore[arg-type]
    step = "(int64 i, bool go, float[3,8] s) => (bool on, float[3,8] t) { on = Identity(go) t = Tanh(s) }"
    yield case("Loop", np.int64(3), np.True_, MATRIX, body=parser.parse_graph(f"step {step}"))
    scan = "(float[8] s, float[8] row) => (float[8] t, float[8] u) { t = Add(s, row) u = Tanh(t) }"
    yield case("Scan", fed(8), MATRIX, body=parser.parse_graph(f"step {scan}"), num_scan_inputs=1, outputs=2)
