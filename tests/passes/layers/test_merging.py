import numpy as np
import pytest

from tests.passes.algebra.support import becomes, statistics
from tests.support import ORT_ONLY, check, normal, parse, run

MATRICES = {
    **{name: normal(8, 8, seed=seed) for seed, name in enumerate("uvw")},
    **{name: normal(8, seed=seed) for seed, name in enumerate("abc")},
    "down": normal(8, 2),
    "up": normal(2, 8),
    "s": np.float32(0.3),
}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = MatMul(x, u) y = Add(a, p)", "Gemm"),
        ("p = MatMul(x, u) q = Sin(x) y = Add(p, q)", "Sin Gemm"),
        ("p = Gemm<alpha=2.0, beta=0.5, transB=1>(x, u) q = Sin(x) y = Add(p, q)", "Sin Gemm"),
        ("p = Gemm(x, u, a) q = Sin(x) y = Add(p, q)", None),
        ("p = MatMul(x, u) q = Add(p, a) y = Mul(p, q)", None),
        ("p = Gemm<transB=1>(x, u, a) y = Gemm<transB=1>(p, v, b)", "Gemm"),
        ("p = MatMul(x, u) q = Relu(p) y = MatMul(q, v)", None),
        ("p = Gemm(x, u, a) q = Gemm<transB=1>(x, v, b) y = Add(p, q)", "Gemm"),
        ("p = MatMul(x, u) q = MatMul(x, down) r = MatMul(q, up) t = Mul(r, s) y = Add(p, t)", "MatMul"),
        ("p = MatMul(x, u) q = MatMul(x, v) y = Mul(p, q)", None),
        ("p = Gemm(x, u, a) q = Gemm<transB=1>(x, v) r = MatMul(x, w) y = Max(p, q, r)", "Gemm Split Max"),
        (
            "p = Gemm<transB=1>(x, u) q = Gemm<transB=1>(x, v, b) t = Tanh(p) r = Tanh(q) y = Mul(t, r)",
            "Gemm Tanh Split Mul",
        ),
        ("p = MatMul(x, u) q = MatMul(x, v) t = Elu(p) r = Elu<alpha=2.0>(q) y = Mul(t, r)", None),
    ],
)
def test_matrices(body, expected):
    becomes(expected, f"(float[N,8] x) => (float[N,8] y) {{ {body} }}", MATRICES, target=ORT_ONLY)


def test_a_scale_and_a_residual_still_go_into_a_layer_behind_an_overflow():
    body = "e = Exp(x) p = MatMul(e, u) q = Mul(p, three) y = Add(q, x)"
    weights = MATRICES | {"three": np.float32(3)}
    becomes("Exp Gemm", f"(float[2,8] x) => (float[2,8] y) {{ {body} }}", weights, target=ORT_ONLY)


def test_a_conv_behind_an_overflow_keeps_its_shortcut():
    weights = {"w": np.float32([-0.5]).reshape(1, 1, 1)}
    text = "(float[1,1,2] x) => (float[1,1,2] y) { e = Exp(x) c = Conv(e, w) y = Add(c, e) }"
    feed = {"x": np.float32([[[100, 0]]])}
    assert np.isnan(run(check(parse(text, weights), feeds=[feed]).model, feed)[0]).any()
    becomes("Relu Conv", text.replace("Exp", "Relu"), weights)


@pytest.mark.parametrize("layers", ["y = MatMul(p, v)", "q = MatMul(n, v) y = Add(p, q)"])
def test_layers_behind_an_overflow_keep_their_nan(layers):
    text = f"(float[1,8] x) => (float[1,8] y) {{ e = Exp(x) n = Neg(e) p = MatMul(n, u) {layers} }}"
    feed = {"x": np.float32([[100, 0, 0, 0, 0, 0, 0, 0]])}
    assert np.isnan(run(check(parse(text, MATRICES), feeds=[feed]).model, feed)[0]).any()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = MatMul(x, u) y = Add(a, p)", None),
        ("p = MatMul(x, u) q = Add(p, a) r = MatMul(q, v) y = Add(r, b)", "MatMul Add"),
        (
            "p = MatMul(x, u) q = MatMul(x, v) r = MatMul(x, w) k = Add(a, p) l = Add(r, c)"
            " m = Mul(k, s) y = Max(m, q, l)",
            "MatMul Add Split Max",
        ),
    ],
)
def test_tokens(body, expected):
    becomes(expected, f"(float[N,T,8] x) => (float[N,T,8] y) {{ {body} }}", MATRICES)


