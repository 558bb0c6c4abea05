"""`onnxfold optimize`."""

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
from onnxfold.errors import OptionError
from onnxfold.pipeline import Options, optimize_model
from onnxfold.report.schema import ModelReport
from onnxfold.settings.config import Config, find_config, load_config
from onnxfold.settings.layers import options_from, split_run_options
from onnxfold.settings.options import RunOptions
from onnxfold.settings.output_names import is_batch, single_output


@flags.with_options
@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=flags.PATH)
@flags.flag("--config", "FILE", "Default: onnxfold.toml, else pyproject.toml.", type=flags.PATH)
@click.option("--no-config", is_flag=True, help="Read no config file.")
def optimize(sources: tuple[str, ...], config: str | None, no_config: bool, **typed: Any) -> None:
    """Optimize, verify and write models. A source is a file, a folder or a glob."""
    if config is not None and no_config:
        raise click.UsageError("--config cannot go with --no-config.")
    with Outcome("optimize", sources) as outcome:
        outcome.write_to([Path(name) for name in typed["report"]], typed["output"], typed["data"])
        run_flags, model_flags = split_run_options(flags.given(typed))
        found = Config() if no_config else find_config() if config is None else load_config(Path(config))
        run = RunOptions(**{**found.run, **run_flags})
        layers = [found.settings, *(override.settings for override in found.overrides), typed]
        outcome.write_to(run.report, run.output, [item for each in layers for item in each.get("data") or ()])

        def options_for(source: Path | None) -> Options:
            return options_from(*found.layers_for(source), model_flags)

        if typed["output"] is None and not typed["check"]:
            _mind_the_habit_of_two_files(sources)
        with ProgressLine(run.quiet) as progress:
            if is_batch(sources):
                from onnxfold.batch.run import run_batch

                gc.enable()  # This process holds no graph, and may run for hours.

                models, packages = run_batch(sources, run, options_for, progress.show_batch)
            else:
                models, packages = [_run_single(sources[0], run, options_for(Path(sources[0])), progress)], []
        outcome.finish(models, run.quiet, is_batch(sources), found.path, packages)


def _run_single(source: str, run: RunOptions, options: Options, progress: ProgressLine) -> ModelReport:
    output = single_output(Path(source), run.output)
    if run.scheduler is None and run.timeout is None:
        return report_of(optimize_model(source, output, options, progress.show), options)
    from onnxfold.batch.run import run_elsewhere

    progress.show(source)
    return run_elsewhere(Path(source), output, options, run)


def _mind_the_habit_of_two_files(sources: tuple[str, ...]) -> None:
    """Other optimizers take their output second, and onnxsim a number of checks after it."""
    has_count = len(sources) == 3 and sources[2].isdecimal() and not os.path.lexists(sources[2])
    if len(sources) != 2 + has_count or is_batch(sources[:1]) or is_batch(sources[1:2]):
        return
    command = f"onnxfold optimize {sources[0]} -o {sources[1]}"
    if os.path.exists(sources[0]) and (has_count or not os.path.lexists(sources[1])):
        raise OptionError(f"{sources[1]} is taken for a source. To name the output, use -o: {command}")
    if os.path.exists(sources[0]):
        print_warning(f"Both files are taken as sources. To name the output, use -o: {command}")
