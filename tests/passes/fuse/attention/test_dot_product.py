import numpy as np
import pytest
from onnx import helper

from scripts.runtime_version import IS_OLD_RUNTIME
from tests.passes.fuse.broadcasting import converted
from tests.support import check, make_feed, normal, parse, run

LOWEST = np.finfo(np.float32).min
FLOATS = {
    "zero": 0,
    "one": 1,
    "scale": 0.3,
    "cap": 2,
    "lowest": LOWEST,
    "hidden": -np.inf,
    "large": -1e9,
    "small": -20,
}
LISTS = {
    "heads": [0, 0, 4, 2], "groups": [0, 0, 2, 2], "packed": [0, 0, 8], "qkv": [0, 0, 3, 4, 2], "a2": [2],
    "a1": [1], "twice": [1, 1, 2, 1, 1], "first_twice": [1, 2, 1, 1, 1], "merged": [0, 4, -1, 2],
    "repeats": [0, 0, 1, 1], "rows": [-1, 5, 2], "square": [-1, 4, 5, 5], "flat": [-1, 5, 5],
    "unflat": [-1, 4, 5, 2], "i0": 0, "i1": 1, "i2": 2,
}  # fmt: skip
WEIGHTS = {name: np.float32(v) for name, v in FLOATS.items()} | {
    name: np.array(v) for name, v in LISTS.items()
}
WEIGHTS |= {"causal": np.triu(np.full((5, 5), -np.inf, np.float32), 1), "bias": normal(4, 5, 5)}
WEIGHTS |= {"window": np.triu(np.full((5, 5), LOWEST), 2)}
WEIGHTS |= {f"w{name}": normal(8, 8, seed=seed) / 8 for seed, name in enumerate("qkv")}
REGULAR = {"fuse-attention": {"regular_inputs": True}}
PASSES = ["remove-no-ops", "fuse-attention"]
INPUTS = "float[B,S,8] q, float[B,T,8] k, float[B,T,8] v"
FIXED = INPUTS.replace("B", "2").replace("S", "5").replace("T", "5")
SCALED = "s = Mul(p, scale)"
zeroes_hidden_rows = pytest.mark.skipif(IS_OLD_RUNTIME, reason="older releases give other rows")


def split(name, target="heads"):
    return f"{name}r = Reshape({name}, {target}) {name}h = Transpose<perm=[0,2,1,3]>({name}r) "


HEADS = split("q") + split("k") + split("v")
SELF_HEADS = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) " + HEADS


def attention(scores=SCALED, heads=HEADS, inputs=INPUTS, weights="w = Softmax(s)", outputs=""):
    return parse(
        f"""({inputs}) => (float[?,?,8] y{outputs}) {{ {heads}
        kt = Transpose<perm=[0,1,3,2]>(kh) p = MatMul(qh, kt) {scores} {weights} o = MatMul(w, vh)
        t = Transpose<perm=[0,2,1,3]>(o) y = Reshape(t, packed) }}""",
        WEIGHTS,
        opset=23,
    )


def fused(model, options=REGULAR, **details):
    return check(model, only=PASSES, options=options, **details)


def attributes(result):
    (node,) = [node for node in result.model.graph.node if node.op_type == "Attention"]
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def padded_feeds(model, name="m"):
    """The first row of the batch hides every key, as left padding does for the first queries."""
    feeds = [make_feed(model, 0), make_feed(model, 1)]
    for feed in feeds:
        feed[name] = (feed[name] > 0).astype(feed[name].dtype)
        feed[name][0] = 0
    return feeds


@pytest.mark.parametrize(
    "scores", [SCALED, "s = Div(p, cap)", "a = Div(p, cap) b = Tanh(a) s = Mul(cap, b)", "s = Identity(p)"]
)
def test_heads_and_scales_are_taken_in(scores):
    assert fused(attention(scores)).ops == ["Attention"]


@pytest.mark.parametrize(
    ("scores", "kind"),
    [
        ("i = Sub(one, m) b = Mul(i, lowest) a = Mul(p, scale) s = Add(b, a)", "float"),
        ("b = Where(m, zero, lowest) s = Add(p, b)", "bool"),
        ("a = Mul(p, scale) s = Where(m, a, lowest)", "bool"),
        ("n = Not(m) s = Where(n, large, p)", "bool"),
        ("b = Where(m, zero, lowest) a = Add(p, b) s = Mul(a, scale)", "bool"),
    ],
)
@pytest.mark.parametrize("shape", ["B,1,1,T", "B,1,S,T", "B,4,S,1", "T"])
def test_masks_of_any_shape_keep_their_hidden_rows(scores, kind, shape):
    model = attention(scores, inputs=f"{INPUTS}, {kind}[{shape}] m")
    assert "Softmax" not in fused(model, feeds=padded_feeds(model)).ops


