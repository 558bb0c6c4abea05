import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxfold
from onnxfold.target import Target
from tests.support import check, check_plainly, normal, parse, rewritten

HALVES = normal(96, 64, dtype=np.float16).astype(np.float32)
BRAINS = (normal(96, 64).view(np.uint32) & 0xFFFF0000).view(np.float32) * np.float32(2.0**-30)
IDS = [{"ids": np.int64([0, 5, 95])}]


def product(weight, after="Identity(p)", opset=18, **more):
    kind = "double" if weight.dtype == np.float64 else "float"
    text = f"({kind}[N,96] x) => ({kind}[N,64] y) {{ p = MatMul(x, w) y = {after} }}"
    return parse(text, {"w": weight, **more}, opset=opset)


def stored(result):
    return [t.data_type for t in result.model.graph.initializer if np.prod(t.dims) >= 256]


def with_first(weight, number):
    changed = weight.copy()
    changed[0, 0] = number
    return changed


@pytest.mark.parametrize(
    ("weight", "dtype"),
    [
        (HALVES, TensorProto.FLOAT16),
        (BRAINS, TensorProto.BFLOAT16),
        (with_first(HALVES, -np.inf), TensorProto.FLOAT16),
        (with_first(HALVES, 2.0**-24), TensorProto.FLOAT16),
        (HALVES.astype(np.float64), TensorProto.FLOAT16),
        (normal(96, 64).astype(np.float64), TensorProto.FLOAT),
        (with_first(HALVES, 2.0**-25), TensorProto.FLOAT),
        (with_first(HALVES, 2.0**16), TensorProto.FLOAT),
        (with_first(BRAINS[::-1], 0.1)[::-1], TensorProto.FLOAT),
    ],
)
def test_a_weight_takes_the_narrowest_type_that_holds_every_bit(weight, dtype):
    assert stored(check(product(weight), shrink=True, rtol=0)) == [dtype]


def test_a_small_weight_is_not_folded_back_and_a_tiny_one_is_left():
    model = parse(
        "(float[512] x) => (float[512] y) { a = Max(x, w) y = Pow(a, k) }",
        {"w": np.abs(HALVES.ravel()[:512]), "k": np.float32(1.5)},
    )
    result = check(model, shrink=True, rtol=0)
    assert stored(result) == [TensorProto.FLOAT16] and result.counts["Cast"] == 1
    assert stored(rewritten(result.model, shrink=True)) == [TensorProto.FLOAT16]


def test_the_type_must_suit_the_opset_and_the_target():
    assert stored(check(product(BRAINS, opset=12), shrink=True)) == [TensorProto.FLOAT]
    for target in (
        Target("t", types=frozenset({TensorProto.FLOAT})),
        Target("t", denied=frozenset({"Cast"})),
    ):
        assert stored(rewritten(product(HALVES), shrink=True, target=target)) == [TensorProto.FLOAT]


def test_weights_that_must_be_initializers_stay():
    quantized = parse(
        """(float[96,64] x) => (float[96,64] y) {
        q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) y = Add(x, d) }""",
        {"w": HALVES, "s": np.float32(0.1)},
    )
    overridable = product(HALVES)
    overridable.graph.input.append(onnx.helper.make_tensor_value_info("w", TensorProto.FLOAT, [96, 64]))
    for model in (quantized, overridable):
        assert stored(rewritten(model, shrink=True)) == [TensorProto.FLOAT]
    assert stored(rewritten(product(HALVES), shrink=True, keep_ops="MatMul")) == [TensorProto.FLOAT]


NORMALIZED = parse(
    """(float[N,64,2,2] x) => (float[N,96,2,2] y) {
    c = Conv(x, w) y = BatchNormalization(c, g, g, g, v) }""",
    {"w": HALVES.reshape(96, 64, 1, 1), "g": normal(96), "v": np.abs(normal(96)) + 1},
)


@pytest.mark.parametrize(
    "model",
    [
        product(HALVES, "Mul(p, k)", k=np.float32(0.3)),
        product(HALVES, "MatMul(p, k)", k=HALVES[:64]),
        parse(
            "(float[N,96] x) => (float[N,64] y) { v = Mul(w, k) y = MatMul(x, v) }",
            {"w": HALVES, "k": np.float32(0.3)},
        ),
        NORMALIZED,
    ],
    ids=["scale", "chain", "constant", "batchnorm"],
)
def test_folds_that_would_need_all_bits_are_left_out(model):
    assert len(rewritten(model).ops) == 1
    assert set(stored(check(model, shrink=True))) == {TensorProto.FLOAT16}


def test_folds_that_keep_the_bits_or_meet_wide_weights_go_on():
    doubled = check(product(HALVES, "Mul(p, k)", k=np.float32(2)), shrink=True)
    assert doubled.ops == ["Cast", "MatMul"]
    assert check(product(normal(96, 64), "Mul(p, k)", k=np.float32(0.3)), shrink=True).ops == ["MatMul"]


def test_a_weight_of_a_loop_is_widened_before_it():
    model = parse(
        """(float[64,64] x, int64 n) => (float[64,64] y) { y = Loop(n, "", x) <body =
        b (int64 i, bool on, float[64,64] h) => (bool go, float[64,64] t) {
        go = Identity(on) m = MatMul(h, w) t = Tanh(m) }> }""",
        {"w": HALVES[:64]},
    )
    result = check(model, feeds=[{"x": normal(64, 64), "n": np.array(2)}], shrink=True, rtol=0)
    assert [node.op_type for node in result.model.graph.node] == ["Cast", "Loop"]


def tied(table, head):
    text = """(int64[N] ids) => (float[N,96] y) {
        e = Gather(table, ids) t = Tanh(e) p = MatMul(t, head) y = Mul(p, k) }"""
    return parse(text, {"head": head.copy(), "table": table, "k": np.float32(0.3)})


@pytest.mark.parametrize("table", [normal(96, 64), normal(96, 96), HALVES])
def test_a_transposed_copy_is_stored_once_as_the_table(table):
    result = check_plainly(tied(table, table.T), IDS, shrink=True)
    (kept,) = (t for t in result.model.graph.initializer if len(t.dims) == 2)
    np.testing.assert_array_equal(result.weight(kept.name), table)


def test_a_reshaped_copy_is_stored_once():
    table = normal(96, 64)
    result = check_plainly(tied(table, table.reshape(64, 96)), IDS, shrink=True)
    assert len(stored(result)) == 1


@pytest.mark.parametrize("last", [1.0, -0.0])
def test_copies_that_differ_in_one_bit_are_both_kept(last):
    table = with_first(normal(96, 64), 0)[::-1, ::-1]
    head = with_first(table[::-1, ::-1], last)[::-1, ::-1].T
    assert len(stored(check(tied(table, head), feeds=IDS, shrink=True))) == 2


def test_weights_stay_on_disk(tmp_path):
    weight = np.tile(HALVES, (1, 1024))
    model = parse("(float[N,96] x) => (float[N,65536] y) { y = MatMul(x, w) }", {"w": weight})
    onnx.save(model, source := tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        onnxfold.optimize(source, result := tmp_path / "small.onnx", shrink=True, verify=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 2 and result.stat().st_size < 0.51 * weight.nbytes
