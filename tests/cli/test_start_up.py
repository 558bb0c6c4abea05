import subprocess
import sys

import pytest

from tests.commands import ENVIRONMENT, MODELS

SLOW = ("hashlib", "onnxruntime", "rich", "tomllib", "onnxfold.target.conditions")
TOPICS = tuple(f"onnxfold.passes.{topic}" for topic in ("edit", "convert", "lower"))


def imported_by(*flags):
    command = [sys.executable, "-v", "-m", "onnxfold", "optimize", MODELS / "transformer_block.onnx"]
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
    assert imported.isdisjoint(SLOW + TOPICS)


@pytest.mark.parametrize(
    ("flags", "topic"),
    [(["--freeze-initializers"], 0), (["--fp16"], 0), (["--opset", "20"], 1), (["--enable", "lower-qdq"], 2)],
)
def test_a_flag_loads_its_passes(flags, topic):
    assert TOPICS[topic] in imported_by("--no-verify", *flags)
