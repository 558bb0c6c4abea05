"""How a probe turns failures into conditions."""

from pathlib import Path

import pytest

from onnxfold.probing.cases import all_cases
from onnxfold.probing.conditions import conditions, trial_of
from onnxfold.probing.models import plain_sample
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.target import load_target


@pytest.mark.parametrize(
    ("op", "fails", "lines", "unexplained"),
    [
        ("GRU", lambda case: "clip" in case.attributes, ["attributes.clip = []"], 0),
        ("LSTM", lambda case: case.operands[4] is not None, ["inputs.sequence_lens.given = false"], 0),
        ("InstanceNormalization", lambda case: case.operands[0].array.ndim == 3, ["rank = [4, 5]"], 0),
        ("Gemm", lambda case: "transA" in case.attributes, ["attributes.transA = [0]"], 0),
        ("MatMul", lambda case: isinstance(case.operands[1], tuple), ["inputs.B.constant = true"], 0),
        ("Pad", lambda case: case.attributes["mode"] == "edge" and len(case.operands) == 3, [], 1),
    ],
)
def test_a_condition_forbids_just_what_failed(op, fails, lines, unexplained):
    cases = [case for case in all_cases() if case.op == op]
    trials = [trial_of(plain_sample(case, OnnxRuntime()), not fails(case)) for case in cases]
    assert conditions(trials) == (lines, unexplained)


def test_what_is_stated_by_hand_outlasts_a_probe():
    Path("mine.toml").write_text(
        'version = 2\nprobed = "opencv-4"\nallow = ["Relu"]\noperators.Pad.rank = 4\n'
    )
    target, built_in = load_target("mine.toml"), load_target("opencv-4")
    assert (target.inline_weights, target.quirks) == (True, built_in.quirks)
    assert not target.has("Conv") and "Conv" not in target.limits
    assert target.without_probed().has("Conv") and "Pad" not in target.without_probed().limits


def test_limits_that_a_user_adds_are_not_taken_for_probed():
    Path("mine.toml").write_text('version = 2\nextends = "tract"\noperators.GRU.rank = 3\n')
    assert list(load_target("mine.toml").without_probed().limits) == ["GRU"]
