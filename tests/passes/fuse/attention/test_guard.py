"""Under the cuda target, each branch of a guard must compute what the source does."""

import numpy as np
import onnx
import pytest

from onnxfold.target import load_target
from tests.passes.fuse.attention import test_rotary as rotary
from tests.passes.fuse.attention.test_dot_product import (
    FIXED,
    INPUTS,
    LOWEST,
    REGULAR,
    SELF_HEADS,
    attention,
    split,
    zeroes_hidden_rows,
)
from tests.support import all_nodes, check, make_feed, normal, parse, plain_session, rewritten, run

FEW = 4 * 5 * 5  # The scores of one row of the batch.
CUDA = load_target("cuda")
ADDED = {"scores": "u = Mul(p, scale) s = Add(u, m)", "inputs": INPUTS + ", float[B,1,S,T] m"}
FLAGGED = {
    "scores": "u = Mul(p, scale) f = Where(m, zero, lowest) s = Add(u, f)",
    "inputs": INPUTS + ", bool[B,1,S,T] m",
}
REPEATED = "".join(
    f"{x}r = Reshape({x}, groups) {x}g = Transpose<perm=[0,2,1,3]>({x}r) {x}u = Unsqueeze({x}g, a2) "
    f"{x}e = Expand({x}u, twice) {x}h = Reshape({x}e, merged) "
    for x in "kv"
)
CACHED = split("q") + "".join(
    f"{x}r = Reshape({x}, heads) {x}n = Transpose<perm=[0,2,1,3]>({x}r) {x}h = Concat<axis=2>(p{x}, {x}n) "
    for x in "kv"
)
FORMS = {
    "plain": {},
    "added mask": ADDED,
    "flags": FLAGGED,
    "soft cap": {"scores": "u = Mul(p, scale) d = Div(u, cap) h = Tanh(d) s = Mul(h, cap)"},
    "causal": {"scores": "u = Mul(p, scale) s = Add(u, causal)", "inputs": FIXED.replace("[2,", "[B,")},
    "groups": {"heads": split("q") + REPEATED, "inputs": "float[B,S,8] q, float[B,T,4] k, float[B,T,4] v"},
    "cache": {
        "heads": CACHED,
        "inputs": "float[2,S,8] q, float[2,S,8] k, float[2,S,8] v, float[2,4,P,2] pk, float[2,4,P,2] pv",
        "outputs": ", float[?,4,?,2] kh, float[?,4,?,2] vh",
    },
}


def guarded(model, feeds, most_scores=2**21):
    """`regular_inputs` only makes the fusion worth its nodes in so small a model."""
    options = REGULAR | {"guard-attention": {"most_scores": most_scores}}
    result = check(model, feeds=feeds, target=CUDA, enable=["guard-attention"], options=options)
    assert "Attention" not in [node.op_type for node in result.model.graph.node]
    return result


def takes_fused_branch(result, feed):
    model = onnx.ModelProto.FromString(result.model.SerializeToString())
    (branching,) = [node for node in model.graph.node if node.op_type == "If"]
    model.graph.output.add(name=branching.input[0])
    return bool(run(model, feed)[-1])


@pytest.mark.parametrize("most_scores", [FEW, 2**21])
@pytest.mark.parametrize("form", FORMS)
def test_both_branches_give_the_source_s_outputs(form, most_scores):
    model = attention(**FORMS[form])
    feeds = [make_feed(model, seed, B=2, S=5, T=5) for seed in (0, 1)]
    result = guarded(model, feeds, most_scores)
    assert (result.counts["If"], result.counts["Attention"]) == (1, 1)
    assert takes_fused_branch(result, feeds[0]) == (most_scores > FEW)


@pytest.mark.parametrize("sizes", [{"B": 0}, {"S": 0}, {"T": 0}, {"B": 65_536, "S": 1, "T": 1}])
@pytest.mark.parametrize("form", ["plain", "flags"])
def test_sizes_that_the_kernel_refuses_keep_working(form, sizes):
    model = attention(**FORMS[form])
    feed = make_feed(model, **{"B": 2, "S": 3, "T": 4} | sizes)
    result = guarded(model, [feed])
    assert not takes_fused_branch(result, feed)
    assert plain_session(result.model).run(None, feed)[0].shape == run(model, feed)[0].shape


