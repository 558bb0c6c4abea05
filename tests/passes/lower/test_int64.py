import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.errors import GateError
from tests.support import assert_same, normal, parse, rewritten, run

WEIGHTS = {
    "table": normal(9, 2), "zero": np.array(0), "one": np.array(1), "three": np.array(3),
    "huge": np.array(2**40),
    "first": np.array([1]), "end": np.array([2**63 - 1]), "k": np.array([2]), "flat": np.array([-1]),
}  # fmt: skip


@pytest.fixture
def optimized(tmp_path):
    def optimize(nodes, output="float[?,?]", keys="int64 = false", **options):
        (path := tmp_path / "dev.toml").write_text(f"version = 2\n{keys}")
        text = f"(float[n,6] x, int64[m] ids) => ({output} y) {{ {nodes} }}"
        model = parse(text, {name: array for name, array in WEIGHTS.items() if name in nodes})
        result = onnxfold.optimize(model, target=str(path), verify=False, debug=True, **options).model
        onnx.checker.check_model(result, full_check=True)
        for size in (1, 4):
            feed = {"x": normal(size, 6), "ids": np.array([0, 8, -2, 5])[:size]}
            assert_same(run(model, feed), run(result, feed), 0)
        return result

    return optimize


def int64_readers(model):
    graph = model.graph
    wide = {info.name for info in (*graph.input, *graph.value_info) if info.type.tensor_type.elem_type == 7}
    wide |= {tensor.name for tensor in graph.initializer if tensor.data_type == 7}
    return {node.op_type for node in graph.node if wide & set(node.input)} - {"Cast"}


@pytest.mark.parametrize(
    ("nodes", "output", "required"),
    [
        ("y = Gather(table, ids)", "float[?,?]", set()),
        ("a = Add(ids, one)  b = Sub(a, three)  y = Gather(table, b)", "float[?,?]", set()),
        (
            "g = Gather(table, ids)  e = Equal(ids, zero)  f = Cast<to=1>(e)  y = MatMul(f, g)",
            "float[?]",
            set(),
        ),
        ("u = Unsqueeze(ids, first)  y = Cast<to=1>(u)", "float[?,?]", {"Unsqueeze"}),
        ("y = Slice(x, first, end, first)", "float[?,?]", set()),
        ("v, i = TopK(x, k)  d = Div(i, three)  y = Mod(d, three)", "int64[?,?]", {"TopK"}),
        ("a = ArgMax<axis=1>(x)  b = Mul(a, three)  y = Reshape(b, flat)", "int64[?]", {"Reshape"}),
        ("s = Size(x)  r = Range(zero, s, one)  y = Add(r, one)", "int64[?]", set()),
        ("e = IsNaN(x)  c = Cast<to=7>(e)  y = CumSum(c, one)", "int64[?,?]", set()),
        (
            "s = Shape<end=1>(x)  t = Concat<axis=0>(k, s)  e = Expand(three, t)  y = Neg(e)",
            "int64[?,?]",
            {"Expand"},
        ),
    ],
)
def test_int64_stays_only_where_onnx_requires_it(optimized, nodes, output, required):
    assert int64_readers(optimized(nodes, output)) == required


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add(ids, one)",
        "a = ArgMax<axis=1, keepdims=0>(x)  y = Mul(a, huge)",
        "a = Mul(ids, huge)  b = Div(a, huge)  g = Gather(table, b)  y = ArgMax<axis=1, keepdims=0>(g)",
        "f = Reshape(x, flat)  c = Cast<to=7>(f)  y = Neg(c)",
    ],
)
def test_what_may_not_fit_stays(optimized, nodes):
    with pytest.raises(GateError, match="not proved to fit in int32"):
        optimized(nodes, "int64[?]")
    assert int64_readers(optimized(nodes, "int64[?]", best_effort=True))


def test_a_promise_covers_inputs_but_no_constant(optimized):
    promise = {"lower-int64": {"assume_fit": True}}
    assert not int64_readers(optimized("y = Add(ids, one)", "int64[?]", passes=promise))
    with pytest.raises(GateError, match="'huge' is not proved"):
        optimized("y = Min(ids, huge)", "int64[?]", passes=promise)


def test_types_without_int64_narrow_too(optimized):
    keys = 'types = ["float", "int32"]\noperators.Cast.types = ["int32", "int64"]'
    assert not int64_readers(optimized("a = ArgMax<axis=1>(x)  y = Mul(a, three)", "int64[?,?]", keys))


def test_a_sum_that_wraps_stays_wide():
    text = """(int32[3] x) => (int32 y) {
        wide = Cast<to=7>(x) total = ReduceSum<keepdims=0>(wide) y = Cast<to=6>(total) }"""
    result = rewritten(parse(text), enable=["lower-int64"]).model
    assert run(result, {"x": np.int32([2**31 - 1, 2**31 - 1, 5])})[0] == 3


@pytest.mark.parametrize("end", [2**62, 2**63 - 1, 2**31 - 1, -(2**63)])
def test_a_backward_slice_keeps_its_end(end):
    text = "(float[N] x) => (float[?] y) { y = Slice(x, back, end, axis, back) }"
    model = parse(text, {"back": [-1], "end": [end], "axis": [0]})
    result = rewritten(model, enable=["lower-int64"]).model
    assert_same(run(model, {"x": normal(3)}), run(result, {"x": normal(3)}))


@pytest.mark.parametrize(
    "nodes", ['p = Concat<axis=0>(k, first) y = Pad(x, p, "", flat)', "y = CenterCropPad<axes=[1]>(x, k)"]
)
def test_operands_that_are_only_read_as_int64_stay(optimized, nodes):
    result = optimized(nodes)
    assert {tensor.data_type for tensor in result.graph.initializer} == {onnx.TensorProto.INT64}
