import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import normal, parse
from tests.verification.helpers import feeds, status, verdict

ML = {"domains": ["ai.onnx.ml"]}


def shapes(model, name, **options):
    return [feed[name].shape for feed in feeds(model, **options)]


def test_indices_span_their_table():
    model = parse("(int64[B, S] x) => (float[B, S, 4] y) { y = Gather(w, x) }", {"w": normal(1000, 4)})
    indices = feeds(model)[0]["x"]
    assert 0 <= indices.min() < 100 and 900 <= indices.max() < 1000


def test_a_mask_is_ones_with_a_padded_tail():
    model = parse("""(float[B, S] x, int64[B, S] m) => (float[B, S] y) <float one = {1}> {
        f = Cast<to = 1>(m)  off = Sub(one, f)  y = Sub(x, off) }""")
    first, padded = feeds(model)[1]["m"]
    assert first.all() and padded[0] == 1 and padded[-1] == 0


def test_lengths_fit_the_axis_that_they_measure():
    model = parse(
        "(float[T, B, 2] x, int32[B] n) => (float[T, 1, B, 3] y) { y = GRU<hidden_size = 3>(x, w, r, , n) }",
        {"w": normal(1, 9, 2), "r": normal(1, 9, 3)},
    )
    found = feeds(model)
    assert all(feed["n"].max() == len(feed["x"]) for feed in found)
    assert any(feed["n"].min() < len(feed["x"]) for feed in found)


def test_a_compared_input_takes_the_constant_and_another():
    model = parse("""(float[3] x, int64 k) => (float[3] y) <int64 c = {4711}> {
        hit = Equal(k, c)  n = Neg(x)  y = Where(hit, x, n) }""")
    values = {int(feed["k"]) for feed in feeds(model)}
    assert 4711 in values and len(values) > 1


def test_distinct_dims_get_distinct_sizes_and_each_gets_several():
    found = shapes(parse("(float[A, B, C] x) => (float[A, B, C] y) { y = Relu(x) }"), "x")
    assert len(set(found[0])) == len(set(found[1])) == 3
    assert all(len(set(sizes)) > 1 for sizes in zip(*found, strict=True))


def test_sizes_respect_strides():
    model = parse(
        """(float[1, 1, H, W] x) => (float[1, 1, H, W] y) <float[4] s = {1, 1, 32, 32}> {
        small = MaxPool<kernel_shape = [32, 32], strides = [32, 32]>(x)
        large = Resize(small, , s)  y = Add(x, large) }"""
    )
    found = shapes(model, "x")
    assert len(set(found)) > 1 and all(h % 32 == 0 and w % 32 == 0 for _, _, h, w in found)


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("(float[N] x) => (float[M, 7] y) <int64[2] s = {-1, 7}> { y = Reshape(x, s) }", {}),
        ("(float[B, N] x, float[C, M] z) => (float[B, N] y) { y = Add(x, z) }", {}),
        ("(float[?, ?] x, float[?, ?] z) => (float[?, ?] y) { y = MatMul(x, z) }", {}),
        ("(float[B, N] x) => (float[B, N] y) { r = Relu(x)  y = Add(r, w) }", {"w": normal(37)}),
        ("(float[] x) => (float[] y) { y = Conv(x, w) }", {"w": normal(2, 5, 3, 3)}),
        (
            """(float[B, 1, N] x) => (float[B, 1, M] y) {
            half = AveragePool<kernel_shape = [2], strides = [2]>(x)  y = Add(half, w) }""",
            {"w": normal(1500)},
        ),
        (
            """(float[B, 1, H, W] x) => (float[B, 197] y) {
            patches = AveragePool<kernel_shape = [16, 16], strides = [16, 16]>(x)  flat = Flatten(patches)
            padded = Pad(flat, pads)  y = Add(padded, w) }""",
            {"w": normal(197), "pads": np.array([0, 1, 0, 0])},
        ),
    ],
    ids=["divisible", "equal", "inner", "fixed", "no rank", "halved", "patches"],
)
def test_failed_runs_teach_sizes(text, weights):
    assert status(parse(text, weights)) == "verified"


def test_a_size_that_cannot_vary_is_reported():
    model = parse("(float[N] x) => (float[6, 7] y) <int64[2] s = {6, 7}> { y = Reshape(x, s) }")
    assert verdict(model).not_covered == ("only one size ran for 'N' (42)",)


def test_a_dim_named_as_a_sum_gets_that_sum():
    model = parse("(float[1, a] x, float[1, b] z, float[1, c] t) => (float[1, c] y) { y = Neg(t) }")
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "a + 2*b - 1"
    assert all(f["t"].size == f["x"].size + 2 * f["z"].size - 1 for f in feeds(model))


