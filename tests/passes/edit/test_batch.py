"""A new batch gives each item what the source gives it."""

import numpy as np
import onnx
import pytest

import onnxfold
from scripts.random_graphs.trial import random_model
from tests.support import assert_same, normal, operators, parse, plain_session, run, session

W = {"w": normal(6, 3, 3, 3), "v": normal(6, 5), "m": normal(8, 8), "one": [1], "zero": [0], "first": 0}
IMAGE, TOKENS, ROW = [3, 4, 4], [4, 8], [6]
ATTENTION = """t = Transpose<perm=[1,0,2]>(x) h = Reshape(t, a) q = Transpose<perm=[1,0,2]>(h)
    k = Transpose<perm=[1,2,0]>(h) s = MatMul(q, k) u = Add(s, bias) p = Softmax(u) o = MatMul(p, q)
    r = Transpose<perm=[1,0,2]>(o) f = Reshape(r, b) g = Gemm(f, m) e = Reshape(g, c)
    y = Transpose<perm=[1,0,2]>(e)"""
LOOP = """y, z = Loop(trips, , start) <body = b (int64 i, bool c, float[{n},8] s)
    => (bool d, float[{n},8] t, float[{n},2,4] o) {{
        d = Identity(c) g = Gather<axis=1>(x, i) a = Add(s, g) o = Reshape(a, shape) t = Tanh(a) }}>"""

