import numpy as np
import onnx
import pytest

from onnxfold.errors import GateError
from tests.support import assert_same, check, make_feed, normal, parse, rewritten, run, session

WEIGHTS = {
    "a1": np.array([1]), "last": np.array([-1]), "two": np.array([2]), "g": normal(4), "g2": normal(2),
    "up": np.float32([1, 1, 2, 3]), "mixed": np.float32([1, 1, 0.6, 1.5]),
    "positive": np.abs(normal(4, 4, 4)), "rows": np.array([[[[1, 0, 2, 3]]]]), "w": normal(4, 4),
}  # fmt: skip


def to(opset):
    return {"only": ["convert-opset"], "options": {"convert-opset": {"opset": opset}}}


def model_of(body, opset, shape="N,4,4,4", result="?,?,?,?", **details):
    return parse(f"(float[{shape}] x) => (float[{result}] y) {{ {body} }}", WEIGHTS, opset=opset, **details)


@pytest.mark.parametrize("target", [11, 13, 18, 23])
@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Softmax(x)", 9),
        ("y = LogSoftmax<axis=2>(x)", 12),
        ("y = Softmax<axis=1>(x)", 13),
        ('y = Upsample<scales=[1.0,1.0,2.0,2.5], mode="linear">(x)', 7),
        ("y = Upsample(x, up)", 9),
        ("y = Resize(x, mixed)", 10),
        ('y = Resize<mode="linear">(x, mixed)', 10),
        ("y = Clip<min=-0.5>(x)", 9),
        ("y = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)", 10),
        ("y = Slice<starts=[1], ends=[3], axes=[2]>(x)", 9),
        ("z, y = Split<axis=1>(x)", 9),
        ("z, y = Split<axis=1, split=[1,3]>(x)", 9),
        ("u = Unsqueeze<axes=[1]>(x) r = ReduceL2<axes=[3]>(u) y = Squeeze<axes=[1]>(r)", 9),
        ("y, i = TopK<k=2>(x)", 9),
        ("y, m = Dropout<ratio=0.3>(x)", 9),
        ("s = Slice<starts=[0,0,0], ends=[1,1,1]>(x) y = Scatter<axis=3>(x, rows, s)", 9),
        ("y = BatchNormalization<spatial=0>(x, positive, positive, positive, positive)", 7),
        ("y = LayerNormalization<axis=3, epsilon=0.1>(x, g, g)", 17),
        ("y = RMSNormalization(x, g)", 23),
        ("y = GroupNormalization<num_groups=2>(x, g, g)", 21),
        ('h = HardSwish(x) m = Mish(h) y = Gelu<approximate="tanh">(m)', 20),
        ("y = Trilu<upper=0>(x, last)", 14),
        ("y = Attention<is_causal=1>(x, x, x)", 23),
    ],
)
def test_meaning_is_kept(body, opset, target):
    result = check(model_of(body, opset), **to(target))
    assert result.model.opset_import[0].version == target


def test_roi_align_keeps_its_old_offset():
    model = parse(
        """(float[1,2,8,8] x) => (float[1,2,2,2] y) <float[1,4] box = {1,1,5,6}, int64[1] at = {0}> {
        y = RoiAlign<output_height=2, output_width=2>(x, box, at) }""",
        opset=11,
    )
    assert check(model, **to(18)).ops == ["RoiAlign"]


def test_negative_axes_and_a_missing_bias_are_spelt_out_for_old_opsets():
    model = model_of("f = Gemm(x, w) c = Concat<axis=-1>(f, x) y = ReduceMax(c, last)", 18, "N,4", "N,1")
    nodes = check(model, **to(7)).model.graph.node
    assert (len(nodes[0].input), nodes[1].attribute[0].i) == (3, 1)


def test_bodies_functions_and_unknown_operators():
    model = parse(
        """(float[N,4,2] x, bool c) => (float[N,4,2] y) {
        q = com.microsoft.QuickGelu(x)
        y = If(c) <
          then_branch = a () => (float[N,4,2] p) { p = Softmax<axis=1>(x) },
          else_branch = b () => (float[N,4,2] p) { p = local.Bounded(q) }> }
        <domain: "local", opset_import: ["": 10]>
        Bounded (v) => (r) { r = Clip<max=0.5>(v) }""",
        opset=10,
        domains=["local", "com.microsoft"],
    )
    result = check(model, **to(21))
    assert {"QuickGelu", "Clip", "Softmax"} <= set(result.ops)
    assert not result.model.functions


