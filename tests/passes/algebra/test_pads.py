import numpy as np
import pytest

from tests.passes.algebra.support import becomes
from tests.support import ORT_ONLY, normal

WEIGHTS = {"w": normal(2, 2, 3, 3), "never": np.float32(-np.inf), "one": np.float32(1)}
PADS = {
    "edge": [0, 0, 1, 0, 0, 0, 1, 2],
    "channel": [1, 0, 0, 0, 0, 0, 0, 0],
    "crop": [0, 0, -1, 0, 0, 0, 1, 1],
}
MAX, AVERAGE = "MaxPool<kernel_shape=[3,3]", "AveragePool<kernel_shape=[3,3]"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = Pad(x, edge) y = Conv<pads=[1,0,0,1], strides=[2,2]>(p, w)", "Conv"),
        ('p = Pad(x, edge) y = Conv<auto_pad="VALID">(p, w)', "Conv"),
        ('p = Pad(x, pair, "", last) y = Conv(p, w)', "Conv"),
        ("p = Pad(x, edge) q = Pad(p, edge) y = Conv(q, w)", "Conv"),
        ("p = Pad(x, edge) t = Transpose<perm=[0,1,3,2]>(p) y = Conv(t, w)", "Transpose Conv"),
        ("p = Pad(x, edge, one) y = Pad(p, edge)", None),
        ("p = Pad(x, crop) y = Pad(p, edge)", None),
        ('p = Pad(x, edge) y = Conv<auto_pad="SAME_UPPER">(p, w)', None),
        ('p = Pad<mode="edge">(x, edge) y = Conv(p, w)', None),
        ("p = Pad(x, edge, one) y = Conv(p, w)", None),
        ("p = Pad(x, channel) y = Conv(p, w)", None),
        ("p = Pad(x, crop) y = Conv(p, w)", None),
        (f"p = Pad(x, edge) y = {AVERAGE}>(p)", "AveragePool"),
        (f"p = Pad(x, edge) y = {AVERAGE}, pads=[1,0,0,0], count_include_pad=1>(p)", "AveragePool"),
        (f"p = Pad(x, edge) y = {AVERAGE}, pads=[1,0,0,0]>(p)", None),
        (f"p = Pad(x, edge) y = {AVERAGE}, strides=[2,2], ceil_mode=1>(p)", None),
        ("p = Pad(x, edge) y = AveragePool<kernel_shape=[2,2]>(p)", None),
        (f"p = Pad(x, edge) y = {MAX}>(p)", None),
        (f"p = Pad(x, edge, never) y = {MAX}>(p)", "MaxPool"),
        (f"r = Relu(x) p = Pad(r, edge) y = {MAX}>(p)", "Relu MaxPool"),
        (f"r = Relu(x) p = Pad(r, edge, one) y = {MAX}>(p)", "Relu Pad MaxPool"),
        ("c = Conv<pads=[2,2,2,2]>(x, w) y = Slice(c, start, back, last)", "Conv"),
        ("c = Conv<pads=[2,2,2,4], strides=[1,2]>(x, w) y = Slice(c, start, back, last)", "Conv"),
        ("c = Conv<pads=[1,1,1,1]>(x, w) y = Slice(c, start, back, last)", None),
        ('p = Pad<mode="reflect">(x, pair, "", last) c = Conv(p, w) y = Slice(c, start, back, last)', None),
        ('p = Pad<mode="reflect">(x, wide) c = Conv(p, w) y = Slice(c, start, back, last)', "Pad Conv"),
    ],
)
def test_padding(body, expected):
    lists = PADS | {"pair": [1, 2], "last": [-1], "start": [1], "back": [-2], "wide": [0, 0, 0, 3] * 2}
    weights = WEIGHTS | {name: np.array(numbers) for name, numbers in lists.items()}
    becomes(expected, f"(float[N,2,6,7] x) => (float[?,2,?,?] y) {{ {body} }}", weights, target=ORT_ONLY)


def test_pads_as_attributes():
    body = "p = Pad<pads=[0,0,1,1,0,0,0,0]>(x) q = Pad<pads=[0,0,0,1,0,0,2,0]>(p) y = Conv(q, w)"
    becomes("Conv", f"(float[N,2,6,7] x) => (float[N,2,?,?] y) {{ {body} }}", WEIGHTS, opset=9)


def test_maxpool_indices_count_the_padding():
    body = f"p = Pad(x, edge, never) y, i = {MAX}>(p)"
    text = f"(float[N,2,6,7] x) => (float[N,2,?,?] y, int64[N,2,?,?] i) {{ {body} }}"
    becomes(None, text, WEIGHTS | {"edge": np.array(PADS["edge"])})


@pytest.mark.parametrize(
    ("body", "length", "expected"),
    [
        ("c = Conv<pads=[4,4], dilations=[2]>(x, w) y = Slice(c, start, end, last)", 0, None),
        ("p = Pad(x, both) y = AveragePool<kernel_shape=[3]>(p)", 0, None),
        ("c = Conv(x, w) p = Pad(c, both) y = AveragePool<kernel_shape=[3]>(p)", 3, "Conv AveragePool"),
    ],
)
def test_padding_stays_where_the_input_may_be_empty(body, length, expected):
    lists = {"start": [0], "end": [-4], "last": [2], "both": [0, 0, 2] * 2}
    weights = {"w": normal(2, 2, 3), **{name: np.array(numbers) for name, numbers in lists.items()}}
    feeds = [{"x": normal(2, 2, length)}]
    becomes(
        expected, f"(float[N,2,T] x) => (float[N,2,?] y) {{ {body} }}", weights, feeds=feeds, target=ORT_ONLY
    )
