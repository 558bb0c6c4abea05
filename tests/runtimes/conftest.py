import json
import os
import sys
from importlib import metadata
from pathlib import Path

import pytest

from onnxfold.runtimes.catalog import REFERENCE, RUNTIMES, is_installed

OPENCV_4 = Path(sys.prefix, "opencv-4")  # Where .ci/run puts it, since it cannot lie beside OpenCV 5.


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture(params=[name for name in RUNTIMES if name != REFERENCE])
def runtime(request, monkeypatch):
    """The name of each real runtime."""
    name = request.param
    if name == "opencv-4" and OPENCV_4.exists():
        monkeypatch.syspath_prepend(OPENCV_4)
    versions = [
        each.version
        for wanted in RUNTIMES[name].distributions
        for each in metadata.distributions(name=wanted)
    ]
    major = {"opencv": "5.", "opencv-4": "4."}.get(name, "")
    if not (is_installed(name) and versions and versions[0].startswith(major)):
        (pytest.fail if os.environ.get("ONNXFOLD_REQUIRE_RUNTIMES") else pytest.skip)(
            f"{name} is not installed"
        )
    return name


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Return a function that writes modules where workers find them first."""
    folder = tmp_path / "site"

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        for name in {name.split("/")[0].removesuffix(".py") for name in files}:
            monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.syspath_prepend(folder)
        return folder

    return write


@pytest.fixture
def faulty_tract(site):
    """Return a function that installs `fake_tract.py` as tract, with these faults by operator."""
    code = Path(__file__).with_name("fake_tract.py").read_text()
    return lambda **faults: site({"tract/__init__.py": code, "tract/faults.json": json.dumps(faults)})
