"""`onnxfold inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.console import print_blocks, print_json
from onnxfold.cli.progress import ProgressLine
from onnxfold.errors import GateError
from onnxfold.pipeline import Options


@click.command()
@click.argument("model", type=flags.PATH)
@flags.flag(
    "--target", "NAME-OR-FILE", "List what it lacks for the model.", shell_complete=flags.complete_targets
)
@flags.repeatable("--input-shape", "NAME:1,3,224,224", "Count FLOPs with an input of this shape.")
@flags.listed("--dim", "NAME=SIZE", "Count FLOPs with a named dim of this size.")
@flags.outside_weights
@flags.as_json
@flags.debug
def inspect(model: str, as_json: bool, **typed: Any) -> None:
    """Show a model's interface, opsets, operators, bytes and FLOPs.

    Exits with 4 if the target lacks something that the model needs.
    """
    from onnxfold.analysis.inspection import inspect_model
    from onnxfold.report.inspection import inspection_blocks

    options = Options.from_settings(flags.given(typed))
    with ProgressLine(quiet=False) as progress:
        progress.show("reading")
        description = inspect_model(Path(model), options)
    if as_json:
        print_json(description)
    else:
        print_blocks(inspection_blocks(description))
    if (target := description["target"]) and target["violations"]:
        raise GateError(
            f"{model}: the target {target['name']} is not met: {target['violations'][0]['reason']}"
        )
