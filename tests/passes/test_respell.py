"""Each respelling fires under its quirk alone, gives equal outputs, and is not undone by the other passes."""

import numpy as np
import pytest

from onnxfold.infer import Inference
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.pipeline.selection import make_plan
from onnxfold.settings.layers import options_from
from onnxfold.target.fragile import forms_of
from onnxfold.target.parsing import parse_target
from tests.passes.layout.helpers import model_of
from tests.support import check, make_feed, parse, rewritten

GRU = "(float[T,N,4] x) => (float[?,?,?] y) { a, y = GRU<hidden_size=3%s>(x, W[1,9,4], W[1,9,3]) }"
GELU = "<float one = {1}> { e = Erf(x) g = Add(one, e) y = Mul(x, g) }"

# The quirk, the types of x and y, the body, and what it becomes.
CASES = [
    ("average-of-padding", "N,2,5>N,2,5",
     "y = AveragePool<kernel_shape=[3], pads=[2,0], count_include_pad=1>(x)", "Pad AveragePool"),
    ("backward-slice", "N,5,6>N,?,?", "y = Slice(x, {-1,1}, {-9,5}, {1,2}, {-2,1})", "Gather Slice"),
    ("backward-slice", "N,5>N,5", "y = Slice(x, {-1}, {-99}, {0}, {-1})", "Slice"),
    ("compound-reduction", "N,5>N,1", "y = ReduceL2(x, {1})", "Mul ReduceSum Sqrt"),
    ("compound-reduction", "N,5>N", "y = ReduceL1<keepdims=0>(x, {-1})", "Abs ReduceSum"),
    ("compound-reduction", "N,5>N,1", "y = ReduceLogSumExp(x, {1})", "ReduceLogSumExp"),
    ("conv-1d-uneven-pads", "N,2,5>N,3,5", "y = Conv<pads=[2,0]>(x, W[3,2,3])", "Pad Conv"),
    ("conv-1d-uneven-pads", "N,2,5>N,3,5", "y = Conv<pads=[1,1]>(x, W[3,2,3])", "Conv"),
    ("extreme-of-axes", "N,3,4,5>N,4", "y = ReduceMin<keepdims=0>(x, {1,-1})", "ReduceMin ReduceMin"),
    ("extreme-of-axes", "N,3,4>N,1,1", "y = ReduceMax(x, {1,2})", "ReduceMax ReduceMax"),
    ("gemm-matrix-bias", "N,4>N,3", "y = Gemm<beta=2.0>(x, W[4,3], W[1,3])", "Gemm"),
    ("gemm-matrix-bias", "N,4>N,4", "y = Gemm(x, W[4,4], x)", "Gemm Add"),
    ("instance-norm-3d", "N,2,5>N,2,5",
     "y = InstanceNormalization(x, W[2], W[2])", "Unsqueeze InstanceNormalization Squeeze"),
    ("mish", "N,5>N,5", "y = Mish(x)", "Softplus Tanh Mul"),
    ("pad-defaults", "N,5>N,7", "y = Pad(x, {0,1,0,1})", "Pad"),
    ("reflect-pad-rank", "N,5>N,8", 'y = Pad<mode="reflect">(x, {0,1,0,2})', "Unsqueeze Pad Squeeze"),
    ("reflect-pad-rank", "4,5>6,6", 'y = Pad<mode="reflect">(x, {2,1,0,0})', "Unsqueeze Pad Squeeze"),
    ("softsign", "N,5>N,5", "y = Softsign(x)", "Abs Add Div"),
    ("space-to-depth", "N,3,8,12>N,2,?,?",
     "s = SpaceToDepth<blocksize=2>(x) y = Conv<pads=[1,0,2,1], strides=[2,1]>(s, W[2,12,3,2])", "Conv"),
    ("space-to-depth", "N,3,8,12>N,2,?,?",
     "s = SpaceToDepth<blocksize=2>(x) y = Conv<dilations=[2,2]>(s, W[2,12,2,2])", "SpaceToDepth Conv"),
    ("unsqueeze-axes", "N,5>N,5,1,1", "y = Unsqueeze(x, {2,3})", "Reshape"),
    ("unsqueeze-axes", "N,T>1,N,1,T", "y = Unsqueeze(x, {-2,0})", "Unsqueeze Unsqueeze"),
    ("vector-arithmetic", "5>5", "y = Sub(W[5], x)", "Unsqueeze Sub Squeeze"),
]  # fmt: skip


def having(quirk):
    return parse_target({"version": 2, "portable": False, "quirks": {quirk: True}}, "device")


def forms_in(proto):
    model = model_from_proto(proto)
    Inference(model).infer_all()
    return {form for node in model.graph.all_nodes() for form in forms_of(node)}


def respelt(quirk, model, **options):
    assert "respell" not in {entry.pass_name for entry in rewritten(model, enable=["respell"]).log.rewrites}
    return check(model, enable=["respell"], target=having(quirk), **options)


@pytest.mark.parametrize(("quirk", "shapes", "body", "expected"), CASES)
def test_respellings(quirk, shapes, body, expected):
    x, y = shapes.split(">")
    result = respelt(quirk, model_of(f"(float[{x}] x) => (float[{y}] y) {{ {body} }}"))
    assert " ".join(result.ops) == expected
    if quirk in ("gemm-matrix-bias", "pad-defaults"):
        assert quirk not in forms_in(result.model)


@pytest.mark.parametrize("body", [GELU, "{ y = Gelu(x) }"])
def test_an_exact_gelu_is_hidden(body):
    result = respelt("gelu-approximated", parse(f"(float[N,5] x) => (float[N,5] y) {body}", opset=20))
    assert "Sub" in result.ops
    assert not {"Add", "Gelu"} & set(result.ops)


@pytest.mark.parametrize(("high", "expected"), [(9, "Cast Clip Cast"), (2**24 + 1, "Clip")])
def test_integers_are_clipped_as_floats_only_where_that_is_exact(high, expected):
    model = model_of(f"(int64[4] x) => (int64[4] y) {{ y = Clip(x, #-1, #{high}) }}")
    feeds = [{"x": np.array([-(2**62), 3, 2**24 + 1, 2**62])}]
    assert " ".join(respelt("integer-clip", model, feeds=feeds).ops) == expected


def test_a_shape_of_some_axes_is_sliced():
    model = model_of("(float[N,T,M] x) => (int64[2] y) { y = Shape<start=-2>(x) }")
    assert "shape-of-some-axes" not in forms_in(respelt("shape-of-some-axes", model).model)


@pytest.mark.parametrize(
    ("steps", "attributes", "fires"),
    [("5", "", True), ("T", "", False), ("5", ', direction="reverse"', False)],
)
def test_the_last_state_is_sliced_from_a_forward_gru_with_steps(steps, attributes, fires):
    model = model_of((GRU % attributes).replace("T,N", f"{steps},N"))
    result = respelt("gru-last-state", model, feeds=[make_feed(model)])
    assert ("gru-last-state" not in forms_in(result.model)) == fires


@pytest.mark.parametrize(("target", "expected"), [(None, False), ("no-rnn", False), ("ncnn", True)])
def test_only_a_target_with_such_a_quirk_selects_the_pass(target, expected):
    plan = make_plan(options_from({"target": target} if target else {}))
    assert ("respell" in [selected.definition.name for selected in plan.passes]) == expected
