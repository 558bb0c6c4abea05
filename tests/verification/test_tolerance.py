import math

import numpy as np
import pytest

from onnxfold.verification.tolerance import Tolerance
from tests.support import normal

PLAIN = Tolerance(0.0)
X = normal(200)


def agrees(want, got, tolerance=PLAIN):
    with np.errstate(all="ignore"):
        return tolerance.gap(want, got).peak <= tolerance.limit(want)


@pytest.mark.parametrize("scale", [1e-20, 1e-9, 1, 1e9, 1e30])
def test_errors_count_against_the_tensors_own_scale(scale):
    x = X * np.float32(scale)
    assert agrees(x, x + np.float32(1e-6 * scale))
    assert not agrees(x, x + np.float32(1e-3 * scale))


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_masks_fill_value_hides_nothing(fill):
    masked = np.where(np.arange(200) < 150, np.float32(fill), X)
    damaged = masked.copy()
    damaged[-1] += 0.01
    assert agrees(masked, masked.copy()) and not agrees(masked, damaged)


@pytest.mark.parametrize(
    ("dtype", "passes", "fails"), [("f2", 2e-3, 5e-2), ("f4", 1e-5, 1e-3), ("f8", 1e-11, 1e-7)]
)
def test_the_tolerance_follows_the_precision(dtype, passes, fails):
    x = X.astype(dtype)
    assert agrees(x, x * (1 + passes)) and not agrees(x, x * (1 + fails))


@pytest.mark.parametrize(
    ("want", "got"),
    [
        (X, X.astype(float)),
        (X, X[None]),
        (np.array([np.nan, 1]), np.array([1, np.nan])),
        (np.array([np.inf]), np.array([-np.inf])),
        (np.array([1e308]), np.array([np.inf])),
        ([X], [X, X]),
        ([{"a": 0.5}], [{"b": 0.5}]),
        (None, X),
    ],
)
def test_differences_of_kind_are_infinite(want, got):
    assert PLAIN.gap(want, got).peak == math.inf
    assert agrees(want, want)


def test_integers_and_strings_must_be_equal():
    assert not agrees(np.array([2**62]), np.array([2**62 + 1]), Tolerance(0.0, rtol=0.1))
    assert not agrees(np.array(["a"], object), np.array(["b"], object))
    assert agrees(np.array([3], np.uint8), np.array([4], np.uint8), Tolerance(0.0, atol=1))


@pytest.mark.parametrize(("rtol", "atol"), [(1e-3, 1e-5), (0, 1e-3), (1e-2, 0)])
def test_given_tolerances_mean_what_they_do_in_numpy(rtol, atol):
    for error in 10.0 ** np.arange(-7.25, 0, 0.5):
        got = X + np.float32(error)
        assert agrees(X, got, Tolerance(0.0, rtol=rtol, atol=atol)) == np.allclose(got, X, rtol, atol)


def test_what_is_blind():
    squashed = Tolerance(0.0, squashed=True)
    for value in (X[:0], X * 0 + 3.3, X > 0, np.rint(X), X * np.nan, np.clip(X * 1000, -6.5, 6.5)):
        assert PLAIN.is_blind(value)
    assert squashed.is_blind(np.abs(X) * 1e-9)
    assert not any(map(PLAIN.is_blind, (X, X * 1e-9, np.maximum(X, 0), np.maximum(normal(99999) - 2, 0))))
