"""The dim algebra, against plain integers."""

import itertools
import operator
import random

import pytest

from onnxfold.ir import dim_bounds
from onnxfold.ir.dim import MAX_WEIGHT, product, simpler, symbol, weight
from onnxfold.ir.dim_bounds import at_least, bounds, differ, is_nonzero, zero_implies_zero
from onnxfold.ir.dim_math import (
    broadcast,
    broadcast_shapes,
    ceil_div,
    exact_div,
    floor_div,
    maximum,
    minimum,
    nonzero_or,
    substitute,
)
from tests.infer.witness import evaluate


def _broadcast(a, b):
    return None if min(a, b) < 0 or (a != b and 1 not in (a, b)) else b if a == 1 else a


# Each is paired with its meaning on integers, where None says that the run would fail.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (minimum, min),
    (maximum, max),
    (floor_div, lambda a, b: a // b if b else None),
    (broadcast, _broadcast),
    (nonzero_or, lambda a, b: None if min(a, b) < 0 else a or b),
]


def random_dims(seed):
    """Return the symbols, their values on each run, and dims with their true values on those runs."""
    rng = random.Random(seed)
    lows = [rng.choice([0, 0, 1]) for _ in range(3)]
    symbols = [symbol(name, low) for name, low in zip("abc", lows, strict=True)]
    runs = list(itertools.product(*[[v for v in (0, 1, 2, 3, 7) if v >= low] for low in lows]))
    pool = [(dim, [run[index] for run in runs]) for index, dim in enumerate(symbols)]
    for _ in range(7):
        symbolic, plain = rng.choice(OPERATIONS)
        number = rng.choice([0, 1, 2, 3, 4, -1, -2])
        left, right = rng.choice(pool), rng.choice([*pool, *[(number, [number] * len(runs))] * 3])
        (a, xs), (b, ys) = rng.sample([left, right], 2)
        truth = [None if None in pair else plain(*pair) for pair in zip(xs, ys, strict=True)]
        if any(value is not None for value in truth):
            pool.append((symbolic(a, b), truth))
    return [dict(zip([s.atom for s in symbols], run, strict=True)) for run in runs], pool


def check_random_dims(seed):
    runs, pool = random_dims(seed)
    for dim, truth in pool:
        low, high = bounds(dim)
        for sizes, real in list(zip(runs, truth, strict=True))[seed % 3 :: 3]:
            if real is not None:
                assert evaluate(dim, sizes) == real == substitute(dim, sizes), (seed, dim, sizes)
                assert low <= real <= high
    for (a, xs), (b, ys) in itertools.permutations(pool, 2):
        pairs = [pair for pair in zip(xs, ys, strict=True) if None not in pair]
        assert not at_least(a, b) or all(x >= y for x, y in pairs), (seed, a, b)
        assert not differ(a, b) or all(x != y for x, y in pairs), (seed, a, b)
        assert not zero_implies_zero(a, b) or all(x or not y for x, y in pairs), (seed, a, b)
        quotient = exact_div(a, b)
        assert quotient is None or quotient * b == a or weight(quotient * b) > MAX_WEIGHT


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_expressions_agree_with_integers(first):
    for seed in range(first, first + 100):
        check_random_dims(seed)


def test_equal_polynomials_are_equal_however_they_are_built():
    n, t = symbol(), symbol()
    assert (n + 1) * (t - 2) == t * n + t - 2 * n - 2
    assert n - n == 0
    assert exact_div(n * n - t * t, n + t) == n - t
    assert exact_div(6 * n + 3, 2) is None
    assert symbol("n") != symbol("n")


def test_strided_sizes_have_one_form():
    h = symbol()
    assert ceil_div(ceil_div(h, 2), 2) == ceil_div(h, 4)
    assert floor_div(4 * h + 3, 4) == h
    assert 2 * floor_div(h, 2) != h


def test_what_is_not_certain_stays_open():
    s, p = symbol(), symbol()
    assert minimum(s, 2) not in (s, 2)
    assert broadcast(s, p) not in (s, p)
    assert not is_nonzero(s)
    assert not at_least(s * p, s)


def test_what_is_certain_is_decided():
    s, p, positive = symbol(), symbol(), symbol(low=1)
    assert broadcast(broadcast(s, p), s) == broadcast(p, s)
    assert broadcast(minimum(s, 512), s) == s
    assert broadcast(s, nonzero_or(s, 64)) == s
    assert minimum(s + p, s) == s
    assert at_least(s, minimum(s, p))
    assert at_least(s * positive, s)
    assert differ(2 * s, 1)
    assert broadcast_shapes((s, 1), (3,)) == (s, 3)
    assert broadcast_shapes((2,), (3,)) is None


def test_the_simpler_of_two_equal_dims():
    old, new = symbol(), symbol()
    assert simpler(new, floor_div(old, 2)) == floor_div(old, 2)
    assert simpler(old, 4) == 4


def test_a_product_of_many_sums_is_given_up():
    assert weight(product(symbol() + 1 for _ in range(40))) > MAX_WEIGHT


@pytest.mark.parametrize("first", [0, 100])
def test_counterexamples_cost_no_proof(monkeypatch, first):
    def answers():
        pools = [[dim for dim, _ in random_dims(seed)[1]] for seed in range(first, first + 100)]
        return [at_least(a, b) for pool in pools for a, b in itertools.product([*pool, 0, 1], repeat=2)]

    quick = answers()
    monkeypatch.setattr(dim_bounds, "_is_less_somewhere", lambda *_: False)
    assert quick == answers()


def test_a_counterexample_respects_what_was_learned():
    size = symbol("size")
    clamped = minimum(size, 5)
    assert dim_bounds._is_less_somewhere(clamped, 2) and dim_bounds._is_less_somewhere(clamped, size)
    clamped.atom.tighten(2, 5)
    assert not dim_bounds._is_less_somewhere(clamped, 2)
