"""The runtimes that onnxfold can drive, and whether they are installed. Asking imports none of them."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from onnxfold.runtimes import NotInstalledError, Runtime
from onnxfold.tuples import NamedTuple

REFERENCE = "onnxruntime"


class Entry(NamedTuple):
    driver: str  # "module:class", in this package.
    modules: tuple[str, ...]  # What must be installed.
    distributions: tuple[str, ...]  # Any that may provide it.


_OPENCV = tuple(f"opencv{more}-python{gui}" for more in ("", "-contrib") for gui in ("", "-headless"))
# Each name is also that of a built-in target and, but for onnxruntime, of an extra.
RUNTIMES = {
    "mnn": Entry("mnn:Mnn", ("MNN",), ("MNN",)),
    "ncnn": Entry("ncnn:Ncnn", ("ncnn", "pnnx"), ("ncnn", "pnnx")),
    REFERENCE: Entry("ort:OnnxRuntime", ("onnxruntime",), ()),
    "opencv": Entry("opencv:OpenCv", ("cv2",), _OPENCV),
    "opencv-4": Entry("opencv:OpenCv4", ("cv2",), _OPENCV),
    "openvino": Entry("openvino:OpenVino", ("openvino",), ("openvino",)),
    "tract": Entry("tract:Tract", ("tract",), ("tract",)),
}


def not_installed(name: str, cause: str) -> NotInstalledError:
    return NotInstalledError(f"{cause}. To install it: pip install 'onnxfold[{name}]'")


def is_installed(name: str) -> bool:
    """A runtime that is found may yet fail to import."""
    return all(map(find_spec, RUNTIMES[name].modules))


def require(name: str) -> None:
    if not is_installed(name):
        missing = [module for module in RUNTIMES[name].modules if not find_spec(module)]
        raise not_installed(name, f"the package {missing[0]} is not installed")


def open_runtime(name: str, scratch: Path) -> Runtime:
    """Import a runtime, which only a worker may do. Converters write to `scratch`.

    Raises NotInstalledError.
    """
    require(name)
    module, _, driver = RUNTIMES[name].driver.partition(":")
    try:
        kind = getattr(import_module(f"{__package__}.{module}"), driver)
    except (ImportError, OSError) as error:
        raise not_installed(name, f"{name} cannot be imported ({error})") from error
    return cast(Runtime, kind() if name == REFERENCE else kind(scratch))
