"""What inference may and may not conclude."""

import numpy as np
import pytest

from onnxfold.infer import Inference
from onnxfold.ir import dtypes
from onnxfold.ir.dim import MAX_WEIGHT, Poly, weight
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.operators import NEWEST_OPSET
from tests.infer.random_shapes import random_model
from tests.infer.witness import inferred
from tests.support import normal, parse


def facts(text, weights=None, **options):
    model = inferred(parse(text, weights, domains=["vendor"]), **options)
    return {value.name: value for graph in model.graph.graphs() for value in graph.values()}


def is_free(dim):
    return isinstance(dim, Poly) and dim.atom is not None and not dim.atom.kind and not dim.atom.name


def test_equal_names_are_equal_only_when_trusted():
    text = "(float[N,?] a, float[N,?] b) => (float y) { y = Neg(a) }"
    plain, trusting = facts(text), facts(text, trust_dim_names=True)
    assert plain["a"].shape[0] != plain["b"].shape[0]
    assert trusting["a"].shape[0] == trusting["b"].shape[0]
    assert trusting["a"].shape[1] != trusting["b"].shape[1]


@pytest.mark.parametrize("name", ["?", "", "-1"])
def test_a_placeholder_is_no_name_to_trust(name):
    proto = parse("(float[H,W] x) => (float y) { y = Neg(x) }")
    for dim in proto.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = name
    height, width = inferred(proto, trust_dim_names=True).graph.inputs[0].shape
    assert height != width


def test_declared_shapes_of_inner_values_and_outputs_are_ignored():
    found = facts("(float[N,4] x) => (float[7] y) <float[2,4] r> { r = Relu(x) y = Neg(r) }")
    assert found["y"].shape == found["r"].shape == found["x"].shape


def test_an_unknown_operator_gives_its_declared_type_and_no_shape():
    found = facts("(float[N] x) => (float y) <int64[3] r> { r = vendor.Thing(x) y = Cast<to=1>(r) }")
    assert (found["r"].dtype, found["r"].shape) == (dtypes.INT64, None)


def test_an_overridable_default_says_nothing():
    text = "(float[6] x, int64[K] s) => (float y) { y = Reshape(x, s) }"
    assert facts(text, {"s": np.array([2, 3])})["y"].shape is None


def test_an_operator_forces_equal_dims_on_earlier_values():
    found = facts("(float[N,2] a, float[M,3] b) => (float y) { r = Neg(b) y = Concat<axis=1>(a, r) }")
    assert found["b"].shape[0] == found["r"].shape[0] == found["a"].shape[0]


def test_an_initial_state_fixes_the_batch():
    weights = {"w": normal(1, 3, 4), "r": normal(1, 3, 3), "h": normal(1, 1, 3)}
    found = facts('(float[T,N,4] x) => (float y) { y = RNN<hidden_size=3>(x, w, r, "", "", h) }', weights)
    assert found["x"].shape[1] == found["y"].shape[2] == 1


def test_a_cache_that_may_be_empty_forces_nothing():
    found = facts("(float[M,P] past, float[N,1] x) => (float y) { y = Concat<axis=1>(past, x) }")
    assert found["y"].shape[0] == found["x"].shape[0] != found["past"].shape[0]


def test_a_node_that_no_output_needs_forces_nothing():
    found = facts(
        "(float[N,2] a, float[M,3] b) => (float y) { c = Concat<axis=1>(a, b) d = Neg(c) y = Neg(a) }"
    )
    assert found["a"].shape[0] != found["b"].shape[0]


def test_a_branch_forces_nothing_outside():
    found = facts("""(float[N,2] a, float[M,3] b, bool c) => (float y) {
        y = If(c) <then_branch = t () => (float p) { p = Concat<axis=1>(a, b) },
                   else_branch = e () => (float q) { q = Neg(a) }> }""")
    assert found["a"].shape[0] != found["b"].shape[0]
    assert found["y"].shape[0] == found["a"].shape[0]
    assert is_free(found["y"].shape[1])


@pytest.mark.parametrize(("allowzero", "proved"), [(0, True), (1, False)])
def test_minus_one_proves_the_other_sizes_nonzero(allowzero, proved):
    found = facts(f"""(float[N,2,3] x) => (float y) <int64[1] rest = {{-1}}> {{
        n = Shape<end=1>(x) s = Concat<axis=0>(n, rest) y = Reshape<allowzero={allowzero}>(x, s) }}""")
    assert found["y"].shape == (found["x"].shape[0], 6)
    assert is_nonzero(found["x"].shape[0]) == proved


def test_a_computed_zero_may_copy_a_dim():
    found = facts("(float[N,T] x, float[A,4] z) => (float y) { s = Shape(x) y = Reshape(z, s) }")
    assert found["y"].shape[1] != found["x"].shape[1]


