"""`--shrink` and `--quantize` under a target."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.io import wire
from onnxfold.target import Target, Violation
from onnxfold.verification import Check, RuntimeVerdict
from tests.pipeline.test_quantize import feeds, forms_in, network, quantize
from tests.support import normal, operators, parse


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_form_that_breaks_the_target_gives_way_to_a_plainer_one(monkeypatch):
    def violations(self, model):
        return [Violation("", op, "no") for op in model.operator_counts() if op == "MatMulInteger"]

    monkeypatch.setattr(Target, "violations", violations)
    _, report = quantize(network(), feeds(), max_error="5%", deny=["Erf"])
    assert (set(forms_in(report).values()), report["violations"]) == ({"int8-storage"}, [])


def test_a_form_that_does_not_finish_in_the_runtime_is_not_written(monkeypatch):
    def run_in(self, name, path, locate, lossy):
        hangs = "MatMulInteger" in operators(onnx.load(path))
        return RuntimeVerdict(name, "not-run" if hangs else "right", "", cut_short=hangs)

    monkeypatch.setattr(Check, "run_in", run_in)
    _, report = quantize(network(), feeds(), verify=True, max_error="5%", target="onnxruntime")
    assert (set(forms_in(report).values()), report["runtime"]["status"]) == ({"int8-storage"}, "right")


@pytest.mark.parametrize("keep_ops", [[], ["Relu"]])
def test_each_layer_that_the_report_calls_static_is_so(keep_ops):
    """The first node, a weight's Cast or one that is kept, is closed to other rules."""
    halves = (normal(16, 16, 3, 3) / 12).astype(np.float16).astype(np.float32)
    model = parse(
        """(float[1,16,8,8] x) => (float[1,16,6,6] y, float[1,16,8,8] z) { z = Relu(x) y = Conv(x, w) }""",
        {"w": halves},
        opset=17,
    )
    data = feeds(8, (1, 16, 8, 8))
    result, report = quantize(
        model, data, target="conv-npu", max_error="9%", keep_ops=keep_ops, shrink=not keep_ops
    )
    makers = {node.output[0]: node.op_type for node in result.graph.node}
    (conv,) = (node for node in result.graph.node if node.op_type == "Conv")
    assert set(forms_in(report).values()) == {"int8-static"}
    assert {makers.get(name) for name in conv.input} == {"DequantizeLinear"}


def test_weights_stay_stored_where_the_target_needs_that():
    Path("device.toml").write_text("version = 2\n[operators.Conv]\ninputs.W.constant = true\n")
    halves = normal(16, 16, 3, 3).astype(np.float16).astype(np.float32)
    model = parse("(float[1,16,8,8] x) => (float[1,16,6,6] y) { y = Conv(x, w) }", {"w": halves})
    assert operators(onnxfold.optimize(model, shrink=True, verify=False).model) == ["Cast", "Conv"]
    assert operators(onnxfold.optimize(model, shrink=True, verify=False, target="device.toml").model) == [
        "Conv"
    ]


def test_a_tied_weight_does_not_hide_its_layer_from_a_lowering():
    table = normal(128, 64)
    model = parse(
        "(int64[1,8] ids) => (float[1,8,128] y) { x = Gather(table, ids) y = MatMul(x, head) }",
        {"table": table, "head": table.T.copy()},
        opset=17,
    )
    ops = operators(onnxfold.optimize(model, shrink=True, verify=False, target="conv-npu").model)
    assert "Conv" in ops and "MatMul" not in ops


def test_too_large_a_model_names_the_target_that_needs_it_inline(monkeypatch):
    onnx.save(network(), "m.onnx", save_as_external_data=True)
    Path("device.toml").write_text("version = 2\ninline_weights = true\n")
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 100_000)
    with pytest.raises(onnxfold.OutputError, match=r"device needs its weights inline.* 2 GB\. Split"):
        onnxfold.optimize("m.onnx", "out.onnx", target="device.toml", verify=False)
