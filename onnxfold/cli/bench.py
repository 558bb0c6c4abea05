"""`onnxfold bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.console import print_blocks, print_json
from onnxfold.cli.progress import ProgressLine
from onnxfold.errors import GateError, OptionError
from onnxfold.report.schema import document
from onnxfold.settings.layers import options_from
from onnxfold.settings.options import CheckOptions

_POSITIVE = click.IntRange(min=1)
_TIMING_FLAGS = ("runs", "seconds", "loads", "threads", "level", "profile")


@flags.with_options
@click.command()
@click.argument("first", metavar="A", type=flags.PATH)
@click.argument("second", metavar="[B]", required=False, type=flags.PATH)
@flags.flag("--runs", "N", "Timed runs of each model. Default: as many as fit the time.", type=_POSITIVE)
@flags.flag("--seconds", "X", "Time to spend on runs. Default: 3.", type=click.FloatRange(0, 86400))
@flags.flag("--loads", "N", "Timed loads of each model. Default: 3.", type=_POSITIVE)
@flags.flag(
    "--threads", "N", "Threads of each session. Default: the runtime's.", type=click.IntRange(1, 1024)
)
@click.option(
    "--level",
    type=click.Choice(["none", "basic", "extended", "all"]),
    help="onnxruntime's own graph optimizations. Default: all.",
)
@click.option("--profile", is_flag=True, help="Also show the time by operator and by node.")
@flags.as_json
def bench(first: str, second: str | None, as_json: bool, **typed: Any) -> None:
    """Time loading and running, with two models taking turns."""
    from onnxfold.report.timings import timing_blocks
    from onnxfold.verification.timing import TimingOptions, time_models

    settings = flags.given(typed)
    timing = TimingOptions(**{name: settings.pop(name) for name in _TIMING_FLAGS if name in settings})
    options = options_from(settings)
    if options.min_speedup is not None and second is None:
        raise OptionError("--min-speedup compares two models, so it needs B.")
    paths = [Path(name) for name in (first, second) if name is not None]
    with ProgressLine(quiet=False) as progress:
        result = time_models(paths, options.part(CheckOptions), timing, progress.show)
    if as_json:
        print_json(document([]) | result)
    else:
        print_blocks(timing_blocks(result))
    if (least := options.min_speedup) is not None and (speedup := result["speedup"]["run"]["median"]) < least:
        raise GateError(
            f"{second} runs {speedup:.2f}x as fast as {first}, and --min-speedup asks for {least:g}x."
        )
