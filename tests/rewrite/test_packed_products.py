"""Products with dequantized weights, which onnxruntime may run on activations of 8 bits."""

import re

import numpy as np
import pytest

from tests.support import check, check_plainly, normal, parse

WEIGHTS = {
    "q": (normal(32, 8) * 30).astype(np.int8), "step": np.float32(0.02), "bias": normal(8),
    "zeros": np.zeros((3, 8), np.float32), "rows": normal(3, 8), "same": np.array([32, 8]),
    "one": np.float32(1),
}  # fmt: skip


def product(nodes):
    text = f"(float[3,32] x) => (float[?,?] y) {{ w = DequantizeLinear(q, step) {nodes} }}"
    return parse(text, {name: WEIGHTS[name] for name in re.findall(r"\w+", text) if name in WEIGHTS})


@pytest.mark.parametrize(
    "nodes",
    [
        'y = Einsum<equation="ik,kn->in">(x, w)',
        "r = Reshape(w, same) y = MatMul(x, r)",
        "m = MatMul(x, w) y = Add(m, zeros)",
        "a = MatMul(x, w) b = MatMul(x, w) y = Mul(a, b)",
        "a = Transpose(x) s = Softmax(a) t = Transpose(s) m = MatMul(t, w) y = Add(m, bias)",
    ],
)
def test_a_product_that_ran_in_float_still_does(nodes):
    assert check_plainly(product(nodes), [{"x": normal(3, 32)}]).counts["Reshape"] == 1


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MatMul(x, w)",
        "m = MatMul(x, w) y = Add(m, bias)",
        "i = Identity(w) c = Cast<to=1>(i) m = Mul(c, one) y = MatMul(x, m)",
        "t = Transpose(w) y = Gemm<transB=1>(x, t, bias)",
        "a = Transpose(x) t = Transpose(a) m = MatMul(t, w) y = Add(m, bias)",
    ],
)
def test_a_product_that_was_packed_still_is(nodes):
    assert "Reshape" not in check(product(nodes)).ops


@pytest.mark.parametrize(
    "nodes",
    [
        "m = MatMul(x, w) y = Add(m, rows)",
        "y = Gemm<alpha=2.0>(x, w)",
        "n = Sin(x) a = MatMul(x, w) b = MatMul(n, w) y = Mul(a, b)",
        'k = QuantizeLinear(x, one) d = DequantizeLinear(k, one) y = Einsum<equation="ik,kn->in">(d, w)',
    ],
)
def test_a_product_that_stays_in_float_by_itself_is_left(nodes):
    assert "Reshape" not in check(product(nodes)).ops
