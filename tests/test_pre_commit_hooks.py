"""The hooks for users' repositories, run as pre-commit runs them: the entry, its args, then the files."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from tests.commands import ROOT, cli, files_under, save, small_model

HOOKS = {hook["id"]: hook for hook in yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())}


@pytest.fixture(autouse=True)
def _repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(small_model(), "a.onnx")
    save(small_model("Abs"), "sub/b c.onnx")
    Path("a.onnx.json").write_text("{}")


def run_hook(name, *args):
    staged = [file for file in files_under(".") if re.search(HOOKS[name]["files"], file)]
    program, *entry = shlex.split(HOOKS[name]["entry"])
    assert program == "onnxfold"
    return cli(*entry, "--no-verify", "-j1", *args, *staged)


def test_the_check_is_silent_writes_nothing_and_fails_on_a_budget():
    before = sorted(Path().rglob("*"))
    ran = run_hook("onnxfold")
    assert (ran.status, ran.out, ran.err) == (0, "", "") and sorted(Path().rglob("*")) == before
    assert run_hook("onnxfold", "--max-bytes", "1").status == 4


def test_the_writing_hook_does_not_take_its_own_outputs():
    assert [run_hook("onnxfold-write").status for _ in range(2)] == [0, 0]
    assert [name for name in files_under(".") if ".opt" in name] == [
        "a.opt.onnx", "a.opt.onnx.json", "sub/b c.opt.onnx"
    ]  # fmt: skip
