"""Mod, Pow, Erf, ReduceMax and Range in simpler operators."""

import math
from itertools import product

import numpy as np
import pytest

import onnxfold
from onnxfold.errors import GateError
from tests.passes.lower.lacking import device, lowered, type_name, why_left
from tests.support import check, parse, rewritten, run

SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 0.1, -7.3, 40, np.inf, -np.inf, np.nan]


def binary(op, dtype, constant=None, opset=18):
    name = type_name(dtype)
    inputs = f"{name}[n] a" + (f", {name}[n] b" if constant is None else "")
    weights = {} if constant is None else {"b": np.array(constant, dtype)}
    return parse(f"({inputs}) => ({name}[n] y) {{ y = {op}(a, b) }}", weights, opset=opset)


def pairs(first, second, dtype):
    a, b = np.array(list(product(first, second)), dtype).T
    return {"a": a.copy(), "b": b.copy()}


@pytest.mark.parametrize("fmod", [0, 1])
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u4", "u8"])
def test_integer_mod_of_every_sign(dtype, fmod):
    ends = np.iinfo(dtype)
    numbers = [v for v in (ends.min, ends.min + 1, -7, -6, -1, 0, 1, 3, 6, 7, ends.max) if v >= ends.min]
    feed = pairs(numbers, [v for v in numbers if v], dtype)
    result = rewritten(binary(f"Mod<fmod={fmod}>", dtype), deny="Mod")
    assert "Mod" not in result.ops
    operands = zip(feed["a"].tolist(), feed["b"].tolist(), strict=True)
    want = [abs(a) % abs(b) * (-1 if a < 0 else 1) if fmod else a % b for a, b in operands]
    assert run(result.model, feed)[0].tolist() == want


@pytest.mark.parametrize("opset", [7, 8, 9])
@pytest.mark.parametrize("divisor", [5, -5, -1, None])
def test_integer_mod_below_opset_10(divisor, opset):
    feed = pairs(range(-11, 11), [-5, -1, 1, 3], np.int64)
    feeds = [feed if divisor is None else {"a": feed["a"]}]
    assert "Mod" not in check(binary("Mod", np.int64, divisor), feeds=feeds, opset=opset).ops


def test_mod_of_indices_needs_no_comparison():
    text = "(float[1,30] x) => (int64[1,4] y) { v, i = TopK(x, k)  y = Mod(i, five) }"
    model = parse(text, {"k": np.array([4]), "five": np.array(5)})
    assert lowered(model, "Mod").ops == ["TopK", "Div", "Mul", "Sub"]


def test_mod_without_comparisons_divides_twice():
    result = lowered(binary("Mod", np.int32, -5), "Mod,Less,Greater", [{"a": np.arange(-9, 9, dtype="i4")}])
    assert result.counts["Div"] == 2


@pytest.mark.parametrize("divisor", [None, 1, 0.25, 360, -2 * math.pi, 0.1, np.inf, 0])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_float_mod_is_exact(dtype, divisor):
    rng, kind = np.random.default_rng(0), np.finfo(dtype)
    spread = rng.uniform(-1, 1, 40) * 2.0 ** rng.integers(kind.minexp, kind.maxexp - 1, 40)
    numbers = [*SPECIAL, *spread, kind.max, -kind.max, kind.smallest_subnormal, 0.3, 720, 0.7]
    feed = pairs(numbers, numbers, dtype) if divisor is None else {"a": np.array(numbers, dtype)}
    result = lowered(binary("Mod<fmod=1>", dtype, divisor), "Mod", [feed], rtol=0)
    assert ("Cast" in result.ops) == (dtype == "f2" or divisor not in (1, 0.25, 360))


def test_floored_float_mod_goes_below_opset_28():
    feed = pairs(SPECIAL, SPECIAL, np.float32)
    result = rewritten(binary("Mod", np.float32, opset=28), opset=18)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(result.model, feed)[0], np.mod(feed["a"], feed["b"]))


def test_mod_that_cannot_be_exact_stays():
    assert "wider type" in why_left(binary("Mod<fmod=1>", np.float64), "Mod")
    assert "lacks Div" in why_left(binary("Mod", np.int32), "Mod,Div")
    result = rewritten(
        binary("Mod<fmod=1>", np.float32), enable=["lower-mod"], target=device(types=frozenset({1}))
    )
    assert result.ops == ["Mod"]


def assert_close(model, result, feed, rtol):
    np.testing.assert_allclose(run(result.model, feed)[0], run(model, feed)[0], rtol=rtol, atol=1e-37)


@pytest.mark.parametrize("lacks", ["Pow", "Pow,Where"])
@pytest.mark.parametrize("exponent", [0, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, -2.5, 0.3, -2.2])
def test_constant_exponents(exponent, lacks):
    model, feed = binary("Pow", np.float32, exponent), {"a": np.array(SPECIAL, np.float32)}
    result = rewritten(model, deny=lacks)
    assert not {"Pow", "Where"} & set(result.ops) & set(lacks.split(","))
    assert ("Log" in result.ops) == bool(2 * exponent % 1)
    assert_close(model, result, feed, 2e-6)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_computed_exponents(dtype):
    model, feed = binary("Pow", dtype), pairs(SPECIAL, SPECIAL, dtype)
    assert_close(model, lowered(model, "Pow", [feed]), feed, {"f2": 2e-3, "f4": 2e-5, "f8": 1e-13}[dtype])


