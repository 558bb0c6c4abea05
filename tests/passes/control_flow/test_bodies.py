import numpy as np
import pytest

from onnxfold.target import DEFAULT_TARGET
from tests.passes.layout.helpers import optimized
from tests.support import ORT_ONLY, check, normal, parse


def outline(graph):
    """Return the operators, with each body in brackets."""
    parts = []
    for node in graph.node:
        bodies = [
            f"[{outline(a.g)}]" for a in sorted(node.attribute, key=lambda a: a.name)[::-1] if a.g.output
        ]
        parts += [node.op_type + "".join(bodies)] * (node.op_type != "Constant")
    return " ".join(parts)


def branches(first, second, after="y = Add(p, q)", condition="c", **options):
    text = f"""(float[N,4] x, bool c) => (float[N,4] y) {{ n = Not(c)
        p, q = If({condition}) <then_branch = t () => (float[N,4] a, float[N,4] b) {{ {first} }},
                      else_branch = e () => (float[N,4] a, float[N,4] b) {{ {second} }}> {after} }}"""
    return outline(optimized(text, **options).model.graph)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("a = Relu(x) b = Identity(x)", "a = Neg(x) b = Identity(x)", "If[Relu][Neg] Add"),
        ("a = Relu(x) b = Identity(a)", "a = Neg(x) b = Identity(a)", "If[Relu][Neg] Add"),
        (
            "s = Sin(x) a = Relu(s) b = Cos(s)",
            "s = Sin(x) a = Neg(s) b = Abs(s)",
            "Sin If[Relu Cos][Neg Abs] Add",
        ),
        ("a = Relu(x) b = Mul(a, x)", "a = Neg(x) b = Mul(a, x)", "If[Relu][Neg] Mul Add"),
        ("a = Sin(x) b = Cos(a)", "a = Sin(x) b = Cos(a)", "Sin Cos Add"),
        ("a = Relu(x) b = Sub(a, x)", "a = Neg(x) b = Sub(x, a)", "If[Relu Sub][Neg Sub] Add"),
        ("a = Relu(x) b = Mul(a, W[4])", "a = Neg(x) b = Mul(a, W[4])", "If[Relu Mul][Neg Mul] Add"),
        (
            "a = Sin(x) g = Gemm(x, W[4,4]) b = Relu(g)",
            "a = Cos(x) g = Abs(x) b = Relu(g)",
            "If[Sin Gemm Relu][Cos Abs Relu] Add",
        ),
        # The If would return what its branches still read.
        (
            "s = Sin(x) a = Mul(s, W[4]) b = Cos(s)",
            "s = Abs(x) a = Mul(s, W[4]) b = Cos(s)",
            "If[Sin Mul Cos][Abs Mul Cos] Add",
        ),
        ("a = Sin(x) b = Cos(a)", "a = Abs(x) s = Neg(x) b = Cos(s)", "If[Sin Cos][Abs Neg Cos] Add"),
    ],
)
def test_branches(first, second, result):
    assert branches(first, second) == result


def test_branches_return_unequal_shapes_only_with_portable_off():
    bodies = "a = Sin(x) s = Slice(x, {0}, {1}, {1}) b = Max(s, x)", "a = Cos(x) s = Neg(x) b = Max(s, x)"
    assert branches(*bodies, target=DEFAULT_TARGET) == "If[Sin Slice Max][Cos Neg Max] Add"
    assert branches(*bodies, target=ORT_ONLY) == "If[Sin Slice][Cos Neg] Max Add"


def test_an_unread_output_and_a_negated_condition_go():
    result = branches("a = Relu(x) b = Sin(x)", "a = Neg(x) b = Cos(x)", "y = Abs(q)", condition="n")
    assert result == "If[Cos][Sin] Abs"


def test_an_ending_with_other_weights_stays_in_its_branches():
    ending = (
        "u, v = Split<axis=1>(s, {2,2}) w = Sub(u, v) j = Concat<axis=1>(w, u) a = Tanh(j) b = Mul(a, W[4])"
    )
    assert (
        branches(f"s = Sin(x) {ending}", f"s = Cos(x) {ending}")
        == "If[Sin Split Sub Concat Tanh Mul][Cos Split Sub Concat Tanh Mul] Add"
    )