def test_a_decoder_runs_on_an_empty_cache_then_on_a_filled_one():
    model = parse(
        """(int64[B, S] ids, int64[B, T] mask, int64[B, S] position_ids, float[B, P, 4] past)
        => (float[B, T, 4] y, float[B, T, 4] present) <int64[1] last = {2}> {
        words = Gather(w, ids)  places = Gather(p, position_ids)  new = Add(words, places)
        present = Concat<axis = 1>(past, new)
        column = Unsqueeze(mask, last)  keep = Cast<to = 1>(column)  y = Mul(present, keep) }""",
        {"w": normal(50, 4), "p": normal(100, 4)},
    )
    prompt, step, *_ = feeds(model)
    assert prompt["past"].shape[1] == 0 and prompt["ids"].shape[1] == prompt["mask"].shape[1] > 1
    filled = step["past"].shape[1]
    assert filled > 0 and step["ids"].shape[1] == 1 and step["mask"].shape[1] == filled + 1
    assert (step["position_ids"] == filled).all()


def test_floats_stay_in_the_domain_of_a_logarithm():
    assert all((feed["x"] > 0).all() for feed in feeds(parse("(float[N] x) => (float[N] y) { y = Log(x) }")))


def test_columns_follow_scalers_and_thresholds():
    model = parse(
        """(float[N, 2] x) => (float[N, 1] y) {
        scaled = ai.onnx.ml.Scaler<offset = [50000.0, 40.0], scale = [0.0001, 0.1]>(x)
        y = ai.onnx.ml.TreeEnsembleRegressor<
            n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [9.0, 0.0, 0.0],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
            target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.5, 2.5]>(scaled) }""",
        **ML,
    )
    income, age = feeds(model)[1]["x"].T
    assert abs(income.mean() - 50000) < 2000 and 8000 < income.std() < 12000
    assert 0.3 < (age > 130).mean() < 0.7


@pytest.mark.parametrize(
    "text",
    [
        "(string[N] x) => (float[N] y) { y = Cast<to = 1>(x) }",
        "(bool[N] x, float16[N] z) => (float16[N] y) { n = Neg(z)  y = Where(x, z, n) }",
        "(seq(float[N]) x) => (float[M] y) { y = ConcatFromSequence<axis = 0>(x) }",
        "(bfloat16[N] x) => (bfloat16[N] y) { y = Identity(x) }",
        "(uint8[N] x) => (seq(uint8[]) y) { y = SequenceConstruct(x, x) }",
    ],
)
def test_every_kind_of_input_runs(text):
    assert status(parse(text)) == "verified"


def test_an_optional_is_given_and_left_out():
    model = parse("(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }")
    assert {feed["x"] is None for feed in feeds(model)} == {True, False}


def test_a_map_gets_the_keys_of_its_vectorizer():
    model = parse(
        '(float x) => (float[1, 2] y) { y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["u", "v"]>(x) }',
        **ML,
    )
    number = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.STRING, number))
    assert feeds(model)[0]["x"].keys() == {"u", "v"}


def test_the_seed_alone_decides_the_values():
    model = parse("(float[N] x) => (float[N] y) { y = Relu(x) }")
    first, again, other = (feeds(model, seed=seed)[0]["x"] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_a_model_that_runs_on_nothing_says_what_to_do():
    result = verdict(parse("(float[N] x) => (float[] y) <int64[2] s = {-1, -1}, int64[1] z = {0}> {"
                           " n = Shape(x)  o = Mul(n, z)  t = Add(s, o)  y = Reshape(x, t) }"))  # fmt: skip
    assert result.status == "unverified" and "--data" in result.reason and "Reshape" in result.reason


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        ("(float[1, 2, H, W] x) => (float[] y) { y = Conv(x, w) }", 6),
        ("(float[N] x) => (float[] a, float[] b) <int64[2] s = {19, 18}> { a, b = Split(x, s) }", 18),
        ("(float[N] x) => (float[] a, float[] b) { a, b = Split<split = [19, 18]>(x) }", 11),
        ('(float[N, 2, 3, 4] x, float[4] s) => (float[] y) { y = Resize<mode = "cubic">(x, , s) }', 18),
        ('(float[N, 2, 3, 4] x, int64[4] s) => (float[] y) { y = Resize<mode = "cubic">(x, , , s) }', 18),
        ('(float[N, 2, 3, 4] x, float[4] s) => (float[] y) { y = Upsample<mode = "linear">(x, s) }', 9),
    ],
    ids=["no group", "pieces", "pieces as attribute", "scales", "sizes", "old scales"],
)
def test_operands_and_sizes_that_an_operator_constrains(text, opset):
    assert status(parse(text, {"w": normal(3, 2, 3, 3)}, opset=opset)) == "verified"


def test_many_dynamic_dims_make_a_small_input_in_which_each_varies():
    dims = ", ".join("ABCDEFGHIJ")
    found = shapes(parse(f"(float[{dims}] x) => (float[{dims}] y) {{ y = Relu(x) }}"), "x")
    assert max(map(np.prod, found)) < 100_000
    assert all(len(set(sizes)) > 1 for sizes in zip(*found, strict=True))


def test_a_large_input_of_indices_reaches_every_row():
    model = parse(
        "(int64[200000] ids) => (float[200000] y) { y = Gather(table, ids) }", {"table": np.ones(300, "f")}
    )
    assert set(feeds(model)[0]["ids"]) == set(range(300))
