import numpy as np
import pytest

from onnxfold.passes.tune.toom_cook import AT_ONE, MOST_TAPS, transforms
from tests.passes.tune.models import conv
from tests.support import check, check_plainly, make_feed, normal, rewritten

WINOGRAD = "winograd-conv"
ALWAYS = {"enable": [WINOGRAD], "options": {WINOGRAD: {"min_saving": 0}}}


def assert_rewritten(model, lengths=(21, 22, 23, 24)):
    """The models have weights that are too large to fold, as real ones do."""
    feeds = [
        make_feed(model, at, N=(2, 0, 1, 1)[at], L=length, W=5 + at) for at, length in enumerate(lengths)
    ]
    assert check_plainly(model, feeds, **ALWAYS).rewrites_of(WINOGRAD) == 1


@pytest.mark.parametrize("taps", range(3, MOST_TAPS + 1))
def test_the_matrices_give_the_correlation(taps):
    of_inputs, of_weights, of_products, _ = transforms(taps)
    x, weight = normal(len(of_inputs), dtype=float), normal(taps, seed=1, dtype=float)
    got = of_products @ ((of_weights @ weight) * (of_inputs @ x))
    np.testing.assert_allclose(got, np.correlate(x, weight), atol=1e-12)
    assert all((matrix.astype(np.float32) == matrix).all() for matrix in (of_inputs, of_products))
    assert (of_products[:, AT_ONE] == 1).all()


@pytest.mark.parametrize("taps", [3, 4, 5, 7, 11])
@pytest.mark.parametrize("attributes", ["", "pads=[3,1]", "pads=[9,8], dilations=[3]"])
@pytest.mark.parametrize("length", ["38", "L"])
def test_signals(taps, attributes, length):
    assert_rewritten(conv(f"N,64,{length}", (72, 64, taps), attributes))


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((3, 3), "pads=[1,1,1,1]"),
        ((3, 3), 'auto_pad="SAME_LOWER"'),
        ((4, 2), "pads=[0,2,5,1], strides=[1,2], dilations=[1,3]"),
        ((7, 1), "pads=[3,0,3,0]"),
    ],
)
@pytest.mark.parametrize("sizes", ["16,6", "L,W"])
def test_images(kernel, attributes, sizes):
    assert_rewritten(conv(f"N,64,{sizes}", (72, 64, *kernel), attributes))


def test_an_image_that_is_all_padding():
    model = conv("N,64,L,W", (72, 64, 3, 3), "pads=[2,2,2,2]")
    feeds = [make_feed(model, L=6, W=0), make_feed(model, L=0, W=6)]
    assert check(model, feeds=feeds, **ALWAYS).rewrites_of(WINOGRAD) == 1


@pytest.mark.parametrize("sizes", ["L,1", "1,L"])
def test_a_column_and_a_row_in_groups(sizes):
    kernel = [3 if size == "L" else 1 for size in sizes.split(",")]
    assert_rewritten(conv(f"N,128,{sizes}", (72, 64, *kernel), "group=2", bias=False))


@pytest.mark.parametrize(("opset", "length"), [(7, "18"), (9, "L"), (10, "L"), (11, "L"), (13, "18")])
def test_old_opsets(opset, length):
    assert_rewritten(conv(f"N,64,{length},W", (72, 64, 3, 3), "pads=[1,1,1,1]", opset=opset), (1, 6, 7, 8))


def test_the_file_does_not_grow_and_keeps_16_bit_weights():
    model = conv("N,64,L,W", normal(64, 64, 3, 3, dtype=np.float16).astype(np.float32))
    feeds = [make_feed(model, L=9, W=4)]
    result = check(model, feeds=feeds, enable=[WINOGRAD])
    assert result.rewrites_of(WINOGRAD) == 1 and result.model.ByteSize() < 1.1 * model.ByteSize()
    result = check_plainly(model, feeds, enable=[WINOGRAD], shrink=True)
    assert result.rewrites_of(WINOGRAD) == 1 and result.model.ByteSize() < 0.6 * model.ByteSize()


def test_few_channels_do_not_pay_for_the_transforms():
    for channels, rewrites in ((16, 0), (40, 1)):
        model = conv(f"N,{channels},L,W", (channels, channels, 3, 3))
        assert rewritten(model, enable=[WINOGRAD]).rewrites_of(WINOGRAD) == rewrites


STAYING = {
    "step": conv("N,4,40", (6, 4, 3), after="Floor(c)"),
    "zeros": conv("N,4,40", (6, 4, 3), bias=False, after="Sign(c)"),
    "whole": conv("N,4,40", np.sign(normal(6, 4, 3))),
    "infinite": conv("N,4,40", np.where(np.arange(3), normal(6, 4, 3), np.inf).astype("f")),
    "half": conv("N,4,40", normal(6, 4, 3, dtype=np.float16), result="float16"),
    "stride": conv("N,4,40", (6, 4, 3), "strides=[2]"),
    "dilated image": conv("N,4,40,8", (6, 4, 3, 3), "dilations=[2,2]"),
    "two taps": conv("N,4,40", (6, 4, 2)),
    "one tile": conv("N,4,6", (6, 4, 3)),
    "volume": conv("N,4,9,9,9", (6, 4, 3, 3, 3)),
    "no dynamic slice": conv("N,4,L", (6, 4, 3), opset=8),
    "no dynamic pad": conv("N,4,L", (6, 4, 3), "dilations=[2]", opset=10),
}


@pytest.mark.parametrize("name", STAYING)
def test_convs_that_stay(name):
    assert not rewritten(STAYING[name], **ALWAYS).rewrites_of(WINOGRAD)
