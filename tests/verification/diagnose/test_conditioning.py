"""Rounding that a model magnifies must pass, and damage in the same model must not."""

import numpy as np
import pytest

from onnxfold.verification import FLOAT16
from onnxfold.verification.acceptance import BEFORE_QUANTIZING
from tests.support import normal, parse
from tests.verification.helpers import status, verdict

CONSTANTS = "<float a = {1.7}, float b = {2.3}, float ab = {3.91}, float off = {3.92}, float big = {3000}>"
EXACT, FOLDED, WRONG = "t = Mul(x, a)  s = Mul(t, b)", "s = Mul(x, ab)", "s = Mul(x, off)"
ROWS = {"start": np.array([0]), "stop": np.array([2])}


def chaotic(start, last="Sin"):
    return parse(f"""(float[N, 64] x) => (float[N, 64] y) {CONSTANTS} {{ {start}
        p = Mul(s, big)  q = Sin(p)  r = Mul(q, big)  y = {last}(r) }}""")


@pytest.mark.parametrize("foreign", [True, False])
def test_a_chaotic_model_is_judged_region_by_region(foreign):
    result = verdict(chaotic(EXACT), chaotic(FOLDED), foreign=foreign)
    assert result.status == "verified" and result.largest_error > 0.1 and "region" in result.reason
    assert verdict(chaotic(EXACT), chaotic(WRONG), foreign=foreign).first_difference == "s"
    assert verdict(chaotic(EXACT), chaotic(FOLDED, "Cos"), foreign=foreign).first_difference == "y"


def test_a_given_tolerance_is_never_stretched():
    assert status(chaotic(EXACT), chaotic(FOLDED), rtol=1e-3) == "mismatch"
    assert status(chaotic(EXACT), chaotic(WRONG), atol=2.0) == "verified"


def test_chaos_with_no_tensor_in_common_is_unverified():
    other = parse(f"""(float[N, 64] x) => (float[N, 64] y) {CONSTANTS} {{
        s2 = Mul(x, ab)  p2 = Mul(s2, big)  q2 = Sin(p2)  r2 = Mul(q2, big)  y = Sin(r2) }}""")
    assert status(chaotic(EXACT), other) == "unverified"


def quantized(start, rounding="q = QuantizeLinear(s, step, zero)  d = DequantizeLinear(q, step, zero)"):
    weights = {"step": np.float32(0.001), "zero": np.int16(0), "w": normal(4096, 8)}
    text = f"(float[N, 4096] x) => (float[N, 4096] y) {CONSTANTS} {{ {start}  {rounding}"
    return parse(text + " e = Mul(d, big)  y = Sin(e) }", weights, opset=21)


def test_rounding_flips_pass_but_a_wrong_rounding_does_not():
    result = verdict(quantized(EXACT), quantized(FOLDED))
    assert result.status == "verified" and result.largest_error > 0.1
    floored = quantized(EXACT, "u = Div(s, step)  f = Floor(u)  d = Mul(f, step)")
    assert status(quantized(EXACT), floored) == "mismatch"


def test_flips_within_one_region_pass_but_a_step_everywhere_does_not():
    def model(body):
        return parse(
            f"(float[N, 4096] x) => (float[N, 4096] y) {CONSTANTS} {{ {body} }}", {"k": np.float32(300)}
        )

    source = model("t = Mul(x, a)  s = Mul(t, b)  u = Mul(s, k)  y = Round(u)")
    result = verdict(source, model("m = Mul(x, k)  n = Mul(m, ab)  y = Round(n)"))
    assert result.status == "verified" and result.largest_error > result.outputs[0].tolerance
    assert status(source, model("m = Mul(x, k)  n = Mul(m, ab)  y = Floor(n)")) == "mismatch"


def test_an_error_that_is_tiny_only_in_its_own_region():
    def model(epsilon):
        return parse(f"""(float[N, 64] x) => (float[N, 64] y) <float e = {{{epsilon}}}> {{
            r = Relu(x)  v = Add(r, e)  y = Log(v) }}""")

    assert status(model(1e-6), model(2e-6)) == "mismatch"


def test_a_name_used_again_for_other_contents_is_no_alarm():
    head = "(float[N, 5] x) => (int64[N] y) {"
    tail = " z = Erf(s)  y = ArgMax<axis = 1, keepdims = 0>(z) }"
    weights = {"w": normal(5), "v": normal(5, seed=1)}
    source = parse(head + "h = Mul(x, w)  s = Mul(h, v)" + tail, weights)
    assert status(source, parse(head + "h = Mul(x, v)  s = Mul(h, w)" + tail, weights)) == "verified"


def test_a_fused_node_that_keeps_the_first_name_is_no_alarm():
    head, tail = "(float[N, 5] x) => (int64[N] y) {", " y = ArgMax<axis = 1, keepdims = 0>(%s) }"
    weights = {"w": normal(5, 5), "b": normal(5)}
    source = parse(head + "h = MatMul(x, w)  s = Add(h, b)" + tail % "s", weights)
    assert status(source, parse(head + "h = Gemm(x, w, b)" + tail % "h", weights)) == "verified"


def test_a_name_used_again_in_a_chaotic_model_is_no_alarm():
    assert status(chaotic(EXACT), chaotic("t = Mul(x, b)  s = Mul(t, a)")) == "verified"
    tail = (
        "(float[N, 64] x) => (float[N, 64] y) "
        + CONSTANTS
        + """{ %s
        p = Mul(s, big)  q = Sin(p)  r = Mul(q, big)  z = Sin(r)  %s  y = Erf(m) }"""
    )
    source = parse(tail % (EXACT, "h = Mul(z, a)  m = Mul(h, b)"))
    assert status(source, parse(tail % (FOLDED, "h = Mul(z, b)  m = Mul(h, a)"))) == "verified"
    assert status(source, parse(tail % (FOLDED, "h = Mul(z, b)  m = Mul(h, b)"))) == "mismatch"


