"""Relative error, cosine and top-1 agreement, and the check under an error budget."""

import math

import numpy as np
import pytest

import onnxfold
from onnxfold.errors import MismatchError, OptionError
from onnxfold.verification.accuracy import Distance, distance
from tests.commands import reported, save
from tests.support import normal, parse

LOWEST = np.finfo(np.float32).min


def floats(*rows):
    return np.array(rows, np.float32)


@pytest.mark.parametrize(
    ("want", "got", "expected"),
    [
        (floats([3, 4]), floats([4, 3]), Distance(math.sqrt(2) / 5, 24 / 25, 0, 1)),
        (
            floats([3, 4, LOWEST, -1e4]),
            floats([3, 4.5, -np.inf, -1e4]),
            Distance(0.1, 27 / 5 / 29.25**0.5, 1, 1),
        ),
        (floats([1e30], [np.inf], [np.nan]), floats([2e30], [np.inf], [np.nan]), Distance(1.0, 1.0)),
        (floats(1, 2), floats(1, np.nan), Distance(math.inf, None, 1, 1)),
        (floats(1, 2), floats(1, 2, 3), Distance(math.inf)),
        (floats(0), floats(0), Distance(0.0)),
        (floats(0), floats(1e-9), Distance(math.inf)),
        (np.array([900, 7, 7, 7]), np.array([901, 7, 7, 7]), Distance(0.25, None, 3, 4)),
        (np.uint8([[200]]), np.uint8([[190]]), Distance(0.05, 1.0)),
        ([{"a": 3.0, "b": 4.0}], [{"b": 3.0, "a": 4.0}], Distance(math.sqrt(2) / 5, 24 / 25, 0, 1)),
        ([floats(1), floats(1, 1)], [floats(1, 1), floats(1)], Distance(math.inf)),
    ],
)
def test_distance(want, got, expected):
    assert distance(want, got) == pytest.approx(expected)


def test_an_empty_output_has_no_distance():
    assert distance(floats(), floats()) is None


def dense(factor=1.0):
    text = "(float[B,16] x) => (float[B,8] y, float[B,8] z) { y = MatMul(x, w) z = MatMul(x, v) }"
    return parse(text, {"w": normal(16, 8), "v": normal(16, 8, seed=1) * np.float32(factor)})


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 1), (["--max-error", "2%"], 1), (["--max-error", "0.04"], 0), (["--max-error", "y:1%"], 0)],
)
def test_verify_gives_the_figures_and_takes_a_pass_mark(tmp_path, monkeypatch, flags, status):
    monkeypatch.chdir(tmp_path)
    ran, (report,) = reported("verify", save(dense(), "a.onnx"), save(dense(1.03), "b.onnx"), *flags)
    assert ran.status == status
    y, z = report["accuracy"]["outputs"]
    assert (y["error"], z["error"], z["cosine"], z["top1"]) == pytest.approx((0, 0.03, 1, 1), abs=1e-5)
    assert all(words in ran.out for words in ("3%", "1.00000", "Top-1"))
    assert any("--data" in line for line in report["check"]["not_covered"]) == bool(flags)


def test_a_budget_for_an_unknown_output_is_refused():
    with pytest.raises(OptionError, match="no output 'logits'"):
        onnxfold.verify(dense(), dense(), max_error="logits:2%")


def test_float16_takes_the_same_budget():
    outputs = onnxfold.optimize(dense(), fp16=True, max_error="1%").report["models"][0]["accuracy"]["outputs"]
    assert all(0 < output["error"] < output["budget"] == 0.01 for output in outputs)
    with pytest.raises(MismatchError, match=r"the budget is 0\.001%"):
        onnxfold.optimize(dense(), fp16=True, max_error=1e-5)
