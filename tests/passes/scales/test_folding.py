import numpy as np
import pytest

from tests.passes.algebra.support import ONLY, becomes, statistics
from tests.support import ORT_ONLY, check, normal, parse

IMAGE_WEIGHTS = {
    "w": normal(4, 4, 3, 3),
    "grouped": normal(4, 2, 3, 3),
    "b": normal(4),
    "c": normal(4, 1, 1),
    "positive": np.abs(normal(1, 4, 1, 1)) + 0.5,
    "row": normal(6),
    "s": np.float32(0.3),
    "minus": np.float32(-2),
    "big": np.float32(1e4),
    "one": np.float32(1),
    "eps": np.float32(1e-12),
    "m": normal(144, 3),
    "twice": np.array([1, 1, 2, 2], np.float32),
    **statistics(4),
}
NORM = "gamma, beta, mean, var"
PADDED = "pads=[1,1,1,1]"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Conv(x, w) d = Mul(c, a) e = Sub(s, d) f = Div(e, positive) y = Add(f, c)", "Conv"),
        ("a = ConvTranspose<group=2>(x, grouped, b) d = Add(a, c) y = Mul(d, c)", "ConvTranspose"),
        (f"a = Conv(x, w) d = Add(a, c) y = BatchNormalization(d, {NORM})", "Conv"),
        (f"a = Conv<{PADDED}>(x, w) y = Mul(a, row)", None),
        ("a = Conv(x, w) y = Div(s, a)", None),
        ("a = Conv(x, w) d = Mul(a, s) y = Max(a, d)", None),
        ("a = Conv(x, w, b) y = Add(a, eps)", None),
        ("a = Conv(x, w) d = Relu(a) y = Mul(d, positive)", "Conv Relu"),
        ("a = Conv(x, w) d = Relu(a) y = Mul(d, minus)", None),
        ("a = Conv(x, w) d = Relu(a) y = Add(d, s)", None),
        ("a = Conv(x, w) d = MaxPool<kernel_shape=[2,2]>(a) e = Mul(d, s) y = Add(e, c)", "Conv MaxPool"),
        ("a = Conv(x, w) d = MaxPool<kernel_shape=[2,2]>(a) y = Neg(d)", None),
        (
            f"a = Conv(x, w) d = AveragePool<kernel_shape=[3,3], {PADDED}>(a) y = Add(d, c)",
            "Conv AveragePool",
        ),
        (
            f"a = Conv(x, w) d = AveragePool<kernel_shape=[3,3], {PADDED}, count_include_pad=1>(a)"
            " y = Add(d, c)",
            None,
        ),
        ("a = Conv(x, w) d = Transpose<perm=[0,2,3,1]>(a) y = Mul(d, b)", "Conv Transpose"),
        ("a = Conv(x, w) d = Transpose<perm=[0,3,1,2]>(a) y = Mul(d, b)", None),
        ("a = Conv(x, w) d = Clip(a, s, one) y = Mul(d, minus)", "Conv Clip"),
        (f"a = BatchNormalization(x, {NORM}) d = Mul(a, c) y = Add(d, s)", "BatchNormalization"),
        ("a = InstanceNormalization(x, gamma, beta) d = Mul(a, c) y = Add(d, s)", "InstanceNormalization"),
        ("a = LayerNormalization(x, row) d = Mul(a, row) y = Add(d, s)", "LayerNormalization"),
        ("a = LayerNormalization(x, row) y = Mul(a, c)", None),
        ("a = Mul(x, c) d = Add(a, c) y = Conv<group=2>(d, grouped, b)", "Conv"),
        (f"a = BatchNormalization(x, {NORM}) y = Conv<strides=[2,2]>(a, w)", "Conv"),
        (f"a = BatchNormalization(x, {NORM}) y = Conv<{PADDED}>(a, w)", None),
        (f"a = Mul(x, c) d = Add(a, s) y = Conv<{PADDED}>(d, w)", "Add Conv"),
        ('a = Add(x, s) y = Conv<auto_pad="SAME_LOWER">(a, w)', None),
        ("a = Mul(x, c) y = ConvTranspose<group=2>(a, grouped)", "ConvTranspose"),
        ("a = Add(x, c) y = ConvTranspose(a, w)", None),
        ("a = Sub(x, big) y = Conv(a, w)", None),
        ('a = Mul(x, s) d = Resize(a, "", twice) y = Conv(d, w)', "Resize Conv"),
        ("a = Mul(x, s) d = Add(a, one) y = HardSigmoid(d)", "HardSigmoid"),
        (
            "a = Mul(x, s) p = GlobalAveragePool(a) q = Conv<pads=[1,1,1,1]>(p, w) g = Sigmoid(q)"
            " d = Mul(a, g) y = Conv<group=2>(d, grouped)",
            "GlobalAveragePool Conv Sigmoid Mul Conv",
        ),
        ("a = Mul(x, s) d = Conv<pads=[1,1,1,1]>(a, w) y = Add(d, a)", "Conv"),
        ("a = Mul(x, c) d = Concat<axis=1>(x, a) y = Conv<group=4>(d, grouped)", "Concat Conv"),
        (
            f"a = Conv<{PADDED}>(x, w) g = HardSigmoid(a) d = Mul(x, g) y = Add(x, d)",
            "Conv Clip Mul",
        ),
        (f"a = Conv<{PADDED}>(x, w) g = Sigmoid(a) d = Mul(x, g) y = Add(x, d)", None),
    ],
)
def test_images(body, expected):
    becomes(expected, f"(float[N,4,6,6] x) => (float[N,?,?,?] y) {{ {body} }}", IMAGE_WEIGHTS)