def loop(body, trips="m", read="s", index=0):
    text = f"""(float[3,4] x, int64 m, int64 k) => (float[3,4] y) <bool go = {{1 }}> {{
        s, t, stack = Loop({trips}, go, x, x) <body = b (int64 i, bool c, float[3,4] u, float[3,4] v)
          => (bool more, float[3,4] u2, float[3,4] v2, float[3,4] step) {{
          more = Identity(c) step = Cos(u) {body} }}>
        total = ReduceSum<keepdims=0>(stack, {{0}}) y = Neg({read}) }}"""
    counts = (1, 3) if read == "total" else (0, 1, 3)
    feeds = [{"x": normal(3, 4), "m": np.array(m), "k": np.array(index if m == 0 else 1)} for m in counts]
    return outline(optimized(text, feeds=feeds).model.graph)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("u2 = Add(u, v) v2 = Identity(v)", "Loop[Identity Add] Neg"),
        ("u2 = Sin(u) v2 = Add(u, v)", "Loop[Identity Sin] Neg"),
        ("u2 = Add(u, v) v2 = Sin(v)", "Loop[Identity Add Sin] Neg"),
        ("u2 = Identity(u) v2 = Sin(v)", "Neg"),
        (
            "w = Tanh(v) p = MatMul(w, W[4,4]) u2 = Add(u, p) v2 = Identity(v)",
            "Tanh MatMul Loop[Identity Add] Neg",
        ),
    ],
)
def test_loops(body, result):
    assert loop(body) == result


def test_values_that_swap_places_do_change():
    assert loop("w = Sin(u) u2 = Identity(v) v2 = Identity(w)").startswith("Loop[Identity Sin")


def test_work_that_could_fail_stays_in_a_loop_that_may_not_run():
    body = "row = Gather(x, k) u2 = Add(u, row) v2 = Identity(v)"
    assert loop(body, index=99) == "Loop[Identity Gather Add] Neg"
    assert loop(body, trips="#2") == "Gather Loop[Identity Add] Neg"


def test_random_draws_stay_in_the_loop():
    body = "r = RandomUniformLike(x) l = Floor(r) u2 = Add(u, l) v2 = Identity(v)"
    assert loop(body) == "Loop[Identity RandomUniformLike Floor Add] Neg"


def test_loops_of_no_trip_and_of_one():
    body = "f = Cast<to=1>(i) u2 = Add(u, f) v2 = Sin(v)"
    assert loop(body, trips="#0") == "Neg"
    assert loop(body, trips="#1") == "Add Neg"
    assert loop(body, trips="#1", read="total") == "Cos Neg"


def test_a_scan_drops_a_steady_state_and_an_unread_output():
    text = """(float[3,4] x, float[4] h) => (float[4,3] y) {
        s, unread, y = Scan(h, x) <num_scan_inputs=1, scan_output_axes=[0,1], scan_output_directions=[0,1],
          body = b (float[4] u, float[4] row) => (float[4] u2, float[4] p, float[4] q) {
            u2 = Identity(u) p = Sin(row) e = Exp(u) q = Mul(row, e) }> }"""
    assert outline(optimized(text).model.graph) == "Exp Scan[Mul]"


def test_a_list_that_is_appended_to_and_stacked_is_collected():
    text = """(float[4] x) => (float[4,3] y) <bool go = {1 }> { empty = SequenceEmpty()
        s, list = Loop(#3, go, x, empty) <body = b (int64 i, bool c, float[4] u, seq(float[4]) l)
          => (bool more, float[4] u2, seq(float[4]) l2) {
          more = Identity(c) u2 = Sin(u) w = Neg(u) l2 = SequenceInsert(l, w) }>
        y = ConcatFromSequence<axis=1, new_axis=1>(list) }"""
    assert outline(optimized(text).model.graph) == "Loop[Identity Sin Neg] Transpose"


def test_each_branch_keeps_its_quantizers():
    pair = "{0}q = QuantizeLinear(x, s, z) {0}d = DequantizeLinear({0}q, s, z)"
    text = f"""(float[N,4] x, bool c) => (float[N,4] y) <float s = {{0.1}}, int8 z = {{0}}> {{
        y = If(c) <then_branch = t () => (float[N,4] a) {{ {pair.format("a")} a = Sin(ad) }},
                   else_branch = e () => (float[N,4] b) {{ {pair.format("b")} b = Cos(bd) }}> }}"""
    assert not check(parse(text)).rules
