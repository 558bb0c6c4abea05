import numpy as np
import pytest

from tests.passes.tune.models import conv
from tests.support import check, make_feed, normal, parse, rewritten

PAD = "pad-channels"
WEIGHTS = {
    "up": normal(6, 3, 1, 1),
    "bias": normal(6),
    "down": normal(4, 6, 3, 3),
    "depth": normal(6, 1, 3, 3),
    "twice": normal(12, 1, 1, 1),
    "square": normal(6, 6, 1, 1),
    "half": normal(6, 6, 1, 1, dtype=np.float16),
    "squeeze": normal(2, 6, 1, 1),
    "excite": normal(6, 2, 1, 1),
    "slope": normal(6, 1, 1),
    "variance": np.abs(normal(6)) + 1,
    "double": np.float32([1, 1, 2, 2]),
    "widen": np.float32([1, 2, 1, 1]),
    "wide": normal(4, 12, 1, 1),
}


def between(nodes, outputs="", last="down"):
    text = f"""(float[N,3,5,5] x) => (float[N,4,?,?] y {outputs}) {{
        a = Conv(x, up, bias) {nodes} y = Conv(b, {last}) }}"""
    return parse(text, WEIGHTS)


def padded(model, multiple=8, how=check, **more):
    return how(model, only=[PAD], options={PAD: {"multiple": multiple}}, **more)


@pytest.mark.parametrize(
    "nodes",
    [
        "b = Relu(a)",
        "b = PRelu(a, slope)",
        "b = Conv<group=6>(a, depth, bias)",
        "b = BatchNormalization(a, bias, bias, bias, variance)",
        "b = MaxPool<kernel_shape=[2,2]>(a)",
        'b = Resize(a, "", double)',
        "r = Conv(a, square) b = Add(a, r)",
        "m = ReduceMax(x) b = Mul(a, m)",
        "g = GlobalAveragePool(a) s = Conv(g, squeeze) r = Relu(s) e = Conv(r, excite) b = Mul(a, e)",
    ],
)
@pytest.mark.parametrize("multiple", [4, 16])
def test_channels_are_padded_up_to_the_next_conv(nodes, multiple):
    result = padded(between(nodes), multiple)
    convs = [node for node in result.model.graph.node if node.op_type == "Conv"]
    filters = [len(result.weight(node.input[1])) for node in convs]
    assert filters[0] == max(multiple, 8) and not any(count % multiple for count in filters[:-1])


def test_a_conv_that_reads_two_channels_for_each_filter_ends_the_search():
    model = parse(
        """(float[N,3,5,5] x) => (float[N,4,3,3] y) { a = Conv(x, up) e = Conv(x, more)
        g = Conv<group=6>(e, pairs) b = Add(a, g) y = Conv(b, down) }""",
        WEIGHTS | {"more": normal(12, 3, 1, 1), "pairs": normal(6, 2, 1, 1)},
    )
    assert not padded(model).rules


def test_an_infinite_input_makes_no_new_nan():
    weights = {name: np.abs(WEIGHTS[name]) for name in ("up", "bias", "down")}
    model = parse(
        "(float[1,3,5,5] x) => (float[1,4,3,3] y) { a = Conv(x, up, bias) y = Conv(a, down) }", weights
    )
    feed = make_feed(model)
    feed["x"][0, 0, 0, 0] = np.inf
    assert padded(model, feeds=[feed]).rules == {PAD: 1}


@pytest.mark.parametrize(
    "model",
    [
        between("b = Relu(a)", ", float[N,6,5,5] b"),
        between("b = Softmax<axis=1>(a)"),
        between("b = Conv<group=6>(a, twice)", last="wide"),
        between('b = Resize(a, "", widen)', last="wide"),
        between("s = Shape(a) b = Relu(a)", ", int64[4] s"),
        between("b, i = MaxPool<kernel_shape=[2,2]>(a)", ", int64[N,6,4,4] i"),
        between("t = Transpose<perm=[0,1,3,2]>(a) b = Add(a, t)"),
        between("b = Relu(a) c = Conv(b, square) z = Floor(c)", ", float[N,6,5,5] z"),
        between("c = Conv(a, square) f = Floor(c) b = Add(a, f)"),
        between("h = Cast<to=10>(a) c = Conv(h, half) b = Cast<to=1>(c)"),
    ],
    ids=[
        "output",
        "softmax",
        "multiplier",
        "resize",
        "shape",
        "indices",
        "unknown",
        "step",
        "inner step",
        "half",
    ],
)
def test_channels_that_something_else_sees_stay(model):
    assert not padded(model, how=rewritten).rules


def test_a_bad_multiple_is_reported():
    result = padded(between("b = Relu(a)"), 0, how=rewritten)
    assert not result.rules and "from 2 to 256" in result.log.skips[0].reason


@pytest.mark.parametrize("opset", [10, 18])
def test_an_odd_number_of_input_channels_gets_zeros(opset):
    model = conv("N,9,H,4", np.abs(normal(8, 9, 1, 3)), "pads=[0,1,0,1]", opset=opset)
    feed = make_feed(model)
    feed["x"][0, 0, 0, 0] = np.inf
    result = padded(model, feeds=[feed])
    assert (
        result.ops[:2] == ["Pad", "Conv"]
        and result.weight(result.model.graph.node[1].input[1]).shape[1] == 16
    )


@pytest.mark.parametrize(("channels", "group"), [(3, 1), (10, 1), (18, 2)], ids=["few", "even", "groups"])
def test_input_channels_that_stay(channels, group):
    model = conv(f"N,{channels},4,4", (8, channels // group, 1, 1), f"group={group}")
    assert not padded(model, how=rewritten).rules
