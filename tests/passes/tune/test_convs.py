import itertools

import numpy as np
import pytest

from tests.passes.tune.models import conv
from tests.support import check, check_plainly, make_feed, normal, parse, rewritten

GEMM, ROW = "conv-to-gemm", "conv-to-2d"
ANY_LENGTH = {GEMM: {"max_positions": 0}}


def feeds(model, *lengths):
    return [make_feed(model, index, N=(2, 0, 1)[index], L=length) for index, length in enumerate(lengths)]


WINDOWS = [
    (taps, f"strides=[{stride}], dilations=[{dilation}], pads=[{before},{after}]")
    for taps, stride, dilation, (before, after) in itertools.product(
        (1, 3, 10), (1, 2), (1, 2), ((0, 0), (4, 1))
    )
]


@pytest.mark.parametrize(("taps", "attributes"), WINDOWS)
@pytest.mark.parametrize("length", ["20", "L"])
def test_every_window_becomes_a_product(taps, attributes, length):
    model = conv(f"N,3,{length}", (4, 3, taps), attributes)
    result = check_plainly(model, feeds(model, 20, 19, 23), enable=[GEMM], options=ANY_LENGTH)
    assert "Conv" not in result.ops and result.rules[GEMM] == 1


@pytest.mark.parametrize(("taps", "attributes"), WINDOWS[8:16])
def test_every_window_runs_along_a_row(taps, attributes):
    model = conv("N,4,L", (6, 2, taps), f"{attributes}, group=2")
    result = check_plainly(model, feeds(model, 20, 19, 23), enable=[ROW])
    assert [t.dims for t in result.model.graph.initializer if len(t.dims) > 1] == [[6, 2, 1, taps]]


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(("length", "stride"), [("L", 1), ("9", 2), ("10", 3)])
@pytest.mark.parametrize("name", [GEMM, ROW])
def test_automatic_pads(name, length, stride, mode):
    model = conv(f"N,3,{length}", (4, 3, 4), f'auto_pad="{mode}", strides=[{stride}]')
    assert check(model, feeds=feeds(model, 9), enable=[name], options=ANY_LENGTH).rewrites_of(name) == 1


def test_automatic_pads_that_depend_on_a_dynamic_length_stay():
    model = conv("N,3,L", (4, 3, 4), 'auto_pad="SAME_UPPER", strides=[2]')
    assert rewritten(model, enable=[GEMM, ROW], options=ANY_LENGTH).ops == ["Conv"]


def test_pointwise_convs_alone_can_be_taken_at_any_length():
    model = conv("N,3,L", (4, 3, 1), after="Conv<pads=[1,1]>(c, v)", v=normal(400, 4, 3))
    result = check(model, only=[GEMM], options={GEMM: {"pointwise": True}})
    assert (result.counts["MatMul"], result.counts["Conv"]) == (1, 1)


@pytest.mark.parametrize("opset", [7, 10, 11, 13])
@pytest.mark.parametrize("name", [GEMM, ROW])
def test_old_opsets(name, opset):
    model = conv("N,32,18", (32, 32, 3), "pads=[1,1]", opset=opset)
    assert check(model, enable=[name]).rewrites_of(name) == 1


@pytest.mark.parametrize("name", [GEMM, ROW])
def test_a_column_counts_as_one_dimension_and_an_image_does_not(name):
    assert check(conv("N,32,20,1", (32, 32, 3, 1)), enable=[name]).rewrites_of(name) == 1
    for x, attributes in (("N,32,20,2", ""), ("N,32,20,W", ""), ("N,32,20,1", "pads=[0,1,0,0]")):
        assert not rewritten(conv(x, (32, 32, 3, 1), attributes), enable=[name]).rewrites_of(name)


def test_taps_that_see_only_padding_are_dropped():
    result = check(conv("N,8,1", (4, 8, 3), "pads=[1,1]"), enable=[GEMM])
    assert max(np.prod(t.dims) for t in result.model.graph.initializer) == 4 * 8
    assert not {"Pad", "Gather"} & set(result.ops)


def test_the_frames_of_a_dft_are_copied_in_blocks_even_before_a_root():
    model = conv("N,1,80", (6, 1, 32), "strides=[16]", bias=False, after="Abs(c)")
    result = check(model, enable=[GEMM])
    (gather,) = (node for node in result.model.graph.node if node.op_type == "Gather")
    assert result.weight(gather.input[1]).tolist() == [[0, 1], [1, 2], [2, 3], [3, 4]]


@pytest.mark.parametrize("name", [GEMM, ROW])
def test_layers_in_a_row_stay_in_the_new_layout_inside_a_branch(name):
    model = parse(
        """(float[N,4,6] x, bool on) => (float[N,4,?] y) { y = If(on) <
        then_branch = t () => (float[N,4,?] d) { a = Conv(x, v) r = Relu(a) d = Conv(r, w) },
        else_branch = e () => (float[N,4,?] n) { n = Neg(x) }> }""",
        {"v": normal(5, 4, 3), "w": normal(4, 5, 2)},
    )
    result = check(model, enable=[name])
    assert result.rewrites_of(name) == 2
    assert result.counts["Transpose" if name == GEMM else "Unsqueeze"] == (2 if name == GEMM else 1)


@pytest.mark.parametrize(
    "model",
    [
        conv("N,3,40", (4, 3, 3)),
        conv("N,3,L", (4, 3, 3)),
        conv("N,4,8", (4, 2, 3), "group=2"),
        conv("N,3,8", (4, 3, 3), 'auto_pad="SAME_UPPER", dilations=[2]'),
        conv("N,3,1", np.where(np.arange(3) == 0, np.inf, normal(4, 3, 3)).astype("f"), "pads=[1,1]"),
        conv("N,3,8", normal(4, 3, 3, dtype=np.float16), result="float16"),
        conv("N,3,8", (4, 3, 3), after="QuantizeLinear(c, s)", result="uint8", s=np.float32(0.1)),
        conv("N,64,8", (64, 64, 3), after="Conv(c, w)"),
        conv("N,3,1", (4, 3, 1), "pads=[1,0], strides=[2]"),
    ],
    ids=["long", "dynamic", "groups", "auto", "infinite", "half", "quantized", "shared", "all-padding"],
)
def test_convs_that_stay(model):
    assert not rewritten(model, enable=[GEMM]).rewrites_of(GEMM)


def test_a_row_stays_and_so_do_kernels_below_the_option():
    assert not rewritten(conv("N,3,1,L", (4, 3, 1, 3)), enable=[ROW]).rewrites_of(ROW)
    short = rewritten(conv("N,3,L", (4, 3, 1)), enable=[ROW], options={ROW: {"min_taps": 2}})
    assert short.ops == ["Conv"]
