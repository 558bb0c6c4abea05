"""Damage that a check on plain noise passes."""

import numpy as np
import pytest

from tests.support import normal, parse
from tests.verification.helpers import status, verdict


@pytest.mark.parametrize("zeroed", [slice(1, None), slice(12345, 12346)], ids=["all but one", "one"])
def test_zeroed_word_embeddings(zeroed):
    text = "(int64[B, S] ids) => (float[B, S, 4] y) { words = Gather(w, ids)  y = Erf(words) }"
    table = normal(30000, 4)
    damaged = table.copy()
    damaged[zeroed] = 0
    assert status(parse(text, {"w": table}), parse(text, {"w": damaged})) == "mismatch"


def test_a_damaged_position_beyond_the_sizes_tried():
    text = """(int64[1, S] ids) => (float[1, S, 4] y) <int64 zero = {0}, int64 one = {1}> {
        n = Size(ids)  places = Range(zero, n, one)  p = Gather(t, places)
        words = Gather(w, ids)  y = Add(words, p) }"""
    table = normal(512, 4)
    damaged = np.where(np.arange(512)[:, None] == 300, 0, table)
    assert status(*(parse(text, {"w": normal(99, 4), "t": t}) for t in (table, damaged))) == "mismatch"


def branching(then="Neg", other="Abs"):
    return parse(f"""(float[N] x, int64 sr) => (float[N] y) <int64 rate = {{16000}}> {{
        wide = Equal(sr, rate)
        y = If(wide) <
            then_branch = t () => (float[N] a) {{ inner = {then}(x)  a = Sin(inner) }},
            else_branch = e () => (float[N] b) {{ inner = {other}(x)  b = Cos(inner) }}> }}""")


@pytest.mark.parametrize("damage", [{"then": "Relu"}, {"other": "Relu"}])
def test_a_broken_branch_behind_a_sample_rate(damage):
    result = verdict(branching(), branching(**damage))
    assert (result.status, result.first_difference) == ("mismatch", "inner")


def detector(weight, logits="logits"):
    return parse(
        f"""(float[1, 2, H, W] x) => (float[1, 1, H, W] y) <float[1] b = {{-200}}> {{
        {logits} = Conv(x, w, b)  y = Sigmoid({logits}) }}""",
        {"w": weight},
    )


@pytest.mark.parametrize("name", ["logits", "renamed"])
def test_a_detector_that_finds_nothing_in_noise(name):
    weight = normal(1, 2, 1, 1)
    result = verdict(detector(weight), detector(weight * 1.2, name))
    assert (result.status, result.first_difference, result.largest_error) == ("mismatch", "logits", 0)
    assert status(detector(weight), detector(weight, name)) == "verified"


def test_swapped_categories():
    def pipeline(categories):
        return parse(
            f"""(string[N] plan) => (float[N] y) {{
            code = ai.onnx.ml.OneHotEncoder<cats_strings = {categories}>(plan)  y = MatMul(code, w) }}""",
            {"w": normal(3)},
            domains=["ai.onnx.ml"],
        )

    assert status(pipeline('["free", "team", "firm"]'), pipeline('["team", "free", "firm"]')) == "mismatch"


@pytest.mark.parametrize(
    "ending",
    ["(int64[N] y) { s = Mul(x, w)  y = ArgMax<axis = 1, keepdims = 0>(s) }",
     "(int64[2, K] y) <float top = {1e6}> { s = Mul(x, w)  hit = Greater(s, top)  y = NonZero(hit) }"],
    ids=["discrete", "empty"],
)  # fmt: skip
def test_scores_behind_an_output_that_shows_nothing(ending):
    source, damaged = (parse(f"(float[N, 5] x) => {ending}", {"w": normal(5) * k}) for k in (1, 2))
    assert verdict(source, damaged).first_difference == "s"
