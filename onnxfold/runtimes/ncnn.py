"""ncnn, through the converter pnnx."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from onnxfold.runtimes import Usage, Values
from onnxfold.runtimes.driver import Driver, Forward, complaints, printing_to

_NO_BATCH_AXIS = 233
_NARROW_FLOATS = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage")
_COMPLAINT = r"(?i)not exists|not supported|unsupported|fail|error|what\(\)"


class Ncnn(Driver):
    name = "ncnn"

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self.version = ncnn.__version__
        package = find_spec("pnnx")  # Importing it needs torch, and its program does not.
        assert package is not None and package.submodule_search_locations
        self._pnnx = Path(next(iter(package.submodule_search_locations)), "pnnx")

    def prepare(self, path: Path, usage: Usage, threads: int) -> Forward:
        batch_axes = self._convert(path, usage)
        net, log = ncnn.Net(), Path("log")
        net.opt.num_threads = threads or net.opt.num_threads
        for option in _NARROW_FLOATS:
            setattr(net.opt, f"use_{option}", False)
        with printing_to(log):
            failed = net.load_param("model.ncnn.param") or net.load_model("model.ncnn.bin")
        if failed:
            raise RuntimeError(complaints(log, _COMPLAINT) or "what pnnx wrote does not load")

        def forward(feed: Values) -> list[Any]:
            results = []
            with net.create_extractor() as extractor:
                for index, array in enumerate(feed.values()):
                    dtype = np.float32 if array.dtype.kind == "f" else np.int32
                    plain, axis = (
                        np.ascontiguousarray(array, dtype),
                        batch_axes.get(f"in{index}", _NO_BATCH_AXIS),
                    )
                    extractor.input(f"in{index}", ncnn.Mat(plain, batch_index=axis).clone())
                for index, name in enumerate(usage.outputs):
                    code, result = extractor.extract(f"out{index}")
                    if code or result.empty():
                        raise RuntimeError(f"it does not compute the output {name!r}")
                    results.append(
                        np.array(result.numpy(batch_index=batch_axes.get(f"out{index}", _NO_BATCH_AXIS)))
                    )
            return results

        return forward

    def _convert(self, path: Path, usage: Usage) -> dict[str, int]:
        """Return the axis that pnnx took for the batch, by ncnn's name of each input and output."""
        for file in usage.weight_files:  # pnnx writes beside the model, and refuses links.
            copy = Path(os.path.relpath(file, path.parent))
            if os.pardir in copy.parts:
                raise RuntimeError("pnnx reads no weights from outside the model's folder")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        shutil.copyfile(path, "model.onnx")
        command = [str(self._pnnx), "model.onnx", "fp16=0"]
        for key, feed in zip(("input", "input2"), _examples(usage), strict=False):
            files = [f"{key}_{index}.npy" for index in range(len(feed))]
            for name, array in zip(files, feed.values(), strict=True):
                np.save(name, array)
            command += [f"{key}={','.join(files)}"] if files else []
        log, script = Path("pnnx.log"), Path("model_ncnn.py")
        with log.open("wb") as stream:  # It holds a copy of onnxruntime.
            environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
            ended = subprocess.run(command, stdout=stream, stderr=stream, env=environment)
        if ended.returncode or not script.exists():
            cause = complaints(log, _COMPLAINT) or f"it ended with status {ended.returncode}"
            raise RuntimeError(f"pnnx cannot convert it: {cause}")
        found = re.findall(r"\b((?:in|out)\d+)\.numpy.*batch_index=(\d+)", script.read_text(errors="replace"))
        return {name: int(axis) for name, axis in found}


def _examples(usage: Usage) -> list[Values]:
    """pnnx takes a size for fixed unless a second example differs in it."""
    first = usage.feeds[0]

    def differences(feed: Values) -> int:
        return sum(
            a != b for name in first for a, b in zip(first[name].shape, feed[name].shape, strict=False)
        )

    second = max(usage.feeds, key=differences)
    return [first, second] if differences(second) else [first]
