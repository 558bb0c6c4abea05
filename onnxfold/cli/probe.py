"""`onnxfold probe`."""

from __future__ import annotations

from pathlib import Path

import click

from onnxfold.cli import flags
from onnxfold.cli.console import print_blocks
from onnxfold.cli.progress import ProgressLine
from onnxfold.errors import OptionError, OutputError
from onnxfold.report.blocks import Line
from onnxfold.report.files import replace_text
from onnxfold.settings.parsing import RUNTIME_NAMES


@flags.with_options
@click.command()
@click.argument("runtime", metavar="RUNTIME", type=click.Choice(RUNTIME_NAMES))
@flags.flag(
    "-o --output", "FILE", "The target file to write, such as my.toml.", type=flags.PATH, required=True
)
def probe(runtime: str, output: str, debug: bool) -> None:
    """Write a target file from runs of an installed runtime."""
    from onnxfold.probing import run

    path = Path(output)
    if path.suffix != ".toml" or path.is_dir():
        raise OptionError(f"{output}: a target is a file whose name ends in .toml.")
    with ProgressLine(quiet=False) as progress:
        findings = run.probe(runtime, progress.show)
    try:
        replace_text(path, findings.text)
    except OSError as error:
        raise OutputError(f"{output}: cannot be written: {error.strerror}. Choose another place.") from None
    print_blocks([Line(findings.summary), Line(f"Wrote {output}, for --target.")])
