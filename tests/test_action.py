"""The GitHub Action: linted, and its main step run as a runner would."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.commands import ENVIRONMENT, ROOT, required_program, save, small_model

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
RECIPES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "ci.md").read_text(encoding="utf-8"), re.DOTALL)


def test_actionlint_accepts_the_action_and_the_workflows(tmp_path):
    workflows = tmp_path / ".github" / "workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    (tmp_path / "tools" / "onnxfold").mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path / "tools" / "onnxfold")
    shutil.copy(ROOT / ".github" / "workflows" / "ci.yml", workflows)
    (workflows / "documented.yml").write_text(RECIPES[0])
    # actionlint does not look into a composite action's steps, so they also become a workflow's.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: output["value"] for name, output in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    (workflows / "steps.yml").write_text(
        yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}})
    )
    ran = subprocess.run(
        [required_program("actionlint"), "-verbose"], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout
    assert "Found 0 errors in 3 files" in ran.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_the_main_step_passes_its_inputs_as_they_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "-a model $(touch hacked).onnx"
    save(small_model(), name)
    python = tmp_path / "python"  # In the place of the environment that the step before makes.
    python.write_text(f'#!/bin/sh\nshift\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    step = next(step for step in ACTION["runs"]["steps"] if step["id"] == "optimize")
    inputs = {key.upper(): details.get("default", "") for key, details in ACTION["inputs"].items()}
    inputs |= {
        "MODELS": f"{name}\r\n\n",
        "CHECK": "true",
        "ARGS": "--no-verify\n--max-nodes 0 --input-shape 'x:[1, 4]'",
    }
    runner = {
        "LD_LIBRARY_PATH": "",
        "PYTHON": str(python),
        "GITHUB_OUTPUT": "outputs",
        "GITHUB_STEP_SUMMARY": "summary",
    }
    assert step["env"].keys() <= inputs.keys() | runner.keys()
    ran = subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=ENVIRONMENT | inputs | runner)
    assert ran.returncode == 4 and Path("outputs").read_text() == "exit-status=4\n"
    assert "gate-failed" in Path("summary").read_text(encoding="utf-8")
    assert len(list(Path("onnxfold-reports").iterdir())) == 4 and not Path("hacked").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_an_unmatched_quote_is_a_bad_option(tmp_path):
    step = next(step for step in ACTION["runs"]["steps"] if step["id"] == "optimize")
    inputs = {"ARGS": "--keep-nodes it's", "REPORTS": "reports", "GITHUB_OUTPUT": "outputs"}
    command = ["bash", "-eo", "pipefail", "-c", step["run"]]
    ran = subprocess.run(command, env=ENVIRONMENT | inputs, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 2 and "the input args has an unmatched quote" in ran.stderr
    assert (tmp_path / "outputs").read_text() == "exit-status=2\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_a_python_that_needs_its_library_path_gets_it_in_both_steps(tmp_path):
    python = tmp_path / "tool cache" / "bin" / "python"
    python.parent.mkdir(parents=True)
    wanted = f"{tmp_path}/tool cache/lib:/theirs"
    python.write_text(
        f'#!/bin/sh\n[ "$LD_LIBRARY_PATH" = "{wanted}" ] || exit 127\n'
        'if [ "$2" = venv ]; then mkdir "$3/bin" && cp "$0" "$3/bin"; fi\n'
    )
    python.chmod(0o755)
    _, install, optimize = ACTION["runs"]["steps"]
    runner = {"PYTHON": str(python), "RUNNER_TEMP": str(tmp_path), "GITHUB_OUTPUT": "outputs"}
    command = ["bash", "-eo", "pipefail", "-c", install["run"]]
    subprocess.run(
        command, env=ENVIRONMENT | runner | {"LD_LIBRARY_PATH": "/theirs"}, cwd=tmp_path, check=True
    )
    assert f"libraries={wanted}\n" in (tmp_path / "outputs").read_text()
    assert optimize["env"]["LD_LIBRARY_PATH"] == "${{ steps.install.outputs.libraries }}"
