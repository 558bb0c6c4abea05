"""Each form of `--quantize`, written from a given recipe."""

from collections import Counter

import numpy as np
import onnx
import pytest

from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.to_proto import model_to_proto
from onnxfold.passes.precision.quantize import integers
from onnxfold.passes.precision.quantize.form import Recipe
from onnxfold.passes.precision.quantize.layers import DISCRETE, find_layers
from onnxfold.passes.precision.quantize.writing import FORMS, bytes_in_form, quantized, switch_name
from onnxfold.pipeline.quantization.balance import balance
from onnxfold.rewrite import Builder, Context, Plan, normal_form
from onnxfold.target import DEFAULT_TARGET, load_target
from tests.support import make_feed, normal, operators, parse, plain_session, run

HALF, STORED, PRODUCT, STATIC = FORMS
BOUNDS = {HALF: 6e-4, STORED: 0.012, PRODUCT: 0.02, STATIC: 0.04}


def written(model, recipe, target=DEFAULT_TARGET):
    source = onnx.ModelProto.FromString(model.SerializeToString())
    result = model_to_proto(quantized(model_from_proto(source), Plan([], target), recipe))
    onnx.checker.check_model(result, full_check=True)
    return result


def error(want, got):
    assert want.shape == got.shape
    return np.linalg.norm(want - got) / np.linalg.norm(want)


def assert_close(model, form, feed=None, ranges=None):
    result = written(model, Recipe({"w": form}, ranges or {}))
    feed = feed or make_feed(model)
    for outputs in (run(result, feed), plain_session(result).run(None, feed)):
        for want, got in zip(run(model, feed), outputs, strict=True):
            assert 0 < error(want, got) < BOUNDS[form]
    return result


def context_of(model, **plan):
    context = Context(model_from_proto(model), Plan([], **plan))
    normal_form.enter(context)
    context.reset_facts()
    return context


def dense(inner=64, outer=160, **details):
    text = f"(float[B,T,{inner}] x) => (float[B,T,{outer}] y) {{ y = MatMul(x, w) }}"
    return parse(text, {"w": normal(inner, outer)}, **details)


def conv(shape, attributes="", opset=18):
    dims = ",".join("HWD"[: len(shape) - 2])
    results = ",".join("PQR"[: len(shape) - 2])
    text = f"""(float[B,{shape[1]},{dims}] x) => (float[B,{shape[0]},{results}] y) {{
        y = Conv{attributes}(x, w, b) }}"""
    return parse(text, {"w": normal(*shape), "b": normal(shape[0])}, opset=opset)


@pytest.mark.parametrize("form", [HALF, STORED, PRODUCT])
@pytest.mark.parametrize(
    ("inner", "outer", "opset"), [(64, 160, 10), (48, 24, 13), (43, 200, 18), (96, 96, 21)]
)
def test_matmul(form, inner, outer, opset):
    model = dense(inner, outer, opset=opset)
    result = assert_close(model, form)
    assert ("MatMulInteger" in operators(result)) == (form == PRODUCT)
    assert "DequantizeLinear" not in operators(result)
    assert (
        max(tensor.ByteSize() for tensor in result.graph.initializer)
        < (2.1 if form == HALF else 1.2) * inner * outer
    )


@pytest.mark.parametrize("form", [STORED, PRODUCT])
@pytest.mark.parametrize("attributes", ["transB=1", "transA=1", "alpha=-0.5, beta=3.0", "beta=0.0"])
def test_gemm(form, attributes):
    x = "64,B" if "transA" in attributes else "B,64"
    weights = {"w": normal(160, 64) if "transB" in attributes else normal(64, 160), "c": 9 * normal(160)}
    assert_close(
        parse(f"(float[{x}] x) => (float[B,160] y) {{ y = Gemm<{attributes}>(x, w, c) }}", weights), form
    )