@zeroes_hidden_rows
def test_pytorchs_guard_against_rows_of_minus_infinity_is_taken_in():
    scores, inputs = "b = Where(m, zero, hidden) s = Add(p, b)", f"{INPUTS}, bool[B,1,S,T] m"
    guarded = attention(scores, inputs=inputs, weights="x = Softmax(s) n = IsNaN(x) w = Where(n, zero, x)")
    assert fused(guarded, feeds=padded_feeds(guarded)).ops == ["Where", "Attention"]


@pytest.mark.parametrize(
    ("scores", "kind"),
    [
        ("b = Where(m, zero, hidden) s = Add(p, b)", "bool"),
        ("a = Where(m, p, hidden) s = Mul(a, scale)", "bool"),
        ("b = Log(m) s = Add(p, b)", "float"),
        ("a = Where(m, p, lowest) b = Where(m, zero, lowest) c = Add(a, b) s = Mul(c, scale)", "bool"),
    ],
)
def test_unguarded_rows_of_minus_infinity_stay_nan(scores, kind):
    model = attention(scores, inputs=f"{INPUTS}, {kind}[B,1,S,T] m")
    feeds = padded_feeds(model)
    assert np.isnan(run(model, feeds[0])[0][0]).all()
    assert "Attention" in fused(model, feeds=feeds).ops


def test_a_hidden_row_in_float16_keeps_its_scores():
    model = parse(
        """(float16[2,5,8] q, float16[2,5,8] k, float16[2,5,8] v, bool[2,1,5,5] m) => (float16[2,5,8] y) {"""
        + f"""{HEADS} kt = Transpose<perm=[0,1,3,2]>(kh) p = MatMul(qh, kt) b = Where(m, zero, lowest)
        s = Add(p, b) w = Softmax(s) o = MatMul(w, vh) t = Transpose<perm=[0,2,1,3]>(o)
        y = Reshape(t, packed) }}""",
        WEIGHTS | {"zero": np.float16(0), "lowest": np.finfo(np.float16).min},
        opset=23,
    )
    feed = {name: v if name == "m" else v / 3 for name, v in padded_feeds(model)[0].items()}
    assert "Attention" in fused(model, {"fuse-attention": {"float16": True}}, feeds=[feed], rtol=0.01).ops


def test_a_where_that_hides_nan_needs_consent():
    model = attention("s = Where(m, p, lowest)", inputs=f"{FIXED}, bool[5] m")
    feed = make_feed(model) | {"m": np.arange(5) < 4}
    feed["k"][:, 4] = np.nan
    assert "regular_inputs" in fused(model, options={}, feeds=[feed]).log.skips[0].reason


def test_an_opset_is_no_consent_to_let_nan_through():
    model = attention("s = Where(m, p, lowest)", inputs=f"{FIXED}, bool[5] m")
    feed = make_feed(model) | {"m": np.arange(5) < 4}
    feed["k"][:, 4] = np.nan
    assert "masked NaN" in converted(model, [feed]).log.skips[0].reason


def test_a_where_is_fused_if_a_nan_would_be_in_the_values_too():
    model = attention("s = Where(m, p, lowest)", SELF_HEADS, "float[2,5,8] x, bool[5] m")
    feed = make_feed(model) | {"m": np.arange(5) < 4}
    feed["x"][0, 4, 1] = np.nan
    assert "Attention" in converted(model, [feed]).ops


@zeroes_hidden_rows
@pytest.mark.parametrize("names", [["pk"], ["pv"], ["pk", "pv"]])
def test_nan_in_a_cache_gives_what_pytorchs_guard_gave(names):
    heads = SELF_HEADS.replace("kh", "kn").replace("vh", "vn")
    model = attention(
        heads=heads + "kh = Concat<axis=2>(pk, kn) vh = Concat<axis=2>(pv, vn)",
        inputs="float[B,S,8] x, float[B,4,P,2] pk, float[B,4,P,2] pv",
        weights="e = Softmax(s) n = IsNaN(e) w = Where(n, zero, e)",
    )
    feeds = [make_feed(model), make_feed(model, P=0)]
    for name in names:
        feeds[0][name][0, 1, 2] = np.nan
    assert "Attention" in converted(model, feeds).ops


