import numpy as np
import pytest

from tests.passes.lower.lacking import lowered, why_left
from tests.support import check, normal, parse, rewritten, run

LOOP = """(float[n,4] x {inputs}) => (float[n,4] y, float[?,n,4] all) <int64 trips = {{{trips}}},
    bool go = {{1}}, int64 two = {{2}}, float zero = {{0}}> {{
    y, all = Loop({control}, x) <body = b (int64 i, bool c, float[n,4] h)
        => (bool d, float[n,4] o, float[n,4] s) {{
        {condition}  k = Cast<to=1>(i)  p = MatMul(h, w)  s = Add(p, k)  o = Tanh(s) }}> }}"""


def loop(trips=3, control="trips, go", condition="d = Identity(c)", inputs="", opset=18):
    text = LOOP.format(trips=trips, control=control, condition=condition, inputs=inputs)
    return parse(text, {"w": normal(4, 4)}, opset=opset)


@pytest.mark.parametrize("opset", [9, 11, 18])
@pytest.mark.parametrize("control", ["trips, go", "trips, "])
def test_counted_loop(control, opset):
    feeds = [{"x": normal(size, 4)} for size in (0, 2)]
    result = lowered(loop(control=control, opset=opset), "Loop", feeds)
    assert result.counts["Tanh"] == 3
    assert sum(list(tensor.dims) == [4, 4] for tensor in result.model.graph.initializer) == 1


@pytest.mark.parametrize(
    ("trips", "control", "made"), [(2**62, "trips, go", 3), (2, "trips, go", 2), (0, ", go", 3)]
)
def test_a_condition_on_the_counter(trips, control, made):
    assert lowered(loop(trips, control, "d = Less(i, two)"), "Loop").counts["Tanh"] == made


def test_no_trips_give_an_empty_stack():
    result = rewritten(loop(0), deny="Loop", dim={"n": 2})
    assert [array.shape for array in run(result.model, {"x": normal(2, 4)})] == [(2, 4), (0, 2, 4)]
    assert "makes no trip" in why_left(loop(0), "Loop")


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"trips": 10**9}, "1,000,000,000 trips are over the limit of 1,024"),
        ({"control": "m, go", "inputs": ", int64 m"}, "number of trips is not known"),
        ({"control": "trips, g", "inputs": ", bool g"}, "depends on the data"),
        ({"condition": "t = ReduceSum<keepdims=0>(h)  d = Less(t, zero)"}, "depends on the data"),
        ({"control": "trips, ", "condition": "d = Less(i, two)", "trips": 5}, "runtimes differ"),
        ({"condition": "r = RandomUniform<shape=[1], seed=1.0>()  d = Less(r, zero)"}, "random"),
    ],
)
def test_loops_that_stay(form, reason):
    assert reason in why_left(loop(**form), "Loop")


def test_the_limits_are_options():
    endless = loop(control=", go")
    assert "5 or more trips" in why_left(endless, "Loop", options={"unroll-loops": {"max_trips": 4}})
    assert "limit of 10 nodes" in why_left(loop(), "Loop", options={"unroll-loops": {"max_nodes": 10}})


def nested(trips):
    return parse(
        f"""(float[2] x) => (float[2] y) <int64 trips = {{{trips}}}, bool go = {{1}}> {{
        y = Loop(trips, go, x) <body = outer (int64 i, bool c, float[2] h) => (bool d, float[2] o) {{
            d = Identity(c)
            o = Loop(trips, go, h) <body = inner (int64 j, bool e, float[2] g) => (bool f, float[2] p) {{
                f = Identity(e)  p = Sin(g) }}> }}> }}"""
    )


def test_nested_loops():
    assert lowered(nested(3), "Loop").ops == ["Sin"] * 9
    result = rewritten(nested(1000), deny="Loop")
    assert result.counts["Loop"] == 1
    assert "50,000 nodes" in result.log.skips[0].reason


def test_a_loop_that_fills_a_sequence():
    model = parse(
        """(float[3,4] x) => (float[6,4] y) <int64 trips = {3}, bool go = {1}> {
        rows = SplitToSequence(x)  times = SplitToSequence(counts)  empty = SequenceEmpty<dtype=1>()
        all = Loop(trips, go, empty) <
            body = b (int64 i, bool c, seq(float[?,4]) s) => (bool d, seq(float[?,4]) o) {
            d = Identity(c)  row = SequenceAt(rows, i)  n = SequenceAt(times, i)
            shape = Concat<axis=0>(n, four)  e = Expand(row, shape)  o = SequenceInsert(s, e) }>
        y = ConcatFromSequence<axis=0>(all) }""",
        {"counts": np.array([1, 2, 3]), "four": np.array([4])},
    )
    assert not [op for op in lowered(model, "Loop").ops if "Sequence" in op]


def scan(steps, attributes=""):
    return parse(
        f"""(float[n] h0, float[{steps},n] a, float[n,{steps}] b) => (float[n] y, float[?,?] all) {{
        y, all = Scan(h0, a, b) <num_scan_inputs=2, scan_input_axes=[0,-1], {attributes}
            body = s (float[n] h, float[n] p, float[n] q) => (float[n] o, float[n] e) {{
                t = Mul(h, p)  o = Add(t, q)  e = Neg(o) }}> }}"""
    )


@pytest.mark.parametrize("lacks", ["Scan", "Scan,Gather"])
@pytest.mark.parametrize(
    "attributes", ["", "scan_input_directions=[1,0], scan_output_axes=[-1],", "scan_output_directions=[1],"]
)
def test_scan(attributes, lacks):
    lowered(scan(4, attributes), lacks)


def test_a_scan_of_unknown_length_names_the_flag():
    assert "--dim t=N" in why_left(scan("t"), "Scan")
    assert "Scan" not in rewritten(scan("t"), deny="Scan", dim={"t": 3}).ops


def test_an_opset_without_such_a_scan_unrolls_it():
    assert "Scan" not in check(scan(3), opset=8).ops
