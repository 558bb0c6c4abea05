import pytest

from tests.infer.random_shapes import feeds, random_model
from tests.infer.witness import Witness, makes_empty_tensors
from tests.passes.shapes.shape_cases import PASSES, simplified
from tests.support import ORT_ONLY, assert_same, check, parse, rewritten, session

X = "(float[N,T,4] x) => (int64[?] y)"
DIMS = """s = Shape(x) a = Gather(s, i0) b = Gather(s, i1) n = Unsqueeze(a, zero) t = Unsqueeze(b, zero)"""


@pytest.mark.parametrize(
    ("opset", "result", "ops"),
    [
        (18, "y = Concat<axis=0>(n, t, four)", ["Shape"]),
        (18, "y = Concat<axis=0>(n, t)", ["Shape"]),
        (13, "y = Concat<axis=0>(n, t)", ["Shape", "Gather"]),
        (18, "y = Concat<axis=0>(t, n, t)", ["Shape", "Gather"]),
        (18, "y = Concat<axis=0>(n, t, two, two)", ["Shape", "Concat"]),
        (18, "c = Add(t, t) d = Sub(c, t) e = Add(d, two) y = Sub(e, one)", ["Shape", "Add"]),
        (
            18,
            "c = Add(t, one) d = Mul(t, two) e = Sub(d, one) y = Concat<axis=0>(c, e)",
            ["Shape", "Mul", "Add"],
        ),
    ],
)
def test_the_shortest_spelling(opset, result, ops):
    assert simplified(f"{X} {{ {DIMS} {result} }}", opset=opset).ops == ops


def test_a_division_that_rounds_is_not_undone():
    assert simplified(f"{X} {{ {DIMS} h = Div(t, two) y = Mul(h, two) }}").ops == ["Shape", "Div", "Mul"]


def test_equal_dims_of_different_tensors_are_computed_once():
    result = simplified("""(float[N,T,4] x) => (float[?,?] y, float[?,?] z) {
        e = Exp(x) p = Shape<end=2>(x) q = Shape<end=2>(e) y = ConstantOfShape(p)
        r = ReduceMax(e) s = Squeeze(r) z = Expand(s, q) }""")
    assert result.counts["Shape"] == 1


def test_dims_that_only_share_a_name_are_not():
    result = simplified("(float[N] a, float[N] b) => (int64[1] y, int64[1] z) { y = Shape(a) z = Shape(b) }")
    assert result.ops == ["Shape", "Shape"]


def test_a_tensor_that_is_only_measured_goes():
    assert simplified(f"{X} {{ e = Exp(x) r = Relu(e) y = Shape(r) }}").ops == ["Shape"]


def test_a_shape_leaves_a_tensor_that_has_one_other_reader():
    result = simplified("(float[N,T] x) => (int64[2] s, float[N,T] y) { e = Exp(x) s = Shape(e) y = Neg(e) }")
    assert [node.input[0] for node in result.model.graph.node if node.op_type == "Shape"] == ["x"]


def test_one_run_suffices_where_a_later_shape_shows_where_a_dim_comes_from():
    source = parse("""(float[N,3,T] x) => (int64[1] rows, int64[1] cols, float[?] y) <int64[1] flat = {-1}> {
        f = Flatten<axis=2>(x) rows = Shape<end=1>(f) cols = Shape<start=1>(f) y = Reshape(f, flat) }""")
    assert check(source, target=ORT_ONLY).ops == ["Shape", "Mul", "Shape", "Reshape"]


def test_a_target_copies_and_infers_what_it_can():
    result = simplified("""(float[N,T,4] x, float[M] z) => (float[?,?,?] y) {
        n = Shape<end=1>(x) m = Shape(z)
        s = Concat<axis=0>(n, m, back) y = Reshape(x, s) }""")
    assert result.ops == ["Shape", "Concat", "Reshape"]


@makes_empty_tensors
@pytest.mark.parametrize("first", range(100, 190, 30))
def test_random_shape_programs_keep_their_results(first):
    for seed in range(first, first + 30):
        model = random_model(seed)
        result = rewritten(model, only=PASSES)
        witness, source, optimized = Witness(model), session(model), session(result.model)
        for feed in filter(witness.check, feeds(seed)):
            assert_same(source.run(None, feed), optimized.run(None, feed))
        assert rewritten(result.model, only=PASSES).ops == result.ops, seed
