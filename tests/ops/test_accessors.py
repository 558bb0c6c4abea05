"""An accessor gives one answer for each opset's spelling."""

import math

import pytest

from onnxfold.infer import Inference
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ops import accessors
from tests.support import parse


def node_of(call, opset):
    constants = "<int64[1] last = {-1}, int64[2] pads = {1, 2}, float six = {6}>"
    inputs = "(float[2,3,4] x, int64[1] axes, float bound)"
    model = model_from_proto(parse(f"{inputs} => (y) {constants} {{ y = {call} }}", opset=opset))
    Inference(model).infer_all()
    (node,) = model.graph
    return node


@pytest.mark.parametrize(
    ("call", "opset", "axes"),
    [
        ("ReduceMean<axes=[-1, 0]>(x)", 13, [0, 2]),
        ("ReduceMean(x, last)", 18, [2]),
        ("ReduceMean(x)", 18, [0, 1, 2]),
        ("ReduceMean<noop_with_empty_axes=1>(x)", 18, None),
        ("ReduceMean(x, axes)", 18, None),
        ("ReduceMean<axes=[2, -1]>(x)", 13, None),
        ("ReduceMean<axes=[3]>(x)", 13, None),
        ("ArgMax(x)", 13, [0]),
        ("GlobalMaxPool(x)", 13, [2]),
    ],
)
def test_reduced_axes(call, opset, axes):
    assert accessors.reduced_axes(node_of(call, opset)) == axes


@pytest.mark.parametrize(
    ("call", "opset", "bounds"),
    [
        ("Clip<max=6.0>(x)", 10, (-math.inf, 6)),
        ("Clip(x, , six)", 11, (-math.inf, 6)),
        ("Clip(x, six)", 11, (6, math.inf)),
        ("Clip(x, bound, six)", 11, None),
    ],
)
def test_clip_bounds(call, opset, bounds):
    assert accessors.clip_bounds(node_of(call, opset), math.inf) == bounds


@pytest.mark.parametrize(
    ("call", "opset", "amounts", "fill"),
    [
        ("Pad<pads=[0, 0, 1, 0, 0, 2], value=6.0>(x)", 10, [0, 0, 1, 0, 0, 2], 6),
        ("Pad(x, pads, six, last)", 18, [0, 0, 1, 0, 0, 2], 6),
        ("Pad(x, pads, , axes)", 18, None, 0),
        ("Pad(x, pads, bound, last)", 18, [0, 0, 1, 0, 0, 2], None),
        ('Pad<mode="edge">(x, pads, , last)', 18, [0, 0, 1, 0, 0, 2], None),
    ],
)
def test_pads(call, opset, amounts, fill):
    pad = node_of(call, opset)
    assert (accessors.pad_amounts(pad), accessors.pad_fill(pad)) == (amounts, fill)


@pytest.mark.parametrize(("op", "opset", "does"), [("Max", 7, False), ("Max", 8, True), ("Add", 7, True)])
def test_broadcasts(op, opset, does):
    assert accessors.broadcasts(node_of(f"{op}(x, six)", opset)) is does
