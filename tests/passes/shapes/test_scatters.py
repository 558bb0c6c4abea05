import random

import numpy as np
import pytest

from tests.infer.witness import run_if_accepted
from tests.passes.shapes.shape_cases import END, simplified
from tests.support import check, make_feed, normal, parse, rewritten, session


def grid(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).astype(np.int64)


def assigned(indices, shape, op="ScatterND", opset=18):
    text = f"(float[2,5,4] x, float{list(shape)} u) => (float[2,5,4] y) {{ y = {op}(x, at, u) }}"
    return check(parse(text, {"at": np.asarray(indices)}, opset=opset), rtol=0).ops


@pytest.mark.parametrize("columns", [[0], [1, 2], [3, 4], [-1], [-3, -2], [-5]])
def test_constant_indices_of_a_slice(columns):
    assert assigned(grid(range(2), columns), (2, len(columns), 4))[-1] == "Concat"


@pytest.mark.parametrize(("op", "opset"), [("ScatterElements", 18), ("Scatter", 9)])
def test_scattered_elements(op, opset):
    assert assigned(np.full((2, 1, 4), 3), (2, 1, 4), f"{op}<axis=1>", opset) == ["Split", "Concat"]


@pytest.mark.parametrize("columns", [[1, 1], [2, 1], [0, 2], [-1, 0]])
def test_repeated_reversed_strided_and_wrapping_indices_stay(columns):
    assert assigned(grid(range(2), columns), (2, 2, 4)) == ["ScatterND"]


def test_a_box_that_would_take_more_nodes_stays():
    assert assigned(grid(range(2), [1, 2], [1, 2]), (2, 2, 2)) == ["ScatterND"]


def test_elements_that_cover_part_of_another_axis_keep_the_rest():
    assigned(np.full((1, 1, 3), 3), (1, 1, 3), "ScatterElements<axis=1>")


def test_an_index_out_of_range_still_fails():
    text = "(float[2,4] x, float[1,4] u) => (float[2,4] y) { y = ScatterND(x, at, u) }"
    assert rewritten(parse(text, {"at": [[2]]})).ops == ["ScatterND"]


@pytest.mark.parametrize(("start", "stop"), [(1, END), (0, -1), (-2, END), (1, 3), (1, -1), (2, -3)])
def test_a_slice_of_a_dynamic_axis(start, stop):
    text = """(float[T,3] x) => (float[?,?] y) {
        s = Shape(x) t = Gather(s, i0) all = Range(i0, t, i1) some = Slice(all, start, stop)
        at = Unsqueeze(some, one) part = Slice(x, start, stop) u = Neg(part) y = ScatterND(x, at, u) }"""
    assert "ScatterND" not in simplified(text, {"start": [start], "stop": [stop]}).ops


def steps(length, plan):
    """Return `x[:, write] = tanh(x[:, read])` for each pair. Without a place to read, all of x is summed."""
    nodes, weights = [], {"axis": [1], "w": normal(2, 2)}
    for i, (read, write) in enumerate(plan):
        places = np.reshape(write, (1, -1, 1))
        weights |= {f"r{i}": np.array(read or 0), f"w{i}": places}
        source = f"ReduceSum(x{i}, axis)" if read is None else f"Gather<axis=1>(x{i}, r{i})"
        nodes.append(f"""a{i} = {source} m{i} = MatMul(a{i}, w) h{i} = Tanh(m{i}) s{i} = Shape(h{i})
            at{i} = Expand(w{i}, s{i}) x{i + 1} = ScatterElements<axis=1>(x{i}, at{i}, h{i})""")
    return parse(f"(float[N,{length},2] x0) => (float[?,?,?] x{len(plan)}) {{ {' '.join(nodes)} }}", weights)


def test_unrolled_steps_become_one_concat_in_one_rewrite():
    result = check(steps(40, [([t - 1], [t]) for t in range(1, 40)]))
    assert (result.counts["Concat"], result.counts["ScatterElements"], result.counts["Gather"]) == (1, 0, 1)
    assert result.rules["scatter-range-to-concat"] == 1


@pytest.mark.parametrize("length", ["6", "T"])
def test_random_steps_that_overlap_and_read_each_other(length):
    rng, gone = random.Random(length), 0
    for _ in range(30):
        plan = []
        for _ in range(rng.randint(2, 5)):
            size = rng.choice([1, 1, 2, 3])
            read, write = (list(range(at := rng.randint(-2, 6 - size), at + size)) for _ in range(2))
            plan.append((None if size == 1 and rng.random() < 0.3 else read, write))
        model = steps(length, plan)
        feeds = [make_feed(model, N=n, T=t) for n, t in ((2, 6), (1, 9), (0, 6), (0, 2))]
        feeds = [feed for feed in feeds if run_if_accepted(session(model), feed) is not None]
        gone += "ScatterElements" not in check(model, feeds=feeds).ops
    assert gone > 10
