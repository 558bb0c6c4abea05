"""Every inferred shape and symbolic value, against onnxruntime's tensors at sizes 0, 1 and primes."""

import itertools

import numpy as np
import pytest

from onnxfold.ir.dim import Poly
from scripts.runtime_version import IS_OLD_RUNTIME
from tests.infer.random_shapes import feeds, random_model
from tests.infer.witness import Witness, makes_empty_tensors
from tests.support import make_feed, normal, parse

END = 2**63 - 1
SIZES = [*itertools.product((0, 1, 2), (0, 1, 3), (0, 1, 5)), (7, 11, 13), (13, 7, 11), (3, 3, 3)]


def ints(*values):
    return np.array(values, np.int64)


WEIGHTS = {
    "zero": ints(0), "one": ints(1), "two": ints(2), "back": ints(-1), "end": ints(END), "front": ints(-END),
    "i0": np.int64(0), "i1": np.int64(1), "i2": np.int64(2), "w": normal(4, 4), "g": normal(4),
    "filters": normal(3, 2, 3, 3), "twice": np.float32([1, 1, 2, 0.5]), "pads": ints(0, 1, 2, 0, 3, 0),
    "gates": normal(2, 12, 4), "state": normal(2, 12, 3), "onoff": np.float32([0, 1]),
    "packed": np.zeros((8, 1, 8), np.uint8), "scales": normal(8), "wide": normal(4, 16),
}  # fmt: skip

# Each is the body of a graph on x[N,T,4], z[M,4] and image[N,2,T,M], with the shape that `y` must get.
CASES = {
    "y = Add(x, z)": "N, broadcast(T, M), 4",
    "y = MatMul(x, w)": "N, T, 4",
    "t = Transpose(z) y = MatMul(x, t)": "N, T, M",
    "y = Gemm<transB=1>(z, z)": "M, M",
    'y = Einsum<equation="...td,md->...mt">(x, z)': "N, M, T",
    "y = Slice(x, zero, two, one)": "N, min(2, T), 4",
    "y = Slice(x, back, front, one, back)": "N, T, 4",
    "y = Slice(x, zero, end, one, two)": "N, div(T+1, 2), 4",
    "y = Slice(x, one, end, one)": "N, T+-1*min(1, T), 4",
    "y = Concat<axis=1>(x, x)": "N, 2*T, 4",
    "y, r = Split<axis=2, num_outputs=2>(x)": "N, T, 2",
    "y = Flatten<axis=-1>(x)": "N*T, 4",
    "y = Pad(x, pads)": "N, T+4, 6",
    "s = Shape(x) y = Tile(x, s)": "N*N, T*T, 16",
    "s = Shape(z) y = Expand(g, s)": "M, 4",
    "y = ReduceMean<keepdims=0>(x, one)": "N, 4",
    "y = ArgMax<axis=2>(x)": "N, T, 1",
    "y, i = TopK(x, two)": "N, T, 2",
    "s = Shape(x) t = Gather(s, i1) y = Range(i2, t, i1)": "max(T+-2, 0)",
    "s = Shape(x) t = Gather(s, i1) r = Range(i0, t, i1) y = OneHot(r, i2, onoff)": "T, 2",
    "s = Shape(x) p = ReduceProd(s) y = ConstantOfShape(p)": "4*N*T",
    "s = Shape(x) n = Cast<to=6>(s) b = Cast<to=7>(n) y = ConstantOfShape(b)": "N, T, 4",
    "s = Shape(x) e = Equal(s, back) t = Where(e, one, s) y = ConstantOfShape(t)": "N, T, 4",
    "s = Shape(x) t = Mod(s, two) y = ConstantOfShape(t)": "N+-2*div(N, 2), T+-2*div(T, 2), 0",
    "s = Shape(x) t = Slice(s, back, front, zero, back) y = Reshape<allowzero=1>(x, t)": "4, T, N",
    "y = Conv<strides=[2,1], pads=[1,1,1,1]>(image, filters)": "N, 3, div(T+1, 2), M",
    'y = Conv<auto_pad="SAME_UPPER", strides=[3,1]>(image, filters)': "N, 3, div(T+2, 3), M",
    "c = Conv<pads=[1,1,1,1]>(image, filters) y = ConvTranspose<strides=[2,1]>(c, filters)":
        "N, 2, 2*T+1, M+2",
    "y = AveragePool<kernel_shape=[2,1]>(image)": "N, 2, T+-1, M",
    "y = MaxPool<kernel_shape=[2,1], strides=[2,1]>(image)": "N, 2, ?, M",
    "y = GlobalMaxPool(image)": "N, 2, 1, 1",
    'y = Resize(image, "", twice)': "?, 2, ?, ?",
    "r, y, d = LayerNormalization(x, g)": "N, T, 1",
    'y, h = LSTM<hidden_size=3, direction="bidirectional">(x, gates, state)': "N, 2, T, 3",
    "y = NonZero(z)": "2, ?",
    "y = com.microsoft.QuickGelu(x)": "N, T, 4",
    "y = com.microsoft.FusedMatMul<transB=1>(x, z)": "N, T, M",
    "h = MatMul(x, wide) y = com.microsoft.MatMulNBits<K=16, N=8, bits=4, block_size=16>(h, packed, scales)":
        "N, T, 8",
    "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g)": "N, T, 4",
    "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)": "N, T, 4",
}  # fmt: skip


def spelt(shape):
    return ", ".join("?" if isinstance(dim, Poly) and repr(dim)[0] == "?" else repr(dim) for dim in shape)


@pytest.mark.parametrize("body", CASES)
def test_operator(body):
    shapes = {"x": "N,T,4", "z": "M,4", "image": "N,2,T,M"}
    words = body.replace("(", " ").replace(")", " ").replace(",", " ").split()
    inputs = ", ".join(f"float[{dims}] {name}" for name, dims in shapes.items() if name in words)
    weights = {name: array for name, array in WEIGHTS.items() if name in words}
    model = parse(f"({inputs}) => (float y) {{ {body} }}", weights, domains=["com.microsoft"])
    witness = Witness(model)
    assert spelt(witness.values["y"].shape) == CASES[body]
    # onnxruntime's recurrent and attention kernels end the process on an empty input.
    takes_empty = not (IS_OLD_RUNTIME or "LSTM" in body or "Attention" in body)
    sizes = [size for size in SIZES if all(size) or takes_empty]
    accepted = [witness.check(make_feed(model, N=n, T=t, M=m)) for n, t, m in sizes]
    assert sum(accepted) >= 3


@makes_empty_tensors
@pytest.mark.parametrize("first", range(0, 90, 30))
def test_random_shape_programs(first):
    accepted = 0
    for seed in range(first, first + 30):
        witness = Witness(random_model(seed))
        accepted += sum(map(witness.check, feeds(seed)))
    assert accepted > 300


def test_the_witness_notices_a_wrong_fact():
    model = parse("(float[N,T] x) => (float y) { y = Transpose(x) }")
    witness = Witness(model)
    witness.values["y"].shape = witness.values["x"].shape
    with pytest.raises(AssertionError):
        witness.check(make_feed(model, N=2, T=3))
