import numpy as np
import pytest

from onnxfold.ir import dtypes
from onnxfold.target.parsing import parse_target
from tests.passes.algebra.support import becomes
from tests.support import check, normal, parse

WEIGHTS = {
    "w": normal(5, 3),
    "b": normal(3),
    "column": normal(4, 1),
    "infinite": np.full((5, 3), np.inf, np.float32),
    "depth": np.array(5),
    "plain": np.array([0, 1], np.float32),
    "smooth": np.array([0.1, 0.9], np.float32),
    "classes": np.arange(5),
    "shuffled": np.array([1, 0, 2, 3, 4]),
    "last": np.array([-1]),
}
COMPARED = "u = Unsqueeze(i, last) e = Equal(u, {}) h = Cast<to=1>(e)"
INDICES = [{"i": np.array([*range(-13, 13), 2**24 + 1, 2**62, -(2**62)])}]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("h = OneHot(i, depth, plain) p = MatMul(h, w) y = Add(p, b)", "Cast Clip Cast Gather"),
        ("h = OneHot(i, depth, plain) y = Gemm(h, w, b)", "Cast Clip Cast Gather"),
        ("h = OneHot(i, depth, smooth) y = MatMul(h, w)", None),
        ("h = OneHot(i, depth, plain) y = MatMul(h, infinite)", None),
        (f"{COMPARED.format('classes')} y = MatMul(h, w)", "Unsqueeze Squeeze Cast Clip Cast Gather"),
        (f"{COMPARED.format('shuffled')} y = MatMul(h, w)", None),
    ],
)
def test_one_hot_products(body, expected):
    becomes(expected, f"(int64[N] i) => (float[N,3] y) {{ {body} }}", WEIGHTS, feeds=INDICES)


@pytest.mark.parametrize(("portable", "clipped"), [(True, dtypes.FLOAT), (False, dtypes.INT64)])
def test_a_portable_lookup_clips_no_integers(portable, clipped):
    text = f"(int64[N] i) => (float[N,3] y) {{ {COMPARED.format('classes')} y = MatMul(h, w) }}"
    target = parse_target({"version": 2, "portable": portable}, "device")
    model = check(parse(text, WEIGHTS), feeds=INDICES, target=target).model
    (clip,) = [node for node in model.graph.node if node.op_type == "Clip"]
    assert {tensor.data_type for tensor in model.graph.initializer if tensor.name in clip.input} == {clipped}


def test_indices_in_range_need_no_clip():
    body = "i = ArgMax<axis=1, keepdims=0>(x) h = OneHot(i, depth, plain) y = MatMul(h, w)"
    becomes("ArgMax Gather", f"(float[N,5] x) => (float[N,3] y) {{ {body} }}", WEIGHTS, opset=11)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Add(g, b) t = Tanh(a) y = Mul(t, g)", "Gather"),
        ("t = Tanh(g) y = Mul(t, column)", "Gather Mul"),
        ("t = Tanh(g) s = Softmax(g) y = Mul(t, s)", None),
    ],
)
def test_work_on_rows_moves_into_the_table(body, expected):
    text = f"(int64[4] i) => (float[4,3] y) {{ g = Gather(w, i) {body} }}"
    becomes(expected, text, WEIGHTS, feeds=[{"i": np.array([0, -1, 3, 3])}])


def test_a_narrow_table_is_not_widened():
    text = "(int64[N] i) => (float[N,64] y) { g = Gather(table, i) y = Cast<to=1>(g) }"
    becomes(None, text, {"table": np.ones((512, 64), np.int8)}, feeds=[{"i": np.array([0, 5])}])
