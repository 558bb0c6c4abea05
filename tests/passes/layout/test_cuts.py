import itertools

import pytest

from tests.passes.layout.helpers import is_left_alone, model_of, ops_after, optimized
from tests.support import make_feed


def graph(body, source="N,6,16", rank=3):
    return f"(float[{source}] x) => (float[{','.join('?' * rank)}] y) {{ {body} y = Neg(b) }}"


@pytest.mark.parametrize(
    ("body", "rank", "ops"),
    [
        ("a = Slice(x, {1}, {5}, {1}) b = Slice(a, {2}, {9}, {2})", 3, "Slice"),
        ("a = Slice(x, {2}, {3}, {1}) b = Squeeze(a, {1})", 2, "Gather"),
        ("a = Gather<axis=1>(x, #2) b = Unsqueeze(a, {1})", 3, "Gather"),
        ("p, q = Split<axis=1>(x, {2,4}) b = Concat<axis=-2>(p, q)", 3, ""),
        ("p = Slice(x, {0}, {1}, {0}) q = Slice(x, {1}, {END}, {0}) b = Concat<axis=0>(p, q)", 3, ""),
        ("p = Slice(x, {1}, {2}, {1}) q = Slice(x, {2}, {5}, {1}) b = Concat<axis=1>(p, q)", 3, "Slice"),
        ("p = Slice(x, {2}, {END}, {1}) q = Slice(x, {0}, {2}, {1}) b = Concat<axis=1>(p, q)", 3, "Gather"),
        ("p, q = Split<axis=1>(x, {2,4}) r = Relu(q) b = Concat<axis=1>(p, q, r)", 3, "Slice Relu Concat"),
        ("r = Relu(x) c = Concat<axis=1>(x, r) b = Concat<axis=-2>(r, c)", 3, "Relu Concat"),
        ("e = Slice(x, {3}, {3}, {1}) b = Concat<axis=1>(e, x)", 3, ""),
        ("r = Relu(x) c = Concat<axis=1>(x, r) b = Slice(c, {6}, {END}, {1})", 3, "Relu"),
        ("r = Relu(x) c = Concat<axis=1>(x, r) b = Gather<axis=1>(c, #-2)", 2, "Relu Gather"),
        ("r = Relu(x) c = Concat<axis=1>(x, r, x) b = Slice(c, {6}, {END}, {1})", 3, "Relu Concat"),
        ("r = Relu(x) c = Concat<axis=1>(x, r) p, q = Split<axis=1>(c, {6,6}) b = Sub(p, q)", 3, "Relu Sub"),
        ("p, q = Split<axis=1>(x, {2,4}) r, s = Split<axis=1>(q, {2,2}) b = Sum(p, r, s)", 3, "Split Sum"),
        ("p = Slice(x, {0}, {3}, {1}) q = Slice(x, {-3}, {END}, {1}) b = Sub(p, q)", 3, "Split Sub"),
        ("p = Slice(x, {0}, {2}, {1}) q = Gather<axis=1>(x, {3,4}) b = Sub(p, q)", 3, "Split Sub"),
        (
            "p = Slice(x, {0,1}, {3,END}, {1,2}) q = Slice(x, {3,1}, {6,END}, {1,2}) "
            "r = Abs(p) s = Abs(q) b = Sub(r, s)",
            3,
            "Slice Abs Split Sub",
        ),
        (
            "p, q = Split<axis=2>(x, {8,8}) r = Reshape(p, {0,0,2,4}) "
            "s = Reshape(q, {0,0,2,4}) b = Sub(r, s)",
            4,
            "Reshape Split Sub",
        ),
        (
            "r = Relu(x) p = Unsqueeze(x, {1}) q = Unsqueeze(r, {1}) b = Concat<axis=1>(p, q)",
            4,
            "Relu Concat Reshape",
        ),
        ("r = Relu(x) p = Exp(x) q = Exp(r) b = Concat<axis=1>(p, q)", 3, "Relu Concat Exp"),
    ],
)
def test_cuts_and_joins_shorten(body, rank, ops):
    assert ops_after(graph(body, rank=rank)).split() == [*ops.split(), "Neg"]


@pytest.mark.parametrize(
    "body",
    [
        "p, q = Split<axis=1>(x, {3,3}) b = Concat<axis=2>(p, q)",
        "p, q = Split<axis=2>(x, {8,8}) b = Concat<axis=2>(q, p)",
        "p = Slice(x, {0}, {4}, {1}) q = Slice(x, {2}, {6}, {1}) b = Sub(p, q)",
        "p = Slice(x, {0}, {1}, {2}) q = Slice(x, {5}, {6}, {2}) b = Sub(p, q)",
        "p = Slice(x, {0}, {1}, {0}) q = Slice(x, {1}, {2}, {0}) b = Sub(p, q)",
        "r = Relu(x) c = Concat<axis=1>(x, r) b = Concat<axis=2>(c, c)",
        "r = Relu(x) c = Concat<axis=1>(x, r) b = Slice(c, {4}, {8}, {1})",
        "p, q = Split<axis=1>(x, {3,3}) r = Elu<alpha=0.5>(p) s = Elu(q) b = Sub(r, s)",
        "p, q = Split<axis=1>(x, {3,3}) r = Mul(p, W[3,1]) s = Mul(q, W[3,1]) b = Sub(r, s)",
        "c = Conv(x, W[2,6,1]) d = Conv(x, W[3,6,3]) p = Relu(c) "
        "q = Conv<pads=[1,1]>(d, W[3,3,1]) r = Relu(q) b = Concat<axis=1>(p, r)",
    ],
)
def test_near_misses_stay(body):
    assert is_left_alone(graph(body))


RANGES = [(1, "END", 1), (0, -1, 1), (2, 7, 2), (1, "END", 3), (-4, "END", 1), (-2, "-END", -1), (6, 1, -2)]


@pytest.mark.parametrize("size", ["9", "T"])
@pytest.mark.parametrize(("first", "second"), list(itertools.product(RANGES, repeat=2)))
def test_slices_on_one_axis_compose_at_every_size(size, first, second):
    cut = "Slice(%s, {%s}, {%s}, {0}, {%s})"
    text = graph(f"a = {cut % ('x', *first)} b = {cut % ('a', *second)}", size, 1)
    result = optimized(text, feeds=[make_feed(model_of(text), T=length) for length in range(1, 13)])
    if size == "9" or (first == RANGES[0] and second in RANGES[:4]):
        assert result.counts["Slice"] == 1


def test_unbinding_becomes_gathers():
    body = "p, q = Split<num_outputs=2>(x) r = Squeeze(p, {0}) s = Squeeze(q, {0}) b = Sub(r, s)"
    assert ops_after(graph(body, "2,N,4", 2)) == "Gather Gather Sub Neg"


def test_a_mask_that_each_layer_trims_is_converted_once():
    text = """(float[N,8] x, int64[1] a, int64[1] b) => (float[N,?] y, float[N,?] z) {
        p = Slice(x, {0}, a, {1}) y = Exp(p) q = Slice(x, {0}, b, {1}) z = Exp(q) }"""
    assert ops_after(text) == "Exp Slice Slice"


@pytest.mark.parametrize("kind", ["bool", "int8", "uint16", "int32", "uint64", "float16", "double"])
def test_a_split_runs_for_every_type_that_slices_did(kind):
    text = f"""({kind}[N,4] x) => ({kind}[N,1] y, {kind}[N,3] z) {{
        y = Slice(x, {{0}}, {{1}}, {{1}}) z = Slice(x, {{1}}, {{4}}, {{1}}) }}"""
    assert ops_after(text) == "Split"
