"""`onnxfold verify`."""

from __future__ import annotations

from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.outcome import Outcome, report_of
from onnxfold.cli.progress import ProgressLine
from onnxfold.pipeline import verify_models
from onnxfold.settings.layers import options_from, split_run_options
from onnxfold.settings.options import RunOptions


@flags.with_options
@click.command()
@click.argument("first", metavar="A", type=flags.PATH)
@click.argument("second", metavar="B", type=flags.PATH)
def verify(first: str, second: str, **typed: Any) -> None:
    """Compare two models' outputs, whichever tool made them.

    Exits with 0 if they agree, 1 if they differ, and 5 if they cannot be compared.
    """
    run_flags, check_flags = split_run_options(flags.given(typed))
    run = RunOptions(**run_flags)
    with Outcome("verify", [first]) as outcome:
        outcome.write_to(run.report, second, typed["data"])
        options = options_from(check_flags)
        with ProgressLine(run.quiet) as progress:
            progress.show("comparing")
            done = verify_models(first, second, options)
        outcome.finish([report_of(done, options)], run.quiet)