def test_batchnorm_passes_a_flatten():
    body = f"a = BatchNormalization(x, {NORM}) f = Flatten(a) y = Gemm<alpha=0.5>(f, m)"
    becomes("Flatten Gemm", f"(float[N,4,6,6] x) => (float[N,3] y) {{ {body} }}", IMAGE_WEIGHTS)


def test_batchnorm_stays_when_its_folding_is_off():
    body = f"a = Conv(x, w) y = BatchNormalization(a, {NORM})"
    only = [name for name in ONLY if name != "fold-batchnorm"]
    becomes(None, f"(float[N,4,6,6] x) => (float[N,4,4,4] y) {{ {body} }}", IMAGE_WEIGHTS, only=only)


TOKEN_WEIGHTS = {
    **{name: normal(8, 8, seed=seed) for seed, name in enumerate(["w", "v"])},
    **{name: normal(8, seed=seed) for seed, name in enumerate(["b", "c", "d"])},
    "packed": normal(8, 24),
    "heads": np.array([0, 0, 2, 4]),
    "thirds": np.array([0, 0, 3, 8]),
    "last": np.array([-1]),
    **{name: np.array(index) for index, name in enumerate(["first", "second", "third"])},
    **{name: np.float32(n) for name, n in {"s": 0.3, "half": 0.5, "one": 1, "two": 2, "eps": 1e-5}.items()},
}
SCORES = "t = Transpose<perm=[0,2,1]>(k) p = MatMul(q, t) z = Mul(p, s) a = Softmax(z) y = MatMul(a, u)"
RMS = "p = Pow(x, two) m = ReduceMean(p, last) a = Add(m, eps) r = Sqrt(a)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = MatMul(x, w) q = Add(p, b) r = Mul(q, c) y = Add(r, d)", "MatMul Add"),
        ("p = Mul(x, c) q = Add(p, d) r = MatMul(q, w) y = Add(r, b)", "MatMul Add"),
        ("q = Add(x, d) y = MatMul(q, w)", None),
        (
            "q = MatMul(x, w) k = Mul(x, s) t = Transpose<perm=[0,2,1]>(k)"
            " p = MatMul(q, t) e = Tanh(p) y = MatMul(e, x)",
            "-Mul",
        ),
        ("p = MatMul(x, w) y = Mul(p, deep)", "MatMul"),
        (
            "f = MatMul(x, packed) r = Reshape(f, thirds) l, h = Split<axis=3, num_outputs=2>(r)"
            " o = Concat<axis=3>(h, l) e = Add(r, o) q, k, u = Split<axis=2, num_outputs=3>(e)"
            " g = Mul(q, s) z = Max(g, k, u) y = Squeeze(z, middle)",
            "-Mul",
        ),
        ("p = MatMul(x, w) r = Reshape(p, heads) y = Mul(r, pair)", "MatMul Reshape"),
        (f"f = MatMul(x, packed) q, k, u = Split<axis=2, num_outputs=3>(f) {SCORES}", "-Mul"),
        (
            "f = MatMul(x, packed) r = Reshape(f, thirds) q = Gather<axis=2>(r, first)"
            f" k = Gather<axis=2>(r, second) u = Gather<axis=2>(r, third) {SCORES}",
            "-Mul",
        ),
        (
            "f = MatMul(x, w) l, r = Split<axis=2, num_outputs=2>(f) n = Neg(r) o = Concat<axis=2>(n, l)"
            " g = Mul(f, x) h = Mul(o, x) e = Add(g, h) y = Mul(e, s)",
            "-Mul",
        ),
        ("f = MatMul(x, w) g = Sigmoid(f) h = Mul(f, g) y = Mul(h, s)", None),
        ("e = Erf(x) g = Add(e, one) h = Mul(x, g) k = Mul(h, half) y = MatMul(k, w)", None),
        ("e = Erf(x) g = Add(e, one) h = Mul(x, half) k = Mul(h, g) y = MatMul(k, w)", None),
        (f"{RMS} n = Div(x, r) g = Mul(n, c) h = Add(g, d) k = MatMul(h, w) y = Add(k, b)", None),
        (
            f"{RMS} i = Reciprocal(r) n = Mul(x, i) g = Mul(c, n) y = MatMul(g, w)",
            "ReduceSumSquare Add Sqrt Div MatMul",
        ),
        (f"{RMS} i = Reciprocal(r) n = Mul(x, i) y = Mul(c, n)", "Pow ReduceMean Add Sqrt Div Mul"),
        (
            "n = LayerNormalization(x, c, d) f = MatMul(n, w) g = Add(f, c) h = Relu(g) k = MatMul(h, v)"
            " o = Add(b, k) y = Add(o, n)",
            "-Add",
        ),
        ("n = LayerNormalization(x, c, d) h = Relu(n) k = MatMul(h, v) o = Add(b, k) y = Add(o, n)", None),
    ],
)
def test_tokens(body, expected):
    if expected and expected.startswith("-"):
        ops = [word.partition("(")[0].partition("<")[0] for word in body.split() if word[0].isupper()]
        ops.remove(expected[1:])
        expected = " ".join(ops)
    shape = "N,T,2,4" if "heads" in body else "N,T,8"
    weights = TOKEN_WEIGHTS | {"pair": normal(2, 1), "deep": normal(1, 1, 8), "middle": np.array([2])}
    becomes(expected, f"(float[N,T,8] x) => (float[{shape}] y) {{ {body} }}", weights, target=ORT_ONLY)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("Mul", 3), ("Div", 7)], "Mul"),
        ([("Add", 3), ("Sub", 0.5)], "Add"),
        ([("Mul", 2), ("Add", 1), ("Mul", 3), ("Sub", 4)], "Mul Add"),
        ([("Add", 1), ("Div", 2), ("Add", 1)], "Add Mul"),
        ([("Sub", 1), ("Add", 1e-7)], None),
        ([("Add", 12582912), ("Sub", 12582912)], None),
        ([("Add", 1e4), ("Sub", 1e4)], None),
        ([("Mul", 1e30), ("Mul", 1e-30)], None),
        ([("Mul", 1e-7), ("Mul", 1e-7)], None),
        ([("Mul", 0), ("Mul", 2)], None),
        ([("Div", 0), ("Mul", 2)], None),
        ([("Mul", 2), ("Sub", 2000), ("Mul", 1000)], "Add Mul"),
        ([("Mul", 1e35), ("Mul", 1e-5)], None),
        ([("Mul", 1e-5), ("Mul", 1e35)], None),
    ],
)
def test_chains(steps, expected):
    body = " ".join(f"v{i + 1} = {op}(v{i}, k{i})" for i, (op, _) in enumerate(steps))
    weights = {f"k{i}": np.float32(number) for i, (_, number) in enumerate(steps)}
    becomes(expected, f"(float[N] v0) => (float[N] v{len(steps)}) {{ {body} }}", weights)


