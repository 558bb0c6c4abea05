"""onnxruntime as it is installed: its telemetry, and builds that overwrote each other."""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec

import pytest

import onnxfold
from onnxfold import installation
from onnxfold.toml import read_toml
from tests.commands import ENVIRONMENT, PROGRAM, ROOT, save, small_model

REPAIR = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu==1.24.0"


def install(site, owner, *names):
    (site / "onnxruntime" / "capi").mkdir(parents=True)
    (site / "onnxruntime" / "capi" / "build_and_package_info.py").write_text(f"package_name = '{owner}'\n")
    for name in names:
        (site / f"{name}-1.24.0.dist-info").mkdir()
    spec = ModuleSpec("onnxruntime", None)
    spec.submodule_search_locations = [str(site / "onnxruntime")]
    return lambda name: spec


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        ("onnxruntime", ["onnxruntime", "onnxruntime_genai", "onnxruntime_extensions"]),
        ("onnxruntime-gpu", ["onnxruntime_gpu"]),
        ("onnxruntime-gpu", ["onnxruntime", "onnxruntime_gpu"]),
    ],
)
def test_an_install_that_works_gets_no_warning(owner, names, tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "find_spec", install(tmp_path, owner, *names))
    assert installation.broken_mix() is None


def test_the_plain_build_over_another_is_named_with_its_repair(tmp_path, monkeypatch):
    found = install(tmp_path, "onnxruntime", "onnxruntime", "onnxruntime_gpu")
    monkeypatch.setattr(installation, "find_spec", found)
    (warning,) = onnxfold.optimize(small_model()).report["models"][0]["warnings"]
    assert warning.startswith("onnxruntime is installed over onnxruntime-gpu") and warning.endswith(REPAIR)


def with_site(site):
    return ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(site)])}


def test_a_package_that_an_uninstall_emptied_is_named_with_its_repair(tmp_path):
    install(tmp_path, "onnxruntime", "onnxruntime", "onnxruntime_gpu")
    (tmp_path / "onnxruntime" / "__init__.py").touch()
    command = [*PROGRAM, "optimize", save(small_model(), tmp_path / "m.onnx")]
    ran = subprocess.run(command, env=with_site(tmp_path), capture_output=True, text=True)
    assert ran.returncode == 5 and REPAIR in ran.stderr


def test_folding_turns_telemetry_off_before_and_after_the_import(tmp_path):
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nprint(os.environ['ORT_DISABLE_TELEMETRY'])\n__version__ = '1'\n"
        "def disable_telemetry_events(): print('off')"
    )
    text = '<ir_version: 8, opset_import: ["": 17]> g () => (float y) <float[1,1] k = {2}> { y = Det(k) }'
    code = f"import onnx, onnxfold; onnxfold.optimize(onnx.parser.parse_model({text!r}), verify=False)"
    environment = with_site(tmp_path) | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [b"1", b"off"]


def test_the_readme_installs_every_other_dependency_beside_another_build():
    project = read_toml(ROOT / "pyproject.toml")["project"]
    needed = [item.partition(";")[0] for item in project["dependencies"]]
    line = " ".join(f'"{item}"' for item in needed if not item.startswith("onnxruntime"))
    assert f"pip install {line}\npip install --no-deps ." in (ROOT / "README.md").read_text(encoding="utf-8")
