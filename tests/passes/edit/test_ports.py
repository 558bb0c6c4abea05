"""Converted inputs and outputs, against the source and conversions that are spelt out here."""

import numpy as np
import onnx
import pytest

from onnxfold.errors import OptionError
from scripts.random_graphs.trial import random_model
from tests.support import assert_same, check, normal, parse, plain_session, rewritten, run

MEAN, STD = np.float32([124, 116, 104]), np.float32([58, 57, 59])
CAMERA = {
    "input_type": "x:uint8", "input_layout": "x:nhwc", "swap_channels": "x",
    "mean": "x:124,116,104", "std": "x:58,57,59",
}  # fmt: skip
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 6, 5, 3), np.uint8)
WEIGHTS = {
    "w": normal(8, 3, 3, 3), "b": normal(8), "one": normal(8, 3, 1, 1), "depth": normal(3, 1, 3, 3),
    "k": normal(3, 1, 1), "v": np.abs(normal(3)) + 1, "q": (normal(8, 3, 3, 3) * 30).astype(np.int8),
    "scales": np.abs(normal(8)) / 30, "m": normal(3, 7),
}  # fmt: skip


def image_model(body, x="float[N,3,H,W]"):
    return parse(f"({x} x) => (float[N,?,?,?] y) {{ {body} }}", WEIGHTS)


def edited(model, **edits):
    result = rewritten(model, **edits)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def interface(infos):
    return [onnx.helper.printable_value_info(info) for info in infos]


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("y = Conv(x, w, b)", "Transpose Cast Conv"),
        # The padding is 0 after the mean is taken off, so the mean cannot go into the bias.
        ("y = Conv<pads=[1,1,1,1]>(x, w, b)", "Transpose Cast Sub Conv"),
        ('y = Conv<auto_pad="SAME_UPPER">(x, w, b)', "Transpose Cast Sub Conv"),
        ("a = Mul(x, k) y = Conv(a, w, b)", "Transpose Cast Conv"),
        ("a = BatchNormalization(x, v, v, v, v) y = Conv(a, w, b)", None),
        ("d = DequantizeLinear<axis=0>(q, scales) y = Conv(x, d)", None),
        ("a = Conv<pads=[1,1,1,1]>(x, w) c = Conv(x, one) y = Mul(a, c)", None),
        ("a = Transpose<perm=[0,2,3,1]>(x) y = MatMul(a, m)", None),
    ],
)
def test_camera_pixels_go_into_the_first_layer(body, ops):
    model = image_model(body)
    result = edited(model, **CAMERA)
    assert interface(result.model.graph.input) == ["%x[UINT8, NxHxWx3]"]
    assert "Gather" not in result.ops
    assert ops is None or sorted(result.ops) == sorted(ops.split())
    want = run(model, {"x": ((PIXELS[..., ::-1] - MEAN) / STD).transpose(0, 3, 1, 2)})
    assert_same(want, run(result.model, {"x": PIXELS}))


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<group=3>(x, depth)",
        "y = Softmax<axis=1>(x)",
        "a = Conv<group=3, pads=[1,1,1,1]>(x, depth) y = Add(a, x)",
        "a = Mul(x, k) y = Relu(a)",
    ],
)
def test_a_swap_that_no_layer_absorbs_stays(body):
    model, x = image_model(body), normal(2, 3, 6, 5)
    result = edited(model, swap_channels="x")
    assert "fold-channel-order" not in result.rules
    assert_same(run(model, {"x": x[:, ::-1].copy()}), run(result.model, {"x": x}))


def test_a_source_with_channels_last_takes_them_first():
    model = image_model("a = Transpose<perm=[0,3,1,2]>(x) y = Conv(a, w, b)", "float[N,H,W,C]")
    result, x = edited(model, input_layout="nchw", swap_channels="x", mean=[1, 2, 3]), normal(2, 3, 6, 5)
    assert result.ops == ["Conv"]
    want = run(model, {"x": x.transpose(0, 2, 3, 1)[..., ::-1] - np.float32([1, 2, 3])})
    assert_same(want, run(result.model, {"x": x}))


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 3, 4, 5), 1), ((2, 4, 5, 3), 3), ((3, 4, 5), 0), ((3, 3), 1), ((3,), 0)]
)
def test_without_a_convolution_the_size_shows_the_channels(shape, axis):
    model, x = parse(f"(float{list(shape)} x) => (float{list(shape)} y) {{ y = Abs(x) }}"), normal(*shape)
    want = np.abs(np.moveaxis(np.moveaxis(x, axis, -1) / STD, -1, axis))
    assert_same([want], run(edited(model, std="x:58,57,59").model, {"x": x}))