@pytest.mark.parametrize(
    ("ir", "target", "wanted"), [(4, 13, 7), (10, 13, 7), (4, 23, 11), (8, 7, 4), (10, 9, 4)]
)
def test_the_ir_version_is_that_of_the_opset(ir, target, wanted):
    assert check(model_of("y = Relu(x)", 9, ir=ir), **to(target)).model.ir_version == wanted


def test_a_kept_node_is_converted_too():
    result = check(model_of("y = Clip<min=0.0>(x)", 9), keep_ops="Clip", **to(13))
    assert len(result.model.graph.node[0].input) == 2


@pytest.mark.parametrize("passes", [to(13), {"enable": ["convert-opset"], "options": to(13)["options"]}])
@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("t = Transpose(x) s = Shape(t) y = Reshape<allowzero=1>(x, s)", 14),
        ("t = Transpose(x) s = Shape(t) f = Flatten(x) y = Reshape<allowzero=1>(f, s)", 14),
        ("y = Softmax(x)", 11),
    ],
)
def test_a_size_of_zero_keeps_its_meaning_without_allowzero(body, opset, passes):
    model = model_of(body, opset, "A,B,C,D")
    shapes = [(2, 3, 4, 5), (0, 3, 4, 5), (2, 3, 0, 5), (0, 3, 4, 0), (1, 1, 1, 1)]
    check(model, feeds=[{"x": normal(*shape)} for shape in shapes], **passes)


def test_a_minus_one_beside_a_size_of_zero_is_spelt_out():
    body = "n = Shape<end=1>(x) s = Concat<axis=0>(n, last, two) y = Reshape<allowzero=1>(x, s)"
    model = model_of(body, 15, "N,4,4,4", "?,?,?")
    feeds = [make_feed(model, N=3)]
    result = check(model, feeds=feeds, **to(13))
    assert run(result.model, make_feed(model, N=0))[0].shape == (0, 32, 2)


@pytest.mark.parametrize(
    ("body", "shape"), [("s = Shape(x)", "N,4,H,W"), ("t = Transpose(x) s = Shape(t)", "2,3,4,5")]
)
def test_allowzero_is_dropped_where_it_changes_nothing(body, shape):
    assert "Expand" not in check(model_of(f"{body} y = Reshape<allowzero=1>(x, s)", 14, shape), **to(13)).ops


@pytest.mark.parametrize("target", [10, 11])
def test_a_float64_clip_still_loads(target):
    model = parse("(double[N] x) => (double[N] y) <double top = {0.1}> { y = Clip(x, , top) }")
    assert check(model, **to(target)).ops == ["Min"]


@pytest.mark.parametrize("target", [11, 23])
def test_a_loop_needs_no_carried_value(target):
    model = parse(
        """(float[2] x) => (float[3,2] y) <int64 n = {3}, bool go = {1}> { y = Loop(n, go) <body =
        b (int64 i, bool c) => (bool d, float[2] row) { d = Identity(c) row = Neg(x) }> }"""
    )
    assert "Loop" in check(model, **to(target)).ops


def test_batchnorm_keeps_a_variance_that_its_input_type_cannot_hold():
    weights = {"one": np.float32([1, 1]), "variance": np.float32([1e6, 1])}
    body = "y = BatchNormalization(x, one, one, one, variance)"
    model = parse(f"(float16[1,2] x) => (float16[1,2] y) {{ {body} }}", weights, opset=15)
    (y,) = run(rewritten(model, **to(13)).model, {"x": np.float16([[2001, 3]])})
    np.testing.assert_allclose(y, [[3, 3]], rtol=1e-3)


@pytest.mark.parametrize(
    ("attributes", "opset", "target", "shape", "words"),
    [
        ("kernel_shape=[2,2], strides=[2,2], count_include_pad=1", 18, 23, "N,4,1,4", "exceeds its input"),
        ("kernel_shape=[1,1], strides=[2,2], ceil_mode=1", 22, 18, "N,4,H,W", "lies in the padding"),
        ("kernel_shape=[1,1], strides=[2,2], ceil_mode=1", 22, 18, "N,4,4,4", "lies in the padding"),
    ],
)
def test_a_pool_whose_last_window_may_change_is_refused(attributes, opset, target, shape, words):
    body = f"y = AveragePool<{attributes}>(x)"
    with pytest.raises(GateError, match=words):
        rewritten(model_of(body, opset, shape), **to(target))
    check(model_of(body, opset, "N,4,5,5"), **to(target))


