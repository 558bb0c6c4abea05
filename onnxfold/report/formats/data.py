"""The JSON report."""

from __future__ import annotations

import json

from onnxfold.report.run import Run
from onnxfold.report.schema import document


def render(run: Run) -> str:
    return json.dumps(document(run.models), indent=2) + "\n"
