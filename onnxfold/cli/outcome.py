"""End a command: print how its models went, write the reports and exit."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from onnxfold.cli.console import print_error, print_warning
from onnxfold.pipeline import ModelReport, document


def finish(models: Sequence[ModelReport], reports: Sequence[Path], quiet: bool) -> NoReturn:
    for path in reports:
        path.write_text(json.dumps(document(models), indent=2) + "\n")
    (model,) = models
    for warning in model["warnings"]:
        print_warning(warning)
    if model["exit_status"]:
        print_error(model["message"])
    elif not quiet:
        click.echo(f"{model['nodes_before']} -> {model['nodes_after']} nodes, {model['rewrites']}")
        click.echo(f"{model['status']}: {model['message']}; rolled back: {model['rolled_back']}")
    raise click.exceptions.Exit(model["exit_status"])
