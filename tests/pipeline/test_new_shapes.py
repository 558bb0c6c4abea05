"""Another shape for a static model: as people ask for it, beside other flags, and under the check."""

import json

import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.compat import simplify, slim
from onnxfold.passes.edit.dims import lanes
from onnxfold.passes.edit.dims.batch import BatchFollower
from tests.commands import cli
from tests.support import assert_same, normal, parse, run

NET = parse(
    """(float[1,3,8,8] x) => (float[1,5] y) {
    c = Conv(x, w) r = Relu(c) g = GlobalAveragePool(r) f = Reshape(g, flat) y = Gemm(f, v) }""",
    {"w": normal(6, 3, 3, 3), "v": normal(6, 5), "flat": [1, 6]},
)
PAIR = parse(
    "(float[1,6] x, float[1,6] mask) => (float[1,2,3] y) { m = Mul(x, mask) y = Reshape(m, s) }",
    {"s": [1, 2, 3]},
)


def interface(model):
    infos = [*model.graph.input, *model.graph.output]
    return {i.name: [d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim] for i in infos}


def report_of(model=NET, **options):
    return onnxfold.optimize(model, debug=True, **options).report["models"][0]


def unchecked(model=NET, **options):
    return onnxfold.optimize(model, verify=False, debug=True, **options).model


def test_a_dynamic_batch_is_verified_item_by_item_and_at_three_sizes():
    report = report_of(input_shape="n,3,8,8", strict=True)
    covered = report["check"]["covered"]
    assert "a batch of 2 and 5 against the source, run item by item" in covered
    assert {f"inputs x [{size}, 3, 8, 8]" for size in (1, 2, 5)} <= set(covered)
    assert (report["status"], report["check"]["not_covered"]) == ("verified", [])


def test_a_batch_that_the_old_one_does_not_divide():
    model = parse("(float[2,6] x) => (float[4,3] y) { r = Reshape(x, s) y = Softmax(r) }", {"s": [4, 3]})
    report = report_of(model, input_shape="3,6", strict=True)
    assert "a batch of 3 against the source, run 2 items at a time" in report["check"]["covered"]
    assert "no axis for the batch" in " ".join(report["notes"])


def test_the_report_says_what_another_length_was_not_compared_with():
    report = report_of(input_shape="1,3,12,8", strict=True)
    assert report["message"].startswith("only at the source's own lengths")
    assert "Compare the result with your framework" in report["warnings"][0]
    assert "axis 2 of 'x' is not 8" in report["check"]["not_covered"][0]


def test_a_length_that_may_be_folded_into_arithmetic_is_unverified():
    model = parse("(float[1,14] x) => (float[1,14] y) { y = Add(x, c) }", {"c": np.float32(14)})
    with pytest.raises(onnxfold.UnverifiedError, match=r"Add .* may stand for the old size"):
        report_of(model, input_shape="1,20", strict=True)
    assert report_of(model, input_shape="3,14")["status"] == "verified"


def test_a_length_that_was_one_is_unverified():
    model = parse("(float[1,1,4] x) => (float[1,1,4] y) { y = Neg(x) }")
    assert report_of(model, input_shape="1,5,4")["status"] == "unverified"


def test_a_minus_one_that_swallows_the_batch_is_caught_and_no_rule_is_blamed(monkeypatch):
    def leave_target(self, node):
        self.places.put(node.output, node.output.shape, self.places[node.inputs[0]])

    monkeypatch.setattr(BatchFollower, "_reshape", leave_target)
    model = parse("(float[1,2,3] x) => (float[1,6] y) { f = Reshape(x, s) y = Softmax(f) }", {"s": [1, -1]})
    with pytest.raises(onnxfold.MismatchError, match="--input-shape fails its check") as raised:
        onnxfold.optimize(model, input_shape="4,2,3")
    assert raised.value.report["models"][0]["rolled_back"] == []


@pytest.mark.parametrize("last", ["y = Identity(p)", "h = Mul(p, c) y = Round(h)"])
def test_items_that_mix_are_caught_even_behind_a_step(monkeypatch, last):
    monkeypatch.setitem(lanes._RULES, "Softmax", lanes._RULES["Relu"])
    model = parse(
        f"(float[1,6] x) => (float[1,6] y) {{ p = Softmax<axis=0>(x) {last} }}", {"c": np.float32(9)}
    )
    with pytest.raises(onnxfold.MismatchError, match="does not give each of 2 items"):
        onnxfold.optimize(model, input_shape="batch,6")


def test_a_length_at_which_the_model_fails_exits_2():
    model = parse(
        "(float[1,4] x) => (float[1,4] y) { f = Floor(x) i = Cast<to=7>(f) z = Mul(i, n) j = Add(z, at)"
        " y = GatherElements<axis=1>(x, j) }",
        {"n": 0, "at": 3},
    )
    with pytest.raises(onnxfold.OptionError, match="at 2 it stops at GatherElements"):
        onnxfold.optimize(model, input_shape="1,2")


