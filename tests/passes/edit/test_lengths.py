"""A new length gives what an export at that length gives."""

import numpy as np
import onnx
import pytest

import onnxfold
from tests.support import assert_same, normal, parse, plain_session, run

W = {"w": normal(2, 2, 3, 3), "table": normal(40, 4), "v": normal(4, 4), "one": [1], "two": [2], "zero": [0]}
DOWN = "Conv<strides=[2,2], pads=[1,1,1,1]>"


def grid(height, width):
    return np.stack(np.meshgrid(np.arange(width), np.arange(height))).reshape(1, 2, -1).astype("f") + 0.5


def levels(h, w):
    return [(h, w, 8), (h // 2, w // 2, 16)]


# The nodes, and the constants as the exporter bakes them for an image of h by w.
IMAGES = {
    "tokens and back": (
        "f = Reshape(x, a) p = Softmax(f) y = Reshape(p, b)",
        lambda h, w: {"a": [1, 2, h * w], "b": [1, 2, h, w]},
    ),
    "class token": (
        "f = Reshape(x, a) j = Concat<axis=2>(c, f) p = Softmax(j) "
        "s = Slice(p, one, e, two) y = Reshape(s, b)",
        lambda h, w: {"a": [1, 2, -1], "c": normal(1, 2, 1), "e": [h * w + 1], "b": [1, 2, h, w]},
    ),
    "group norm": (
        "f = Reshape(x, a) n = LpNormalization(f) y = Reshape(n, b)",
        lambda h, w: {"a": [1, 1, -1], "b": [1, 2, h, w]},
    ),
    "blocks": (
        "f = Reshape(x, a) t = Transpose<perm=[0,1,3,5,2,4]>(f) y = Reshape(t, b)",
        lambda h, w: {"a": [1, 2, h // 2, 2, w // 2, 2], "b": [1, 8, h // 2, w // 2]},
    ),
    "skip connection": (
        f"d = {DOWN}(x, w) u = Resize(d, , , s) y = Concat<axis=1>(x, u)",
        lambda h, w: {"s": [1, 2, h, w]},
    ),
    "upsampling": ("y = Resize(x, , , s)", lambda h, w: {"s": [1, 2, 3 * h, 3 * w]}),
    "fixed resize": ("y = Resize(x, , , s)", lambda h, w: {"s": [1, 2, 5, 5]}),
    "pooled context": (
        "g = GlobalMaxPool(x) u = Resize(g, , , s) c = Relu(u) y = Concat<axis=1>(x, c)",
        lambda h, w: {"s": [1, 2, h, w]},
    ),
    "expanded context": (
        "g = GlobalMaxPool(x) e = Expand(g, s) y = Mul(x, e)",
        lambda h, w: {"s": [1, 2, h, w]},
    ),
    "tiled context": (
        "g = GlobalMaxPool(x) e = Tile(g, s) y = Concat<axis=1>(x, e)",
        lambda h, w: {"s": [1, 1, h, w]},
    ),
    "fill": ("z = ConstantOfShape(s) y = Concat<axis=1>(z, x)", lambda h, w: {"s": [1, 1, h, w]}),
    "crop": ("y = Slice(x, a, b)", lambda h, w: {"a": [0, 0, 1, 0], "b": [1, 2, h - 1, w]}),
    "anchors": (
        f"""d = {DOWN}(x, w) p = Reshape(x, a) q = Reshape(d, a) j = Concat<axis=2>(p, q)
        b = Add(j, anchors) k = Mul(b, strides) l, r = Split<axis=2>(k, sizes) y = Concat<axis=2>(r, l)""",
        lambda h, w: {
            "a": [1, 2, -1],
            "anchors": np.concatenate([grid(*level[:2]) for level in levels(h, w)], 2),
            "strides": np.concatenate([np.full(a * b, stride, "f") for a, b, stride in levels(h, w)]),
            "sizes": [a * b for a, b, _ in levels(h, w)],
        },
    ),
    "grid": ("y = Add(x, g)", lambda h, w: {"g": grid(h, w).reshape(1, 2, h, w) * 8}),
}
SEQUENCES = {
    "heads": (
        """h = Reshape(x, a) q = Transpose<perm=[0,2,1,3]>(h) k = Transpose<perm=[0,2,3,1]>(h)
        s = MatMul(q, k) u = Add(s, mask) p = Softmax(u) o = MatMul(p, q)
        t = Transpose<perm=[0,2,1,3]>(o) y = Reshape(t, b)""",
        lambda n: {"a": [1, n, 2, 2], "b": [1, n, 4], "mask": np.triu(np.full((n, n), -np.inf, "f"), 1)},
    ),
    "positions": ("p = Gather(table, i) y = Add(x, p)", lambda n: {"i": np.arange(2, n + 2)[None]}),
    "range": ("i = Range(a, b, c) p = Gather(table, i) y = Add(x, p)", lambda n: {"a": 0, "b": n, "c": 1}),
    "start of a table": ("p = Slice(table, zero, e) y = Add(x, p)", lambda n: {"e": [n]}),
    "angles": (
        "c = Cos(a) y = Mul(x, c)",
        lambda n: {"a": np.arange(n, dtype="f")[:, None] * np.float32([1, 0.3, 0.1, 0.01])},
    ),
    "computed mask": (
        "o = ConstantOfShape<value=float[1] {1}>(s) m = Trilu<upper=0>(o) y = MatMul(m, x)",
        lambda n: {"s": [n, n]},
    ),
    "last token": ("y = Gather<axis=1>(x, i)", lambda n: {"i": n - 1}),
    "first token": ("y = Gather<axis=1>(x, i)", lambda n: {"i": 0}),
    "halves": ("a, b = Split<axis=1>(x, s) y = Sub(a, b)", lambda n: {"s": [n // 2, n // 2]}),
    "all but one": ("a, y = Split<axis=1>(x, s)", lambda n: {"s": [1, n - 1]}),
    "mean": ("s = ReduceSum(x, one) y = Div(s, c)", lambda n: {"c": np.float32(n)}),
    "elements": ("y = GatherElements<axis=2>(x, i)", lambda n: {"i": np.tile([3, 1], (1, n, 1))}),
    "coordinates": ("y = GatherND(x, i)", lambda n: {"i": [[[0, step] for step in range(n)]]}),
    "assignment": (
        "u = ReduceMax<keepdims=0>(x, two) y = ScatterND(x, i, u)",
        lambda n: {"i": [[[0, step, 2] for step in range(n)]]},
    ),
    "recurrent": (
        "t = Transpose<perm=[1,0,2]>(x) y = RNN<hidden_size=2>(t, a, b, , l)",
        lambda n: {"a": normal(1, 2, 4), "b": normal(1, 2, 2), "l": np.int32([n])},
    ),
    "scan": (
        """y = Scan<num_scan_inputs=1, scan_input_axes=[2], body = b (float[1,?] e) => (float[?,1] o) {
        o = Reshape(e, s) }>(x)""",
        lambda n: {"s": [n, 1]},
    ),
    "repeated summary": ("g = ReduceMax(x, one) y = Tile(g, r)", lambda n: {"r": [1, n, 1]}),
    "sizes swapped": ("y = Reshape(x, s)", lambda n: {"s": [1, -1, n]}),
    "reversed": (
        "y = ReverseSequence<batch_axis=0, time_axis=1>(x, l)",
        lambda n: {"l": [n]},
    ),
    "sort": ("y, i = TopK<axis=1>(x, k)", lambda n: {"k": [n]}),
    "branch": (
        """y = If(flag) <then_branch = a () => (float[?,?] p) { p = Reshape(x, s) },
        else_branch = b () => (float[?,?] q) { q = ConstantOfShape(s) }>""",
        lambda n: {"s": [n, 4]},
    ),
    "loop": (
        """y = Loop(n, , x) <body = b (int64 i, bool c, float[1,?,4] s) => (bool d, float[1,?,4] t) {
        d = Identity(c) g = Gather<axis=1>(x, i) f = Reshape(s, a) u = Add(f, g) t = Reshape(u, b) }>""",
        lambda n: {"n": n, "a": [n, 4], "b": [1, n, 4]},
    ),
}


def exported(shape, nodes, constants, **settings):
    used = {name: value for name, value in (W | constants).items() if name in nodes}
    flag = ", bool flag" * ("flag" in nodes)
    model = parse(f"(float[{','.join(map(str, shape))}] x{flag}) => (y) {{ {nodes} }}", used, **settings)
    (y,) = run(model, feed_for(model, [2 if size == "N" else size for size in shape]))
    sizes = ["N", *y.shape[1:]] if "N" in shape else y.shape
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, sizes))
    return model


def feed_for(model, shape):
    return {"x": normal(*shape)} | ({"flag": np.array(False)} if model.graph.input[1:] else {})


def assert_like_exports(export, old, others, dynamic):
    """`export` makes the model for a shape."""
    source = export(old)
    opened = onnxfold.optimize(source, input_shape=dynamic, verify=False, debug=True).model
    fixed = onnxfold.optimize(source, input_shape={"x": others[0]}, verify=False, debug=True).model
    for result, shapes in ((opened, [old, *others]), (fixed, others[:1])):
        onnx.checker.check_model(result, full_check=True)
        for shape in shapes:
            feed = feed_for(source, shape)
            assert_same(run(export(shape), feed), plain_session(result).run(None, feed))


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_gets_another_size(name):
    nodes, constants = IMAGES[name]

    def export(shape):
        return exported(shape, nodes, constants(*shape[2:]))

    assert_like_exports(export, [1, 2, 8, 8], [[1, 2, 12, 6], [1, 2, 4, 10]], "1,2,height,width")


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_gets_another_length(name):
    nodes, constants = SEQUENCES[name]

    def export(shape):
        return exported(shape, nodes, constants(shape[1]))

    assert_like_exports(export, [1, 6, 4], [[1, 10, 4], [1, 4, 4]], "x:1,length,4")


def test_an_adaptive_pool_still_covers_the_image():
    def export(shape):
        return exported(shape, f"y = AveragePool<kernel_shape={shape[2:]}>(x)", {})

    assert_like_exports(export, [1, 2, 4, 4], [[1, 2, 6, 3]], "1,2,height,width")


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_an_adaptive_pool_of_one_axis_still_covers_it(op):
    def export(shape):
        return exported(shape, f"y = {op}<kernel_shape=[{shape[2]}, 1]>(x)", {})

    assert_like_exports(export, [1, 2, 4, 4], [[1, 2, 6, 3]], "1,2,height,width")


def test_a_split_of_an_old_opset_becomes_slices():
    def export(shape):
        return exported(shape, f"a, y = Split<axis=1, split=[2,{shape[1] - 2}]>(x)", {}, opset=11)

    assert_like_exports(export, [1, 6, 4], [[1, 9, 4]], "x:1,length,4")


def test_a_dynamic_batch_is_not_taken_for_the_new_size():
    def export(shape):
        constants = {"a": [-1, 2, shape[2] * shape[3]], "b": [-1, *shape[1:]]}
        return exported(["N", *shape[1:]], IMAGES["tokens and back"][0], constants)

    assert_like_exports(export, [3, 2, 4, 4], [[3, 2, 8, 4]], "-1,2,height,width")


def test_lengths_and_the_batch_change_together():
    nodes, constants = IMAGES["anchors"]
    source, single = (exported([1, 2, *size], nodes, constants(*size)) for size in ((8, 8), (4, 12)))
    result, x = onnxfold.optimize(source, input_shape="batch,2,h,w", verify=False).model, normal(3, 2, 4, 12)
    assert_same([np.concatenate([run(single, {"x": item[None]})[0] for item in x])], run(result, {"x": x}))


@pytest.mark.parametrize(
    ("nodes", "constants", "words"),
    [
        ("y = Gather<axis=1>(x, i)", {"i": 5}, "counts from its end"),
        ("y = Reshape(x, s)", {"s": [1, 2, 3, 4]}, "the outer one grows"),
        ("y = Expand(x, s)", {"s": [6, 1, 1]}, "an output that had the size"),
        ("y = Div(x, c)", {"c": np.float32(6)}, "the old size of 6"),
        ("y = Add(x, c)", {"c": np.float32(-6)}, "the old size of 6"),
        ("y = Min(x, c)", {"c": np.float32(5)}, "the old size of 6"),
        ("y = Mul(x, c)", {"c": np.float32(6**-0.5)}, "the old size of 6"),
        ("y = Mul(x, c)", {"c": np.full((6, 4), 1 / 6, "f")}, "the old size of 6"),
        ("f = Cast<to=1>(c) y = Div(x, f)", {"c": 6}, "the old size of 6"),
        ("f = Flatten(x) s = ReduceSum(f) y = Mul(s, c)", {"c": np.float32(1 / 24)}, "the old size of 24"),
    ],
)
def test_what_is_assumed_is_said(nodes, constants, words):
    result = onnxfold.optimize(exported([1, 6, 4], nodes, constants), input_shape="1,9,4", verify=False)
    warning, _ = result.report["models"][0]["warnings"]
    assert "-> y', it is assumed that" in warning
    assert words in warning


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("y = Add(x, c)", {"c": np.float32(7)}),
        ("s = ReduceSum(x, one) y = Div(s, c)", {"c": np.float32(6)}),
        ("s = Shape<start=1, end=2>(x) f = Cast<to=1>(s) y = Div(x, f)", {}),
    ],
)
def test_another_number_or_one_that_follows_the_length_is_not_suspected(nodes, constants):
    result = onnxfold.optimize(exported([1, 6, 4], nodes, constants), input_shape="1,9,4", verify=False)
    assert "the old size" not in " ".join(result.report["models"][0]["warnings"])


@pytest.mark.parametrize(
    ("nodes", "constants", "message"),
    [
        ("y = Add(x, p)", {"p": normal(1, 6, 4)}, "Add .* 'p' of shape .* learned position table"),
        ("y = Add(x, p)", {"p": np.linspace(-1, 1, 6, dtype="f")[:, None]}, "follow no pattern"),
        ("y = Add(x, p)", {"p": np.arange(5, -1, -1, dtype="f")[:, None]}, "follow no pattern"),
        ("f = Flatten(x) y = Gemm(f, g)", {"g": normal(24, 2)}, "Gemm .* exactly 24 features"),
        ("f = Reshape(x, s) y = MatMul(f, g)", {"s": [-1, 24], "g": normal(24, 2)}, "exactly 24 features"),
        ("y = LayerNormalization<axis=1>(x, g)", {"g": normal(6, 4)}, "exactly 6 along axis 1"),
        ("y = ReverseSequence<batch_axis=0, time_axis=1>(x, l)", {"l": [4]}, "constant lengths"),
        ("y = Conv(x, g)", {"g": normal(2, 6, 1)}, "Conv .* exactly 6 along axis 1"),
        ("y = Gather<axis=1>(x, i)", {"i": [4, 1]}, "constant indices"),
        ("p = Gather(g, i) y = Add(x, p)", {"g": normal(8, 4), "i": np.arange(6)}, "outside an axis of 8"),
    ],
)
def test_a_size_that_the_model_depends_on_is_refused(nodes, constants, message):
    with pytest.raises(onnxfold.OptionError, match=message):
        onnxfold.optimize(exported([1, 6, 4], nodes, constants), input_shape="1,12,4", verify=False)
