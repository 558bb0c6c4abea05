"""A lowering brings in nothing that the target lacks, and folding takes what it lacks at any size."""

import numpy as np
import pytest

import onnxfold
from onnxfold.errors import GateError
from tests.support import check, operators, parse

GELU = parse("(float[n] x) => (float[n] y) { y = Gelu(x) }", opset=20)


def test_a_lowering_may_pass_through_what_is_lacking():
    assert not {"Gelu", "Erf", "Tanh"} & set(check(GELU, deny="Gelu,Erf,Tanh").ops)


def test_a_lowering_that_would_end_there_is_taken_back():
    model = parse("(float[n] x) => (float[n] y) { m = Mish(x)  y = HardSwish(m) }")
    options = {"deny": "Mish,Tanh,HardSwish", "verify": False}
    assert operators(onnxfold.optimize(model, best_effort=True, **options).model) == [
        "Mish",
        "HardSigmoid",
        "Mul",
    ]
    with pytest.raises(GateError, match="lacks Mish; lower-functions left it alone: it needs Tanh"):
        onnxfold.optimize(model, **options)


def test_what_a_body_already_held_does_not_keep_its_loop():
    model = parse(
        """(float[2] x) => (float[2] y) <int64 trips = {2}, bool go = {1}> {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float[2] h) => (bool d, float[2] o) {
            d = Identity(c)  o = Sin(h) }> }"""
    )
    result = onnxfold.optimize(model, deny="Loop,Sin", best_effort=True, verify=False)
    assert operators(result.model) == ["Sin", "Sin"]


@pytest.mark.parametrize("lacks", ["ConstantOfShape", "Trilu"])
def test_a_target_lifts_the_limit_of_folding(lacks):
    model = parse(
        """(float[200,200] x) => (float[200,200] y) {
        ones = ConstantOfShape<value=float[1]{1}>(shape)  mask = Trilu(ones)  y = Mul(x, mask) }""",
        {"shape": np.array([200, 200])},
    )
    assert lacks in check(model, deny="Sin").ops
    assert check(model, deny=lacks).ops == ["Mul"]


def test_a_bomb_still_stops():
    model = parse(
        "(float[1] x) => (float[?,?] y) { c = ConstantOfShape<value=float[1]{2}>(shape)  y = Pow(c, x) }",
        {"shape": np.array([2**16, 2**16])},
    )
    with pytest.raises(GateError, match="lacks ConstantOfShape"):
        onnxfold.optimize(model, deny="ConstantOfShape,Expand", verify=False)