@pytest.mark.parametrize("form", [STORED, PRODUCT])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((96, 32, 3), "<pads=[1,1]>"),
        ((16, 11, 5), "<strides=[3], dilations=[2], pads=[3,0]>"),
        ((16, 40, 1), "<strides=[2]>"),
        ((16, 32, 5, 1), ""),
        ((16, 64, 1, 1), ""),
        ((16, 8, 3, 2), "<strides=[2,1], pads=[1,0,2,1], dilations=[1,3]>"),
    ],
)
def test_conv(form, shape, attributes):
    model = conv(shape, attributes)
    assert_close(model, form, make_feed(model, H=17, W=10))


@pytest.mark.parametrize(("opset", "operator"), [(10, "QLinearConv"), (13, "Conv"), (21, "Conv")])
def test_static_conv(opset, operator):
    model = conv((16, 8, 3, 3), "<pads=[1,1,1,1]>", opset)
    feed = make_feed(model, H=9, W=8)
    (y,) = run(model, feed)
    ranges = {"x": (feed["x"].min(), feed["x"].max()), "y": (y.min(), y.max())}
    result = assert_close(model, STATIC, feed, ranges)
    assert operator in operators(result)
    assert plain_session(result).run(None, {"x": feed["x"][:0]})[0].shape == (0, 16, 9, 8)


def test_a_static_channel_of_tiny_weights_keeps_its_bias():
    model = conv((16, 8, 3, 3))
    weights = normal(16, 8, 3, 3) * np.float32([1e-12, 0, *[0.01] * 14])[:, None, None, None]
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
    assert_close(model, STATIC, make_feed(model, H=9, W=8), {"x": (-12, 12), "y": (-3, 3)})


@pytest.mark.parametrize("form", [HALF, STORED, PRODUCT])
@pytest.mark.parametrize("head", ["t = Transpose(w) y = MatMul(e, t)", "y = Gemm<transB=1>(e, w)"])
def test_a_tied_table_is_stored_once(form, head):
    text = f"(int64[T] ids) => (float[T,64] e, float[T,4096] y) {{ e = Gather(w, ids) {head} }}"
    model = parse(text, {"w": normal(4096, 64)})
    result = assert_close(model, form, {"ids": np.array([0, 17, -1, 4095])})
    assert result.ByteSize() < model.ByteSize() / (1.9 if form == HALF else 3.3)
    lookup = next(node for node in result.graph.node if node.op_type == "Gather")
    assert lookup.input[0] in {tensor.name for tensor in result.graph.initializer}
    assert run(result, {"ids": np.zeros(0, np.int64)})[0].shape == (0, 64)


def test_weights_that_are_stored_in_16_bits_can_shrink_further():
    text = "(float[B,64] x) => (float[B,160] y) { w = Cast<to=1>(h) y = MatMul(x, w) }"
    model = parse(text, {"h": normal(64, 160, dtype=np.float16)})
    assert assert_close(model, STORED).ByteSize() < 0.65 * model.ByteSize()


@pytest.mark.parametrize("form", [STORED, PRODUCT])
def test_readers_in_both_branches_share_the_weight(form):
    branch = "{0}_branch = {0} () => (float[B,160] {0}_y) {{ {0}_y = MatMul({1}, w) }}"
    bodies = f"{branch.format('then', 'x')}, {branch.format('else', 'n')}"
    text = f"(float[B,64] x, bool c) => (float[B,160] y) {{ n = Neg(x) y = If<{bodies}>(c) }}"
    model = parse(text, {"w": normal(64, 160)})
    for variant in (0, 1):
        assert assert_close(model, form, make_feed(model, variant)).ByteSize() < 0.45 * model.ByteSize()


