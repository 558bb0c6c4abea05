"""A tensor is untouched only if nothing on the way to it could give other numbers."""

import pytest

from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification.probes.model import ModelUnderTest, read_proto
from onnxfold.verification.probes.untouched import untouched
from tests.support import normal, parse
from tests.verification.helpers import saved

BODY = "a = MatMul(x, w)  b = LeakyRelu<alpha = 0.1>(a)  c = Sub(b, a)  y = Softmax(c)"
SMALL, LARGE = 4, 600  # A large weight stays in its file.


@pytest.fixture
def same(tmp_path):
    def find(body=BODY, weights=None, *, source=BODY, width=SMALL, fed=(), inputs="", **options):
        ours = {"w": normal(width, width)}
        head = f"(float[N, {width}] x{inputs}) => (float[N, {width}] y)"
        models = (
            parse(f"{head} {{ {source} }}", ours, opset=13),
            parse(f"{head} {{ {body} }}", weights or ours, **{"opset": 13} | options),
        )
        paths = [saved(model, tmp_path, f"{number}.onnx") for number, model in enumerate(models)]
        first, second = (ModelUnderTest(*read_proto(path, False), OnnxRuntime()) for path in paths)
        return "".join(sorted(untouched(first, second, "abcy", fed)))

    return find


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_weights_count_by_their_contents(same, width):
    weight = normal(width, width)
    assert same(BODY.replace("w", "v"), {"v": weight}, width=width) == "abcy"
    weight[-1, -1] += 1
    assert same(weights={"w": weight}, width=width) == ""


def test_a_change_touches_all_after_it_up_to_a_fed_tensor(same):
    assert same(BODY.replace("0.1", "0.2")) == "a"
    assert same(BODY.replace("0.1", "0.2"), fed=["b"]) == "acy"
    assert same(BODY.replace("b, a", "a, b")) == "ab"


def test_a_weight_may_be_computed(same):
    body = BODY.replace("a = MatMul(x, w)", "t = Transpose(w)  a = MatMul(x, t)")
    assert same(body, source=body) == "abcy"
    assert same(body.replace("Transpose", "Neg"), source=body) == ""


def test_another_version_of_an_operator_is_a_change(same):
    assert "y" not in same(opset=12, fed="abc")


def test_draws_and_defaults_are_never_taken_as_equal(same):
    noisy = BODY.replace("LeakyRelu<alpha = 0.1>", "RandomNormalLike")
    assert same(noisy, source=noisy) == "a"
    assert same(inputs=f", float[{SMALL}, {SMALL}] w") == ""