@pytest.mark.parametrize(
    ("body", "target", "words"),
    [
        ("[mine] y = Round(x)", 10, "the Round node 'mine' to opset 10: that opset has no Round"),
        ("y = Gelu(x)", 7, "through Sum"),
        ('y = Resize<mode="cubic">(x, "", up)', 10, "no cubic sampling"),
        ("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)", 9, "no attribute 'dilations'"),
        ("n = ArgMax(x) s = Reshape(n, last) y = ReduceSum(x, s)", 11, "'axes' is not constant"),
        ("c = Cast<to=13>(x) a = Max(c, c) y = Cast<to=1>(a)", 10, "no uint64 input"),
        ("c = Cast<to=3>(x) a = DepthToSpace<blocksize=2>(c) y = Cast<to=1>(a)", 10, "no kernel"),
        ("c = Cast<to=3>(x) a = Add(c, c) y = Cast<to=1>(a)", 13, "no int8 input"),
    ],
)
def test_what_cannot_be_converted_is_named(body, target, words):
    with pytest.raises(GateError, match=words):
        rewritten(model_of(body, 20), **to(target))


def test_group_parameters_of_opset_18_are_spread_over_channels():
    model = model_of("y = GroupNormalization<num_groups=2>(x, g2, g2)", 18)
    feed = make_feed(model)
    groups = feed["x"].reshape(len(feed["x"]), 2, -1)
    standard = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)
    wanted = ((standard + 1) * WEIGHTS["g2"][:, None]).reshape(feed["x"].shape)
    for target in (13, 21):
        converted = rewritten(model, **to(target)).model
        onnx.checker.check_model(converted)
        np.testing.assert_allclose(run(converted, feed)[0], wanted, atol=1e-4)


@pytest.mark.parametrize(("force", "reached"), [(False, 21), (True, 23)])
def test_conversion_stops_below_a_version_that_onnxruntime_lacks(force, reached):
    model = model_of("y = RandomNormalLike<seed=1.0>(x)", 15)
    options = {"convert-opset": {"opset": 23, "force": force}}
    result = rewritten(model, only=["convert-opset"], options=options)
    assert result.model.opset_import[0].version == reached
    assert any("RandomNormalLike" in warning for warning in result.log.warnings) != force
    if not force:
        assert run(result.model, make_feed(model))[0].shape == (2, 4, 4, 4)


@pytest.mark.parametrize(
    ("signature", "body", "wanted"),
    [
        ("(int4[2] x) => (int4[2] y)", "y = vendor.Copy(x)", 10),
        ("(optional(float[2]) x) => (float[2] y)", "y = vendor.Copy(x)", 8),
        ("(float[2] x) => (seq(float8e5m2[2]) y)", "y = vendor.Copy(x)", 9),
        ("(float[2] x) => (float[2] y)", "y = ai.onnx.ml.Binarizer(x)", 9),
        ("(float[2] x) => (float[2] y)", "y = vendor.Copy(x)", 7),
    ],
)
def test_the_ir_version_keeps_what_the_model_uses(signature, body, wanted):
    model = parse(f"{signature} {{ {body} }}", domains=["vendor"])
    model.opset_import.add(domain="ai.onnx.ml", version=4)
    assert rewritten(model, **to(13)).model.ir_version == wanted


@pytest.mark.parametrize("target", [10, 13, 23])
@pytest.mark.parametrize(
    "body",
    [
        "e = ImageScaler<scale=0.25, bias=[1.0,-2.0,0.5,3.0]>(x)",
        "e = Affine<alpha=2.0, beta=-1.0>(x)",
        "e = Affine(x)",
        "e = Scale<scale=3.0>(x)",
        "e = ScaledTanh<alpha=2.0, beta=0.5>(x)",
        "e = ParametricSoftplus<alpha=2.0, beta=0.5>(x)",
        "e = ThresholdedRelu<alpha=0.5>(x)",
        "e = Crop<border=[1,0,2,0]>(x)",
        "e = Crop<border=[0,1,0,0], scale=[2,3]>(x)",
        "e = DynamicSlice(x, a1, last, two)",
        "e = MeanVarianceNormalization(x)",
        "e = MeanVarianceNormalization<across_channels=1>(x)",
        "e = MeanVarianceNormalization<normalize_variance=0>(x)",
    ],
)
def test_experimental_operators_are_spelt_out(body, target):
    check(model_of(f"{body} c = Clip<min=-0.5>(e) y = Softmax(c)", 8), **to(target))


def test_an_experimental_operator_without_a_successor_is_refused():
    with pytest.raises(GateError, match="has no GivenTensorFill"):
        rewritten(model_of("y = GivenTensorFill(x)", 8), **to(13))


@pytest.mark.parametrize("target", [18, 19, 20])
def test_a_float16_softplus_stays_finite(target):
    model, feed = parse("(float16[2] x) => (float16[2] y) { y = Softplus(x) }", opset=17), np.float16([1, 99])
    result = rewritten(model, enable=["convert-opset"], options=to(target)["options"])
    assert_same(run(model, {"x": feed}), run(result.model, {"x": feed}))


