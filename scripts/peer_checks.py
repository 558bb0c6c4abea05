"""Serve onnxsim's and onnxslim's own checks, in an environment that has them.

Reads one JSON request a line, and answers with each tool's "same", "differs" or "stopped".
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import onnx

Shapes = dict[str, list[int]]


@lru_cache(maxsize=1)
def source_model(path: str) -> onnx.ModelProto:
    return onnx.load(path)


@lru_cache(maxsize=1)
def onnxslim_baseline(path: str, shapes: tuple[str, ...]) -> Any:
    from onnxslim.utils import check_onnx

    return check_onnx(source_model(path), list(shapes))[:2]


def onnxsim_agrees(source: str, other: onnx.ModelProto, shapes: Shapes) -> bool:
    from onnxsim.model_checking import compare

    return bool(compare(other, source_model(source), 1, shapes, verbose=False))


def onnxslim_agrees(source: str, other: onnx.ModelProto, shapes: Shapes) -> bool:
    from onnxslim.utils import check_result, onnxruntime_inference

    given = tuple(f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items() if shape)
    feed, expected = onnxslim_baseline(source, given)
    return bool(check_result(expected, onnxruntime_inference(other, feed)[0]))


CHECKS: dict[str, Callable[[str, onnx.ModelProto, Shapes], bool]] = {
    "onnxsim": onnxsim_agrees,
    "onnxslim": onnxslim_agrees,
}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The tools print as they work.
    for line in sys.stdin:
        request = json.loads(line)
        other = onnx.load(request["other"])
        results = {}
        for tool in request["tools"]:
            np.random.seed(0)  # noqa: NPY002  The tools draw from the global generator.
            try:
                results[tool] = (
                    "same" if CHECKS[tool](request["source"], other, request["shapes"]) else "differs"
                )
            except Exception:
                results[tool] = "stopped"
        print(json.dumps(results), file=answers, flush=True)


if __name__ == "__main__":
    main()
