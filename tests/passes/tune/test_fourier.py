import numpy as np
import pytest

from tests.support import assert_same, check, normal, parse, rewritten, run

FOURIER = "dft-to-gemm"
CONSTANTS = {
    "step": np.int64(3),
    "length": np.int64(8),
    "window": np.hanning(8).astype("f"),
    "last": np.int64(-2),
}


def model_of(x, call, after="Identity(f)", rank=4, inputs="", opset=17):
    dims = ",".join("?" * rank)
    return parse(
        f"(float[{x}] x {inputs}) => (float[{dims}] y) {{ f = {call} y = {after} }}", CONSTANTS, opset=opset
    )


@pytest.mark.parametrize(
    "call",
    [
        "STFT(x, step, window)",
        "STFT(x, step, window, length)",
        'STFT(x, step, "", length)',
        "STFT<onesided=0>(x, step, window)",
    ],
)
def test_stft(call):
    feeds = [{"x": normal(2, 30, 1)}, {"x": normal(1, 8, 1)}]
    assert check(model_of("N,L,1", call), feeds=feeds, enable=[FOURIER]).counts["Conv"] == 1


@pytest.mark.parametrize(
    ("x", "call", "opset"),
    [
        ("N,8,1", "DFT(x)", 17),
        ("N,8,1", "DFT<onesided=1>(x)", 17),
        ("N,8,2", "DFT<inverse=1>(x)", 17),
        ("N,5,2", "DFT(x, length)", 17),
        ("N,3,8,2", "DFT<axis=2>(x)", 17),
        ("N,3,8,1", 'DFT(x, "", last)', 20),
    ],
)
def test_dft(x, call, opset):
    result = check(model_of(x, call, rank=x.count(",") + 1, opset=opset), enable=[FOURIER])
    assert result.rewrites_of(FOURIER) == 1


def test_a_length_that_is_no_power_of_two_agrees_with_numpy_and_keeps_real_bins_real():
    x = normal(2, 50, 1)
    model = rewritten(model_of("N,50,1", "DFT<onesided=1>(x)", rank=3), enable=[FOURIER]).model
    (got,) = run(model, {"x": x})
    assert_same(np.fft.rfft(x, axis=1).astype(np.complex64).view("f").reshape(got.shape), got)
    assert not got[:, [0, -1], 1].any()


@pytest.mark.parametrize(
    "model",
    [
        model_of("N,L,2", "STFT<onesided=0>(x, step, window)"),
        model_of("N,L,1", "STFT(x, step, taper)", inputs=", float[8] taper"),
        model_of("N,L,1", "STFT(x, hop, window)", inputs=", int64 hop"),
        model_of("N,L,1", "STFT(x, step, window)", after="Sign(f)"),
        model_of("N,L,1", "DFT(x)", rank=3),
        model_of("N,12,1", "DFT(x, length)", rank=3),
        model_of("N,2048,1", "DFT(x)", rank=3),
        model_of("N,8,3,1", "DFT(x)"),
        model_of("N,8,2", "DFT<inverse=1, onesided=1>(x)", rank=3),
    ],
    ids=["complex", "window", "step", "tie", "dynamic", "cut", "long", "axis", "real-result"],
)
def test_transforms_that_stay(model):
    assert not rewritten(model, enable=[FOURIER]).rewrites_of(FOURIER)
