"""Recognise onnxruntime distributions that were installed over each other, without importing one.

They all write the same folder, and pip takes them for unrelated packages.
"""

from __future__ import annotations

import os
import re
from importlib.util import find_spec
from pathlib import Path

_PLAIN = "onnxruntime"
_BUILDS = ("gpu", "directml", "openvino", "rocm", "migraphx", "cann", "training", "silicon")
DISTRIBUTIONS = (_PLAIN, *(f"{_PLAIN}-{build}" for build in _BUILDS))


def broken_mix() -> str | None:
    """Say what is wrong and how to repair it, if the plain build has replaced one for other hardware."""
    folder = _package_folder()
    installed = _distributions(folder)
    special = [name for name in installed if name != _PLAIN]
    if folder is None or _PLAIN not in installed or not special or _owner(folder) in special:
        return None
    return f"onnxruntime is installed over {special[0]}, whose providers are lost. {repair_advice()}"


def repair_advice() -> str:
    """Uninstalling one of them removes the files of all, so all must go first."""
    installed = _distributions(_package_folder()) or {_PLAIN: ""}
    wanted = max(installed, key=lambda name: name != _PLAIN)
    version = f"=={installed[wanted]}" if installed[wanted] else ""
    return f"To repair it: pip uninstall -y {' '.join(installed)} && pip install {wanted}{version}"


def _package_folder() -> Path | None:
    spec = find_spec(_PLAIN)
    if spec is not None and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    onnx = find_spec("onnx")  # The folder is gone, but records of it may remain beside its neighbours.
    return Path(onnx.origin).parent.with_name(_PLAIN) if onnx and onnx.origin else None


def _distributions(folder: Path | None) -> dict[str, str]:
    """Return versions by name. `importlib.metadata` would add a tenth to a small model's time."""
    try:
        names = (
            sorted(name for name in os.listdir(folder.parent) if name.startswith(_PLAIN)) if folder else []
        )
    except OSError:
        return {}
    parts = (name.removesuffix(".dist-info").partition("-") for name in names if name.endswith(".dist-info"))
    versions = {name.replace("_", "-"): version for name, _, version in parts}
    return {name: version for name, version in versions.items() if name in DISTRIBUTIONS}


def _owner(folder: Path) -> str | None:
    """Return the distribution that wrote the folder last."""
    try:
        text = (folder / "capi" / "build_and_package_info.py").read_text(errors="replace")
    except OSError:
        return None
    match = re.search(r"package_name = ['\"](.+?)['\"]", text)
    return match[1].replace("_", "-") if match else None
