import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import check, operators, parse, rewritten

RESPELL = "respell-gelu"
NUMBERS = {
    "half": 0.5,
    "one": 1,
    "root": 0.5**0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "odd": 0.7,
}
ERF = "a = Mul(x, root) g = Erf(a)"
TANH = "s = Mul(x, x) c = Mul(s, x) t = Mul(cubic, c) u = Add(x, t) a = Mul(slope, u) g = Tanh(a)"


def model_of(gate, end="y = Mul(x, h)", opset=15):
    text = f"""(float[N,8] i) => (float[N,8] o) {{
        x = Neg(i) {gate} p = Add(one, g) h = Mul(half, p) {end} o = Softsign(y) }}"""
    return parse(text, {name: np.float32(number) for name, number in NUMBERS.items()}, opset=opset)


@pytest.mark.parametrize(("gate", "kernel"), [(ERF, "Gelu"), (TANH, "FastGelu")])
def test_onnxruntime_makes_one_kernel_of_the_new_spelling(tmp_path, gate, kernel):
    result = check(model_of(gate), enable=[RESPELL])
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(result.model.SerializeToString(), options, ["CPUExecutionProvider"])
    assert result.rewrites_of(RESPELL) == 1
    assert operators(onnx.load(tmp_path / "fused.onnx")) == ["Neg", kernel, "Softsign"]


@pytest.mark.parametrize(
    "model",
    [
        model_of("a = Mul(x, odd) g = Erf(a)"),
        model_of(TANH, "y = Add(x, h)"),
        model_of(TANH, "m = Mul(x, h) y = Floor(m)"),
        model_of(ERF, opset=20),
    ],
    ids=["slope", "sum", "step", "operator"],
)
def test_formulas_that_stay(model):
    assert not rewritten(model, enable=[RESPELL]).rewrites_of(RESPELL)