@pytest.mark.parametrize("selection", [to(9), to(18), {"enable": ["lower-functions"]}])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turned", [4, 6])
def test_a_packed_rotation_takes_empty_inputs(turned, interleaved, selection):
    attributes = f"num_heads=2, interleaved={interleaved}, rotary_embedding_dim={turned}"
    model = parse(
        f"""(float[N,S,12] x, int64[N,S] p) => (float[N,S,12] y) {{
        y = RotaryEmbedding<{attributes}>(x, cos, sin, p) }}""",
        {"cos": normal(9, turned // 2), "sin": normal(9, turned // 2, seed=1)},
        opset=23,
    )
    rows = [(2, 3), (0, 3), (2, 0)]
    feeds = [{"x": normal(n, s, 12), "p": np.arange(n * s).reshape(n, s)} for n, s in rows]
    assert "RotaryEmbedding" not in check(model, feeds=feeds, **selection).ops


def test_uneven_pieces_of_a_dynamic_axis():
    model = model_of("a, b, y = Split<axis=0, num_outputs=3>(x)", 18)
    check(model, feeds=[make_feed(model, N=size) for size in (3, 7, 8)], **to(13))


def test_computed_pads_for_some_axes():
    model = model_of("s = Shape<end=2>(x) y = Pad(x, s, , last)", 18)
    check(model, **to(13))


@pytest.mark.parametrize("target", [13, 21])
def test_group_normalization_with_the_wrong_kind_of_scale_still_loads_and_fails(target):
    model = model_of("y = GroupNormalization<num_groups=2>(x, g, g)", 18)
    loaded = session(rewritten(model, **to(target)).model)
    with pytest.raises(Exception, match="Mul"):
        loaded.run(None, make_feed(model))


@pytest.mark.parametrize("target", [9, 10, 13, 18])
def test_a_float16_variance_normalization_still_loads(target):
    text = "(float16[4,2,3] x) => (float16[4,2,3] y) { y = MeanVarianceNormalization<axes=[0,2]>(x) }"
    result = check(parse(text, opset=19), **to(target))
    assert result.ops == ["Cast", "MeanVarianceNormalization", "Cast"]


def test_bfloat16_is_spelt_out_in_float32():
    body = "a = Cast<to=16>(x) s = Cast<to=16>(k) n = LayerNormalization(a, s) y = Cast<to=1>(n)"
    model = parse(f"(float[2,8] x, float[8] k) => (float[2,8] y) {{ {body} }}", opset=19)
    feed = make_feed(model)
    centred = feed["x"] - feed["x"].mean(1, keepdims=True)
    want = centred / centred.std(1, keepdims=True) * feed["k"]
    assert_same([want], run(rewritten(model, **to(13)).model, feed), rtol=2e-2)


@pytest.mark.parametrize(("given", "scaled"), [("float16", "float"), ("float", "float16")])
def test_an_early_layer_normalization_may_mix_types(given, scaled):
    text = f"({given}[2,8] x, {scaled}[8] k) => ({scaled}[2,8] y) {{ y = LayerNormalization<axis=-1>(x, k) }}"
    model = parse(text, opset=12)
    feed = make_feed(model)
    assert_same(run(model, feed), run(rewritten(model, **to(17)).model, feed))


def test_a_loss_with_too_few_weights_is_refused():
    text = "(float[4,4] x, int64[4] t, float[2] w) => (float y) { y = SoftmaxCrossEntropyLoss(x, t, w) }"
    with pytest.raises(GateError, match="one weight for each class"):
        rewritten(parse(text, opset=19), **to(23))


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize(
    ("kind", "call"),
    [
        *[("double", f"{op}(x)") for op in ("Elu", "HardSwish", "LeakyRelu", "Mish", "Softsign")],
        ("double", "PRelu(x, x)"),
        ("int32", "PRelu(x, x)"),
        ("int64", "Relu(x)"),
    ],
)
def test_an_activation_that_runs_only_as_its_body_is_spelt_out(kind, call, opset):
    check(parse(f"({kind}[2,3] x) => ({kind}[2,3] y) {{ y = {call} }}", opset=18), opset=opset)


@pytest.mark.parametrize(("kind", "opset"), [("float", 21), ("double", 16)])
def test_an_activation_that_still_runs_stays(kind, opset):
    model = parse(f"({kind}[2,3] x) => ({kind}[2,3] y) {{ y = LeakyRelu(x) }}", opset=18)
    assert check(model, opset=opset).ops == ["LeakyRelu"]
