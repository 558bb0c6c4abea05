import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import onnxfold
from scripts import make_models
from tests.support import normal, operators, parse

MODELS = Path(__file__).parent.parent / "models"
CNN = MODELS / "cnn_batchnorm.onnx"
UNRUNNABLE = parse("(float[2] x) => (float[2] y) { a = Identity(x) y = vendor.Op(a) }", domains=["vendor"])


@pytest.mark.parametrize("make", make_models.SAMPLES)
def test_each_sample_is_what_the_script_writes_and_verifies(make):
    path = MODELS / f"{make.__name__}.onnx"
    assert onnx.load(path).graph == make(make_models.np.random.default_rng(0)).graph
    report = onnxfold.optimize(path, strict=True, debug=True).report["models"][0]
    assert report["status"] == "verified"
    assert report["nodes_after"] <= report["nodes_before"]


def test_a_path_bytes_and_a_proto_give_the_same_bytes(tmp_path):
    proto = onnx.load(CNN)
    results = [onnxfold.optimize(source).model for source in (str(CNN), CNN.read_bytes(), proto)]
    onnxfold.optimize(proto, tmp_path / "new" / "out.onnx", verify=False)
    assert results[0] == results[1] == results[2] == onnx.load(tmp_path / "new" / "out.onnx")
    assert proto == onnx.load(CNN)
    assert "BatchNormalization" not in operators(results[0])


def test_only_none_changes_nothing():
    assert onnxfold.optimize(CNN, only="none").model == onnx.load(CNN)


def test_the_report_and_the_silence(capfd):
    report = onnxfold.optimize(CNN).report
    (model,) = report["models"]
    assert (report["schema"], model["source"], model["output"], model["rolled_back"]) == (
        1,
        str(CNN),
        None,
        [],
    )
    assert (model["nodes_before"], model["rewrites"]["fold-batchnorm"]) == (22, 3)
    assert capfd.readouterr() == ("", "")


def test_a_check_that_cannot_run_is_unverified_and_fails_under_strict(tmp_path):
    assert onnxfold.optimize(UNRUNNABLE).status == "unverified"
    with pytest.raises(onnxfold.UnverifiedError):
        onnxfold.optimize(UNRUNNABLE, tmp_path / "out.onnx", strict=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("budget", [{"max_nodes": 3}, {"max_bytes": "1kB"}])
def test_a_missed_budget_writes_nothing(budget, tmp_path):
    with pytest.raises(onnxfold.GateError) as failure:
        onnxfold.optimize(CNN, tmp_path / "out.onnx", verify=False, **budget)
    assert failure.value.report["models"][0]["status"] == "gate-failed"
    assert not list(tmp_path.iterdir())


def test_an_opset_newer_than_onnx_knows_is_left_alone_with_a_warning():
    model = parse("(float[2] x) => (float[2] y) { a = Identity(x) y = Relu(a) }", opset=999)
    result = onnxfold.optimize(model, verify=False, debug=True)
    assert operators(result.model) == ["Identity", "Relu"]
    assert "Opset 999" in result.report["models"][0]["warnings"][0]


def test_verify_returns_a_report_or_raises():
    a, b = (
        parse("(float[N,4] x) => (float[N,4] y) { y = Add(x, k) }", {"k": normal(4, seed=s)}) for s in (0, 1)
    )
    assert onnxfold.verify(a, a.SerializeToString())["models"][0]["status"] == "verified"
    with pytest.raises(onnxfold.MismatchError):
        onnxfold.verify(a, b)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, onnxfold; onnxfold.optimize; print({'numpy', 'onnx', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_result_does_not_follow_later_changes_to_the_callers_proto():
    proto = onnx.load(CNN)
    result = onnxfold.optimize(proto, only="none", verify=False)
    proto.doc_string = "changed"
    for weight in proto.graph.initializer:
        weight.raw_data = bytes(len(weight.raw_data))
    assert result.model == onnx.load(CNN)


def test_an_output_may_be_a_folder_and_is_found_from_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = onnxfold.optimize(CNN, "new/", verify=False)
    monkeypatch.chdir("new")
    assert result.model == onnx.load(CNN.name)
    assert repr(result).startswith("<Result: unverified, ")


def test_reports_are_written_on_failure_too(tmp_path):
    reports = [tmp_path / "r.json", tmp_path / "r.xml"]
    with pytest.raises(onnxfold.GateError) as raised:
        onnxfold.optimize(CNN, max_nodes=1, verify=False, report=reports, quiet=True)
    assert json.loads(reports[0].read_text()) == raised.value.report
    assert 'failures="1"' in reports[1].read_text()
    report = onnxfold.verify(CNN, CNN, report=reports[0])
    assert json.loads(reports[0].read_text()) == report


def test_what_a_call_cannot_take_is_named():
    with pytest.raises(onnxfold.ModelError, match="a path, bytes or a ModelProto, not GraphProto"):
        onnxfold.optimize(UNRUNNABLE.graph)
    with pytest.raises(onnxfold.OptionError, match="'jobs' is an option of the command"):
        onnxfold.optimize(CNN, jobs=2)
    with pytest.raises(onnxfold.OptionError, match="goes along with every pass"):
        onnxfold.optimize(CNN, disable="remove-dead-nodes", verify=False)


def test_a_misspelt_operator_to_keep_gets_a_warning():
    result = onnxfold.optimize(UNRUNNABLE, keep_ops=["identity", "Op", "Conv", "Scaler"], verify=False)
    assert result.report["models"][0]["warnings"] == [
        "--keep-ops: neither ONNX nor the model has an operator 'identity'. Did you mean 'Identity'?"
    ]


def test_an_output_that_is_no_path_is_refused():
    with pytest.raises(onnxfold.OptionError, match="must be a path, not int"):
        onnxfold.optimize(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), 5)
