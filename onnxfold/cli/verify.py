"""`onnxfold verify`."""

from __future__ import annotations

import gc
import os
from pathlib import Path
from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.console import print_warning
from onnxfold.cli.outcome import Outcome, report_of
from onnxfold.cli.progress import ProgressLine
from onnxfold.pipeline import verify_models
from onnxfold.report.schema import ModelReport
from onnxfold.report.text import capped
from onnxfold.settings.layers import options_from, split_run_options
from onnxfold.settings.options import RunOptions


@flags.with_options
@click.command()
@click.argument("first", metavar="A", type=flags.PATH)
@click.argument("second", metavar="B", type=flags.PATH)
def verify(first: str, second: str, **typed: Any) -> None:
    """Compare two models' outputs, whichever tool made them. Two folders are compared model by model.

    Exits with 0 if they agree, 1 if they differ, and 5 if they cannot be compared.
    """
    run_flags, check_flags = split_run_options(flags.given(typed))
    run = RunOptions(**run_flags)
    with Outcome("verify", [first]) as outcome:
        outcome.write_to(run.report, second, typed["data"])
        options = options_from(check_flags)

        def compare(a: str | Path, b: str | Path) -> ModelReport:
            return report_of(verify_models(a, b, options), options)

        unpaired: list[Path] = []
        with ProgressLine(run.quiet) as progress:
            progress.show("comparing")
            if os.path.isdir(first):
                from onnxfold.batch.pairs import verify_folders

                gc.enable()  # Each pair's graphs are garbage once it is done.
                models, unpaired = verify_folders(Path(first), Path(second), compare, progress.show_batch)
            elif os.path.isdir(second):
                from onnxfold.batch.pairs import counterpart

                models = [compare(first, counterpart(Path(first), Path(second, Path(first).name)))]
            else:
                models = [compare(first, second)]
        if unpaired:
            print_warning(f"{first} has no counterpart of {', '.join(capped([*map(str, unpaired)], 5))}.")
        outcome.finish(models, run.quiet, os.path.isdir(first))