def test_alpha_stays_last():
    model, x = parse("(float[1,4,2,2] x) => (float[1,4,2,2] y) { y = Neg(x) }"), normal(1, 4, 2, 2)
    assert_same([-x[:, [2, 1, 0, 3]]], run(edited(model, swap_channels="x").model, {"x": x}))


def test_an_output_is_converted_while_other_nodes_read_the_old_one():
    model = parse("(float[N,2,3,4] x) => (float[N,2,3,4] y, float[N,2,3,4] z) { y = Neg(x) z = Abs(y) }")
    result, x = edited(model, output_type="y:fp16", output_layout="y:NHWC"), normal(1, 2, 3, 4)
    assert interface(result.model.graph.output) == ["%y[FLOAT16, Nx3x4x2]", "%z[FLOAT, Nx2x3x4]"]
    assert_same([-x.transpose(0, 2, 3, 1).astype(np.float16), np.abs(x)], run(result.model, {"x": x}), 0)


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(
    ("dtype", "want"), [("uint8", [0, 0, 7, 255, 255]), ("int32", [-(2**31), -1, 7, 300, 2**31 - 128])]
)
def test_floats_saturate_in_an_integer_type(dtype, want, opset):
    model = parse("(float[5] x) => (float[5] y) { y = Identity(x) }", opset=opset)
    got = run(edited(model, output_type=dtype).model, {"x": np.float32([-1e20, -1.5, 7.9, 300, np.inf])})
    assert_same([np.array(want, dtype)], got)


def ids_model(body):
    constants = {"table": normal(9, 4), "zero": np.int64(0), "huge": np.int64(2**40), "axes": [2], "t": True}
    return parse(f"(int64[B,S] ids, int64[B,S] mask) => (float[B,S,?] y) {{ {body} }}", constants)


TO_FLOAT = "u = Unsqueeze(c, axes) f = Cast<to=1>(u) e = Gather(table, ids) y = Mul(e, f)"


@pytest.mark.parametrize(
    ("body", "widenings"),
    [
        ("c = Identity(mask) " + TO_FLOAT, 0),
        ("s = Shape(ids) c = Expand(mask, s) " + TO_FLOAT, 0),
        ("c = Equal(ids, zero) " + TO_FLOAT, 0),
        ("g = Greater(ids, mask) c = Where(g, ids, zero) " + TO_FLOAT, 0),
        (
            """g = ReduceMax<keepdims=0>(table) h = Cast<to=9>(g) y = If(h) <
            then_branch = a () => (float[B,S,4] p) { p = Gather(table, ids) },
            else_branch = b () => (float[B,S,4] q) { q = Gather(table, mask) }>""",
            0,
        ),
        ("c = Mul(mask, mask) " + TO_FLOAT, 1),  # It could overflow.
        ("c = Max(mask, huge) " + TO_FLOAT, 1),
    ],
)
def test_int32_needs_no_cast_where_its_readers_take_it(body, widenings):
    model = ids_model(body)
    result = edited(model, input_type="*:int32", disable="fold-constants")
    casts = [node for node in result.model.graph.node if node.op_type == "Cast"]
    assert sum(node.attribute[0].i == onnx.TensorProto.INT64 for node in casts) == widenings
    feed = {"ids": np.array([[0, 8, 3]]), "mask": np.array([[1, 0, 5]])}
    assert_same(run(model, feed), run(result.model, {n: v.astype(np.int32) for n, v in feed.items()}))


@pytest.mark.parametrize(
    ("kind", "last", "casts"),
    [("int64", "Identity(t)", 1), ("int64", "Mul(t, t)", 1), ("bool", "Equal(t, t)", 0)],
)
def test_a_widening_in_the_source_stays_where_int64_is_read(kind, last, casts):
    model = parse(f"(int32[2,3] x) => ({kind}[3,2] y) {{ c = Cast<to=7>(x) t = Transpose(c) y = {last} }}")
    feed = {"x": np.full((2, 3), 2**30, np.int32)}
    assert check(model, feeds=[feed], enable=["fold-edits"]).counts["Cast"] == casts


