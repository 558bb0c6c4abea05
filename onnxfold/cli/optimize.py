"""`onnxfold optimize`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.flags import PATH, complete_passes, complete_targets, flag, listed, repeatable, switch
from onnxfold.cli.outcome import finish
from onnxfold.cli.progress import ProgressLine
from onnxfold.pipeline import Options, optimize_model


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
@flags.reporting
def optimize(sources: tuple[str, ...], **typed: Any) -> None:
    """Optimize, verify and write models. A source is a file, a folder or a glob."""
    settings = flags.given(typed)
    reports, quiet = [Path(name) for name in settings.pop("report", ())], settings.pop("quiet", False)
    output = Path(settings.pop("output", None) or Path(sources[0]).with_suffix(".opt.onnx"))
    options = Options.from_settings(settings)
    with ProgressLine(quiet) as progress:
        job = optimize_model(sources[0], output, options, progress.show)
    finish([job.report], reports, quiet)
