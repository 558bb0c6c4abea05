import sys
import textwrap
from pathlib import Path

import pytest

from onnxfold.pipeline.selection import load_plugins
from tests.commands import save, small_model

# A rule that misbehaves on cue. The first model to reach Cos waits there until its process is ended.
PLUGIN = """
    import os, pathlib, time
    import onnxfold

    @onnxfold.rule("Sin", "Cos", "Tan", name="misbehave")
    def misbehave(node, build):
        if node.op == "Tan":
            os._exit(9)
        if node.op == "Sin" or not os.path.exists("stuck"):
            pathlib.Path("stuck.new").write_text(f"{os.getpid()} {os.getppid()}")
            os.replace("stuck.new", "stuck")
            time.sleep(600)
"""


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def zoo():
    """Return a function that saves a model for each operator, the first being the largest."""

    def make(*operators):
        for number, op in enumerate(operators):
            model = small_model(op)
            model.doc_string = "." * 10 * (len(operators) - number)
            save(model, f"zoo/{number}/{op}.onnx")

    return make


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A folder on the module search path, with a package that offers the pass `misbehave`."""
    info = tmp_path / "site" / "misbehave-1.dist-info"
    info.mkdir(parents=True)
    Path(info, "METADATA").write_text("Metadata-Version: 2.1\nName: misbehave\nVersion: 1\n")
    Path(info, "entry_points.txt").write_text("[onnxfold.passes]\nmisbehave = misbehave\n")
    Path(info.parent, "misbehave.py").write_text(textwrap.dedent(PLUGIN))
    monkeypatch.syspath_prepend(info.parent)
    load_plugins.cache_clear()
    yield info.parent
    sys.modules.pop("misbehave", None)
    load_plugins.cache_clear()
