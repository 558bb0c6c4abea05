import numpy as np
import pytest

from tests.support import check, normal, parse

FAKE = "q = QuantizeLinear<axis=0>(w, steps, zeros)"
STEPS = np.float32([0.02, 0.03, 0.025])


def folded(head, gamma, **changes):
    text = f"""(float[N,2,5,5] x) => (float[N,3,3,3] y) {{
        {head} d = DequantizeLinear<axis=0>(q, steps, zeros)
        c = Conv(x, d) y = BatchNormalization(c, gamma, beta, mean, variance) }}"""
    weights = {"steps": STEPS, "zeros": np.zeros(3, np.int8), "gamma": np.float32(gamma), "beta": normal(3)}
    weights |= {"mean": normal(3, seed=1), "variance": np.float32([1, 2, 0.3])}
    return check(parse(text, weights | changes))


@pytest.mark.parametrize("gamma", [[1, 2, 0.7], [1, -2, 0.7]])
@pytest.mark.parametrize("zeros", [np.zeros(3, np.int8), np.uint8([128, 120, 131])])
def test_stored_integers_take_new_steps(gamma, zeros):
    q = (np.clip(normal(3, 2, 3, 3) * 40, -100, 100) + zeros[0]).astype(zeros.dtype)
    result = folded("", gamma, q=q, zeros=zeros)
    assert result.ops == ["DequantizeLinear", "Conv"]
    assert (result.weight(result.model.graph.node[0].input[1]) > 0).all()


@pytest.mark.parametrize("gamma", [[1.3, 2, 0.7], [1.3, -2, 0.7]])
def test_weights_on_ties_keep_their_integers(gamma):
    ties = (np.arange(54).reshape(3, 2, 3, 3) - 20.5).astype(np.float32) * STEPS.reshape(3, 1, 1, 1)
    assert folded(FAKE, gamma, w=ties).ops == ["QuantizeLinear", "DequantizeLinear", "Conv"]


@pytest.mark.parametrize(
    ("gamma", "changes"),
    [([1, -1, 1], {}), ([1, 0, 1], {}), ([1, 2, 3], {"steps": np.float32(0.1), "zeros": np.int8(0)})],
)
def test_no_mirror_no_step_and_one_step_for_all_stay(gamma, changes):
    q = np.full((3, 2, 3, 3), -128, np.int8)
    assert "BatchNormalization" in folded("", gamma, q=q, **changes).ops


def test_a_bias_needs_no_constant_weights():
    text = "(float[N,2,4,4] x, float[3,2,1,1] w) => (float[N,3,4,4] y) { c = Conv(x, w) y = Add(c, b) }"
    assert check(parse(text, {"b": normal(3, 1, 1)})).ops == ["Conv"]


@pytest.mark.parametrize("between", ["Identity", "Relu"])
def test_a_quantizer_after_it_keeps_the_normalization(between):
    """It would magnify the rounding, and onnxruntime would round the new bias to an integer."""
    text = f"""(float[N,2,5,5] x) => (float[N,3,3,3] y) {{
        xq = QuantizeLinear(x, step) xd = DequantizeLinear(xq, step) {FAKE}
        d = DequantizeLinear<axis=0>(q, steps, zeros) c = Conv(xd, d)
        n = BatchNormalization(c, steps, beta, beta, steps) r = {between}(n)
        yq = QuantizeLinear(r, step) y = DequantizeLinear(yq, step) }}"""
    weights = {"w": normal(3, 2, 3, 3), "steps": STEPS, "zeros": np.zeros(3, np.int8), "beta": normal(3)}
    assert "BatchNormalization" in check(parse(text, weights | {"step": np.float32(0.05)})).ops
