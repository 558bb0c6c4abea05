"""`onnxfold merge`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.outcome import Outcome, report_of
from onnxfold.cli.progress import ProgressLine
from onnxfold.pipeline import merge_models
from onnxfold.settings.config import load_config
from onnxfold.settings.layers import options_from, split_run_options
from onnxfold.settings.options import RunOptions


@flags.with_options
@click.command()
@click.argument("first", metavar="A", type=flags.PATH)
@click.argument("second", metavar="B", type=flags.PATH)
@flags.flag("-o --output", "FILE", "The merged model.", type=flags.PATH)
@flags.flag("--connect", "OUTPUT=INPUT,...", "A's output feeds this input of B. Repeatable.", multiple=True)
@flags.flag("--config", "FILE", "None is read unless it is named.", type=flags.PATH)
def merge(
    first: str, second: str, output: str | None, connect: tuple[str, ...], config: str | None, **typed: Any
) -> None:
    """Join two models, optimize the whole, and check it against the two run in turn."""
    if output is None and not typed["check"]:
        raise click.UsageError("Name the merged model with -o.")
    with Outcome("optimize", [f"{first} + {second}"]) as outcome:
        run_flags, model_flags = split_run_options(flags.given(typed))
        run = RunOptions(**run_flags)
        outcome.write_to(run.report, output, [first, second, *typed["data"]])
        layers = [] if config is None else load_config(Path(config)).layers_for(None)
        options = options_from(*layers, model_flags)
        with ProgressLine(run.quiet) as progress:
            done = merge_models(first, second, connect, output, options, progress.show)
        outcome.finish([report_of(done, options)], run.quiet)