@pytest.mark.parametrize("run_it", [run, lambda model, feed: plain_session(model).run(None, feed)])
def test_a_product_takes_zeros_infinities_and_empty_batches(run_it):
    model = dense()
    result = written(model, Recipe({"w": PRODUCT}))
    x = normal(1, 6, 64)
    x[0, 0], x[0, 1, 5], x[0, 2, 9] = 0, np.inf, -np.inf
    x[0, 3] *= 1e35
    x[0, 4] *= 1e-20
    (want,), (got,) = run(model, {"x": x}), run_it(result, {"x": x})
    assert not np.isnan(got).any()
    assert not got[0, 0].any()
    is_clear = np.abs(normal(64, 160)[[5, 9]]) > 0.1
    assert (np.sign(got[0, 1:3]) == np.sign(want[0, 1:3]))[is_clear].all()
    assert np.abs(got[0, 1:3])[is_clear].min() > 1e30
    for row in (3, 4, 5):
        assert error(want[0, row].astype(float), got[0, row]) < BOUNDS[PRODUCT]
    for shape in ((0, 3, 64), (2, 0, 64)):
        assert run_it(result, {"x": np.zeros(shape, np.float32)})[0].shape == (*shape[:2], 160)


def test_the_rotation_spreads_outliers_and_makes_none_of_a_mean():
    assert np.array_equal(integers.hadamard(32) @ integers.hadamard(32).T, 32 * np.eye(32))
    assert np.abs(np.ones(32) @ integers.hadamard(32)).max() <= 8
    model, x = dense(), normal(2, 5, 64)
    x[..., 7] *= 60
    weights = normal(64, 160)
    weights[7] /= 60
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
    peaks = np.abs(x).max(-1, keepdims=True) / 127
    plain = (np.rint(x / peaks) * peaks) @ weights
    (got,) = run(written(model, Recipe({"w": PRODUCT})), {"x": x})
    assert error(x @ weights, got) < 0.8 * error(x @ weights, plain)


def integer_weights(result):
    tensors = map(onnx.numpy_helper.to_array, result.graph.initializer)
    return max((array for array in tensors if array.dtype == np.int8), key=np.size).astype(int)


def test_no_pair_of_products_can_saturate_unless_the_target_allows_it(tmp_path):
    """vpmaddubsw adds two neighbouring products of a uint8 and an int8 in an int16."""
    product = integer_weights(written(dense(), Recipe({"w": PRODUCT})))
    ranges = dict.fromkeys("xy", (-9.0, 9.0))
    static = integer_weights(written(conv((16, 8, 3, 3)), Recipe({"w": STATIC}, ranges)))
    for rows in (product.T, static.transpose(0, 2, 3, 1).reshape(16, -1)):
        assert 100 < np.abs(rows[:, 1:] + rows[:, :-1]).max() <= 32767 // 255
    (tmp_path / "vnni.toml").write_text("version = 2\n[quirks]\nint8-saturation = false\n")
    full = integer_weights(written(dense(), Recipe({"w": PRODUCT}), load_target(str(tmp_path / "vnni.toml"))))
    assert (np.abs(full).max(0) == 127).all()


@pytest.mark.parametrize("lead", [(), (3,), (2, 3)])
def test_no_pair_saturates_in_a_stack_of_matrices(lead):
    weights = np.zeros((*lead, 32, 16), np.float32)
    weights[(0,) * len(lead)][:2, 0] = 1
    model = parse("(float[2,3,4,32] x) => (float[2,3,4,16] y) { y = MatMul(x, w) }", {"w": weights}, opset=13)
    stored = integer_weights(written(model, Recipe(ranges=dict.fromkeys("xy", (-9, 9)), throughout=True)))
    assert 100 < stored.sum() <= 32767 // 255


def test_this_processor_multiplies_the_largest_activations_exactly():
    weights = integer_weights(written(dense(), Recipe({"w": PRODUCT})))
    model = parse(
        "(uint8[B,64] x) => (int32[B,160] y) { y = MatMulInteger(x, w) }", {"w": weights.astype(np.int8)}
    )
    for x in (np.full((1, 64), 255), 255 * (weights.T > 0)):
        assert np.array_equal(run(model, {"x": x.astype(np.uint8)})[0], x @ weights)


