import numpy as np
import pytest

from tests.passes.algebra.support import becomes

CONSTANTS = """<float s = {0.02}, float t = {0.05}, int8 low = {-128}, int8 mid = {3}, uint8 byte = {3},
    float zero = {0}, float six = {6}>"""
Q, DQ = "QuantizeLinear", "DequantizeLinear"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"a = {Q}(x, s, mid) b = {DQ}(a, s, mid) q = {Q}(b, s, mid)", Q),
        (f"a = {Q}(x, t, mid) b = {DQ}(a, t, mid) q = {Q}(b, s, mid)", None),
        (f"a = {Q}(x, s, low) b = {DQ}(a, s, low) q = {Q}(b, s, mid)", None),
        (f"a = {Q}(x, s, byte) b = {DQ}(a, s, byte) q = {Q}(b, s, mid)", None),
        (f"r = Relu(x) q = {Q}(r, s, low)", Q),
        (f"r = Clip(x, zero, six) q = {Q}(r, s, low)", Q),
        (f"r = Clip(x, zero, six) q = {Q}(r, t, low)", None),
        (f"r = Relu(x) q = {Q}(r, s, mid)", None),
        (f"a = {Q}(x, t, mid) b = {DQ}(a, t, mid) r = Relu(b) q = {Q}(r, s, low)", None),
    ],
)
def test_only_what_changes_no_bit_goes(body, expected):
    feed = {"x": np.arange(-2000, 2000, dtype=np.float32) * np.float32(0.005)}
    becomes(expected, f"(float[N] x) => (int8[N] q) {CONSTANTS} {{ {body} }}", feeds=[feed])


def test_quantized_layers_keep_their_form():
    becomes(
        None,
        f"""(float[N,4] x) => (float[N,4] y) {CONSTANTS} {{
        w = {DQ}(codes, s, mid) a = Mul(x, six) p = MatMul(a, w) b = Add(p, t) y = Mul(b, b) }}""",
        {"codes": np.arange(16, dtype=np.int8).reshape(4, 4)},
    )