# The shape of an item, the nodes, and the constants as the exporter bakes them for a batch of n.
BAKED = {
    "flatten": (
        IMAGE,
        "c = Conv(x, w) g = GlobalMaxPool(c) f = Reshape(g, s) y = Gemm(f, v)",
        lambda n: {"s": [n, 6]},
    ),
    "swallowing -1": (IMAGE, "f = Reshape(x, s) y = Softmax(f)", lambda n: {"s": [n, -1]}),
    "shuffle": (
        TOKENS,
        "a = Reshape(x, s) t = Transpose<perm=[0,2,1,3]>(a) y = Reshape(t, u)",
        lambda n: {"s": [n, 2, 2, -1], "u": [n, 4, 8]},
    ),
    "rows": (
        TOKENS,
        "a = Reshape(x, s) g = Gemm(a, m) y = Reshape(g, u)",
        lambda n: {"s": [4 * n, 8], "u": [n, 4, 8]},
    ),
    "heads merged with the batch": (
        TOKENS,
        ATTENTION,
        lambda n: {
            "a": [4, 2 * n, 4],
            "b": [4 * n, 8],
            "c": [4, n, 8],
            "bias": np.tile(normal(2, 4, 4), (n, 1, 1)),
        },
    ),
    "resize": (IMAGE, 'y = Resize<mode="linear">(x, , , s)', lambda n: {"s": [n, 3, 8, 6]}),
    "class token": (
        TOKENS,
        "e = Expand(token, s) y = Concat<axis=1>(e, x)",
        lambda n: {"token": normal(1, 1, 8), "s": [n, 1, 8]},
    ),
    "repeated constant": (
        TOKENS,
        "y = Concat<axis=1>(c, x)",
        lambda n: {"c": np.tile(normal(2, 8), (n, 1, 1))},
    ),
    "tiled constant": (
        TOKENS,
        "t = Tile(c, r) y = Concat<axis=2>(x, t)",
        lambda n: {"c": normal(1, 4, 2), "r": [n, 1, 1]},
    ),
    "fill": (ROW, "z = ConstantOfShape(s) y = Concat<axis=1>(x, z)", lambda n: {"s": [n, 2]}),
    "expand": (ROW, "u = Unsqueeze(x, one) y = Expand(u, s)", lambda n: {"s": [n, 3, 6]}),
    "split": (TOKENS, "a, b = Split<axis=2>(x, s) y = Concat<axis=2>(b, a)", lambda n: {"s": [3, 5]}),
    "slice of every axis": (TOKENS, "y = Slice(x, a, b)", lambda n: {"a": [0, 1, 0], "b": [n, 3, 8]}),
    "computed target": (
        IMAGE,
        "s = Shape<end=1>(x) t = Concat<axis=0>(s, rest) y = Reshape(x, t)",
        lambda n: {"rest": [-1, 4]},
    ),
    "division by the batch": (ROW, "s = Shape<end=1>(x) f = Cast<to=1>(s) y = Div(x, f)", lambda n: {}),
    "recurrent state": (
        TOKENS,
        "t = Transpose<perm=[1,0,2]>(x) o, h = GRU<hidden_size=2>(t, a, b, , l, c) y = Squeeze(h, zero)",
        lambda n: {
            "a": normal(1, 6, 8),
            "b": normal(1, 6, 2),
            "c": np.ones((1, n, 2), "f"),
            "l": np.full(n, 4, "i"),
        },
    ),
    "coordinates": (
        ROW,
        "y = GatherND(x, i)",
        lambda n: {"i": [[[item, 4], [item, -1]] for item in range(n)]},
    ),
    "offsets": (
        ROW,
        "f = Reshape(x, s) y = Gather(f, i)",
        lambda n: {"s": [6 * n], "i": [[6 * item + 3, 6 * item] for item in range(n)]},
    ),
    "assignment": (
        ROW,
        "a = Slice(x, zero, two, one) b = Exp(a) y = ScatterND(x, i, b)",
        lambda n: {"two": [2], "i": [[[item, 4], [item, 1]] for item in range(n)]},
    ),
    "elements": (ROW, "y = GatherElements<axis=1>(x, i)", lambda n: {"i": [[5, 0]] * n}),
    "einsum": (TOKENS, 'y = Einsum<equation="...ik,...jk->...ij">(x, x)', lambda n: {}),
    "branches": (
        TOKENS,
        """y = If(flag) <then_branch = a () => (float[?,?] p) { p = Reshape(x, s) },
            else_branch = b () => (float[?,?] q) { q = ConstantOfShape(s) }>""",
        lambda n: {"s": [n, 32]},
    ),
}
# What only a batch of 1 lets an exporter write.
SINGLE = {
    "transpose as a reshape": (
        TOKENS,
        "a = Reshape(x, s) p = Softmax<axis=0>(a) y = Reshape(p, u)",
        {"s": [4, 1, 8], "u": [1, 4, 8]},
    ),
    "batch behind other ones": (
        ROW,
        "a = Reshape(x, s) b = ReduceMax(a, zero) y = Reshape(b, u)",
        {"s": [1, 1, 6], "u": [1, 6]},
    ),
    "squeeze of all": (
        IMAGE,
        "c = Conv(x, w) g = GlobalMaxPool(c) s = Squeeze(g) p = MatMul(s, v) y = Unsqueeze(p, zero)",
        {},
    ),
    "first item": (TOKENS, "g = Gather(x, first) p = Softmax<axis=0>(g) y = Unsqueeze(p, zero)", {}),
    "no batch in the output": (TOKENS, "s = Squeeze(x, zero) y = Transpose(s)", {}),
    "mask for each head": (
        TOKENS,
        "h = Reshape(x, s) k = ReduceMax(x, one) g = Add(h, k) y = Reshape(g, u)",
        {"s": [2, 2, 8], "u": [1, 4, 8]},
    ),
    "two passes": (
        IMAGE,
        "n = Neg(x) b = Concat<axis=0>(x, n) c = Conv(b, w) p, q = Split<num_outputs=2>(c) y = Max(p, q)",
        {},
    ),
    "copies": (
        ROW,
        "t = Tile(x, r) a = Add(t, c) y = Reshape(a, s)",
        {"r": [3, 1], "c": normal(3, 6), "s": [1, 18]},
    ),
    "own index": (
        TOKENS,
        "r = ReduceSum<keepdims=0>(x, two) i = ArgMax<axis=1, keepdims=0>(r) y = Gather<axis=1>(x, i)",
        {"two": [2]},
    ),
    "lower rank": (TOKENS, "r = ReduceSum<keepdims=0>(x, one) y = Add(x, r)", {}),
}


def static(item, nodes, constants, n=1, outputs="y", **settings):
    flag = ", bool flag" * ("flag" in nodes)
    shape = ",".join(map(str, [n, *item]))
    used = {name: value for name, value in (W | constants).items() if name in nodes}
    model = parse(f"(float[{shape}] x{flag}) => ({outputs}) {{ {nodes} }}", used, **settings)
    results = run(model, {"x": normal(n, *item)} | ({"flag": np.array(True)} if flag else {}))
    for info, result in zip(model.graph.output, results, strict=True):
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, result.shape))
    return model


def changed(model, shape, **options):
    result = onnxfold.optimize(model, input_shape=shape, debug=True, **{"verify": False, **options}).model
    onnx.checker.check_model(result, full_check=True)
    return result


