"""The check computes one large weight at a time, and folds them all only where they fit."""

import numpy as np
import onnx
import pytest

from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification import EQUAL, CheckOptions, InterfaceEdits
from onnxfold.verification.check import Check, CheckSetup
from onnxfold.verification.checker import Checker
from onnxfold.verification.compare import default_session
from onnxfold.verification.probes import weights
from tests.support import assert_same, normal, parse, run
from tests.verification.helpers import saved, verdict

SIDE = 32
FLOAT_BYTES = 4 * SIDE * SIDE
UNFOLDED = "the folding of large weights under default session options, which needs a larger --check-memory"


@pytest.fixture
def all_are_large(monkeypatch):
    for module in (weights, default_session):
        monkeypatch.setattr(module, "LARGE_BYTES", 1024)


def half(count=2, side=SIDE, scale=1.0):
    layers = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(count))
    weight = (scale * normal(side, side) / side**0.5).astype(np.float16)
    nodes = f"h0 = Cast<to=10>(x) {layers} y = Cast<to=1>(h{count})"
    return parse(
        f"(float[1,{side}] x) => (float[1,{side}] y) {{ {nodes} }}", {f"w{i}": weight for i in range(count)}
    )


def dequantized(count=2, side=SIDE, scale=1.0):
    nodes = " ".join(f"d{i} = DequantizeLinear(w{i}, s) h{i + 1} = MatMul(h{i}, d{i})" for i in range(count))
    weight = np.clip(normal(side, side) * 30, -127, 127).astype(np.int8)
    constants = {f"w{i}": weight for i in range(count)} | {"s": np.float32(scale / 30 / side**0.5)}
    return parse(f"(float[1,{side}] h0) => (float[1,{side}] h{count}) {{ {nodes} }}", constants)


def tied(scale=1.0, transpose="Transpose", outputs="", rows="[N]"):
    nodes = f"e = Gather(w, ids) t = {transpose}(w) y = MatMul(e, t)"
    shape = f"[?,{SIDE}]" if rows else f"[{SIDE}]"
    text = f"(int64{rows} ids) => (float{shape} y{outputs}) {{ {nodes} }}"
    return parse(text, {"w": normal(SIDE, SIDE) * np.float32(scale)})


@pytest.mark.parametrize("make", [half, dequantized])
def test_weights_that_widen_to_more_than_the_limit_verify(tmp_path, make):
    path = saved(make(count=48, side=1024), tmp_path)  # 192 MiB as float32.
    with Check(path, CheckOptions(check_memory=170 << 20)) as check:
        found = check.compare(path)
    assert found.status == "verified"
    assert not [line for line in found.not_covered if "survive" in line]
    assert any(line.startswith(default_session.KIND) for line in found.covered)


@pytest.mark.parametrize(
    ("model", "total", "folded"),
    [
        (half(), 2, 2),
        (dequantized(), 2, 0),
        (tied(), 1, 1),
        (parse("(float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }", {"w": normal(SIDE, SIDE)}), 0, 0),
        (
            parse("(int64[1] x) => (float16[1,32] y) { y = Gather(w, x) }", {"w": np.ones((32, 32), "f2")}),
            0,
            0,
        ),
        (
            parse(
                "(float[32] x) => (float[32] y) { r = Gather(w, i) y = Add(x, r) }",
                {"w": normal(SIDE, SIDE), "i": 0},
            ),
            0,
            0,
        ),
    ],
)
def test_computed_weights_are_counted(all_are_large, model, total, folded):
    assert weights.computed_bytes(model.graph) == (total * FLOAT_BYTES, folded * FLOAT_BYTES)


@pytest.mark.parametrize(("first", "order"), [(True, "b a c h y"), (False, "h y a c b")])
def test_nodes_on_weights_are_placed_apart(first, order):
    nodes = "b = Neg(w) a = Abs(w) c = Neg(a) h = Add(x, c) y = Add(h, b)"
    model = parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}", {"w": normal(2)})
    assert [node.output[0] for node in weights.with_weight_nodes(model, first).graph.node] == order.split()


@pytest.mark.parametrize(
    ("model", "left"),
    [
        (tied(), ["Gather", "FusedMatMul"]),
        (tied(rows=""), ["Gather", "FusedMatMul"]),
        (tied(transpose="Transpose<perm=[1,0]>"), ["Gather", "FusedMatMul"]),
        (tied(outputs=", float[32,32] t"), ["Gather", "Transpose", "FusedMatMul"]),
        (tied(transpose="Transpose<perm=[0,1]>"), ["Gather", "Transpose", "MatMul"]),
    ],
)
def test_a_tied_table_is_multiplied_where_it_lies(all_are_large, model, left):
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    weights.multiply_without_transposing(probe)
    assert [node.op_type for node in probe.graph.node] == left
    feed = {"ids": np.full([3] * len(model.graph.input[0].type.tensor_type.shape.dim), 5)}
    assert_same(run(model, feed), run(probe, feed))


@pytest.mark.parametrize("make", [half, dequantized, tied])
def test_damage_to_computed_weights_is_found(all_are_large, make):
    assert verdict(make()).status == "verified"
    assert verdict(make(), make(scale=1.2)).status == "mismatch"


@pytest.mark.parametrize(
    ("memory", "lost", "folds"),
    [
        (None, {}, True),
        (3 * FLOAT_BYTES, {}, True),
        (FLOAT_BYTES, {}, False),
        (None, {default_session.KIND: False}, False),
    ],
)
def test_the_default_session_folds_weights_wherever_they_fit(
    all_are_large, monkeypatch, tmp_path, memory, lost, folds
):
    loads, load = [], OnnxRuntime.load
    monkeypatch.setattr(OnnxRuntime, "load", lambda *args: loads.append(args[2]) or load(*args))
    path = saved(half(), tmp_path)
    setup = CheckSetup(path, CheckOptions(check_memory=memory), InterfaceEdits(), EQUAL, True, lost=lost)
    with np.errstate():
        found = Checker(setup, lambda _: None).compare(path)
    assert found.status == "verified"
    assert [options.late_weights for options in loads if options.level == "all"] == [not folds]
    assert (default_session.KIND in found.covered) == folds
    assert (UNFOLDED in found.not_covered) != folds


def blocked(scale=1.0):
    attributes = f"K = {SIDE}, N = {SIDE}, bits = 4, block_size = {SIDE}, accuracy_level = 4"
    text = f"""(float[N, {SIDE}] x) => (float[N, {SIDE}] y) {{
        y = com.microsoft.MatMulNBits<{attributes}>(x, w, s) }}"""
    codes = np.random.default_rng(0).integers(0, 256, (SIDE, 1, SIDE // 2), np.uint8)
    return parse(text, {"w": codes, "s": scale * normal(SIDE)}, domains=["com.microsoft"])


@pytest.mark.parametrize(("memory", "packed"), [(None, True), (1000, False)])
def test_blocks_of_four_bits_are_packed_where_they_fit_and_judged_as_sharply(monkeypatch, memory, packed):
    loads, load = [], OnnxRuntime.load
    monkeypatch.setattr(OnnxRuntime, "load", lambda *args: loads.append(args[2]) or load(*args))
    assert verdict(blocked(), check_memory=memory).status == "verified"
    assert {options.packed for options in loads} == {packed}
    assert verdict(blocked(), blocked(1.001), check_memory=memory).status == "mismatch"
