"""OpenCV's dnn module. Versions 4 and 5 have different engines, and only one can be installed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from onnxfold.runtimes import Usage, Values
from onnxfold.runtimes.catalog import not_installed
from onnxfold.runtimes.driver import Driver, Forward


class OpenCv(Driver):
    name = "opencv"
    major = "5"
    names_node = r"onnx_node!(.+?)\) parse error"
    noise = r"OpenCV\([\w.-]+\) \S+ error: \(-?\d+:[^)]*\)|in function '.*?'|(?m:^>)|the model '.*?'"

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self.version = cv2.__version__
        if self.version.partition(".")[0] != self.major:
            raise not_installed(self.name, f"OpenCV {self.major} is not installed, but {self.version}")

    def prepare(self, path: Path, usage: Usage, threads: int) -> Forward:
        cv2.setNumThreads(threads or -1)
        net = cv2.dnn.readNetFromONNX(str(path))

        def forward(feed: Values) -> list[Any]:
            for name, array in feed.items():
                # A plain array's last axis would become the channels of an image.
                net.setInput(cv2.Mat(self._fed(array), wrap_channels=False), name)
            return list(net.forward(list(usage.outputs)))

        return forward

    def _fed(self, array: Any) -> Any:
        return array


class OpenCv4(OpenCv):
    name = "opencv-4"
    major = "4"

    def _fed(self, array: Any) -> Any:
        return array.astype(np.float32)  # It has no other type.
