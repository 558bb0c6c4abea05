"""`onnxfold inspect`."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from onnxfold.cli import flags
from onnxfold.cli.console import print_blocks, print_error, print_json
from onnxfold.cli.group import explain
from onnxfold.cli.progress import ProgressLine
from onnxfold.errors import GateError, ModelError, OnnxfoldError
from onnxfold.report.schema import document
from onnxfold.settings.layers import options_from
from onnxfold.settings.options import Options
from onnxfold.settings.output_names import is_batch


@flags.with_options
@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=flags.PATH)
@flags.flag(
    "--nodes", "GLOB", "List the nodes whose name, operator or output matches. Repeatable.", multiple=True
)
@flags.as_json
def inspect(sources: tuple[str, ...], nodes: tuple[str, ...], as_json: bool, **typed: Any) -> None:
    """Show a model's interface, opsets, operators, bytes and FLOPs, or a row for each model of a folder.

    Exits with 4 if the target lacks something that a model needs.
    """
    from onnxfold.analysis.inspection import inspect_model
    from onnxfold.report.inspection import inspection_blocks

    options = options_from(flags.given(typed))
    if is_batch(sources):
        _inspect_many(sources, options, nodes, as_json)
    with ProgressLine(quiet=False) as progress:
        progress.show("reading")
        description = inspect_model(Path(sources[0]), options, nodes)
    if as_json:
        print_json(description)
    else:
        print_blocks(inspection_blocks(description))
    _enforce_target(description)


def _enforce_target(description: dict[str, Any]) -> None:
    if (target := description["target"]) and target["violations"]:
        reason = target["violations"][0]["reason"]
        raise GateError(f"{description['source']}: the target {target['name']} is not met: {reason}")


def _inspect_many(sources: Sequence[str], options: Options, nodes: Sequence[str], as_json: bool) -> NoReturn:
    from onnxfold.analysis.inspection import inspect_model
    from onnxfold.batch.discovery import find_models
    from onnxfold.report.inspection import overview_blocks

    gc.enable()  # Each graph is garbage once it is described.
    paths, problems = find_models(sources)
    failures = {source: (message, ModelError.exit_status) for source, message in problems.items()}
    models = []
    with ProgressLine(quiet=False) as progress:
        for path in paths:
            progress.show(str(path))
            try:
                models.append(inspect_model(path, options, nodes))
                _enforce_target(models[-1])
            except Exception as error:
                if options.debug and not isinstance(error, OnnxfoldError):
                    raise
                message, status = explain(error)
                failures[str(path)] = (
                    message if isinstance(error, OnnxfoldError) else f"{path}: {message}",
                    status,
                )
    if as_json:
        errors = [
            {"source": name, "message": text, "exit_status": code} for name, (text, code) in failures.items()
        ]
        print_json(document([]) | {"models": models, "errors": errors})
    else:
        print_blocks(overview_blocks(models))
    for message in dict.fromkeys(message for message, _ in failures.values()):
        print_error(message)
    raise click.exceptions.Exit(min((status for _, status in failures.values()), default=0))
