from functools import cache

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.passes.layout.helpers import model_of
from tests.passes.layout.random_layouts import RandomLayout
from tests.support import check, make_feed, operators, run, session


@cache
def misreduces_empty_tensors():
    """onnxruntime 1.23 ignores a negative axis there, and so is no judge."""
    model = model_of("(float[0,4] x) => (float[?,?] y) { y = ReduceSum(x, {-1}) }")
    return run(model, make_feed(model))[0].shape != (0, 1)


def runnable_feeds(model):
    source = session(model)
    feeds = [make_feed(model, N=2, T=3), make_feed(model, N=1, T=1)]
    if misreduces_empty_tensors() and any(op.startswith(("Reduce", "Arg")) for op in operators(model)):
        return feeds
    for sizes in ({"N": 0, "T": 2}, {"N": 3, "T": 0}):
        feed = make_feed(model, **sizes)
        try:
            source.run(None, feed)
        except (Fail, InvalidArgument, RuntimeException):
            continue
        feeds.append(feed)
    return feeds


@pytest.mark.parametrize("seed", range(120))
def test_a_random_graph_keeps_its_results_and_does_not_grow(seed):
    model = RandomLayout(seed).model
    result = check(model, feeds=runnable_feeds(model), rtol=1e-3)
    assert len(result.ops) <= len(operators(model))