def test_a_probe_switches_between_the_forms():
    text = "(float[T,B,32] x) => (float[T,1,B,16] y) { h = MatMul(x, w) y = LSTM<hidden_size=16>(h, a, r) }"
    model = parse(text, {"w": normal(32, 32) / 6, "a": normal(1, 64, 32) / 6, "r": normal(1, 64, 16) / 4})
    switched = {"w": (STORED, PRODUCT), "a": (HALF, STORED), "r": (STORED,)}
    probe, feed = written(model, Recipe(switched=switched)), make_feed(model)
    for choice in ({}, {"w": PRODUCT, "r": STORED}, {"w": STORED, "a": HALF, "r": STORED}):
        switches = {switch_name(n, f): np.array(choice.get(n) == f) for n in switched for f in switched[n]}
        assert np.array_equal(run(probe, feed | switches)[0], run(written(model, Recipe(choice)), feed)[0])


def kept(tail, outputs="float[?] y", held=()):
    text = f"(float[B,32] x) => ({outputs}) {{ h = MatMul(x, w) {tail} }}"
    weights = {
        "w": normal(32, 32),
        "v": normal(32, 32, seed=1),
        "zero": np.float32(0),
        "half": np.float32(0.5),
        "low": np.float32("-inf"),
    }
    layers = find_layers(context_of(parse(text, weights)), held)
    return {name for name, layer in layers.items() if layer.kept == DISCRETE}


@pytest.mark.parametrize(
    "tail",
    [
        "c = Ceil(h) y = MatMul(c, v)",
        "i = ArgMax<axis=1>(h) y = Gather(v, i)",
        "i = Cast<to=7>(h) y = Gather(v, i)",
        "m = Greater(h, zero) n = Cast<to=1>(m) y = MatMul(n, v)",
        "m = Greater(h, half) a = Where(m, h, zero) y = MatMul(a, v)",
        "m = Greater(h, zero) a = Where(m, h, x) y = MatMul(a, v)",
        """s = Constant<value_ints=[1, 1, -1, 2]>() p = Reshape(x, s) g = Reshape(h, s)
            a = GridSample<mode="nearest">(p, g) b = ReduceSum<keepdims=0>(a) y = Mul(b, v)""",
        "s = ReduceMax<keepdims=0>(h) r = Range(zero, s, s) y = Mul(r, v)",
        """s = ReduceMax<keepdims=0>(h) c = Less(s, zero) y = If<
            then_branch = a () => (float[B,32] p) { p = MatMul(x, v) },
            else_branch = b () => (float[B,32] q) { q = Neg(x) }>(c)""",
        """n = Constant<value_int=3>() y = Loop<
            body = b (int64 i, bool c, float[B,32] s) => (bool d, float[B,32] t) {
            d = Identity(c) t = Floor(s) }>(n, "", h) z = MatMul(x, v)""",
    ],
)
def test_what_feeds_a_discrete_step_stays_precise(tail):
    assert kept(tail) == {"w"}


@pytest.mark.parametrize(
    "tail",
    [
        "s = Shape(h) e = Expand(zero, s) y = MatMul(e, v)",
        "m = Greater(h, zero) e = Exp(h) a = Where(m, h, e) y = MatMul(a, v)",
        "m = Less(h, half) a = Where(m, half, h) y = MatMul(a, v)",
        """s = Constant<value_ints=[1, 1, -1, 2]>() p = Reshape(x, s) g = Reshape(h, s)
            a = GridSample(p, g) b = ReduceSum<keepdims=0>(a) y = Mul(b, v)""",
        "m = Equal(h, low) a = Where(m, zero, x) y = MatMul(a, v)",
        "m = IsNaN(h) a = Where(m, zero, h) y = MatMul(a, v)",
    ],
)
def test_shapes_guards_and_activations_are_no_steps(tail):
    assert kept(tail) == set()


@pytest.mark.parametrize(
    ("body", "is_step"),
    [("q = Floor(p)", True), ("i = Cast<to=7>(p) q = Cast<to=1>(i)", True), ("q = Tanh(p)", False)],
)
def test_a_step_counts_inside_functions(body, is_step):
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    text = f"""(float[B,32] x) => (float[B,32] y) {{ h = MatMul(x, w) y = local.outer(h) }}
        {head} outer (p) => (q) {{ q = local.inner(p) }} {head} inner (p) => (q) {{ {body} }}"""
    layers = find_layers(context_of(parse(text, {"w": normal(32, 32)}, domains=["local"])))
    assert layers["w"].kept == DISCRETE * is_step


