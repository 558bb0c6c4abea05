"""What the options ask for reaches the driver."""

import pytest

import onnxfold
from tests.commands import small_model
from tests.support import parse

RANDOM = parse("(float[4] x) => (float[4] y) { y = RandomNormalLike(x) }", opset=17)


@pytest.mark.parametrize(
    ("flag", "table", "opset"),
    [(23, {"force": True}, 23), (None, {"force": True, "opset": 23}, 23), (19, {"opset": 20}, 19)],
)
def test_the_options_of_convert_opset_hold(flag, table, opset):
    result = onnxfold.optimize(RANDOM, opset=flag, passes={"convert-opset": table}, verify=False)
    assert result.model.opset_import[0].version == opset


def test_a_rule_that_raises_is_an_internal_error(tmp_path):
    onnxfold.rule("Relu", name="broken")(lambda node, build: 1 / 0)
    (warning,) = onnxfold.optimize(small_model(), enable="broken", verify=False).report["models"][0][
        "warnings"
    ]
    assert warning.startswith("internal error") and "ZeroDivisionError" in warning
    with pytest.raises(onnxfold.InternalError, match="--disable broken") as raised:
        onnxfold.optimize(small_model(), tmp_path / "out.onnx", enable="broken", strict=True)
    assert raised.value.exit_status == 3 and not list(tmp_path.iterdir())
    with pytest.raises(ZeroDivisionError):
        onnxfold.optimize(small_model(), enable="broken", verify=False, debug=True)
