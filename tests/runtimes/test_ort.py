"""Real failures of onnxruntime, and the types that they get."""

import numpy as np
import pytest

from onnxfold.errors import OptionError
from onnxfold.runtimes import (
    BadValueError,
    LoadOptions,
    MissingOperatorError,
    RunError,
    RunTimeoutError,
    TooNewError,
)
from onnxfold.runtimes.ort import OnnxRuntime
from tests.support import normal, parse
from tests.verification.helpers import ENDLESS, saved

NEGATION = "(float[N] x) => (float[N] y) { y = Neg(x) }"


def failure(text, seconds=None, **feed):
    with pytest.raises(RunError) as caught:
        OnnxRuntime().load(parse(text), LoadOptions("none")).run(feed, None, seconds)
    return caught.value


def test_a_file_loads_and_gives_its_outputs(tmp_path):
    session = OnnxRuntime("cpu").load(saved(parse(NEGATION), tmp_path), LoadOptions(timed=True))
    assert (set(session.inputs), list(session.outputs)) == ({"x"}, ["y"])
    assert session.run({"x": np.float32([1, 2])}, None)["y"].tolist() == [-1, -2]


def test_outputs_that_numpy_cannot_hold_are_not_offered():
    text = (
        "(float[N] x) => (bfloat16[N] y, seq(float[N]) s) { y = Cast<to = 16>(x)  s = SequenceConstruct(x) }"
    )
    assert list(OnnxRuntime().load(parse(text), LoadOptions()).outputs) == ["s"]


def test_a_failed_node_is_named_with_the_sizes_that_it_quotes():
    text = "(float[N] x) => (float[?, ?] y) <int64[2] s = {3, 4}> { [fold] y = Reshape(x, s) }"
    error = failure(text, x=normal(7))
    assert (type(error), error.node, error.operator) == (RunError, "fold", "Reshape")
    assert {7, 12} <= set(error.sizes) and "ONNXRuntimeError" not in str(error)


def test_an_index_out_of_range_is_a_bad_value():
    text = "(float[N] x, int64 i) => (float y) { y = Gather(x, i) }"
    assert isinstance(failure(text, x=normal(2), i=np.array(9)), BadValueError)


def test_a_missing_operator_is_named():
    error = failure(NEGATION.replace("Neg", "Teleport"))
    assert (type(error), error.operator) == (MissingOperatorError, "Teleport")


def test_an_endless_run_is_given_up():
    error = failure(ENDLESS, 0.05, x=normal(2))
    assert isinstance(error, RunTimeoutError) and error.exhausted


def test_a_newer_opset_loads_only_when_asked_for():
    model, lacking = parse(NEGATION), parse(NEGATION.replace("Neg", "Teleport"))
    model.opset_import[0].version = lacking.opset_import[0].version = 999
    assert 20 < OnnxRuntime().load(model, LoadOptions(any_opset=True)).opset_ran_as < 999
    with pytest.raises(RunError):
        OnnxRuntime().load(model, LoadOptions())
    with pytest.raises(TooNewError):
        OnnxRuntime().load(lacking, LoadOptions(any_opset=True))


def test_a_bad_provider_or_library_is_an_option_error(tmp_path):
    with pytest.raises(OptionError, match="no provider 'abacus'"):
        OnnxRuntime("abacus")
    with pytest.raises(OptionError, match="not a custom operator library"):
        OnnxRuntime(custom_ops=[tmp_path / "missing.so"])
