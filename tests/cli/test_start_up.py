import subprocess
import sys

import onnx
import pytest

from onnxfold.passes import RARE_RULES
from tests.commands import ENVIRONMENT, MODELS
from tests.support import parse

SLOW = (
    "hashlib",
    "numpy.ma",
    "onnxruntime",
    "rich",
    "tomllib",
    "onnxfold.target.conditions",
    "onnxfold.worker",
)
RARE = tuple(f"onnxfold.passes.{file}" for file in RARE_RULES)
TOPICS = tuple(f"onnxfold.passes.{topic}" for topic in ("edit", "convert", "lower"))


def imported_by(*flags, model=MODELS / "transformer_block.onnx"):
    command = [sys.executable, "-v", "-m", "onnxfold", "optimize", model]
    ran = subprocess.run(
        [*command, "-o", "out.onnx", *flags], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert ran.returncode == 0
    return {line.split("'")[1] for line in ran.stderr.splitlines() if line.startswith("import '")}


def test_a_default_run_imports_only_what_it_needs():
    dependencies = subprocess.check_output(
        [sys.executable, "-c", "import sys, onnx; print(*sys.modules)"], text=True
    )
    imported = imported_by("--no-verify") - set(dependencies.split())
    assert "onnxfold.passes.fuse" in imported
    assert imported.isdisjoint(SLOW + TOPICS + RARE)


def test_an_operator_loads_its_rules():
    text = '(float[2,3] x, float[3,4] w) => (float[2,4] y) { y = Einsum<equation="ij,jk->ik">(x, w) }'
    onnx.save(parse(text), "einsum.onnx")
    assert imported_by("--no-verify", model="einsum.onnx") & set(RARE) == {"onnxfold.passes.layout.einsums"}
    assert [node.op_type for node in onnx.load("out.onnx").graph.node] == ["MatMul"]


def test_an_opset_loads_the_rules_that_need_it():
    assert "onnxfold.passes.fuse.attention.dot_product" in imported_by("--no-verify", "--opset", "23")


@pytest.mark.parametrize(
    ("flags", "topic"),
    [(["--freeze-initializers"], 0), (["--fp16"], 0), (["--opset", "20"], 1), (["--enable", "lower-qdq"], 2)],
)
def test_a_flag_loads_its_passes(flags, topic):
    assert TOPICS[topic] in imported_by("--no-verify", *flags)
