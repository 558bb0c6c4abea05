import json
import re
from dataclasses import replace
from pathlib import Path

import onnx.parser
import pytest

import onnxfold
from onnxfold.ir import dtypes
from onnxfold.target import DEFAULT_TARGET
from onnxfold.target.fragile import FORMS
from onnxfold.target.parsing import parse_target
from onnxfold.target.target import BUILTIN
from tests.support import check, rewritten, session


def target_with(**tables):
    return parse_target({"version": 2, **tables}, "device")


def model_of(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')


def test_the_defaults_are_a_valid_target_file():
    target = parse_target(json.loads((BUILTIN / "default.json").read_bytes()), "default")
    assert replace(target, description="", is_gate=False) == DEFAULT_TARGET


def test_version_1_inherits_the_defaults():
    assert parse_target({"version": 1}, "default") == replace(DEFAULT_TARGET, is_gate=True)


@pytest.mark.parametrize(
    ("table", "question"), [("fusions", "fuses"), ("costs", "is_slow_at"), ("quirks", "has_quirk|avoids")]
)
def test_rules_ask_for_exactly_the_facts_that_are_stated(table, question):
    source = "".join(path.read_text("utf-8") for path in Path(onnxfold.__file__).parent.rglob("*.py"))
    asked = set(re.findall(rf'\b(?:{question})\(\s*"([\w-]+)"', source))
    assert asked | (FORMS.keys() if table == "quirks" else set()) == getattr(DEFAULT_TARGET, table).keys()


@pytest.mark.parametrize(
    ("op", "dtype", "opset", "expected"),
    [
        ("Clip", dtypes.DOUBLE, 11, False),
        ("Clip", dtypes.DOUBLE, 12, True),
        ("Gemm", dtypes.INT32, 17, False),
        ("Swish", dtypes.FLOAT, 24, True),
        ("Swish", dtypes.FLOAT, 25, False),
        ("Transpose", dtypes.INT16, 21, True),
        ("Transpose", dtypes.INT4, 21, False),
    ],
)
def test_kernels_go_by_operator_type_and_opset(op, dtype, opset, expected):
    assert DEFAULT_TARGET.has_kernel(op, dtype, opset) is expected


def test_an_override_keeps_the_other_entries():
    target = target_with(kernels={"Gemm": {"int32": 13, "float64": False}})
    found = [
        target.has_kernel("Gemm", t, 13) for t in (dtypes.INT32, dtypes.DOUBLE, dtypes.FLOAT, dtypes.INT64)
    ]
    assert found == [True, False, True, False]
    assert DEFAULT_TARGET.has_kernel("Gemm", dtypes.DOUBLE, 13)


@pytest.mark.parametrize("name", sorted(DEFAULT_TARGET.kernels["Where"].keys() - {"others"}))
def test_onnxruntime_has_each_where_that_is_listed(name):
    text = f"g (bool[2] c, {name}[2] a, {name}[2] b) => ({name}[2] y) {{ y = Where(c, a, b) }}"
    assert session(model_of(text)).get_outputs()[0].type == f"tensor({name})"


def dense(name):
    return model_of(f"""g ({name}[2, 3] a, {name}[3, 4] b, {name}[4] c) => ({name}[2, 4] y) {{
        product = MatMul(a, b)
        y = Add(product, c)
    }}""")


def test_the_patch_refuses_a_missing_kernel():
    assert check(dense("float")).ops == ["Gemm"]
    assert check(dense("int32")).ops == ["MatMul", "Add"]
    assert rewritten(dense("int32"), target=target_with(kernels={"Gemm": True})).ops == ["Gemm"]
    assert check(dense("float"), target=target_with(kernels={"Gemm": False})).ops == ["MatMul", "Add"]


def test_a_kernel_that_the_source_needs_may_stay():
    text = """g (int32[3, 2] a, int32[3, 4] b) => (int32[2, 4] y) {
        turned = Transpose(a)
        y = Gemm(turned, b)
    }"""
    assert rewritten(model_of(text)).ops == ["Gemm"]


SWITCHED = {
    "costs.reduce-apart-axes": (
        """g (float[2, 3, 4] x) => (float[1, 3, 1] y) {
            rows = ReduceMax <axes = [0]> (x)
            y = ReduceMax <axes = [2]> (rows)
        }""",
        ["ReduceMax"],
    ),
    "quirks.serial-sums": (
        """g (float[n] x) => (float[1] y) {
            sizes = Abs(x)
            y = ReduceSum(sizes)
        }""",
        ["ReduceL1"],
    ),
    "quirks.log-softmax-double": (
        """g (double[2, 3] x) => (double[2, 3] y) {
            top = ReduceMax <axes = [1]> (x)
            shifted = Sub(x, top)
            powers = Exp(shifted)
            axes = Constant <value_ints = [1]> ()
            total = ReduceSum(powers, axes)
            log = Log(total)
            y = Sub(shifted, log)
        }""",
        ["LogSoftmax"],
    ),
    "quirks.einsum-one-operand": (
        """g (float[2, 3, 4] x) => (float[4, 3] y) {
            turned = Transpose <perm = [1, 0, 2]> (x)
            y = Einsum <equation = "abc->ca"> (turned)
        }""",
        ["Einsum"],
    ),
}


@pytest.mark.parametrize("key", SWITCHED)
def test_switching_a_fact_off_frees_its_rule(key):
    (table, name), (text, freed) = key.split("."), SWITCHED[key]
    assert check(model_of(text)).ops != freed
    assert check(model_of(text), target=target_with(portable=False, **{table: {name: False}})).ops == freed


def test_a_conversion_stops_at_the_last_opset_with_a_kernel():
    model = model_of("g (float[2] x) => (float[2] y) { y = Erf(x) }")
    target = target_with(runtime="our engine", kernels={"Erf": {"until": 19}})
    result = rewritten(
        model, enable=["convert-opset"], options={"convert-opset": {"opset": 21}}, target=target
    )
    assert result.model.opset_import[0].version == 19
    assert "from opset 20, our engine cannot run its Erf" in next(iter(result.log.warnings))