def test_a_large_whole_exponent_keeps_the_sign():
    lowered(binary("Pow", np.float32, 101), "Pow", [{"a": np.array([-1.1, 1.1, 0, -1], np.float32)}])


def test_an_exponent_that_broadcasts():
    model = parse("(float[n] a) => (float[2,n] y) { y = Pow(a, b) }", {"b": np.full((2, 1), 3, np.float32)})
    lowered(model, "Pow")


def test_a_power_before_a_step_is_computed_in_double():
    text = "(float[n] x) => (float[n] y) <float two = {2}> { p = Pow(two, x)  y = Floor(p) }"
    feed = {"x": np.arange(24, dtype=np.float32)}
    assert lowered(parse(text), "Pow", [feed], rtol=0).counts["Cast"] == 2
    assert "a step or a tie" in why_left(parse(text), "Pow,Cast")


def test_powers_of_integers():
    assert set(lowered(binary("Pow", np.int64, 5), "Pow").ops) == {"Mul"}
    assert "constant exponent" in why_left(binary("Pow", np.int64), "Pow")
    assert "negative power" in why_left(binary("Pow", np.int64, -1), "Pow")


@pytest.mark.parametrize(("lacks", "bound"), [("Erf", 6e-7), ("Erf,Tanh", 2e-6), ("Erf,Tanh,Clip", 2e-6)])
def test_erf_is_as_exact_as_the_manual_says(lacks, bound):
    x = np.concatenate([np.linspace(-6, 6, 100_000), np.logspace(-30, 0, 1000)]).astype(np.float32)
    result = lowered(parse("(float[n] x) => (float[n] y) { y = Erf(x) }"), lacks)
    want = np.array([math.erf(number) for number in x.tolist()])
    assert np.abs(run(result.model, {"x": x})[0] / want - 1).max() < bound
    ends = np.array([0, 9, -1e4, 3e38, np.inf, -np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(run(result.model, {"x": ends})[0], [0, 1, -1, 1, 1, -1, np.nan])


def test_erf_in_other_types_and_opsets():
    text = "({0}[n] x) => ({0}[n] y) {{ y = Erf(x) }}"
    assert "Erf" not in check(parse(text.format("float")), opset=8).ops
    lowered(parse(text.format("float16")), "Erf")
    assert "too coarse" in why_left(parse(text.format("double")), "Erf")


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("dtype", ["f4", "i4", "u1"])
@pytest.mark.parametrize(("axes", "keepdims"), [([1], 1), ([0, -1], 0), ([], 0)])
def test_extremes(op, dtype, axes, keepdims, both):
    name, rank = type_name(dtype), 3 if keepdims else 3 - len(axes or "all")
    shape = f"[{','.join('?' * rank)}]" if rank else ""
    model = parse(
        f"({name}[n,7,2] x) => ({name}{shape} y) {{ y = {op}<keepdims={keepdims}>(x, axes) }}",
        {"axes": np.array(axes, np.int64)},
    )
    x = np.random.default_rng(0).integers(-100, 100, (3, 7, 2)).astype(dtype)
    low, high = (-np.inf, np.inf) if dtype == "f4" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    feeds = [{"x": each} for each in (x, x[:0], np.full_like(x, low), np.full_like(x, high))]
    lowered(model, "ReduceMax,ReduceMin" if both else op, feeds, rtol=0)


def test_extremes_along_computed_axes_stay():
    model = parse("(float[2,3] x, int64[1] axes) => (float[?,?] y) { y = ReduceMax(x, axes) }")
    assert "not constant" in why_left(model, "ReduceMax")


@pytest.mark.parametrize("settings", [{"deny": "Range"}, {"deny": "Range,CumSum"}, {"opset": 10}])
@pytest.mark.parametrize("dtype", ["i2", "i4", "i8", "f4"])
def test_range(dtype, settings):
    name = type_name(dtype)
    model = parse(f"({name} a, {name} b, {name} c) => ({name}[?] y) {{ y = Range(a, b, c) }}")
    triples = [(0, 5, 1), (3, 9, 3), (10, 4, -2), (10, 3, -2), (5, 5, 1), (5, 0, 2), (0, 1, -3), (-4, 4, 3)]
    triples += [(0, 1, 0.1), (0.1, 0.7, 0.2), (1, 1.3, 0.1), (-0.3, 0.6, 0.3)] * (dtype == "f4")
    feeds = [{key: np.array(v, dtype) for key, v in zip("abc", triple, strict=True)} for triple in triples]
    assert not {"Range", "Loop"} & set(check(model, feeds=feeds, **settings).ops)


def test_range_over_a_size():
    model = parse(
        """(float[n] x) => (int64[n] y) <int64 zero = {0}, int64 one = {1}>
        { count = Size(x)  y = Range(zero, count, one) }"""
    )
    lowered(model, "Range", [{"x": np.zeros(size, np.float32)} for size in (0, 1, 5)])
    with pytest.raises(GateError, match="lacks Range"):
        onnxfold.optimize(model, deny="Range,CumSum,NonZero,Loop", verify=False)
