"""The cuda target: its kernels, the opset that it picks, and what it says where CUDA is missing."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.errors import GateError, OptionError, UnverifiedError
from onnxfold.infer import Inference
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.to_proto import model_to_proto
from onnxfold.pipeline import provider
from onnxfold.pipeline.selection import make_plan
from onnxfold.report.schema import new_report
from onnxfold.rewrite import rewrite
from onnxfold.settings.options import Options
from onnxfold.target.parsing import BadSettingError, parse_target
from onnxfold.target.provider import falls_back
from onnxfold.verification.placement import Placement
from scripts.write_cuda_kernels import table_text
from tests.support import assert_same, make_feed, normal, parse, run

POOL = "(float[N,2,4,4] x) => (float[N,2,3,3] y) { y = MaxPool<kernel_shape=[2,2]>(x) }"
RELU = "(float[N,4] x) => (float[N,4] y) { y = Relu(x) }"
TANGENT = "(float[N,4] x) => (float[N,4] y) { y = Tan(x) }"


def inferred(text, opset=17):
    model = model_from_proto(parse(text, opset=opset))
    Inference(model).infer_all()
    return model


def for_cuda(proto, **options):
    model = model_from_proto(proto)
    rewrite(model, make_plan(Options(target="cuda", debug=True, **options), model.opset))
    feed = make_feed(proto)
    assert_same(run(proto, feed), run(model_to_proto(model), feed))
    return model


def left_to_cpu(model):
    return [node.op for node in model.graph.all_nodes() if falls_back("cuda", node)]


@pytest.mark.parametrize(
    ("text", "opset", "expected"),
    [
        (POOL, 21, []),
        (POOL, 22, ["MaxPool"]),
        (TANGENT, 17, ["Tan"]),
        ("(int32[N,4] x) => (int32[N,4] y) { y = Clip(x) }", 17, ["Clip"]),
        ("(int64[N,4] x) => (int64[N,4] y) { y = Clip(x) }", 17, []),
        ("(int32[4] x) => (int32[4] y) { y = Clip(x) }", 17, []),  # Sizes.
    ],
)
def test_kernels_go_by_version_and_type(text, opset, expected):
    assert left_to_cpu(inferred(text, opset)) == expected


@pytest.mark.parametrize(
    ("text", "before", "after"),
    [
        (RELU, 11, 23),
        (RELU, 24, 24),
        (POOL, 11, 21),
        (POOL, 23, 21),
        ("(float[N,4] x) => (float[N,4] y) { y = Elu(x) }", 13, 21),
    ],
)
def test_the_opset_is_the_newest_that_keeps_the_kernels(text, before, after):
    model = for_cuda(parse(text, opset=before))
    assert (model.opset, left_to_cpu(model)) == (after, [])


def test_the_user_s_opset_and_passes_come_first():
    assert for_cuda(parse(POOL), opset=23).opset == 23
    assert for_cuda(parse(RELU, opset=17), only=("remove-no-ops",)).opset == 17


def test_a_node_without_a_kernel_is_spelt_out_and_not_fused_again():
    model = for_cuda(parse("(float[N,4] x) => (float[N,4] y) { y = Mish(x) }", opset=18))
    assert [node.op for node in model.graph] == ["Softplus", "Tanh", "Mul"]


def test_a_node_stays_if_its_result_goes_to_the_cpu_anyway():
    text = "(float[N,4] x) => (float[N,4] y) { m = Mish(x) y = Atan(m) }"
    assert left_to_cpu(for_cuda(parse(text, opset=18))) == ["Mish", "Atan"]


def test_a_lookup_clips_its_indices_in_a_type_that_has_a_kernel():
    text = """(int32[N,3] i) => (float[N,3,4] y) {
        u = Unsqueeze(i, last) e = Equal(u, codes) h = Cast<to=1>(e) y = MatMul(h, w) }"""
    weights = {"last": np.array([-1]), "codes": np.arange(5, dtype=np.int32), "w": normal(5, 4)}
    model = for_cuda(parse(text, weights))
    assert "Gather" in model.operator_counts()
    assert left_to_cpu(model) == []


@pytest.mark.parametrize("options", [{"target": "cuda"}, {"provider": "cuda"}, {}])
@pytest.mark.parametrize("batch", ["N", "2"])
def test_an_add_is_kept_from_fusing_with_a_softmax_that_may_be_empty(options, batch):
    text = f"(float[{batch},3,4] x) => (float[{batch},3,4] y) {{ s = Add(x, b) y = Softmax(s) }}"
    model = model_from_proto(parse(text, {"b": normal(3, 4)}))
    rewrite(model, make_plan(Options(**options), model.opset))
    assert [node.op for node in model.graph] == ["Sum" if options and batch == "N" else "Add", "Softmax"]


def test_a_model_that_cannot_be_converted_keeps_its_opset():
    text = """(float[1,3,2] x) => (float[1,3,2] y) { y = Scan("", x) <num_scan_inputs=1,
        body = b (float[2] a) => (float[2] c) { c = Relu(a) }> }"""
    (report,) = onnxfold.optimize(parse(text, opset=8), target="cuda", verify=False).report["models"]
    assert report["opset_after"] == 8
    assert any("Cannot convert" in words for words in report["warnings"])


def test_only_a_known_provider_can_be_named():
    with pytest.raises(BadSettingError, match="Did you mean 'cuda'"):
        parse_target({"version": 2, "provider": "cudo"}, "mine")
    assert parse_target({"version": 2, "extends": "cuda"}, "mine").provider == "cuda"


def test_the_table_keeps_which_types_go_together():
    def kernel(first, second, versions=(13, 2**31 - 1), domain=""):
        types = {"A": [f"tensor({first})"], "B": [f"tensor({second})", "seq(tensor(int8))"]}
        return SimpleNamespace(domain=domain, op_name="Op", version_range=versions, type_constraints=types)

    kernels = [kernel("int8", "float"), kernel("uint8", "float"), kernel("int32", "double")]
    kernels += [kernel("bool", "bool", (7, 12)), kernel("bool", "bool", domain="com.microsoft")]
    assert json.loads(table_text("test", kernels))["kernels"] == {
        "Op": [
            [7, 12, {"A": "bool", "B": "bool"}],
            [13, 13, {"A": "int32", "B": "double"}],
            [13, 13, {"A": "int8 uint8", "B": "float"}],
        ]
    }


def test_without_cuda_the_result_is_checked_on_the_cpu_and_the_report_says_so(tmp_path):
    if provider.why_absent("cuda", 60) is None:
        pytest.skip("CUDA runs here")
    output = tmp_path / "out.onnx"
    result = onnxfold.optimize(parse(TANGENT), output, target="cuda", provider_option="device_id=1")
    (report,) = result.report["models"]
    assert (report["status"], report["runtime"]["status"]) == ("verified", "not-run")
    assert "1 Tan" in report["warnings"][0]
    assert "not run in cuda" in report["warnings"][1]
    assert onnx.load(output).opset_import[0].version == 23


def concluded(monkeypatch, placement, text=RELU, absence=None, **settings):
    monkeypatch.setattr(provider, "why_absent", lambda *_: absence)
    chosen, report = provider.provider_of_target(Options(target="cuda", **settings)), new_report("m")
    report["status"], report["check"] = "verified", {"placement": placement and placement.to_json()}
    chosen.conclude(inferred(text), report)
    return chosen.options, report


def test_where_cuda_starts_the_check_runs_there(monkeypatch):
    options, report = concluded(monkeypatch, Placement("CUDAExecutionProvider", 1, (), 0, 0), strict=True)
    assert (options.provider, report["runtime"]["status"], report["warnings"]) == ("cuda", "right", [])


def test_a_run_with_no_node_on_cuda_or_under_another_provider_does_not_count(monkeypatch):
    idle = Placement("CUDAExecutionProvider", 0, (("t", "Tan"),), 0, 0)
    assert concluded(monkeypatch, idle, TANGENT)[1]["runtime"]["status"] == "not-run"
    options, report = concluded(monkeypatch, None, provider="cpu")
    assert (options.provider, report["runtime"]["status"]) == ("cpu", "not-run")


def test_strict_asks_for_a_run_and_for_every_kernel(monkeypatch):
    with pytest.raises(UnverifiedError, match="no driver"):
        concluded(monkeypatch, None, absence="no driver", strict=True)
    with pytest.raises(GateError, match="Tan 't'"):
        concluded(monkeypatch, Placement("CUDAExecutionProvider", 1, (("t", "Tan"),), 0, 2), strict=True)


def test_a_bad_target_is_still_an_option_error():
    with pytest.raises(OptionError, match="neither a file"):
        onnxfold.optimize(parse(RELU), target="cudo")