@pytest.mark.parametrize("heads", [HEADS, SELF_HEADS], ids=["separate", "projected"])
def test_each_dynamic_size_may_broadcast(heads, monkeypatch):
    # With so many guards, the fusion would not save a node.
    monkeypatch.setattr(
        "onnxfold.passes.fuse.attention.dot_product.smallest", lambda options: next(options, None)
    )
    tensors = {"q": "BS", "k": "BT", "v": "BT"} if heads is HEADS else {"x": "BS"}
    declared = "".join(f"float[{batch},{length},8] {name}, " for name, (batch, length) in tensors.items())
    scores = "a = Mul(p, scale) s = Add(a, m)"
    keys = "T" if heads is HEADS else "S"
    model = attention(scores, heads, f"{declared}float[B,1,S,{keys}] m")
    full = make_feed(model)
    axes = [(name, axis) for name in tensors for axis in (0, 1)] + [("m", axis) for axis in (0, 2, 3)]
    feeds = [full]
    for name, axis in set(axes) - {("v", 1), ("x", 1)}:  # The source refuses these two.
        feeds.append(full | {name: full[name].take([0], axis)})
    assert "Attention" in converted(model, feeds).ops


def test_flags_other_than_0_and_1_keep_their_rows():
    scores = "f = Cast<to=1>(m) i = Sub(one, f) b = Mul(i, lowest) a = Mul(p, scale) s = Add(b, a)"
    model = attention(scores, SELF_HEADS, "float[2,5,8] x, int64[2,1,1,5] m")
    feeds = [make_feed(model) | {"m": np.full((2, 1, 1, 5), flag)} for flag in (-1, 0, 1)]
    assert "Attention" in converted(model, feeds).ops


def test_sizes_that_may_be_empty_need_consent():
    model = attention(heads=SELF_HEADS, inputs="float[B,S,8] x")
    result = fused(model, options={}, feeds=[make_feed(model, B=0)])
    assert "Attention" not in result.ops
    assert "regular_inputs" in result.log.skips[0].reason
    assert any("empty batch" in note for note in fused(model).log.notes)
    assert fused(attention(inputs=FIXED), options={}).ops == ["Attention"]


@pytest.mark.parametrize(("mask", "is_causal"), [("causal", 1), ("window", None), ("bias", None)])
def test_only_a_triangle_is_causal(mask, is_causal):
    result = fused(attention(f"s = Add(p, {mask})", inputs=FIXED), options={})
    assert attributes(result).get("is_causal") == is_causal


def repeated(name, how):
    spelling = {
        "expand": "{0}u = Unsqueeze({0}g, a2) {0}e = Expand({0}u, twice) {0}h = Reshape({0}e, merged) ",
        "gather": "{0}h = Gather<axis=1>({0}g, repeats) ",
        "tiled": "{0}u = Unsqueeze({0}g, a1) {0}e = Expand({0}u, first_twice) {0}h = Reshape({0}e, merged) ",
    }
    return split(name, "groups").replace(f"{name}h", f"{name}g") + spelling[how].format(name)


@pytest.mark.parametrize(("how", "groups"), [("expand", 2), ("gather", 2), ("tiled", None)])
def test_repeated_heads_are_grouped_only_in_the_operators_order(how, groups):
    heads = split("q") + repeated("k", how) + repeated("v", how)
    result = fused(attention(heads=heads, inputs="float[B,S,8] q, float[B,T,4] k, float[B,T,4] v"))
    assert (attributes(result).get("kv_num_heads") == 2) == (groups == 2)


def test_a_packed_projection_is_sliced():
    heads = """r = Reshape(x, qkv) a = Transpose<perm=[2,0,3,1,4]>(r)
        qh = Gather(a, i2) kh = Gather(a, i0) vh = Gather(a, i1)"""
    assert fused(attention(heads=heads, inputs="float[B,S,24] x")).counts == {"Slice": 3, "Attention": 1}


def test_sequence_first_operands_are_transposed():
    heads = HEADS.replace("[0,2,1,3]", "[1,2,0,3]")
    result = fused(attention(heads=heads, inputs="float[S,B,8] q, float[T,B,8] k, float[T,B,8] v"))
    assert result.counts == {"Transpose": 3, "Attention": 1}


