import numpy as np
import pytest

from tests.support import check, parse, rewritten

UNSIGNED = "unsigned-activations"
CONSTANTS = {
    "s": np.float32(0.02),
    "z": np.int8(-128),
    "other": np.int8(127),
    "u": np.uint8(3),
    "scales": np.float32([0.01, 0.02, 0.5]),
    "zeros": np.int8([-128, 0, 127]),
    "w": np.int8([-128, -1, 127]),
}


def model_of(nodes, inputs="", outputs="", opset=21):
    return parse(f"(float[N,3] x {inputs}) => (float[N,3] y {outputs}) {{ {nodes} }}", CONSTANTS, opset=opset)


def types_of(result):
    return {result.weight(n.input[2]).dtype.name for n in result.model.graph.node if "Linear" in n.op_type}


@pytest.mark.parametrize(
    "nodes",
    [
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
        "q = QuantizeLinear<output_dtype=3>(x, s) y = DequantizeLinear(q, s)",
        "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, other) b = DequantizeLinear(q, s)"
        " y = Add(a, b)",
    ],
)
def test_activations_become_unsigned_bit_for_bit(nodes):
    assert types_of(check(model_of(nodes), only=[UNSIGNED], rtol=0)) == {"uint8"}


@pytest.mark.parametrize(
    "model",
    [
        model_of("q = QuantizeLinear(x, s, u) y = DequantizeLinear(q, s, u)"),
        model_of("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", outputs=", int8[N,3] q"),
        model_of("q = QuantizeLinear(x, s, z) a = Abs(q) y = DequantizeLinear(a, s, z)"),
        model_of("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, given)", inputs=", int8 given"),
        model_of("q = QuantizeLinear(scales, s, z) d = DequantizeLinear(q, s, z) y = Add(x, d)"),
        model_of("q = QuantizeLinear(x, scales, zeros) y = DequantizeLinear(q, scales, zeros)"),
    ],
    ids=["unsigned", "output", "arithmetic", "variable", "weight", "per-axis"],
)
def test_integers_that_stay(model):
    assert not rewritten(model, only=[UNSIGNED]).rules


def test_weights_follow_only_on_request():
    model = model_of("d = DequantizeLinear(w, s, other) y = Add(x, d)")
    assert not rewritten(model, only=[UNSIGNED]).rules
    result = check(model, only=[UNSIGNED], options={UNSIGNED: {"weights": True}}, rtol=0)
    assert types_of(result) == {"uint8"}