def test_names_may_swap_and_take_those_of_inner_values():
    model = parse(
        """(float[2] a, float[2] b, bool c) => (float[2] y, float[2] a) <float[2] k = {1, 2}> {
        t = Sub(a, b) y = If(c) <then_branch = g () => (float[2] p) { p = Mul(t, k) },
            else_branch = h () => (float[2] q) { q = Neg(t) }> }"""
    )
    result = edited(model, rename="a=b,b=a,y=p,c=k")
    assert [info.name for info in (*result.model.graph.input, *result.model.graph.output)] == list("bakpb")
    a, b, c = normal(2), normal(2, seed=1), np.array(True)
    assert_same(run(model, {"a": a, "b": b, "c": c}), run(result.model, {"b": a, "a": b, "k": c}))


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"rename": "z=w"}, "no input or output 'z'"),
        ({"rename": "x=y"}, "both 'x' and 'y' would be named 'y'"),
        ({"input_type": "y:uint8"}, "no input 'y'"),
        ({"input_type": "uint8"}, "needs a name"),
        ({"input_type": "x:uint9"}, "expected one of"),
        ({"input_type": "s:uint8"}, "'s' is string"),
        ({"input_type": "d:uint8"}, "has a default"),
        ({"input_type": "list:uint8"}, "not known to be a tensor"),
        ({"output_type": "i:int32"}, "both an input and an output"),
        ({"input_layout": "x:hwc"}, "It can be nhwc or nchw"),
        ({"input_layout": "x:nchw"}, "nchw already, since Conv 'Conv -> y'"),
        ({"output_layout": "y:nchw"}, "nchw already, since Conv"),
        ({"mean": "x:1,2"}, "3 channels on axis 1, not 2"),
        ({"mean": "x:nan"}, "finite"),
        ({"mean": "i:1"}, "as int64, and not as floats"),
        ({"mean": "cube:1,2,3"}, "several axes"),
        ({"std": "x:1,0,1"}, "divided by 0"),
        ({"swap_channels": "i"}, "5 channels"),
        ({"last_token": "y"}, "give it as in y:2"),
        ({"last_token": "y:4"}, "no axis 4"),
    ],
)
def test_what_cannot_be_done_is_refused(edits, words):
    model = parse(
        """(float[1,3,5,5] x, string[1] s, float[1] d, seq(float) list, int64[5] i, float[1,3,3,3] cube)
        => (float[1,8,3,3] y, int64[5] i) <float[1] d = {1}> { y = Conv(x, w) }""",
        WEIGHTS,
    )
    with pytest.raises(OptionError, match=words):
        rewritten(model, **edits)


CONSTANTS = {
    "w": normal(8, 8), "head": normal(8, 11), "g": normal(8), "rows": [-1, 8], "one": np.int64(1),
    "heads": [0, 0, 2, 4], "back": [0, 0, 8], "wide": normal(16, 8),
}  # fmt: skip
FLAT = """m = CumSum(x, one) r = Reshape(m, rows) p = Gemm(r, w, g) s = Shape(x)
    h = Reshape<allowzero=1>(p, s) a = Add(h, m) y = MatMul(a, head)"""


def sequence_model(body, dims="B,S", more="", opset=18):
    return parse(f"(float[{dims},8] x) => (float[{dims},11] y {more}) {{ {body} }}", CONSTANTS, opset=opset)