@pytest.mark.parametrize("past", [0, 3])
def test_a_cache_is_appended_by_the_operator(past):
    heads = (
        HEADS.replace("kh", "kn").replace("vh", "vn")
        + "kh = Concat<axis=2>(pk, kn) vh = Concat<axis=-2>(pv, vn)"
    )
    inputs = INPUTS.replace("T", "S") + ", float[B,4,P,2] pk, float[B,4,P,2] pv, float[B,1,1,1] m"
    model = attention("s = Add(p, m)", heads, inputs, outputs=", float[B,4,?,2] kh, float[B,4,?,2] vh")
    result = fused(model, feeds=[make_feed(model, P=past)])
    assert len(result.model.graph.node[-1].output) == 3


def test_heads_that_share_an_axis_with_the_batch():
    model = parse(
        f"""(float[B,5,8] q, float[B,5,8] k, float[B,5,8] v, float[B,1,5,5] m) => (float[B,5,8] y) {{
        {HEADS}
        q3 = Reshape(qh, rows) k3 = Reshape(kh, rows) v3 = Reshape(vh, rows)
        kt = Transpose<perm=[0,2,1]>(k3)
        p = MatMul(q3, kt) p4 = Reshape(p, square) s4 = Add(p4, m) s = Reshape(s4, flat) w = Softmax(s)
        o = MatMul(w, v3) o4 = Reshape(o, unflat)
        t = Transpose<perm=[0,2,1,3]>(o4) y = Reshape(t, packed) }}""",
        WEIGHTS,
        opset=23,
    )
    assert fused(model).ops[-1] == "Attention"


def test_one_head_in_three_axes():
    model = parse(
        f"""({INPUTS}, bool[B,S,T] m) => (float[B,S,8] y) {{ kt = Transpose<perm=[0,2,1]>(k)
        p = MatMul(q, kt) a = Mul(p, scale) s = Where(m, a, lowest) w = Softmax(s) y = MatMul(w, v) }}""",
        WEIGHTS,
        opset=23,
    )
    assert "Attention" in fused(model).ops


@pytest.mark.parametrize(
    "model",
    [
        attention(weights="w = Softmax<axis=2>(s)"),
        attention(outputs=", float[B,4,S,T] w"),
        attention("n = Neg(scale) s = Mul(p, n)"),
        attention("s = Where(m, p, small)", inputs=f"{INPUTS}, bool[B,1,S,T] m"),
        attention("a = Add(p, m) s = Tanh(a)", inputs=f"{INPUTS}, float[B,1,S,T] m"),
        attention("a = Tanh(p) s = Add(a, causal)", inputs=FIXED),
        attention(weights="x = Softmax(s) h = Cast<to=10>(x) w = Cast<to=1>(h)"),
        attention(inputs="float[B,S,8] q, float[1,T,8] k, float[1,T,8] v"),
        attention("s = Add(p, m)", inputs=INPUTS.replace("B", "1") + ", float[B,1,S,T] m"),
    ],
)
def test_near_misses_stay(model):
    assert "Attention" not in fused(model).ops


@pytest.mark.parametrize(("options", "fuses"), [({}, False), ({"float16": True}, True)])
def test_float16_needs_consent(options, fuses):
    model = parse(
        """(float16[2,4,5,8] q) => (float16[2,4,5,8] y) { k = Transpose<perm=[0,1,3,2]>(q) p = MatMul(q, k)
        c = Cast<to=1>(p) s = Softmax(c) w = Cast<to=10>(s) y = MatMul(w, q) }""",
        opset=23,
    )
    feeds = [{"q": normal(2, 4, 5, 8, dtype=np.float16) / 2}]
    assert (fused(model, {"fuse-attention": options}, feeds=feeds, rtol=0.01).ops == ["Attention"]) == fuses


def test_weights_that_are_reshaped_to_broadcast_over_the_values_stay():
    model = parse(
        """(float[2,1,5,8] q) => (float[2,2,5,8] y) { k = Transpose<perm=[0,1,3,2]>(q) p = MatMul(q, k)
        s = Softmax(p) w = Reshape(s, flat) y = MatMul(w, q) }""",
        WEIGHTS,
        opset=23,
    )
    assert "Attention" not in fused(model).ops
