import numpy as np
import onnx
import pytest

from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.to_proto import model_to_proto
from onnxfold.rewrite import Pass, Phase, Plan, Selected, rewrite
from onnxfold.rewrite.patch import BrokenRuleError
from onnxfold.rewrite.plan import EVERYWHERE
from tests.support import check, normal, operators, parse, rewritten

CHAIN = "(float[2] x) => (float[2] y) { a = Relu(x) b = Relu(a) c = Neg(b) y = Relu(c) }"


def apply(function, text=CHAIN, op="Relu", opset=18, **plan):
    definition = Pass("trial", Phase.SIMPLIFY, "")
    definition.rule(op)(function)
    model = model_from_proto(parse(text, opset=opset))
    log = rewrite(model, Plan([Selected(definition)], **plan))
    return model_to_proto(model), log


def to_abs(node, build):
    return build.op("Abs", node.inputs[0])


def test_each_rewrite_is_logged_with_its_rule_and_nodes():
    model, log = apply(to_abs)
    assert [(item.rule, item.nodes) for item in log.rewrites] == [
        ("to-abs", (f"Relu -> {v}",)) for v in "aby"
    ]
    assert [node.output[0] for node in model.graph.node] == list("abcy")


def test_a_replay_stops_after_so_many_rewrites_and_obeys_bans():
    assert operators(apply(to_abs, stop_after=1)[0]) == ["Abs", "Relu", "Neg", "Relu"]
    assert operators(apply(to_abs, bans={("to-abs", 1)})[0]) == ["Abs", "Relu", "Neg", "Abs"]
    assert "Abs" not in operators(apply(to_abs, bans={("to-abs", EVERYWHERE)})[0])


def test_a_rule_that_gives_up_passes_nothing_on_to_the_next():
    def hesitant(node, build):
        build.freeze()

    definition = Pass("trial", Phase.SIMPLIFY, "")
    for function in (hesitant, to_abs):
        definition.rule("Relu")(function)
    model = model_from_proto(parse(CHAIN))
    assert len(rewrite(model, Plan([Selected(definition)])).rewrites) == 3
    assert not any(node.frozen for node in model.graph)


def test_a_rule_that_gives_up_midway_leaves_no_trace():
    def hesitant(node, build):
        build.op("Mul", node.inputs[0], build.const(np.float32(3)))
        return "not today"

    model, log = apply(hesitant)
    assert (operators(model), len(model.graph.initializer)) == (["Relu", "Relu", "Neg", "Relu"], 0)
    assert [skip.reason for skip in log.skips] == ["not today"] * 3


def test_a_patch_that_would_form_a_cycle_is_refused():
    def from_the_future(node, build):
        return build.op("Abs", node.output.users[0].output)

    assert apply(from_the_future, op="Neg")[1].rewrites == []


@pytest.mark.parametrize(
    "broken",
    [
        lambda node, build: build.cast(node.inputs[0], onnx.TensorProto.INT32),
        lambda node, build: build.unsqueeze(node.inputs[0], [0]),
        lambda node, build: build.op("Gelu", node.inputs[0]),
    ],
    ids=["type", "rank", "opset"],
)
def test_a_broken_rule_is_skipped_with_a_warning_and_raises_under_debug(broken):
    model, log = apply(broken)
    assert operators(model) == ["Relu", "Relu", "Neg", "Relu"]
    assert "was skipped" in next(iter(log.warnings))
    with pytest.raises(BrokenRuleError):
        apply(broken, debug=True)


def test_a_type_that_the_schema_lacks_is_refused():
    text = "(int32[2] x) => (int32[2] y) { y = Abs(x) }"
    counts = [
        len(apply(lambda n, b: b.op("Relu", n.inputs[0]), text, "Abs", v)[1].rewrites) for v in (13, 14)
    ]
    assert counts == [0, 1]


def test_rules_that_never_settle_are_stopped():
    model, log = apply(lambda node, build: build.like(node, node.inputs[0]), op="Neg")
    assert "keep rewriting" in next(iter(log.warnings))
    assert operators(model) == ["Relu", "Relu", "Neg", "Relu"]


def test_kept_nodes_are_neither_rewritten_nor_absorbed():
    model = parse(
        """(float[1,2,3,3] x) => (float[1,2,3,3] y) {
        [weights] w = Neg(k) [layer] c = Conv(x, w) y = BatchNormalization(c, s, s, s, s) }""",
        {"k": normal(2, 2, 1, 1), "s": np.ones(2, np.float32)},
    )
    assert check(model).ops == ["Conv"]
    assert check(model, keep_nodes={"weights"}).ops == ["Neg", "Conv", "BatchNormalization"]
    assert check(model, keep_ops={"Conv"}).ops == ["Conv", "BatchNormalization"]


def test_outputs_keep_their_names_and_order():
    result = check(
        parse("""(float[2] x) => (float[2] d, float[2] c, float[2] a, float[2] k1, float[2] k2, float[2] x)
        <float[2] k = {1,2}> {
        a = Identity(x) b = Relu(x) c = Relu(x) d = Identity(b) k1 = Neg(k) k2 = Neg(k) }""")
    )
    assert [info.name for info in result.model.graph.output] == ["d", "c", "a", "k1", "k2", "x"]
    assert result.counts == {"Relu": 1, "Identity": 2}


def test_constants_end_in_the_innermost_graph_that_reads_them():
    result = check(
        parse("""(float[2] x, bool c) => (float[2] y, float[2] z) <float[2] k = {1,2}> {
        y, z = If(c) <then_branch = a () => (float[2] p, float[2] q) { n = Neg(k) p = Add(x, n) q = Abs(k) },
                   else_branch = b () => (float[2] p, float[2] q) { p = Sin(x) q = Cos(x) }> }""")
    )
    assert not result.model.graph.initializer
    assert result.counts == {"If": 1, "Add": 1, "Sin": 1, "Cos": 1}


def test_a_model_from_before_ir_4_lists_its_new_weights_as_inputs():
    text = "(float[2] x, float[2] k) => (float[2] y) { n = Neg(k) y = Add(x, n) }"
    result = check(parse(text, {"k": normal(2)}, opset=8, ir=3))
    assert [info.name for info in result.model.graph.input] == ["x", "n"]


def test_dead_nodes_and_weights_go_and_unused_inputs_stay():
    text = "(float[2] x, float[2] spare) => (float[2] y) { a = Add(x, k) b = Neg(a) y = Sin(x) }"
    result = check(parse(text, {"k": normal(2)}), only=["inline-if"])
    graph = result.model.graph
    assert (result.ops, len(graph.initializer), len(graph.input), result.log.dead_nodes) == (["Sin"], 0, 2, 2)


def test_a_graph_deeper_than_the_recursion_limit():
    nodes = " ".join(f"v{i + 1} = Identity(v{i}) dead{i + 1} = Sin(dead{i})" for i in range(3000))
    text = f"(float[2] v0, float[2] dead0) => (float[2] y) {{ {nodes} y = Sin(v3000) }}"
    assert rewritten(parse(text)).ops == ["Sin"]


@pytest.mark.parametrize(("opset", "second"), [(13, "SplitToSequence"), (14, "Identity")])
def test_twin_sequence_outputs_merge_only_where_identity_takes_sequences(opset, second):
    text = """(float[N,2] x) => (seq(float[1,2]) a, seq(float[1,2]) b) {
        a = SplitToSequence(x) b = SplitToSequence(x) }"""
    assert check(parse(text, opset=opset)).ops == ["SplitToSequence", second]