def rows_of_products(model, x):
    """Return, for each matrix product, how many rows its result has for one item."""
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    del probe.graph.output[:]
    products = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    probe.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in products)
    return [y.size // y.shape[-1] // len(x) for y in run(probe, {"x": x})]


@pytest.mark.parametrize(
    ("body", "more", "rows"),
    [
        ("m = CumSum(x, one) p = MatMul(m, w) a = Add(p, m) n = LayerNormalization(a, g) "
         "y = MatMul(n, head)",
         "", [1, 1]),
        (FLAT, "", [1, 1]),
        # A cache keeps every position, and so does what leads to it.
        ("k = MatMul(x, w) a = Relu(k) y = MatMul(a, head)", ", float[B,S,8] k", [5, 1]),
        ("p = MatMul(x, w) a = Softmax<axis=1>(p) y = MatMul(a, head)", "", [5, 1]),
        ("p = MatMul(x, w) r = Reshape(p, heads) s = Softmax(r) a = Reshape(s, back) y = MatMul(a, head)",
         "", [1, 1]),
        # Queries are cut, and keys and values are not.
        ("q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) p = Softmax(s) a = MatMul(p, x) "
         "y = MatMul(a, head)", "", [1, 1, 1, 1]),
        # The merged rows mix, so they are cut after that.
        ("r = Reshape(x, rows) c = Softmax<axis=0>(r) p = Gemm(c, w) s = Shape(x) "
         "h = Reshape<allowzero=1>(p, s) a = Relu(h) y = MatMul(a, head)", "", [1, 1]),
        # No Reshape of the model could cut these merged rows, which have another width.
        ("r = Reshape(x, rows) e = Concat<axis=1>(r, r) c = Softmax<axis=0>(e) p = Gemm(c, wide) "
         "s = Shape(x) h = Reshape<allowzero=1>(p, s) a = Relu(h) y = MatMul(a, head)", "", [5, 1]),
    ],
)  # fmt: skip
@pytest.mark.parametrize("dims", ["B,S", "2,5"])
def test_the_last_token_is_taken_before_row_wise_work(body, more, rows, dims):
    model = sequence_model(body, dims, more)
    result = edited(model, last_token="y")
    assert interface(result.model.graph.output)[0] == f"%y[FLOAT, {dims[0]}x1x11]"
    assert rows_of_products(result.model, normal(2, 5, 8)) == rows
    session = plain_session(result.model)
    for shape in [(2, 5), (3, 1), (2, 0), (0, 4)] if dims == "B,S" else [(2, 5)]:
        x = normal(*shape, 8)
        y, *others = run(model, {"x": x})
        assert_same([y[:, -1:], *others], session.run(None, {"x": x}))


@pytest.mark.parametrize(
    ("given", "gets", "wish", "axis"),
    [
        ("float[time,batch,4]", "float[a,b,4]", "y", 0),
        ("float[5,batch,4]", "float[5,batch,4]", "y", 0),
        ("float[batch,2,seq,4]", "float[batch,2,seq,4]", "y", 2),
        ("int64[5,3]", "int64[5,3]", "y", 1),
        ("float[5,3]", "float[5,3]", "y:-2", 0),
    ],
)
def test_the_axis_of_the_positions(given, gets, wish, axis):
    result = edited(parse(f"({given} x) => ({gets} y) {{ y = Neg(x) }}"), last_token=wish)
    sizes = [dim.dim_value for dim in result.model.graph.output[0].type.tensor_type.shape.dim]
    assert sizes.index(1) == axis


def test_steps_of_one_item_are_not_taken_for_items_of_one_step():
    with pytest.raises(OptionError, match="give it as in y:0"):
        rewritten(parse("(float[6,1,4] x) => (float[6,1,4] y) { y = Neg(x) }"), last_token="y")


def test_a_classifier_has_no_last_token():
    with pytest.raises(OptionError, match="no one axis"):
        rewritten(parse("(float[batch,4] x) => (float[batch,4] y) { y = Neg(x) }"), last_token="y")


def test_the_last_position_of_any_axis_of_random_graphs():
    moved = 0
    for seed in range(30):
        model, feeds = random_model(seed)
        name, feed = model.graph.output[-1].name, next(iter(feeds.values()))
        try:
            y = run(model, feed)[-1]
        except Exception:  # Not every graph runs on every onnxruntime.
            continue
        for axis in range(y.ndim)[seed % 2 :: 2]:
            result = rewritten(model, outputs=name, last_token=f"{name}:{axis}")
            (got,) = run(result.model, {info.name: feed[info.name] for info in result.model.graph.input})
            scale = max(1, np.abs(y[np.isfinite(y)]).max(initial=0))
            np.testing.assert_allclose(got, y.take([-1], axis), 1e-3, 1e-3 * scale, err_msg=f"seed {seed}")
            moved += "take-last-position-early" in result.rules
    assert moved >= 10
