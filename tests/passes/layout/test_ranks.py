import numpy as np
import pytest
from onnx.shape_inference import infer_shapes

from tests.support import check, make_feed, normal, parse


def highest_rank(source, inner, work, final, weights=None):
    text = f"""(float[{source}] x) => (float[{",".join("?" * len(final))}] y) {{
        r = Reshape(x, inner) t = {work} y = Reshape(t, final) }}"""
    model = parse(text, {"inner": np.array(inner), "final": np.array(final), **(weights or {})})
    feeds = [make_feed(model, N=n) for n in (3, 1, 0)[: 2 if -1 in inner + final else 3]]
    result = check(model, feeds=feeds, only=["reduce-ranks", "fold-constants"])
    assert len(result.ops) <= 3
    values = infer_shapes(result.model).graph.value_info
    return max(len(value.type.tensor_type.shape.dim) for value in values)


@pytest.mark.parametrize(
    ("source", "inner", "work", "final", "weights"),
    [
        ("N,6,4,5", [0, 2, 3, 4, 5], "Transpose<perm=[0,2,1,3,4]>(r)", [0, 6, 4, 5], {}),
        ("N,6,8,5", [-1, 2, 3, 2, 4, 5], "Transpose<perm=[0,1,3,2,4,5]>(r)", [-1, 12, 5], {}),
        ("1,6,20", [1, 2, 3, 4, 5], "Transpose<perm=[0,4,2,1,3]>(r)", [10, 12], {}),
        ("N,6,4,5", [0, 2, 3, 4, 5], "Softmax<axis=1>(r)", [0, 6, 4, 5], {}),
        ("N,6,4,5", [0, 2, 3, 4, 5], "ReduceMax(r, k)", [0, 6], {"k": [3, 4]}),
        ("N,6,4,5", [0, 2, 3, 4, 5], "Mul(r, k)", [0, 6, 20], {"k": normal(3, 1, 1)}),
        ("N,6,4,5", [0, 6, 1, 4, 5], "Expand(r, k)", [0, 18, 4, 5], {"k": [1, 1, 3, 1, 1]}),
        ("N,6,4,5", [0, 2, 3, 4, 5], "Gather<axis=2>(r, k)", [0, 4, 4, 5], {"k": [2, -3]}),
    ],
)
def test_axes_that_stay_together_merge(source, inner, work, final, weights):
    assert highest_rank(source, inner, work, final, weights) == 4


@pytest.mark.parametrize(
    ("work", "weights"),
    [("Transpose<perm=[0,2,4,1,3]>(r)", {}), ("Mul(r, k)", {"k": normal(2, 1, 4, 1)})],
)
def test_axes_that_part_stay(work, weights):
    assert highest_rank("N,6,4,5", [0, 2, 3, 4, 5], work, [0, 120], weights) == 5


@pytest.mark.parametrize(("scale", "rank"), [((5,), 4), ((4, 5), 5), ((3, 1, 5), 5), ((1, 1, 1, 1, 5), 5)])
def test_a_norms_scale_holds_the_axes_that_it_spans(scale, rank):
    work, weights = "LayerNormalization(r, k)", {"k": normal(*scale)}
    assert highest_rank("N,6,4,5", [0, 2, 3, 4, 5], work, [0, 120], weights) == rank


def attention(second=1):
    text = """(float[N,5,8] x) => (float[?,?,?,?] y) {
        p = MatMul(x, w) r = Reshape(p, inner) t = Transpose<perm=[2,0,3,1,4]>(r)
        q = Gather(t, first) k = Gather(t, second) v = Gather(t, last)
        scaled = Mul(q, scale) turned = Transpose<perm=[0,1,3,2]>(k)
        scores = MatMul(scaled, turned) weights = Softmax(scores) y = MatMul(weights, v) }"""
    numbers = {"first": 0, "second": second, "last": -1, "scale": np.float32(0.3), "inner": [0, 5, 3, 2, 4]}
    return check(parse(text, numbers | {"w": normal(8, 24)}))


def test_packed_heads_are_split_at_rank_four_and_their_scale_still_folds():
    result = attention()
    assert (result.counts["Gather"], result.counts["Split"], result.counts["Mul"]) == (0, 1, 0)


def test_picks_that_leave_a_piece_out_stay():
    assert "split-packed-heads" not in attention(second=2).rules