def test_gemm_cannot_enlarge_its_product_or_take_integers():
    text = "({0}[N,8] x, {0}[5,8] z) => ({0}[5,8] y) {{ p = MatMul(x, u) y = Add(p, z) }}"
    becomes(None, text.format("float"), MATRICES, feeds=[{"x": normal(1, 8), "z": normal(5, 8)}])
    becomes(None, text.format("int32").replace("N", "5"), {"u": np.ones((8, 8), np.int32)})


def test_a_bottleneck_stays():
    text = "(float[N,128] x) => (float[N,128] y) { p = MatMul(x, down) y = MatMul(p, up) }"
    becomes(None, text, {"down": normal(128, 4), "up": normal(4, 128)})


def test_a_large_bias_between_layers_may_cancel():
    text = "(float[N,8] x) => (float[N,8] y) { p = Gemm(x, u, a) y = MatMul(p, v) }"
    becomes(None, text, MATRICES | {"a": np.full(8, 1e6, np.float32)})


FILTERS = {
    "three": normal(4, 4, 3, 3),
    "other": normal(4, 4, 3, 3, seed=1),
    "one": normal(4, 4, 1, 1),
    "wide": normal(4, 4, 1, 3),
    "tall": normal(4, 4, 3, 1),
    "grouped": normal(4, 2, 3, 3),
    "single": normal(1, 4, 1, 1),
    "b": normal(4),
    **statistics(4),
}
SAME = "pads=[1,1,1,1]"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"p = Conv<{SAME}, strides=[2,2]>(x, three, b) y = Conv(p, one, beta)", "Conv"),
        ("p = Conv(x, one, b) y = Conv<dilations=[2,2]>(p, three)", "Conv"),
        (f"p = Conv(x, one) y = Conv<{SAME}>(p, three, b)", "Conv"),
        (f"p = Conv(x, one, b) y = Conv<{SAME}>(p, three)", None),
        (f"p = Conv(x, three, b) y = Conv<{SAME}>(p, one)", None),
        ("p = Conv(x, three) y = Conv(p, other)", None),
        ("p = Conv<group=2>(x, grouped) y = Conv(p, one)", None),
        (f"p = Conv<{SAME}>(x, three, b) q = Conv(x, one, beta) y = Add(q, p)", "Conv"),
        (f"p = Conv<{SAME}, strides=[2,2]>(x, three) q = Conv<strides=[2,2]>(x, one) y = Add(p, q)", "Conv"),
        ("p = Conv<pads=[2,2,2,2], dilations=[2,2]>(x, three) q = Conv(x, one) y = Add(p, q)", "Conv"),
        (f"p = Conv<{SAME}>(x, three) q = Conv<pads=[0,1,0,1]>(x, wide) y = Add(p, q)", "Conv"),
        ("p = Conv<pads=[2,0,0,2]>(x, three) y = Add(p, x)", "Conv"),
        (
            f"p = Conv<{SAME}, group=2>(x, grouped) q = BatchNormalization(x, gamma, beta, mean, var)"
            " y = Add(p, q)",
            "Conv",
        ),
        (f"p = Conv<{SAME}>(x, three) q = Conv<pads=[2,0,0,2]>(x, other) y = Add(p, q)", None),
        ("p = Conv<pads=[1,0,1,0]>(x, tall) q = Conv<pads=[0,1,0,1]>(x, wide) y = Add(p, q)", None),
        (f"p = Conv<{SAME}>(x, three) q = Conv(x, single) y = Add(p, q)", None),
        ("p = Conv(x, single) y = Add(p, x)", None),
        ("p = Conv(x, three) q = Conv(x, other) r = Relu(p) t = Relu(q) y = Mul(r, t)", None),
    ],
)
def test_convs(body, expected):
    becomes(expected, f"(float[N,4,7,6] x) => (float[N,4,?,?] y) {{ {body} }}", FILTERS)