@pytest.mark.parametrize("last", ["Floor(b)", "Round(b)"])
def test_arithmetic_before_rounding_keeps_its_order(last):
    body = f"a = Mul(x, m) b = Div(a, d) y = {last}"
    text = f"(float[N] x) => (float[N] y) <float m = {{7}}, float d = {{49}}> {{ {body} }}"
    becomes(None, text, feeds=[{"x": np.arange(2000, dtype=np.float32)}], rtol=0)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = MatMul(x, w) y = Mul(a, small)", "MatMul"),
        ("a = MatMul(x, large) y = Mul(a, big)", None),
        ("a = Mul(x, big) y = Mul(a, big)", None),
        ("a = Mul(x, small) b = Mul(a, x) y = MatMul(b, w)", None),
        ("a = MatMul(x, w) b = Mul(a, x) y = Mul(b, big)", None),
    ],
)
def test_float16_keeps_its_range(body, expected):
    numbers = {"w": normal(4, 4), "large": np.full((4, 4), 900), "small": 0.125, "big": 200}
    weights = {name: np.asarray(array, np.float16) for name, array in numbers.items()}
    feeds = [{"x": normal(3, 4, dtype=np.float16) * np.float16(0.01)}]
    becomes(expected, f"(float16[N,4] x) => (float16[N,4] y) {{ {body} }}", weights, feeds=feeds)


