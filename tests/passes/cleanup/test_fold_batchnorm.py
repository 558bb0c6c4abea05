import numpy as np
import pytest

from tests.support import check, normal, parse, rewritten

ONLY = {"only": ["fold-batchnorm"]}


def statistics(channels, dtype=np.float32):
    s, o, m, v = normal(4, channels, dtype=dtype)
    return {"s": s, "o": o, "m": m, "v": np.abs(v) + 0.25}


def after(
    layer, shape, weights, channels, kind="float", norm="y = BatchNormalization<epsilon=0.3>", **options
):
    dtype = np.float16 if kind == "float16" else np.float32
    unknown = ",".join("?" * (shape.count(",") + 1))
    text = f"({kind}[{shape}] x) => ({kind}[{unknown}] y) {{ c = {layer} {norm}(c, s, o, m, v) }}"
    return parse(
        text, statistics(channels, dtype) | {k: v.astype(dtype) for k, v in weights.items()}, **options
    )


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("bias", ["", ", b"])
@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("spatial", [1, 2, 3])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolutions(op, spatial, group, bias, kind):
    filters = (6, 4 // group) if op == "Conv" else (4, 6 // group)
    weights = {"w": normal(*filters, *[2] * spatial), "b": normal(6)}
    model = after(f"{op}<group={group}>(x, w{bias})", "N,4" + ",3" * spatial, weights, 6, kind)
    assert check(model, **ONLY).ops == [op]


@pytest.mark.parametrize("bias", [None, (), (3,), (1, 3), (5, 1), (5, 3)])
@pytest.mark.parametrize("beta", [0.0, 0.25])
@pytest.mark.parametrize("flipped", [0, 1])
def test_gemm(flipped, beta, bias):
    weights = {"w": normal(3, 4) if flipped else normal(4, 3), "b": normal(*bias or ())}
    layer = f"Gemm<alpha=1.5, beta={beta}, transB={flipped}>(x, w{'' if bias is None else ', b'})"
    assert check(after(layer, "5,4", weights, 3), **ONLY).ops == ["Gemm"]


def test_the_new_weights_follow_the_formula():
    w, b, p = normal(3, 2, 1, 1), normal(3), statistics(3)
    result = check(after("Conv(x, w, b)", "N,2,3,3", {"w": w, "b": b}, 3), **ONLY)
    k = p["s"] / np.sqrt(p["v"] + 0.3)
    filters, bias = map(result.weight, result.model.graph.node[0].input[1:])
    np.testing.assert_allclose(filters, w * k[:, None, None, None], rtol=1e-6)
    np.testing.assert_allclose(bias, p["o"] + k * (b - p["m"]), rtol=1e-5)


@pytest.mark.parametrize(("max_copy", "left"), [(1024, 0), (8, 1)])
def test_shared_weights_are_copied_up_to_a_limit(max_copy, left):
    text = """(float[N,2,3,3] x) => (float[N,3,3,3] y, float[N,3,3,3] z) {
        c = Conv(x, w) y = BatchNormalization(c, s, o, m, v) z = Conv(x, w) }"""
    model = parse(text, {"w": normal(3, 2, 1, 1), **statistics(3)})
    result = check(model, options={"fold-batchnorm": {"max_copy": max_copy}}, **ONLY)
    assert result.counts["BatchNormalization"] == left


@pytest.mark.parametrize(("gain", "size"), [(60000, 30), (1e-4, 1e-2)])
def test_float16_weights_neither_overflow_nor_vanish(gain, size):
    weights = {"w": np.full((2, 2, 1, 1), size), "s": np.full(2, gain)}
    assert rewritten(after("Conv(x, w)", "N,2,3,3", weights, 2, "float16"), **ONLY).rules == {}


@pytest.mark.parametrize(
    ("norm", "opset"),
    [
        ("y, a, b = BatchNormalization<training_mode=1>", 15),
        ("y, a, b, d, e = BatchNormalization", 9),
        ("n = BatchNormalization(c, s, o, m, v) y = Sum(n, c) unused = BatchNormalization", 15),
    ],
    ids=["training", "old training", "result read elsewhere"],
)
def test_near_misses(norm, opset):
    model = after("Conv(x, w)", "N,2,3,3", {"w": normal(3, 2, 1, 1)}, 3, norm=norm, opset=opset)
    assert rewritten(model, **ONLY).rules == {}


def test_per_activation_statistics_stay():
    weights = {"w": normal(3, 2, 1)} | {name: np.abs(normal(3, 3)) for name in "somv"}
    model = after("Conv(x, w)", "N,2,3", weights, 3, norm="y = BatchNormalization<spatial=0>", opset=7)
    assert check(model, **ONLY).rules == {}


def test_a_gemm_of_higher_rank_has_its_columns_on_another_axis():
    model = after("Gemm(x, w)", "5,3,4", {"w": normal(4, 3)}, 3, opset=29)
    assert rewritten(model, **ONLY).rules == {}


def test_a_gemm_bias_for_each_row_does_not_grow_to_a_matrix():
    model = after("Gemm(x, w, b)", "5000,4", {"w": normal(4, 3), "b": normal(5000, 1)}, 3)
    assert check(model, **ONLY).rules == {}


def test_a_conv_is_not_pulled_into_a_loop():
    text = """(float[1,2,3,3] x, int64 n) => (float[?,1,3,3,3] y) { c = Conv(x, w)
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool more, float[1,3,3,3] z) {
            more = Identity(go) z = BatchNormalization(c, s, o, m, v) }> }"""
    assert rewritten(parse(text, {"w": normal(3, 2, 1, 1), **statistics(3)}), **ONLY).rules == {}


def test_a_weight_that_many_layers_share_is_not_copied_for_each():
    layers = " ".join(
        f"c{i} = Conv(x{i}, w) x{i + 1} = BatchNormalization(c{i}, s, o, m, v)" for i in range(8)
    )
    text = f"(float[1,64,2,2] x0) => (float[1,64,2,2] x8) {{ {layers} }}"
    assert rewritten(parse(text, {"w": normal(64, 64, 1, 1), **statistics(64)}), **ONLY).rules == {}
