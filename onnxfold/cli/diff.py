"""`onnxfold diff`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.console import print_blocks, print_json
from onnxfold.cli.progress import ProgressLine
from onnxfold.errors import MismatchError


@flags.with_options
@click.command()
@click.argument("first", metavar="A", type=flags.PATH)
@click.argument("second", metavar="B", type=flags.PATH)
@flags.as_json
def diff(first: str, second: str, as_json: bool, **typed: Any) -> None:
    """Show how two models differ in interface, structure and weights, without running them.

    Exits with 0 if they are the same, and 1 if they differ.
    """
    from onnxfold.analysis.difference import diff_models
    from onnxfold.report.difference import difference_blocks

    with ProgressLine(quiet=False) as progress:
        progress.show("comparing")
        found = diff_models(Path(first), Path(second), bool(typed["allow_outside_weights"]))
    if as_json:
        print_json(found)
    else:
        print_blocks(difference_blocks(found))
    raise click.exceptions.Exit(0 if found["same"] else MismatchError.exit_status)