def test_a_large_shared_weight_is_not_copied():
    body = "a = MatMul(x, w) b = Mul(a, s) c = Tanh(b) y = MatMul(c, w)"
    becomes(
        None, f"(float[N,80] x) => (float[N,80] y) <float s = {{2}}> {{ {body} }}", {"w": normal(80, 80) / 80}
    )


def test_an_output_between_keeps_its_value():
    body = "a = Mul(x, s) y = MatMul(a, w) z = Mul(y, s)"
    text = f"(float[N,8] x) => (float[N,8] a, float[N,8] y, float[N,8] z) {{ {body} }}"
    becomes(None, text, TOKEN_WEIGHTS)


def test_no_work_moves_across_a_branch():
    becomes(
        None,
        """(float[N,8] x, bool flag) => (float[N,8] y) { a = MatMul(x, w) y = If(flag) <
        then_branch = t () => (float[N,8] p) { p = Mul(a, s) },
        else_branch = e () => (float[N,8] q) { q = Sin(x) }> }""",
        TOKEN_WEIGHTS,
    )


def test_a_moving_average_rebuilds_only_its_last_few_steps():
    steps = 40
    body = " ".join(
        f"a{t} = Mul(h{t}, keep) e{t} = Tanh(e{t - 1}) b{t} = Mul(e{t}, take) h{t + 1} = Add(a{t}, b{t})"
        for t in range(1, steps)
    )
    text = f"(float[4] h1, float[4] e0) => (float[4] h{steps}) {{ {body} }}"
    result = check(parse(text, {"keep": np.float32(0.9), "take": np.float32(0.1)}))
    assert result.ops.count("Mul") < 1.3 * steps
    assert max(len(rewrite.nodes) for rewrite in result.log.rewrites) < 12


@pytest.mark.parametrize(("length", "last"), [(1, "Add"), (5, "InstanceNormalization")])
def test_a_shift_stays_behind_the_normalization_of_single_elements(length, last):
    text = f"""(float[N,4,{length}] x) => (float[N,4,{length}] y) {{
        a = InstanceNormalization(x, g, b) y = Add(a, c) }}"""
    weights = {"g": np.ones(4, np.float32), "b": np.zeros(4, np.float32), "c": normal(4, 1)}
    assert check(parse(text, weights), only=["fold-scales"]).ops[-1] == last