def dims(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def assert_item_by_item(model, result, x, old=1, axes=(0,), **others):
    source = session(model)
    parts = [source.run(None, {"x": x[start : start + old], **others}) for start in range(0, len(x), old)]
    want = [np.concatenate(each, axis) for each, axis in zip(zip(*parts, strict=True), axes, strict=True)]
    for start in (session, plain_session):
        assert_same(want, start(result).run(None, {"x": x, **others}))
    for info, array in zip(result.graph.output, want, strict=True):
        assert all(dim in (0, size, "batch") for dim, size in zip(dims(info), array.shape, strict=True))
    return want


@pytest.mark.parametrize("old", [1, 2])
@pytest.mark.parametrize("name", BAKED)
def test_a_baked_batch_becomes_dynamic(name, old):
    item, nodes, constants = BAKED[name]
    model = static(item, nodes, constants(old), old)
    result = changed(model, {"x": ["batch", *item]})
    assert dims(result.graph.output[0]) == ["batch", *dims(model.graph.output[0])[1:]]
    for count, flag in ((old, True), (2 * old, False), (3 * old, True)):
        others = {"flag": np.array(flag)} if "flag" in nodes else {}
        assert_item_by_item(model, result, normal(count, *item), old, **others)


@pytest.mark.parametrize("name", SINGLE)
@pytest.mark.parametrize("batch", ["batch", 4])
def test_a_batch_of_one_is_found_wherever_it_hides(name, batch):
    item, nodes, constants = SINGLE[name]
    model = static(item, nodes, constants)
    result = changed(model, {"x": [batch, *item]})
    (want,) = assert_item_by_item(model, result, normal(4, *item))
    assert batch == "batch" or dims(result.graph.output[0]) == list(want.shape)


def test_a_fixed_batch_costs_no_nodes_and_may_shrink():
    item, nodes, constants = BAKED["heads merged with the batch"]
    model, single = (static(item, nodes, constants(n), n) for n in (2, 1))
    result = changed(model, {"x": [3, *item]})
    assert_item_by_item(single, result, normal(3, *item))
    assert len(operators(result)) <= len(operators(model))
    assert_item_by_item(single, changed(model, {"x": [1, *item]}), normal(1, *item))


@pytest.mark.parametrize("old", [1, 2])
def test_a_loop_carries_the_batch(old):
    constants = {"trips": 4, "start": np.zeros((old, 8), "f"), "shape": [old, 2, 4]}
    model = static(TOKENS, LOOP.format(n=old), constants, old, "y, z")
    assert_item_by_item(model, changed(model, "batch,4,8"), normal(3 * old, *TOKENS), old, (0, 1))


def test_a_scan_carries_the_batch():
    nodes = """y, z = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
        body = b (float[1,8] s, float[1,8] e) => (float[1,8] t, float[1,2,4] o) {
            t = Add(s, e) o = Reshape(t, shape) }>(start, x)"""
    model = static(TOKENS, nodes, {"start": normal(1, 8), "shape": [1, 2, 4]}, outputs="y, z")
    assert_item_by_item(model, changed(model, "3,4,8"), normal(3, *TOKENS), axes=(0, 0))


def test_functions_and_sequences_are_looked_into():
    model = parse(
        """(float[1,4,8] x) => (float[1,16] y) {
            s = SplitToSequence<axis=1>(x, two) p = SequenceAt(s, one) y = local.Flat(p) }
        <domain: "local", opset_import: ["": 18]> Flat(a) => (b) {
            s = Constant<value_ints=[1, -1]>() b = Reshape(a, s) }""",
        {"two": 2, "one": 1},
        domains=["local"],
    )
    assert_item_by_item(model, changed(model, "3,4,8"), normal(3, *TOKENS))


def test_other_dims_stay_dynamic():
    model = parse(
        """(float[1,S,8] x) => (float[1,S,8] y) {
        n = Shape<start=1, end=2>(x) a = Concat<axis=0>(n, heads) h = Reshape(x, a)
        t = Transpose<perm=[1,0,2]>(h) p = Softmax<axis=1>(t) u = Transpose<perm=[1,0,2]>(p)
        y = Reshape(u, b) }""",
        {"heads": [2, 4], "b": [1, -1, 8]},
    )
    result = changed(model, "batch,-1,8")
    assert dims(result.graph.output[0]) == ["batch", "S", 8]
    for length in (1, 5):
        x = normal(3, length, 8)
        assert_same([np.concatenate([run(model, {"x": item[None]})[0] for item in x])], run(result, {"x": x}))


def test_random_graphs_keep_their_items_apart_or_are_refused():
    compared = 0
    for seed in range(40):
        model, _ = random_model(seed)
        first, *others = dims(model.graph.input[0])
        if first != "N" or len(model.graph.input) > 2:
            continue
        item = [size if isinstance(size, int) else 6 for size in others]
        try:
            # Optimizing at one size bakes it in, as an exporter does. A pool may be too large for that size.
            source = onnxfold.optimize(model, input_shape={"x": [1, *item]}, verify=False).model
            result = changed(source, {"x": ["batch", *item]})
        except onnxfold.OptionError:
            continue
        x, flag = normal(3, *item), np.array(seed % 2 == 0)
        parts = [run(source, {"x": one[None], "flag": flag}) for one in x]
        for got, *items in zip(run(result, {"x": x, "flag": flag}), *parts, strict=True):
            axes = [axis for axis, size in enumerate(got.shape) if size != items[0].shape[axis]]
            assert_same(np.concatenate(items, axes[0]) if axes else items[-1], got, rtol=1e-3)
        compared += 1
    assert compared >= 10


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_old_opsets(opset):
    cut = "Slice<starts=[0,1], ends=[1,3]>(a)" if opset < 10 else "Slice(a, starts, ends)"
    constants = {"c": normal(1, 1, 8), "starts": [0, 1], "ends": [1, 3], "s": [1, -1]}
    model = static(
        TOKENS, f"a = Concat<axis=1>(c, x) b = {cut} y = Reshape(b, s)", constants, opset=opset, ir=6
    )
    assert_item_by_item(model, changed(model, "batch,4,8"), normal(3, *TOKENS))


def test_a_state_input_has_the_batch_on_its_own_axis():
    model = parse(
        "(float[5,1,3] x, float[1,1,2] h) => (float[1,1,2] y) { o, y = GRU<hidden_size=2>(x, a, b, , , h) }",
        {"a": normal(1, 6, 3), "b": normal(1, 6, 2)},
    )
    result, x, h = changed(model, ["x:5,4,3", "h:1,4,2"]), normal(5, 4, 3), normal(1, 4, 2)
    want = [run(model, {"x": x[:, [item]], "h": h[:, [item]]})[0] for item in range(4)]
    assert_same([np.concatenate(want, 1)], run(result, {"x": x, "h": h}))


def test_a_state_comes_back_as_it_went_in():
    model = parse(
        "(float[2,1,4] x) => (float[2,1,4] y) { f = Reshape(x, a) p = Softmax(f) y = Reshape(p, b) }",
        {"a": [1, 8], "b": [2, 1, 4]},
    )
    x = normal(2, 3, 4)
    want = np.concatenate([run(model, {"x": x[:, [item]]})[0] for item in range(3)], 1)
    assert_same([want], run(changed(model, "2,batch,4"), {"x": x}))


def test_each_item_gets_its_own_random_numbers():
    model = static(ROW, "r = RandomNormal<shape=[1,6]>() y = Add(x, r)", {})
    first, second = run(changed(model, "2,6"), {"x": np.zeros((2, 6), "f")})[0]
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("nodes", "constants", "old", "message"),
    [
        ("y = Softmax<axis=0>(x)", {}, 1, "Softmax 'Softmax -> y' mixes the items"),
        ("r = ReduceMean(x) y = Sub(x, r)", {}, 1, "ReduceMean .* mixes"),
        ("t = Transpose(x) y = MatMul(x, t)", {}, 1, "MatMul .* mixes"),
        ("q, s, z = DynamicQuantizeLinear(x) y = Cast<to=1>(q)", {}, 1, "DynamicQuantizeLinear .* mixes"),
        ("f = Reshape(x, s) y = Softmax(f)", {"s": [-1]}, 2, "Softmax .* mixes"),
        ("y = Gather(x, i)", {"i": [1, 0]}, 2, "Gather .* mixes"),
        ("y = Add(x, c)", {"c": normal(2, 6)}, 2, "'c', which differs between the 2 items"),
        ("y = Reshape(x, s)", {"s": [3, 4]}, 2, "cuts the batch up"),
        ("y = Tile(x, r)", {"r": [2, 1]}, 2, "interleaves the items"),
        ("n = NonZero(x) y = Cast<to=1>(n)", {}, 1, "NonZero .* --outputs can cut"),
        (
            """r = ReduceMax(x, one) c = Cast<to=9>(r) y = If(c) <then_branch = a () => (float[1,6] p) {
            p = Neg(x) }, else_branch = b () => (float[1,6] q) { q = Abs(x) }>""",
            {},
            1,
            "If .* decides once",
        ),
    ],
)
def test_what_cannot_be_batched_is_refused(nodes, constants, old, message):
    with pytest.raises(onnxfold.OptionError, match=message):
        changed(static(ROW, nodes, constants, old), "4,6")