def test_only_the_steps_before_the_named_outputs_count():
    tail, outputs = "y = Softmax(h) label = ArgMax<axis=1>(h)", "float[B,32] y, int64[B,1] label"
    assert kept(tail, outputs) == kept(tail, outputs, ["label"]) == {"w"}
    assert kept(tail, outputs, ["y"]) == set()


@pytest.mark.parametrize("number", [np.inf, np.nan, -3e38])
def test_a_mask_is_left_alone(number):
    weights = normal(32, 32)
    weights[3, 4] = number
    model = parse("(float[32,32] x) => (float[32,32] y) { y = Add(x, w) }", {"w": weights})
    assert "huge" in find_layers(context_of(model))["w"].kept


@pytest.mark.parametrize(("target", "forms"), [(None, 3), ("float-only", 2)])
def test_only_the_forms_of_the_target_are_on_offer(target, forms):
    context = context_of(dense(256, 512), target=load_target(target) if target else DEFAULT_TARGET)
    layer = find_layers(context)["w"]
    sizes = {name: bytes_in_form(form(layer, Recipe(), Builder(context))) for name, form in FORMS.items()}
    offered = {name: size for name, size in sizes.items() if size is not None}
    assert list(offered) == list(FORMS)[:forms]
    for name, size in offered.items():
        assert size == pytest.approx(written(dense(256, 512), Recipe({"w": name})).ByteSize(), rel=0.05)


def test_throughout_each_operator_lies_between_pairs():
    text = """(float[1,8,6,6] x) => (float[1,72] y) {
        c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) s = Add(r, x) m = Mul(s, k)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(m) y = Flatten(p) }"""
    model = parse(text, {"w": normal(8, 8, 3, 3) / 9, "b": normal(8), "k": np.float32(0.5)}, opset=13)
    ranges = {"x": (-11, 11), "r": (0, 11), "s": (-11, 16), "m": (-6, 8)}
    result = written(model, Recipe(ranges=ranges, throughout=True))
    makers = {name: node.op_type for node in result.graph.node for name in node.output}
    for node in result.graph.node:
        if not node.op_type.endswith("Linear") and node.op_type != "Relu":
            assert {makers[name] for name in node.input} == {"DequantizeLinear"}
    assert Counter(operators(result))["QuantizeLinear"] == 6
    feed = make_feed(model)
    assert error(run(model, feed)[0], plain_session(result).run(None, feed)[0]) < BOUNDS[STATIC]


def with_loud_channels(model, feed, axis):
    """Return the factors for a feed in which every fourth channel is loud, and has small weights."""
    weight = onnx.numpy_helper.to_array(model.graph.initializer[0])
    loudness = np.resize(np.float32([30, 1, 1, 1]), feed["x"].shape[axis])
    feed["x"] = np.moveaxis(np.moveaxis(feed["x"], axis, -1) * loudness, -1, axis)
    inner = weight.shape.index(len(loudness))
    weight = np.moveaxis(np.moveaxis(weight, inner, -1) / loudness, -1, inner)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w"))
    return balance(find_layers(context_of(written(model, Recipe()))), {"x": loudness**2})


@pytest.mark.parametrize(
    ("model", "axis"),
    [
        (dense(), 2),
        (dense(43, 200), 2),
        (
            parse(
                "(float[64,B] x) => (float[B,96] y) { y = Gemm<transA=1, transB=1>(x, w) }",
                {"w": normal(96, 64)},
            ),
            0,
        ),
        (conv((16, 32, 3), "<pads=[1,1]>"), 1),
        (conv((16, 12, 3, 2)), 1),
    ],
)
def test_a_balance_takes_the_error_of_loud_channels_away(model, axis):
    feed = make_feed(model, H=17, W=10)
    factors = with_loud_channels(model, feed, axis)
    assert factors["w"].max() == 1
    (want,) = run(model, feed)
    plain, balanced = (
        error(want, run(written(model, Recipe({"w": PRODUCT}, balance=each)), feed)[0])
        for each in ({}, factors)
    )
    assert balanced < min(plain / 4, BOUNDS[PRODUCT])


