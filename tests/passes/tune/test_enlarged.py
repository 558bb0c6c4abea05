import numpy as np
import pytest

from tests.support import check_plainly, make_feed, normal, parse, rewritten

EARLY = "conv-before-resize"
CONSTANTS = {
    "w": normal(2, 4, 1, 1),
    "both": normal(2, 7, 1, 1),
    "other": normal(2, 7, 1, 1, seed=1),
    "many": normal(5, 4, 1, 1),
    "square": normal(2, 4, 3, 3),
    "eight": normal(2, 8, 1, 1),
    "b": normal(2),
    "double": np.float32([1, 1, 2, 2]),
    "half": np.float32([1, 1, 0.5, 0.5]),
    "widen": np.float32([1, 2, 2, 2]),
    "two": np.float32([2, 2]),
    "sizes": np.int64([2, 4, 6, 8]),
    "corners": np.float32([0, 0, 0, 0, 1, 1, 1.5, 1.5]),
}


def model_of(nodes, opset=18):
    return parse(
        f"(float[2,4,3,4] x, float[2,3,6,8] skip) => (float[2,?,?,?] y) {{ {nodes} }}", CONSTANTS, opset=opset
    )


@pytest.mark.parametrize(
    ("resize", "opset"),
    [
        ('Resize(x, "", double)', 18),
        ('Resize<mode="cubic">(x, "", "", sizes)', 13),
        ('Resize<mode="linear", axes=[3,2]>(x, "", two)', 18),
        ("Upsample(x, double)", 9),
    ],
)
@pytest.mark.parametrize(
    "layers",
    [
        "y = Conv(r, w, b)",
        "c = Concat<axis=1>(skip, r) y = Conv(c, both, b)",
        "c = Concat<axis=1>(r, skip) p = Conv(c, both, b) q = Conv(c, other) y = Mul(p, q)",
    ],
)
def test_the_resize_comes_to_read_a_conv(resize, opset, layers):
    model = model_of(f"r = {resize} {layers}", opset)
    nodes = check_plainly(model, [make_feed(model)], only=[EARLY]).model.graph.node
    assert {node.op_type for node in nodes if "x" in node.input} == {"Conv"}


@pytest.mark.parametrize(
    "nodes",
    [
        'r = Resize(x, "", half) y = Conv(r, w)',
        'r = Resize(x, "", widen) y = Conv(r, eight)',
        'r = Resize(x, "", double) y = Conv(r, many)',
        'r = Resize(x, "", double) y = Conv(r, square)',
        'r = Resize(x, "", double) y = Conv<pads=[1,1,1,1]>(r, w, b)',
        'r = Resize(x, "", double) c = Conv(r, w) y = Concat<axis=1>(c, r)',
        'r = Resize(x, "", double) c = Concat<axis=2>(r, r) y = Conv(c, w)',
        'r = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, corners, double) y = Conv(r, w)',
        'r = Resize<mode="linear">(x, "", double) c = Conv(r, w) y = Floor(c)',
    ],
    ids=["smaller", "channels", "wider", "window", "padded", "shared", "rows", "crop", "step"],
)
def test_convs_that_stay(nodes):
    assert not rewritten(model_of(nodes), only=[EARLY]).rules
