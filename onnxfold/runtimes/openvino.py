"""OpenVINO's CPU plugin."""

from __future__ import annotations

import sys
from pathlib import Path

from onnxfold.runtimes import Usage
from onnxfold.runtimes.driver import Driver, Forward

# Importing openvino imports its converter, which reports that to a server. It does without both.
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

# Left to itself, it computes in bfloat16 where it can, and quantizes what meets a quantized weight.
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


class OpenVino(Driver):
    name = "openvino"
    names_node = r"<Node\(\w+\): (.+?)>'"
    noise = r"Exception from \S+|Check '.*?' failed at \S+|FrontEnd API failed with \w+:"

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self.version = openvino.__version__.partition("-")[0]
        self._core = openvino.Core()

    def prepare(self, path: Path, usage: Usage, threads: int) -> Forward:
        settings = _EXACT | {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        compiled = self._core.compile_model(self._core.read_model(path), "CPU", settings)
        request = compiled.create_infer_request()
        names = list(usage.feeds[0])
        if len(compiled.inputs) != len(names):  # It drops those that nothing reads.
            names = [name for name in names if any(name in port.names for port in compiled.inputs)]
        return lambda feed: request.infer([feed[name] for name in names]).to_tuple()