@pytest.mark.parametrize("entry", [LOWEST, -1e30, -np.inf])
def test_a_row_that_cuda_would_zero_takes_the_other_branch(entry):
    model = attention(**ADDED)
    partly, wholly = make_feed(model, B=2, S=3, T=4), make_feed(model, B=2, S=3, T=4)
    partly["m"][0, 0, :, 1:] = wholly["m"][1, 0, 2] = entry
    result = guarded(model, [partly, wholly])
    assert [takes_fused_branch(result, feed) for feed in (partly, wholly)] == [True, False]


@zeroes_hidden_rows
def test_a_hidden_row_that_the_source_zeroes_is_zero_in_the_other_branch():
    weights = "n = Softmax(s) bad = IsNaN(n) w = Where(bad, zero, n)"
    model = attention(**ADDED, weights=weights)
    feed = make_feed(model, B=2, S=3, T=4)
    feed["m"][1, 0, 2] = -np.inf
    assert not takes_fused_branch(guarded(model, [feed], most_scores=4), feed)


def test_a_mask_of_two_numbers_is_raised_and_needs_no_look_at_its_rows():
    model = attention(**FLAGGED)
    feed = make_feed(model, B=2, S=3, T=4)
    feed["m"][0] = False
    result = guarded(model, [feed])
    assert takes_fused_branch(result, feed)
    lowest = min(onnx.numpy_helper.to_array(t).min() for t in result.model.graph.initializer)
    assert -1e30 < lowest < -1e28


def test_fixed_sizes_need_no_guard_and_large_ones_get_no_attention():
    model = attention(inputs=FIXED)
    assert rewritten(model, target=CUDA, enable=["guard-attention"]).ops == ["Attention"]
    options = {"guard-attention": {"most_scores": 2 * 4 * 5 * 5 - 1}}
    assert "Attention" not in rewritten(model, target=CUDA, enable=["guard-attention"], options=options).ops


def test_without_the_guard_nothing_is_fused_that_would_need_it():
    model = attention(heads=SELF_HEADS, inputs="float[B,S,8] x")
    assert "Attention" in rewritten(model, target=CUDA, enable=["guard-attention"]).ops
    assert "Attention" not in rewritten(model, target=CUDA).ops
    bans = frozenset({("guard-attention", 5)})
    assert "Attention" not in rewritten(model, target=CUDA, enable=["guard-attention"], bans=bans).ops


def test_the_source_s_own_attention_is_left_alone():
    model = parse("(float[B,2,S,4] x) => (float[B,2,S,4] y) { y = Attention(x, x, x) }", opset=23)
    assert rewritten(model, target=CUDA, enable=["guard-attention"]).ops == ["Attention"]


@pytest.mark.parametrize(
    ("inputs", "heads"), [("float[B,S,8] p", rotary.HEADS), ("float[B,2,S,4] x", "")], ids=["packed", "apart"]
)
def test_a_rotation_is_guarded_too(inputs, heads):
    body = heads + rotary.DOUBLED + rotary.HALVES + rotary.TURNED + rotary.SUM
    model = parse(
        f"({inputs}, float[1,S,2] angles) => (float[?,2,?,4] y) {{ {body} }}", rotary.WEIGHTS, opset=23
    )
    sizes = [(2, 3), (0, 3), (2, 0), (65_536, 1)]
    feeds = [
        make_feed(model, B=batch, S=length) | {"angles": normal(1, length, 2)} for batch, length in sizes
    ]
    result = guarded(model, feeds)
    assert [node.op_type for node in all_nodes(result.model.graph)].count("RotaryEmbedding") == 1
    assert [takes_fused_branch(result, feed) for feed in feeds] == [True, False, False, False]
