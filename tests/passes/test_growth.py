"""Work grows in step with the model. It is counted in bytes read and operands staged, never timed."""

import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.infer import inference
from onnxfold.io.read.source_file import SourceFile
from onnxfold.rewrite import Context
from onnxfold.rewrite.stage import Stage
from tests.support import assert_same, make_feed, normal, operators, parse, rewritten, run


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into = [], SourceFile.read_into

    def counted(self, buffer, offset):
        counts.append(len(buffer))
        return read_into(self, buffer, offset)

    monkeypatch.setattr(SourceFile, "read_into", counted)
    return counts


def layers(count, cut):
    """Return nodes that add one piece of the stack `w` in each layer."""
    if cut.startswith("Split"):
        cuts = [f"{', '.join(f'p{i}' for i in range(count))} = {cut}(w)"]
    else:
        cuts = [
            f"""a{i} = Constant<value_ints=[{i - count * (i % 2)}]>() b{i} = Constant<value_ints=[{i + 1}]>()
            p{i} = {cut.format(i=i)}"""
            for i in range(count)
        ]
    return " ".join([*cuts, *(f"s{i} = Add(x{i}, p{i}) x{i + 1} = Tanh(s{i})" for i in range(count))])


@pytest.mark.parametrize(
    ("cut", "shape", "most_reads"),
    [
        ("Gather(w, a{i})", (200, 256), 2),
        ("Slice(w, a{i}, b{i})", (200, 256), 2),
        ("Split<num_outputs=200>", (200, 256), 2),
        ("Split<num_outputs=200, axis=1>", (256, 200), 66),
    ],
)
def test_a_stack_of_weights_is_not_read_for_each_layer(tmp_path, bytes_read, cut, shape, most_reads):
    model = parse(f"(float[1,1] x0) => (float[?,?] x200) {{ {layers(200, cut)} }}", {"w": normal(*shape)})
    onnx.save(model, tmp_path / "m.onnx")
    result = onnxfold.optimize(tmp_path / "m.onnx", verify=False).model
    assert 0 < sum(bytes_read) <= most_reads * normal(*shape).nbytes
    assert set(operators(result)) == {"Add", "Tanh"}
    assert_same(run(model, make_feed(model)), run(result, make_feed(model)))


def appended_to_tensor(count):
    steps = " ".join(
        f"i{i} = Constant<value_ints=[{i}]>() j{i} = Constant<value_ints=[{i + 1}]>() "
        f"s{i} = Slice(x{i}, i{i}, j{i}) t{i} = Sin(s{i}) x{i + 1} = Concat<axis=0>(x{i}, t{i})"
        for i in range(count)
    )
    return parse(f"(float[1,4] x0) => (float[?,4] x{count}) {{ {steps} }}")


def appended_to_sequence(count):
    steps = " ".join(
        f"s{i} = SequenceAt(l{i}, last) t{i} = Sin(s{i}) l{i + 1} = SequenceInsert(l{i}, t{i})"
        for i in range(count)
    )
    nodes = f"l0 = SequenceConstruct(x) {steps} y = ConcatFromSequence<axis=0>(l{count})"
    return parse(f"(float[1,4] x) => (float[?,4] y) {{ {nodes} }}", {"last": np.int64(-1)})


@pytest.mark.parametrize("make", [appended_to_tensor, appended_to_sequence])
def test_an_unrolled_decoding_loop_is_not_listed_again_at_each_step(monkeypatch, make):
    staged, stage_node = [], Stage._node

    def counted(self, op, operands, *rest):
        staged.append(len(operands))
        return stage_node(self, op, operands, *rest)

    monkeypatch.setattr(Stage, "_node", counted)
    totals = []
    for count in (300, 600):
        staged.clear()
        model = make(count)
        assert_same(run(model, make_feed(model)), run(rewritten(model).model, make_feed(model)))
        totals.append(sum(staged))
    assert totals[1] <= 2.5 * totals[0]


def test_any_number_of_squeezing_ifs_goes_in_one_round(monkeypatch):
    monkeypatch.setattr(inference, "_MAX_SPECULATIONS", 4)
    resets, reset = [], Context.reset_facts
    monkeypatch.setattr(Context, "reset_facts", lambda self: resets.append(reset(self)))
    counts = []
    for count in (1, 40):
        steps = " ".join(
            f"""s{i} = Shape(x{i}) d{i} = Gather(s{i}, last) c{i} = Equal(d{i}, one)
            y{i} = If(c{i}) <then_branch = t () => (float[?] a{i}) {{ a{i} = Squeeze(x{i}, last) }},
                             else_branch = e () => (float[?,?] b{i}) {{ b{i} = Sin(x{i}) }}>
            x{i + 1} = Transpose<perm=[1,0]>(y{i})"""
            for i in range(count)
        )
        model = parse(f"(float[N,M] x0) => (float[?,?] x{count}) {{ {steps} }}", {"last": [-1], "one": [1]})
        resets.clear()
        result, feed = rewritten(model), make_feed(model, N=2, M=3)
        assert "If" not in result.ops
        assert_same(run(model, feed), run(result.model, feed))
        counts.append(len(resets))
    assert counts[0] == counts[1]
