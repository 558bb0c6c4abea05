"""End a command: write its reports, say how its models went, and exit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

import click

from onnxfold.cli.console import print_blocks, print_error, print_traceback, print_warning
from onnxfold.cli.group import explain
from onnxfold.errors import OutputError
from onnxfold.pipeline import CompletedRun, Options
from onnxfold.report.blocks import Line
from onnxfold.report.files import check_report_path, write_report
from onnxfold.report.run import Command, Run, warnings_of
from onnxfold.report.schema import ModelReport, PackageReport, new_report
from onnxfold.report.text import capped

_WARNINGS_SHOWN = 12  # For each model. A rule that fails may do so on every node.


def report_of(done: CompletedRun, options: Options) -> ModelReport:
    """Return the run's report, and under --debug show where it failed."""
    if options.debug and done.error is not None:
        print_traceback(done.error)
    return done.report


class Outcome:
    """A context manager. A failure inside it is reported too, so that CI never shows a stale report."""

    def __init__(self, command: Command, sources: Sequence[str]) -> None:
        self._command = command
        self._sources = sources
        self._reports: Sequence[Path] = ()

    def write_to(self, reports: Sequence[Path], other_model: str | None, data: Iterable[object] = ()) -> None:
        """Choose the report files, and refuse now those that could not be written at the end."""
        self._reports = ()
        for path in reports:
            check_report_path(path, [*self._sources, other_model, *data])
        self._reports = reports

    def __enter__(self) -> Outcome:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            message, status = explain(error)
            self._write(Run([new_report(name, message, status) for name in self._sources], self._command))

    def finish(
        self,
        models: Sequence[ModelReport],
        quiet: bool,
        is_batch: bool = False,
        config: Path | None = None,
        packages: Sequence[PackageReport] = (),
    ) -> NoReturn:
        run = Run(models, self._command, is_batch, packages)
        self._write(run)  # First, since a reader of the output may go away.
        if not quiet:
            from onnxfold.report.content import terminal_blocks

            try:
                print_blocks([Line(f"Config: {config}" if config else ""), *terminal_blocks(run)])
            except OutputError as error:  # The exit status is about the models, which are done.
                print_warning(str(error))
        for model in models:
            for warning in capped(warnings_of(model), _WARNINGS_SHOWN):
                print_warning(f"{model['source']}: {warning}")
        for package in packages:
            for warning in capped(package["warnings"], _WARNINGS_SHOWN):
                print_warning(warning)
        for message in dict.fromkeys(model["message"] for model in models if model["exit_status"]):
            print_error(message)
        raise click.exceptions.Exit(run.exit_status)

    def _write(self, run: Run) -> None:
        reports, self._reports = self._reports, ()
        for path in reports:
            write_report(path, run)
