import pytest

from tests.passes.layout.helpers import is_left_alone, ops_after


def graph(body, rank=2):
    return f"(float[N,5] x, int64 i) => (float[{','.join('?' * rank)}] y) {{ r = Relu(x) {body} y = Neg(b) }}"


@pytest.mark.parametrize(
    ("body", "rank", "ops"),
    [
        ("s = SequenceConstruct(x, r) b = SequenceAt(s, #-1)", 2, ""),
        (
            "e = SequenceEmpty() s = SequenceInsert(e, x) t = SequenceInsert(s, r, #0) "
            "b = ConcatFromSequence<axis=1>(t)",
            2,
            "Concat",
        ),
        (
            "s = SequenceConstruct(x, x) t = SequenceInsert(s, r, #-1) "
            "u = SequenceErase(t) b = SequenceAt(u, #1)",
            2,
            "",
        ),
        (
            "s = SequenceConstruct(x, r) b = ConcatFromSequence<axis=-1, new_axis=1>(s)",
            3,
            "Unsqueeze Unsqueeze Concat",
        ),
        ("s = SplitToSequence<axis=1>(r, #2) b = SequenceAt(s, #-1)", 2, "Slice"),
        (
            "s = SplitToSequence<axis=1>(r, {1,4}) p = SequenceAt(s, #0) q = SequenceAt(s, #1) b = Add(p, q)",
            2,
            "Split Add",
        ),
        ("s = SplitToSequence<keepdims=0>(r) b = SequenceAt(s, #-1)", 1, "Gather"),
        ("s = SplitToSequence<keepdims=0>(r) b = ConcatFromSequence<axis=1, new_axis=1>(s)", 2, "Transpose"),
        (
            "s = SplitToSequence<axis=1>(r, #2) n = SequenceLength(s) f = Cast<to=1>(n) b = Mul(r, f)",
            2,
            "Mul",
        ),
    ],
)
def test_a_sequence_of_known_length_becomes_tensors(body, rank, ops):
    assert sorted(ops_after(graph(body, rank)).split()) == sorted(["Relu", *ops.split(), "Neg"])


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence(r, #2) b = SequenceAt(s, #-1)",
        "p = Mod(i, #2) s = SequenceConstruct(x, r) b = SequenceAt(s, p)",
        "p = Mod(i, #2) s = SplitToSequence<axis=1>(r, #2) b = SequenceAt(s, p)",
    ],
)
def test_an_unknown_length_or_position_keeps_the_sequence(body):
    assert is_left_alone(graph(body))
