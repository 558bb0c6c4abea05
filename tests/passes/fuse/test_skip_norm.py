import pytest

from tests.support import check, make_feed, normal, parse, rewritten

FUSED = "SkipLayerNormalization"
WEIGHTS = {"w": normal(16, 16), "v": normal(16, 16, seed=1), "b": normal(16) / 9, "g": normal(16, seed=2)}
WEIGHTS |= {"table": normal(3, 16) / 9}
LAYERS = "n = LayerNormalization(x, g, b) p = MatMul(n, w) q = MatMul(n, v) "
NORM = " y = LayerNormalization<epsilon=0.1>(s, g, b)"


def block(body, outputs=""):
    return parse(f"(float[B,3,16] x) => (float[B,3,16] y{outputs}) {{ {LAYERS} {body} }}", WEIGHTS)


def fused(model):
    feeds = [make_feed(model, B=size) for size in (0, 1, 2)]
    return check(model, feeds=feeds, only=["fuse-skip-norm"]).counts


@pytest.mark.parametrize(
    "body", ["s = Add(p, q)", "a = Add(p, b) s = Add(a, q)", "a = Add(b, q) s = Add(p, a)"]
)
@pytest.mark.parametrize("outputs", ["", ", float[B,3,16] s"])
def test_the_sums_go_into_the_normalization(body, outputs):
    counts = fused(block(body + NORM, outputs))
    assert (counts[FUSED], counts["Add"]) == (1, 0)


def test_a_bias_that_is_no_row_stays_outside():
    counts = fused(block("a = Add(p, table) s = Add(a, q)" + NORM))
    assert (counts[FUSED], counts["Add"]) == (1, 1)


@pytest.mark.parametrize(
    "body",
    [
        "s = Add(p, x)" + NORM,  # Raw data may have a large mean.
        "s = Add(p, table)" + NORM,
        "s = Add(p, q) y = LayerNormalization<axis=1>(s, table, table)",
        "s = Add(p, q) y = LayerNormalization(s, g)",
    ],
)
def test_near_misses_stay(body):
    assert FUSED not in fused(block(body))


def test_a_target_or_float16_keeps_the_standard_operators():
    model = block("s = Add(p, n)" + NORM)
    assert FUSED in rewritten(model, enable=["fuse-skip-norm"]).ops
    assert FUSED not in rewritten(model, enable=["fuse-skip-norm"], deny=f"com.microsoft::{FUSED}").ops
    assert FUSED not in rewritten(model, enable=["fuse-skip-norm"], fp16=True).ops
