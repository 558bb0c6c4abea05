"""MNN, through its native converter."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import numpy as np

from onnxfold.runtimes import Usage, Values
from onnxfold.runtimes.driver import Driver, Forward, complaints, printing_to

# MNN.tools, and so the `mnnconvert` command, install a log uploader with pip and call it.
sys.modules["MNN.tools"] = None  # type: ignore[assignment]

import _tools  # noqa: E402
import MNN  # noqa: E402

_CPU, _HIGH_PRECISION = 0, 1
_DEFAULT_THREADS = 4
_COMPLAINT = r"(?i)error|not support|n't |fail|invalid"


class Mnn(Driver):
    name = "mnn"
    noise = r"Don't has bizCode[^;]*;|\[[\d:]+\] \S*:\d+:"

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self.version = MNN.version()

    def prepare(self, path: Path, usage: Usage, threads: int) -> Forward:
        converted, log = Path("model.mnn").absolute(), Path("log")
        with printing_to(log):
            _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", str(path), "--MNNModel", str(converted)])
        if not converted.exists():
            raise RuntimeError(complaints(log, _COMPLAINT) or "the converter wrote nothing")
        threads = threads or _DEFAULT_THREADS
        MNN.expr.set_global_executor_config(_CPU, _HIGH_PRECISION, threads)
        manager = MNN.nn.create_runtime_manager(
            ({"backend": _CPU, "precision": "high", "numThread": threads},)
        )
        module = MNN.nn.load_module_from_file(
            str(converted), list(usage.feeds[0]), list(usage.outputs), runtime_manager=manager
        )

        def forward(feed: Values) -> list[Any]:
            results = module.forward([_variable(array) for array in feed.values()])
            plain = [MNN.expr.convert(result, MNN.expr.NCHW) for result in results]
            return [np.array(result.read()) for result in plain]  # What it reads is a view.

        return forward


def _variable(array: Any) -> Any:
    """Of the integers it has only these: the converter makes int32 of bool and int64."""
    kind = "float" if array.dtype.kind == "f" else array.dtype.name if array.dtype == np.uint8 else "int"
    dtype = {"float": np.float32, "uint8": np.uint8, "int": np.int32}[kind]
    return MNN.expr.const(
        array.astype(dtype, order="C"), list(array.shape), MNN.expr.NCHW, getattr(MNN.expr, kind)
    )
