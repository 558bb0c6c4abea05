"""`onnxfold optimize`."""

from __future__ import annotations

import gc
import os
from pathlib import Path
from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.console import print_warning
from onnxfold.cli.flags import PATH, complete_passes, complete_targets, flag, listed, repeatable, switch
from onnxfold.cli.outcome import Outcome, report_of
from onnxfold.cli.progress import ProgressLine
from onnxfold.errors import OptionError
from onnxfold.pipeline import Options, optimize_model
from onnxfold.report.schema import ModelReport
from onnxfold.settings.config import Config, RunOptions, find_config, load_config, split_run_options
from onnxfold.settings.output_names import is_batch, single_output


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=PATH)
@flag("-o --output", "PATH", "Output file, or folder for several sources. Default: NAME.opt.onnx.", type=PATH)
@listed("--enable", "PASS", "Add a pass.", shell_complete=complete_passes)
@listed("--disable", "PASS", "Drop a pass.", shell_complete=complete_passes)
@listed(
    "--only", "PASS", "Run just these passes; `none` only loads and saves.", shell_complete=complete_passes
)
@listed("--keep-nodes", "NAME", "Leave these nodes as they are.")
@listed("--keep-ops", "OP", "Leave nodes of these operators as they are.")
@switch("--trust-dim-names/--no-trust-dim-names", "Take input dims of one name as equal.")
@repeatable("--input-shape", "NAME:1,3,224,224", "Fix an input's shape.")
@listed("--dim", "NAME=SIZE", "Fix a named dim.")
@repeatable("--pin", "NAME=VALUE", "Make an input a constant.")
@listed("--inputs", "NAME", "Cut the graph so that it starts at these values.")
@listed("--outputs", "NAME", "Cut the graph so that it ends at these values.")
@switch("--freeze-initializers/--no-freeze-initializers", "Make constants of initializers that are inputs.")
@flag("--opset", "N", "Convert to this opset, and use the operators that it adds.")
@switch("--fp16/--no-fp16", "Convert to float16, but for the interface and fragile operators.")
@flag(
    "--target", "NAME-OR-FILE", "Lower what it lacks; fail on what remains.", shell_complete=complete_targets
)
@click.option(
    "--weights",
    type=click.Choice(["auto", "inline", "external"]),
    help="Where the weights go. Default: as in the source.",
)
@flag("--max-nodes", "N", "Fail if the result has more nodes.")
@flag("--max-bytes", "SIZE", "Fail if the result is larger, as in 25MB.")
@switch("--check/--write", "--check does everything but write the model.")
@switch("--verify/--no-verify", "Compare the result's outputs with the source's. Default: on.")
@switch("--strict/--no-strict", "Fail on an unverified model or a rollback.")
@flags.checking
@flag("--save-repro", "DIR", "Save a small model that reproduces each rollback.", type=PATH)
@flag("--config", "FILE", "Default: onnxfold.toml, else [tool.onnxfold] in pyproject.toml.", type=PATH)
@switch("--no-config", "Read no config file.")
@flag("-j --jobs", "N", "Models at a time in a batch. Default: as cores and memory allow.")
@flag("--scheduler", "ADDRESS", "Run the batch on this Dask cluster.")
@flag("--timeout", "SECONDS", "Time limit for each model. Default: 1800 in a batch, else none.")
@switch("--cache/--no-cache", "Whether a batch skips the models that it has finished. Default: on.")
@flags.reporting
def optimize(sources: tuple[str, ...], config: str | None, no_config: bool | None, **typed: Any) -> None:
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
            return Options.from_settings(*found.layers_for(source), model_flags)

        if typed["output"] is None:
            _mind_the_habit_of_two_files(sources)
        with ProgressLine(run.quiet) as progress:
            if is_batch(sources):
                from onnxfold.batch.run import run_batch

                gc.enable()  # This process holds no graph, and may run for hours.

                models = run_batch(sources, run, options_for, progress.show_batch)
            else:
                models = [_run_single(sources[0], run, options_for(Path(sources[0])), progress)]
        outcome.finish(models, run.quiet, is_batch(sources), found.path)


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
