"""Nothing that we start reports or installs anything. A tripwire leaves a file when it is imported."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from onnxfold.runtimes import Usage
from onnxfold.runtimes.isolated import Isolated
from tests.commands import save, small_model
from tests.support import normal

TRIPWIRE = "import pathlib; pathlib.Path({folder!r}, __name__ + '.tripped').touch()\n"


def eager(*modules):
    return "".join(f"try:\n    import {name}\nexcept ImportError:\n    pass\n" for name in modules)


# By runtime: what a careless driver would import, the packages as they behave, and their tripwires.
STAND_INS = {
    "openvino": (
        "openvino",
        {
            "openvino/__init__.py": eager("openvino.tools.ovc", "openvino_telemetry")
            + "__version__ = '1'; Core = dict"
        },
        ["openvino/tools/ovc.py", "openvino_telemetry.py"],
    ),
    "mnn": (
        "MNN",
        {"MNN/__init__.py": eager("MNN.tools") + "version = lambda: '1'", "_tools.py": ""},
        ["MNN/tools/__init__.py"],
    ),
    "ncnn": ("pnnx", {"ncnn.py": "__version__ = '1'", "pnnx/__init__.py": "import torch"}, ["torch.py"]),
}


def use(name, scratch):
    with closing(Isolated(name, scratch, seconds=120)) as isolated:
        return isolated.run(save(small_model(), scratch / "m.onnx"), Usage([{"x": normal(1, 4)}], ["y"]))


@pytest.mark.parametrize("name", STAND_INS)
def test_what_a_plain_import_would_start_is_not_started(name, site, tmp_path):
    module, packages, wires = STAND_INS[name]
    folder = site(packages | dict.fromkeys(wires, TRIPWIRE.format(folder=str(Path.cwd()))))
    use(name, tmp_path)
    assert not list(Path().glob("*.tripped"))
    subprocess.run([sys.executable, "-c", f"import {module}"], cwd=folder, check=True)
    assert len(list(Path().glob("*.tripped"))) == len(wires)


@pytest.mark.parametrize("runtime", STAND_INS, indirect=True)
def test_the_real_runtimes_reach_for_no_reporter_or_installer(runtime, site, tmp_path):
    wires = ["openvino_telemetry.py", "torch.py", "pip.py", "aliyun.py", "requests.py"]
    site(dict.fromkeys(wires, TRIPWIRE.format(folder=str(Path.cwd()))))
    assert isinstance(use(runtime, tmp_path), list)
    assert not list(Path().glob("*.tripped"))