@pytest.mark.parametrize(
    ("dims", "is_chained", "products"),
    [("N,T,8", True, 8), ("N,300,8", True, 8), ("N,77,8", True, 5), ("N,8", True, 5), ("N,T,8", False, 1)],
)
def test_siblings_of_one_block_after_another_stay_apart_on_long_sequences(dims, is_chained, products):
    blocks = [f"k{i} = MatMul(x, k_{i})  m{i} = Mul(h{i}, k{i})" for i in range(4)]
    ends = [f"h{i + 1} = {f'MatMul(m{i}, o_{i})' if is_chained else f'Sin(m{i})'}" for i in range(4)]
    body = " ".join(f"{block}  {end}" for block, end in zip(blocks, ends, strict=True))
    names = [f"{kind}_{i}" for kind in ("ko" if is_chained else "k") for i in range(4)]
    weights = {name: normal(8, 8, seed=seed) / 3 for seed, name in enumerate(names)}
    result = check(parse(f"(float[{dims}] x, float[{dims}] h0) => (float[{dims}] h4) {{ {body} }}", weights))
    assert result.ops.count("MatMul") == products


def test_sibling_convs_over_sequences():
    body = "p = Conv(x, u, b) q = Conv(x, v) r = Relu(p) t = Relu(q) y = Concat<axis=1>(t, r)"
    weights = {"u": normal(2, 4, 3), "v": normal(3, 4, 3), "b": normal(2)}
    becomes("Conv Relu Split Concat", f"(float[N,4,9] x) => (float[N,5,7] y) {{ {body} }}", weights)


@pytest.mark.parametrize("columns", [(), (8,)])
def test_sibling_integer_layers_keep_every_bit(columns):
    lanes, weights = [], {}
    for i in range(2):
        lanes.append(
            f"p{i} = MatMulInteger(q, w{i}, z, z{i}) c{i} = Cast<to=1>(p{i}) f{i} = Mul(s, s{i})"
            f" m{i} = Mul(c{i}, f{i}) y{i} = Add(b{i}, m{i})"
        )
        weights |= {f"w{i}": (normal(8, 8, seed=i) * 20).astype(np.int8), f"b{i}": normal(8, seed=i)}
        weights |= {f"z{i}": np.full(columns, i + 1, np.int8), f"s{i}": np.abs(normal(*columns, seed=i))}
    body = f"q, s, z = DynamicQuantizeLinear(x) {' '.join(lanes)}"
    text = f"(float[N,T,8] x) => (float[N,T,8] y0, float[N,T,8] y1) {{ {body} }}"
    becomes("DynamicQuantizeLinear MatMulInteger Cast Mul Mul Add Split", text, weights, rtol=0)


@pytest.mark.parametrize("flat", [False, True])
def test_sibling_packed_layers(flat):
    lanes, weights, rng = [], {}, np.random.default_rng(0)
    for i, n in enumerate([4, 2, 6]):
        lanes.append(
            f"y{i} = com.microsoft.MatMulNBits<K=32, N={n}, bits=4, block_size=16>(x, w{i}, s{i}, z{i})"
        )
        weights[f"w{i}"] = rng.integers(0, 256, (n, 2, 8), np.uint8)
        weights[f"s{i}"] = normal(n, 2).reshape((-1,) if flat else (n, 2))
        weights[f"z{i}"] = rng.integers(0, 256, n if flat else (n, 1), np.uint8)
    text = f"(float[N,32] x) => (float[N,4] y0, float[N,2] y1, float[N,6] y2) {{ {' '.join(lanes)} }}"
    becomes("MatMulNBits Split", text, weights, domains=["com.microsoft"])
