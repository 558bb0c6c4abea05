"""Run the examples of the manual, page by page and from the top."""

import re
import shlex
import shutil
from pathlib import Path
from typing import get_type_hints

import pytest
import yaml

from onnxfold.report.schema import ModelReport
from onnxfold.settings.config import find_config
from onnxfold.target import load_target
from tests.commands import MODELS, ROOT, cli

PAGES = [
    "../README", "batches", "ci", "commands", "config", "editing", "first-run", "lowering", "opsets",
    "python", "switching", "targets", "tuning", "verification",
]  # fmt: skip


def text_of(page):
    return (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    ran = cli(*arguments)
    assert (program, ran.status) == ("onnxfold", int(line.partition("# exits ")[2] or 0)), (line, ran.err)


@pytest.fixture(autouse=True)
def _in_copy_of_checkout(tmp_path, monkeypatch):
    shutil.copytree(MODELS, tmp_path / "models", ignore=shutil.ignore_patterns("*.opt.onnx", ".*"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_examples(page):
    """`shell` blocks need other machines or files. A `toml` block that names its file is a target."""
    blocks = re.findall(r"^```(sh|python|toml|yaml)\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)
    assert blocks
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        elif language == "toml" and (named := re.match(r"# (\S+\.toml)\n", code)):
            Path(named[1]).write_text(code)
            assert load_target(named[1]).name == Path(named[1]).stem
        elif language == "toml":
            Path("onnxfold.toml").unlink(missing_ok=True)
            Path("pyproject.toml" if "[tool." in code else "onnxfold.toml").write_text(code)
            assert find_config().overrides or find_config().settings
        else:
            lines = (
                re.findall(r"^[^#\n].*", code.replace("\\\n", ""), re.MULTILINE)
                if language == "sh"
                else yaml.safe_load(code).get("models", {}).get("script", [])[1:]
            )
            for line in lines:
                run_command(line)


def test_the_contributors_commands_for_debugging():
    for line in re.findall(r"^onnxfold .*", text_of("../CONTRIBUTING"), re.MULTILINE):
        run_command(line)
    assert len(list(Path("models").glob("*.after-*"))) == 2


def test_every_field_of_the_report_is_documented():
    assert get_type_hints(ModelReport).keys() <= set(re.findall(r"`(\w+)`", text_of("ci")))