@pytest.mark.parametrize("given", [1, 6])
def test_the_users_data_may_have_the_old_batch_or_another(given):
    report = report_of(input_shape="4,3,8,8", data={"x": normal(given, 3, 8, 8)}, fp16=given > 1, strict=True)
    assert report["status"] == "verified"
    assert any("given inputs" in line for line in report["check"]["covered"])


def test_data_of_the_new_size_serves_the_timing_beside_a_pin():
    report = report_of(PAIR, input_shape="3,6", pin="mask=2", data={"x": normal(3, 6)}, min_speedup=0.01)
    assert report["speed"]["inputs"] == [{"x": [3, 6]}]


def test_data_that_the_result_cannot_take_gets_a_warning():
    report = report_of(input_shape="1,3,12,8", data={"x": normal(1, 3, 8, 8)})
    assert "--data has the old length" in report["warnings"][-1]


def test_a_cut_comes_first_and_its_inputs_change_too():
    result = onnxfold.optimize(NET, inputs="r", outputs="f", input_shape="batch,6,6,6", strict=True)
    assert interface(result.model) == {"r": ["batch", 6, 6, 6], "f": ["batch", 6]}


def test_a_pinned_input_serves_all_items():
    result = onnxfold.optimize(PAIR, input_shape="3,6", pin="mask=2", strict=True)
    assert_same([normal(3, 6).reshape(3, 2, 3) * 2], run(result.model, {"x": normal(3, 6)}))


def test_an_input_that_keeps_its_shape_is_shared_and_the_report_says_so():
    assert "share the input 'mask'" in " ".join(report_of(PAIR, input_shape="x:3,6", verify=False)["notes"])


def test_a_new_name_can_be_given_a_size():
    assert interface(unchecked(input_shape="n,3,8,8", dim="n=2")) == {"x": [2, 3, 8, 8], "y": [2, 5]}


@pytest.mark.parametrize(("shapes", "size"), [(["x:n,6"], "n"), (["x:3,6", "mask:3,6"], 3)])
def test_a_dim_that_is_dynamic_already_joins_the_batch(shapes, size):
    model = onnx.ModelProto.FromString(PAIR.SerializeToString())
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "n"
    result, x, mask = unchecked(model, input_shape=shapes), normal(3, 6), normal(3, 6, seed=1)
    assert interface(result) == {"x": [size, 6], "mask": [size, 6], "y": [size, 2, 3]}
    assert_same([(x * mask).reshape(3, 2, 3)], run(result, {"x": x, "mask": mask}))


def test_a_first_axis_that_is_named_as_a_length_may_be_mixed():
    model = parse("(float[4,3] x) => (float[4,3] y) { y = Softmax<axis=0>(x) }")
    with pytest.raises(onnxfold.OptionError, match="name it `length`"):
        unchecked(model, input_shape="6,3")
    assert interface(unchecked(model, input_shape="length,3", dim="length=6"))["y"] == [6, 3]


def test_minus_one_on_a_fixed_dim_says_how_to_make_it_dynamic():
    result = onnxfold.optimize(NET, input_shape="-1,3,8,8", verify=False)
    assert interface(result.model) == interface(NET)
    (warning,) = result.report["models"][0]["warnings"]
    assert "-1 changed nothing" in warning
    assert warning.endswith("x:batch,3,8,8")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ("3,6", "needs a name before the shape, as the model has the inputs 'x', 'mask'"),
        (["x:3,6", "mask:4,6"], "batches would change from 1 to 3 and 1 to 4"),
        (["x:n,n"], "'n' names axes that do not go together"),
        (["x:0,6"], "cannot change from 1 to 0"),
        (["x:1,9"], "give that the new size too"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(shapes, message):
    with pytest.raises(onnxfold.OptionError, match=message):
        unchecked(PAIR, input_shape=shapes)


def test_the_shims_change_a_fixed_dim():
    simplified, is_ok = simplify(NET, overwrite_input_shapes={"x": [4, 3, 8, 8]})
    assert is_ok
    for model in (simplified, slim(NET, input_shapes=["x:4,3,8,8"])):
        assert interface(model) == {"x": [4, 3, 8, 8], "y": [4, 5]}


def test_inspect_counts_flops_at_another_shape(tmp_path):
    onnx.save(NET, path := tmp_path / "net.onnx")
    one, four = (
        json.loads(cli("inspect", path, "--json", *more).out) for more in ((), ("--input-shape", "4,3,8,8"))
    )
    assert four["flops"] == 4 * one["flops"]