def test_head_counts_tie_a_length_read_from_another_input():
    found = facts("""(float[1,S,6] x, float[1,S] mask) => (float y)
        <int64[2] tail = {-1,2}, int64[3] flat = {0,0,-1}> {
        s = Shape(mask) t = Concat<axis=0>(s, tail) h = Reshape<allowzero=1>(x, t)
        f = Reshape(h, flat) y = MatMul(f, w) }""", {"w": normal(6, 2)})  # fmt: skip
    assert found["h"].shape == (1, found["x"].shape[1], 3, 2)


@pytest.mark.parametrize(
    "body",
    [
        "r = Cast<to=2>(n)",
        "m = Mul(n, n) r = Cast<to=6>(m)",
        "r = Mul(n, huge)",
        "a = Mul(n, n) r = Mul(a, a)",
        "a = Neg(n) r = Cast<to=13>(a)",
    ],
)
def test_a_value_that_may_wrap_around_is_not_followed(body):
    text = (
        f"(float[N] x) => (float y) <int64[1] huge = {{{2**60}}}> {{ n = Shape(x) {body} y = Cast<to=1>(r) }}"
    )
    assert facts(text)["r"].symbolic is None


def loop(step):
    return facts(f"""(float[N,4] x, int64 trips) => (float y, float all) <bool go = {{1}}> {{
        y, all = Loop(trips, go, x) <body = b (int64 i, bool c, float[N,4] v)
            => (bool more, float next, float each) {{
            more = Identity(c) next = {step} each = Neg(v) }}> }}""")


def test_a_loop_keeps_the_sizes_that_no_trip_changes():
    steady, growing = loop("Add(v, x)"), loop("Concat<axis=0>(v, x)")
    assert steady["y"].shape == steady["v"].shape == steady["x"].shape
    assert growing["y"].shape[1] == growing["v"].shape[1] == 4
    assert len({growing[name].shape[0] for name in ("x", "v", "next", "y")}) == 4


def test_a_loop_that_changes_the_rank_or_may_not_run_says_nothing():
    assert loop("Flatten<axis=0>(v)")["y"].shape[0] != 1
    assert loop("ReduceSum<keepdims=0>(v)")["y"].shape is None
    assert loop("Neg(v)")["all"].shape is None


def test_a_scan_stacks_its_steps():
    found = facts("""(float[4] h, float[3,4] x) => (float last, float all) {
        last, all = Scan<num_scan_inputs=1, scan_output_axes=[1],
            body = b (float s, float row) => (float n, float e) { n = Add(s, row) e = Neg(n) }>(h, x) }""")
    assert (found["last"].shape, found["all"].shape) == ((4,), (4, 3))


def test_nested_loops_take_few_visits(monkeypatch):
    depth, inner = 14, "r0 = Concat<axis=0>(v0, x)"
    for level in range(depth):
        inner = f"""r{level + 1} = Loop(n, go, v{level + 1})
            <body = b (int64 i{level}, bool c{level}, float v{level})
            => (bool c{level}, float r{level}) {{ {inner} }}>"""
    visits = []
    infer = Inference.infer
    monkeypatch.setattr(Inference, "infer", lambda self, node: visits.append(node) or infer(self, node))
    facts(f"(float[N,4] x, float[N,4] v{depth}, int64 n, bool go) => (float r{depth}) {{ {inner} }}")
    assert len(visits) < 40 * depth


def test_dims_stay_small_along_a_long_chain():
    steps = " ".join(f"v{i + 1} = Slice(v{i}, one, back, zero, two)" for i in range(300))
    constants = "int64[1] one = {1}, int64[1] back = {-1}, int64[1] zero = {0}, int64[1] two = {2}"
    found = facts(f"(float[N] v0) => (float v300) <{constants}> {{ {steps} }}")
    assert max(weight(value.shape[0]) for value in found.values()) <= MAX_WEIGHT


def test_inferring_again_changes_nothing():
    for seed in range(20):
        model = model_from_proto(random_model(seed))
        inference = Inference(model)
        inference.infer_all()
        inference.infer_all()
        assert not any(inference.infer(node) for node in model.graph)
        assert not inference.take_revised()


@pytest.mark.skipif(NEWEST_OPSET < 29, reason="this onnx has no Gemm-29")
@pytest.mark.parametrize(
    ("left", "transposed", "result"), [("5", 1, (7,)), ("2,3,5", 0, (2, 3, 7)), ("2,5,3", 1, (2, 3, 7))]
)
def test_the_newest_gemm_takes_any_rank(left, transposed, result):
    text = f"(float[{left}] a, float[5,7] b) => (float y) {{ y = Gemm<transA={transposed}>(a, b) }}"
    assert inferred(parse(text, opset=29)).graph.outputs[0].shape == result
