"""A result must load, and work in a plain session, wherever its source does."""

import numpy as np
import pytest

from onnxfold.runtimes import RunError
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification import FLOAT16
from tests.support import normal, parse
from tests.verification.helpers import status, verdict

NEVER_RUNS = """(float[N] x) => (float[] y) <int64[2] s = {-1, -1}, int64[1] z = {0}> {
    n = Shape(x)  o = Mul(n, z)  t = Add(s, o)  r = Reshape(x, t)  y = OP(r) }"""


def model(text, op):
    return parse(text.replace("OP", op))


def test_a_result_must_load_though_no_input_runs():
    source, broken = model(NEVER_RUNS, "Neg"), model(NEVER_RUNS, "Teleport")
    found = verdict(source, broken)
    assert found.status == "mismatch" and "does not load" in found.reason
    assert status(source) == status(broken) == "unverified"


@pytest.fixture
def optimizer_fault(monkeypatch):
    """Stand in for faults of onnxruntime's optimizer, which come and go with its versions."""

    def plant(on_sign):
        load = OnnxRuntime.load

        def faulty(self, proto, options):
            if options.level == "all" and any(node.op_type == "Sign" for node in proto.graph.node):
                proto = on_sign(proto)
            return load(self, proto, options)

        monkeypatch.setattr(OnnxRuntime, "load", faulty)

    return plant


PLAIN = "(float[N] x) => (float[N] y) { y = OP(x) }"
SIGNED = parse("(float[N] x) => (float[N] y) { s = Sign(x)  y = Mul(s, x) }")


def refuse(proto):
    raise RunError("a bad fusion")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (refuse, "does not load"),
        (lambda _: model(NEVER_RUNS, "Neg"), "does not run"),
        (lambda _: model(PLAIN, "Neg"), "the output 'y'"),
    ],
)
def test_a_fault_under_default_options_counts_only_if_the_source_lacks_it(optimizer_fault, fault, words):
    optimizer_fault(fault)
    found = verdict(model(PLAIN, "Abs"), SIGNED)
    assert found.status == "mismatch" and "default session options" in found.reason and words in found.reason
    assert status(SIGNED, SIGNED) == "verified"


@pytest.mark.parametrize("rows", [np.zeros((0, 3)), np.full((2, 3), np.nan)], ids=["empty", "NaN"])
@pytest.mark.parametrize("ending", ["(float[N, 3] y) { y = Sin(x) }", "(bool[N, 3] y) { y = IsInf(x) }"])
def test_data_that_holds_nothing_is_unverified(rows, ending):
    source = parse(f"(float[N, 3] x) => {ending}")
    found = verdict(source, data={"x": rows})
    assert found.status == "unverified" and "nothing was compared" in found.reason
    assert status(source, data={"x": normal(2, 3)}) == "verified"


def test_outputs_that_are_never_numbers_are_unverified():
    source = parse("(float[4] x) => (float[4] y) { y = Add(x, k) }", {"k": np.float32(np.nan)})
    assert status(source) == "unverified"


def test_a_model_of_constants_in_half_precision():
    source = parse("() => (float[2] y) { y = Identity(k) }", {"k": normal(2)})
    folded = parse("() => (float[2] y) {}", {"y": normal(2)})
    assert status(source, folded, foreign=False, acceptance=FLOAT16) == "verified"
