"""A check compares every output, and says what its runs did not show."""

import pytest

from tests.support import parse
from tests.verification.helpers import status, verdict

TYPES = {"float": 1, "bfloat16": 16, "float8e4m3fn": 17}


def returning(name):
    nodes = f"s = Sign(x) y = Cast<to={TYPES[name]}>(s) z = Sin(x)"
    return parse(f"(float[4] x) => ({name}[4] y, float[4] z) {{ {nodes} }}", opset=21)


@pytest.mark.parametrize(
    ("first", "second"), [("float", "bfloat16"), ("bfloat16", "float"), ("bfloat16", "float8e4m3fn")]
)
def test_an_output_of_another_rare_type_is_a_mismatch(first, second):
    found = verdict(returning(first), returning(second))
    assert (found.status, found.reason) == (
        "mismatch",
        f"the second model returns 'y' as {second}, not {first}",
    )


@pytest.mark.parametrize(("factor", "expected"), [(1, "verified"), (1.09, "mismatch")])
def test_bfloat16_excuses_no_more_than_five_percent(factor, expected):
    head = f"(float[N,16] x) => (float[N,16] y) <float k = {{{factor}}}>"
    rounded = "{ a = Cast<to=16>(x) b = Cast<to=1>(a) c = Sin(b) y = Mul(c, k) }"
    assert status(parse(head + "{ y = Sin(x) }"), parse(head + rounded)) == expected


def test_default_indices_are_fed_in_another_order():
    head = "(float[4] x, int64[4] p) => (float[4] y) <int64[4] p = {0,1,2,3}>"
    assert status(parse(head + "{ y = Gather(x, p) }"), parse(head + "{ y = Identity(x) }")) == "mismatch"


def test_a_default_that_was_not_varied_is_listed():
    found = verdict(
        parse("""(float[2] x, float[2] w, int64[2] p) => (float[2] y)
            <float[2] w = {1,2}, int64[2] p = {0,0}> { a = Mul(x, w) y = Gather(a, p) }""")
    )
    assert "other values for some of the initializers that are also inputs" in found.covered
    assert "1 overridable initializer ran only as stored" in found.not_covered


def test_flags_are_also_set_one_at_a_time():
    text = "(bool a, bool b, float[4] x) => (float[4] y) {{ c = {}(a, b) n = Neg(x) y = Where(c, x, n) }}"
    assert status(parse(text.format("And")), parse(text.format("Or"))) == "mismatch"


@pytest.mark.parametrize("nodes", ["d = Sub(x, k) y = Log(d)", "c = IsNaN(x) y = Compress(x, c)"])
def test_an_output_that_never_holds_a_number_is_listed(nodes):
    found = verdict(parse(f"(float[4] x) => (float[?] y) <float k = {{1e30}}> {{ {nodes} }}"))
    assert "in every run, 'y' was empty or NaN" in found.not_covered


@pytest.mark.parametrize(
    ("limit", "missed"), [(1e30, ("the body of Loop 'y' was never taken",)), (-1e30, ())]
)
def test_a_loop_that_made_no_trip_is_listed(limit, missed):
    found = verdict(
        parse(f"""(float[4] x) => (float[4] y) <float k = {{{limit}}}, int64 n = {{3}}> {{
            m = ReduceMax<keepdims=0>(x) go = Greater(m, k)
            y = Loop<body = b (int64 i, bool c, float[4] v) => (bool on, float[4] o) {{
                on = Identity(c) o = Sin(v) }}>(n, go, x) }}""")
    )
    assert (found.status, found.not_covered) == ("verified", missed)


def test_branches_inside_a_sequence_map_are_listed_as_unknown():
    found = verdict(
        parse("""(seq(float[4]) x, bool c) => (seq(float[4]) y) {
            y = SequenceMap<body = b (float[4] v) => (float[4] o) {
                o = If<then_branch = t () => (float[4] p) { p = Neg(v) },
                       else_branch = e () => (float[4] q) { q = Sin(v) }>(c) }>(x) }""")
    )
    assert any("inside SequenceMap" in line for line in found.not_covered)


def test_a_model_without_outputs_is_unverified():
    found = verdict(parse("(float[4] x) => () { y = Neg(x) }"))
    assert found.status == "unverified" and "it has no outputs" in found.reason


def test_a_loop_inside_a_branch_is_counted_too():
    found = verdict(
        parse("""(float[4] x, bool c) => (float[4] y) <int64 n = {3}> {
            y = If<else_branch = e () => (float[4] q) { q = Neg(x) }, then_branch = t () => (float[4] p) {
                p = Loop<body = b (int64 i, bool go, float[4] v) => (bool on, float[4] o) {
                    on = Identity(go) o = Sin(v) }>(n, c, x) }>(c) }""")
    )
    assert (found.status, found.not_covered) == ("verified", ())
    assert "2 of 2 If branches" in found.covered
