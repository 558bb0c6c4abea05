"""Run the shape passes alone, and compare at sizes 0, 1 and distinct primes."""

import itertools

import numpy as np

from tests.infer.witness import run_if_accepted
from tests.support import ORT_ONLY, check, make_feed, parse, session

PASSES = [
    "inline-if", "remove-no-ops", "merge-constants", "merge-twins", "fold-constants",
    "fold-shapes", "drop-broadcasts", "simplify-indexing", "share-shapes", "shorten-shapes",
]  # fmt: skip
END = 2**63 - 1
CONSTANTS = {
    "zero": [0], "one": [1], "two": [2], "three": [3], "four": [4], "back": [-1], "end": [END],
    "front": [-END], "i0": 0, "i1": 1, "i2": 2,
}  # fmt: skip


def simplified(text, weights=None, *, opset=18, **selection):
    """Check the result on every feed that the source accepts. The names in CONSTANTS are predefined."""
    model = parse(text, weights, opset=opset)
    read = {name for graph in _graphs(model.graph) for node in graph.node for name in node.input}
    known = {name: np.array(value, np.int64) for name, value in CONSTANTS.items() if name in read}
    model = parse(text, known | (weights or {}), opset=opset)
    sizes = [*itertools.product((0, 1, 2), (0, 1, 3), (0, 1, 3)), (5, 7, 7), (5, 7, 11), (7, 5, 2)]
    source = session(model)
    feeds = [make_feed(model, n + t, N=n, T=t, M=m) for n, t, m in sizes]
    feeds = [feed for feed in feeds if run_if_accepted(source, feed) is not None]
    assert feeds
    return check(model, feeds=feeds, rtol=0, only=PASSES, **{"target": ORT_ONLY, **selection})


def operand(result, index, node=-1):
    return result.weight(result.model.graph.node[node].input[index]).tolist()


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            yield from _graphs(attribute.g)
