"""The JSON report."""

from __future__ import annotations

import json

from onnxfold.pipeline.report import document
from onnxfold.report.run import Run


def render(run: Run) -> str:
    return json.dumps(document(run.models), indent=2) + "\n"