@pytest.mark.parametrize(("model", "axis"), [(dense(), 2), (conv((96, 32, 3)), 1), (conv((64, 20, 1, 1)), 1)])
def test_a_balance_gives_stored_weights_of_loud_channels_finer_steps(model, axis):
    feed = make_feed(model, H=17, W=10)
    factors = with_loud_channels(model, feed, axis)
    plain, balanced = (written(model, Recipe({"w": STORED}, balance=each)) for each in ({}, factors))
    (want,) = run(model, feed)
    assert error(want, run(balanced, feed)[0]) < error(want, run(plain, feed)[0]) / 3


@pytest.mark.parametrize("form", [STORED, PRODUCT])
def test_a_balanced_table_gives_its_own_rows(form):
    text = (
        "(int64[T] ids) => (float[T,64] e, float[T,4096] y) { e = Gather(w, ids) y = Gemm<transB=1>(e, w) }"
    )
    model, feed = parse(text, {"w": normal(4096, 64)}), {"ids": np.array([0, 17, -1])}
    result = written(model, Recipe({"w": form}, balance={"w": np.linspace(0.5, 1, 64, dtype=np.float32)}))
    for want, got in zip(run(model, feed), run(result, feed), strict=True):
        assert error(want, got) < BOUNDS[PRODUCT]


def test_layers_on_one_input_share_a_balance_and_even_channels_need_none():
    text = "(float[B,64] x) => (float[B,96] y, float[B,32] z) { y = MatMul(x, w) z = MatMul(x, v) }"
    layers = find_layers(context_of(parse(text, {"w": normal(64, 96), "v": normal(64, 32)})))
    uneven = balance(layers, {"x": np.resize([900.0, 1, 0, 1], 64)})
    assert uneven["w"] is uneven["v"]
    assert uneven["w"].min() > 0.3  # A channel that the samples leave silent may yet speak.
    assert (
        balance(layers, {"x": np.ones(64)})
        == balance(layers, {"x": np.zeros(64)})
        == balance(layers, {})
        == {}
    )


def whole_copies(model):
    """Count the float tensors of the weight's size that a runtime makes as it folds constants."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    sizes = (
        np.prod([dim.dim_value for dim in info.type.tensor_type.shape.dim]) for info in inferred.value_info
    )
    return sum(size >= 64 * 160 for size in sizes)


@pytest.mark.parametrize(
    ("node", "x", "shape", "axis", "is_balanced"),
    [
        ("MatMul", "B,64", (64, 160), 1, True),
        ("Gemm<transB=1>", "B,64", (160, 64), 1, True),
        ("Gemm<transA=1>", "64,B", (64, 160), 0, False),
        ("Conv", "B,64,T", (160, 64, 1), 1, False),
    ],
)
def test_a_lean_recipe_expands_a_weight_in_two_steps(node, x, shape, axis, is_balanced):
    model = parse(
        f"(float[{x}] x) => (float[{','.join('?' * len(shape))}] y) {{ y = {node}(x, w) }}",
        {"w": normal(*shape)},
    )
    feed = make_feed(model)
    factors, (want,) = with_loud_channels(model, feed, axis), run(model, feed)
    rich, lean = (written(model, Recipe({"w": STORED}, balance=factors, lean=each)) for each in (False, True))
    assert (whole_copies(rich), whole_copies(lean)) == (4, 2)
    assert error(want, run(lean, feed)[0]) < (BOUNDS[STORED] if is_balanced else 0.15)
    assert any(each.op_type == "Mul" and "x" in each.input for each in lean.graph.node) == is_balanced
