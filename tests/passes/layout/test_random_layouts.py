import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.passes.layout.random_layouts import RandomLayout
from tests.support import check, make_feed, operators, session


def runnable_feeds(model):
    source = session(model)
    feeds = [make_feed(model, N=2, T=3), make_feed(model, N=1, T=1)]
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
