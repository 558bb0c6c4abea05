"""`onnxfold inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.console import print_blocks, print_json
from onnxfold.cli.progress import ProgressLine
from onnxfold.errors import GateError
from onnxfold.settings.layers import options_from


@flags.with_options
@click.command()
@click.argument("model", type=flags.PATH)
@flags.as_json
def inspect(model: str, as_json: bool, **typed: Any) -> None:
    """Show a model's interface, opsets, operators, bytes and FLOPs.

    Exits with 4 if the target lacks something that the model needs.
    """
    from onnxfold.analysis.inspection import inspect_model
    from onnxfold.report.inspection import inspection_blocks

    options = options_from(flags.given(typed))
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