def noisy(body):
    return parse(f"(float[N, 8] x) => (float[N, 8] y) {{ {body} }}")


def test_random_operators_get_the_same_draws():
    source = noisy("u = RandomNormalLike(x)  v = RandomNormalLike(x)  y = Sub(u, v)")
    moved = noisy("i = Identity(x)  v = RandomNormalLike(i)  u = RandomNormalLike(x)  y = Sub(u, v)")
    assert verdict(source, moved).largest_error == 0
    assert status(source, noisy("u = RandomNormalLike(x)  y = Sub(u, u)")) == "mismatch"
    louder = noisy("u = RandomNormalLike<scale = 1.1>(x)  v = RandomNormalLike(x)  y = Sub(u, v)")
    assert verdict(source, louder).first_difference == "u"


def root_of_square(scale, half):
    text = "s = Mul(x, k)  q = Mul(s, s)  y = Sqrt(q)"
    if half:
        text = "h = Cast<to = 10>(x)  s = Mul(h, k)  q = Mul(s, s)  r = Sqrt(q)  y = Cast<to = 1>(r)"
    factor = (np.float16 if half else np.float32)(scale)
    return parse(f"(float[N, 64] x) => (float[N, 64] y) {{ {text} }}", {"k": factor})


@pytest.mark.parametrize("how", [{"foreign": True}, {"foreign": False, "acceptance": FLOAT16}])
def test_float16_passes_at_its_tolerance_unless_it_overflows(how):
    assert status(root_of_square(3, False), root_of_square(3, True), **how) == "verified"
    assert status(root_of_square(3, False), root_of_square(3.2, True), **how) == "mismatch"
    result = verdict(root_of_square(300, False), root_of_square(300, True), **how)
    assert (result.status, result.first_difference) == ("mismatch", "q")


def test_matmul_nbits_flips_pass_but_a_changed_block_does_not():
    def model(start, scales):
        packed = np.random.default_rng(0).integers(0, 256, (64, 2, 16), np.uint8)
        product = "com.microsoft.MatMulNBits<K = 64, N = 64, bits = 4, block_size = 32, accuracy_level = 4>"
        text = f"{{ {start}  p = {product}(s, w, scales)  q = Mul(p, big)  y = Sin(q) }}"
        head = f"(float[N, 64] x) => (float[N, 64] y) {CONSTANTS}"
        return parse(head + text, {"w": packed, "scales": scales}, domains=["com.microsoft"])

    scales = np.abs(normal(128))
    changed = np.where(np.arange(128) == 77, scales * 1.05, scales)
    assert "region by region" in verdict(model(EXACT, scales), model(FOLDED, scales)).reason
    assert verdict(model(EXACT, scales), model(FOLDED, changed)).first_difference == "p"


def test_bernoulli_draws_like_its_definition():
    source = noisy("y = Bernoulli(x)")
    spelt_out = noisy("u = RandomUniformLike(x)  g = Greater(u, x)  y = Cast<to = 1>(g)")
    assert status(source, spelt_out) == "verified"


def test_of_many_samples_the_worst_is_looked_inside():
    samples = tuple({"x": normal(2, 64, seed=seed)} for seed in range(3))
    options = {"acceptance": BEFORE_QUANTIZING, "data": samples}
    result = verdict(chaotic(EXACT), chaotic(FOLDED), **options)
    assert result.status == "verified"
    assert "inner tensors on 2 samples with smaller errors" in result.not_covered
    assert verdict(chaotic(EXACT), chaotic(WRONG), **options).first_difference == "s"
    assert not verdict(chaotic(EXACT), chaotic(FOLDED), data=samples).not_covered  # These cost little.


def test_a_sample_with_another_shape_is_looked_inside_whatever_the_others_show():
    def model(start, end):
        return parse(f"""(float[N, 64] x) => (float[N, 64] y) {CONSTANTS} {{ {start}
            p = Mul(s, big)  q = Sin(p)  r = Mul(q, big)  z = Sin(r)  y = {end} }}""", ROWS)  # fmt: skip

    samples = tuple({"x": normal(rows, 64, seed=rows)} for rows in (1, 2, 3))
    source, cut = model(EXACT, "Identity(z)"), model(FOLDED, "Slice(z, start, stop)")
    assert status(source, cut, acceptance=BEFORE_QUANTIZING, data=samples) == "mismatch"


def test_a_flip_that_one_reader_hides_explains_what_another_shows():
    """As in a codec, which returns its codes and also decodes them."""

    def model(start, shown="Identity"):
        text = f"""(float[N, 512, 64] x) => (int64[N, 512] codes, float[N, 512, 8] y) {{ {start}
            best = ArgMax<axis = 2, keepdims = 0>(s)  codes = {shown}(best)
            e = Gather(table, best)  y = Add(e, bias) }}"""
        return parse(text, {"table": normal(64, 8) / 1000, "bias": normal(8)})

    source, rounded = model("s = Identity(x)"), "h = Cast<to = 10>(x)  s = Cast<to = 1>(h)"
    result = verdict(source, model(rounded), acceptance=FLOAT16, foreign=False)
    assert result.status == "verified" and result.outputs[0].error > 0
    assert status(source, model(rounded, "Neg"), acceptance=FLOAT16, foreign=False) == "mismatch"
