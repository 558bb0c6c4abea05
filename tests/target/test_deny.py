"""--deny and --best-effort."""

import onnx
import pytest

import onnxfold
from onnxfold.errors import GateError, OptionError
from tests.commands import cli, reported, save
from tests.support import operators, parse

MIXED = parse("(float[n] x) => (float[n] y) { m = Mish(x)  y = Sin(m) }")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_deny_lowers_what_it_names():
    result = onnxfold.optimize(MIXED, deny=["Mish"], verify=False)
    assert operators(result.model) == ["Softplus", "Tanh", "Mul", "Sin"]


def test_deny_adds_to_a_target():
    with pytest.raises(GateError, match="no-rnn with --deny lacks Sin"):
        onnxfold.optimize(MIXED, target="no-rnn", deny="Mish,Sin", verify=False)


def test_a_misspelt_operator_is_refused():
    with pytest.raises(OptionError, match=r"--deny names 'mish'.*Mish"):
        onnxfold.optimize(MIXED, deny="mish", verify=False)


def test_inspect_lists_denied_nodes():
    save(MIXED, "m.onnx")
    assert [cli("inspect", "m.onnx", "--deny", op).status for op in ("Sin", "Cos")] == [4, 0]


def test_best_effort_writes_the_model_and_lists_what_is_left():
    save(MIXED, "m.onnx")
    ran, (report,) = reported("optimize", "m.onnx", "--deny", "Mish,Sin", "--best-effort", "-q")
    assert (ran.status, report["status"]) == (0, "verified")
    assert "lacks Sin" in ran.err
    assert [item["operator"] for item in report["violations"]] == ["Sin"]
    assert "Mish" not in operators(onnx.load("m.opt.onnx"))


def test_best_effort_does_not_lift_a_budget():
    with pytest.raises(GateError, match="max-nodes"):
        onnxfold.optimize(MIXED, deny="Sin", best_effort=True, max_nodes=1, verify=False)


def test_best_effort_keeps_an_opset_that_cannot_be_lowered():
    model = parse("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }", opset=20)
    save(model, "m.onnx")
    flags = ("optimize", "m.onnx", "--target", "conv-npu", "--best-effort", "--no-verify")
    ran, (report,) = reported(*flags)
    assert (ran.status, report["opset_after"]) == (0, 20)
    assert "Cannot convert the StringConcat" in ran.err
    assert "takes at most 17" in report["violations"][0]["reason"]
    assert cli(*flags, "--opset", "17").status == 4
