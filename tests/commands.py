"""What tests of the command line share: a way to run it, and a few models."""

import io
import json
import os
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from shutil import which

import onnx
import pytest

from onnxfold.cli.group import onnxfold
from tests.support import parse

ROOT = Path(__file__).parents[1]
MODELS = ROOT / "models"
PROGRAM = [sys.executable, "-m", "onnxfold"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}


@dataclass
class Ran:
    status: int
    out: str
    err: str


def cli(*arguments):
    """Run a command in this process, which saves its start-up."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        onnxfold.main(list(map(str, arguments)), prog_name="onnxfold")
    return Ran(stop.value.code, out.getvalue(), err.getvalue())


def reported(*arguments):
    """Run a command, and return it with the models of its JSON report."""
    ran = cli(*arguments, "--report", "report.json")
    return ran, json.loads(Path("report.json").read_text())["models"]


def save(model, path, **details):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **details)
    return Path(path)


def small_model(last="Relu"):
    """Two nodes, of which one goes."""
    return parse(f"(float[N,4] x) => (float[N,4] y) {{ a = Identity(x) y = {last}(a) }}")


def unrunnable_model():
    return parse("(float[4] x) => (float[4] y) { a = Identity(x) y = acme.Magic(a) }", domains=["acme"])


def files_under(folder):
    """Return the bytes of each file that is not hidden."""
    paths = (path.relative_to(folder) for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {
        path.as_posix(): Path(folder, path).read_bytes()
        for path in paths
        if "/." not in f"/{path.as_posix()}"
    }


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def required_program(name):
    """Skip a test for want of a program, except in CI."""
    if which(name) is None and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    assert which(name), f"CI must install {name}"
    return which(name)
