"""Run a source and its candidates on the same inputs, and give the verdict."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxfold.verification.protocol import Job
from onnxfold.verification.verdict import OutputDifference, Verdict

_TYPES = {"float": "float32", "double": "float64", "string": "str"}


def _session(path: Path) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class Judge:
    def __init__(self, job: Job, announce: Callable[[bool], None]) -> None:
        session = _session(job.source)
        random = np.random.default_rng(job.options.seed)
        self._feed = {}
        for spec in session.get_inputs():
            shape = [d if isinstance(d, int) else 32 if axis else 1 for axis, d in enumerate(spec.shape)]
            kind = spec.type[len("tensor(") : -1]
            self._feed[spec.name] = np.array(random.uniform(0, 2, shape)).astype(_TYPES.get(kind, kind))
        self._names = [spec.name for spec in session.get_outputs()]
        self._expected = session.run(self._names, self._feed)

    def compare(self, candidate: Path) -> Verdict:
        try:
            actual = _session(candidate).run(self._names, self._feed)
        except Exception as error:
            return Verdict("mismatch", f"the second model does not run: {error}")
        outputs = []
        for name, want, got in zip(self._names, self._expected, actual, strict=True):
            gap = np.abs(np.nan_to_num(want.astype(float) - got)).max() if want.shape == got.shape else np.inf
            outputs.append(OutputDifference(name, float(gap / (np.abs(want).max() + 1e-9)), 1e-3))
        if any(output.error > output.tolerance for output in outputs):
            return Verdict("mismatch", "the outputs differ", tuple(outputs))
        return Verdict("verified", "the outputs agree", tuple(outputs))

    def ranges(self) -> dict[str, float]:
        return {}
