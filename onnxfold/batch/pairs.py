"""Verify each model of a folder against its counterpart in another."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from onnxfold.batch.discovery import Found, find_models, is_ours
from onnxfold.errors import OptionError, UnverifiedError
from onnxfold.report.schema import ModelReport, new_report
from onnxfold.settings.output_names import default_output


def counterpart(model: Path, place: Path) -> Path:
    """Return the file at the model's place in another folder, or else the output that it would have there."""
    is_itself = os.path.realpath(place.parent) == os.path.realpath(model.parent)
    output = default_output(place)
    return output if is_itself or (not os.path.lexists(place) and os.path.lexists(output)) else place


def verify_folders(
    first: Path,
    second: Path,
    verify: Callable[[Path, Path], ModelReport],
    progress: Callable[[int, int, str], None],
) -> tuple[list[ModelReport], list[Path]]:
    """Return a report for each model of the first folder, and the models that only the second has."""
    if not os.path.isdir(second):
        raise OptionError(
            f"{first} is a folder, so {second} must be one too. To compare two models, name both."
        )
    found, problems = find_models([str(first)])
    models = [path for path in found if not is_ours(Found(path, first), second)] or found
    reports: list[ModelReport] = []
    for model in models:
        other = counterpart(model, second / model.relative_to(first))
        if os.path.lexists(other):
            reports.append(verify(model, other))
        else:
            message = f"{model}: there is no {other} to compare it with."
            reports.append(new_report(str(model), message, UnverifiedError.exit_status))
            reports[-1]["status"] = "unverified"
        progress(len(reports), len(models), f"{model}: {reports[-1]['status']}")
    seen = {
        os.path.abspath(name) for report in reports for name in (report["source"], report["output"]) if name
    }
    unpaired = [path for path in find_models([str(second)])[0] if os.path.abspath(path) not in seen]
    return [*reports, *(new_report(*problem) for problem in problems.items())], unpaired
