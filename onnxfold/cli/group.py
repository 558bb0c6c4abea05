"""The `onnxfold` command, which finds the others and turns their failures into a line and an exit status."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any, NoReturn

import click

from onnxfold.cli import INTERRUPTED
from onnxfold.cli.console import print_error, print_traceback
from onnxfold.errors import OnnxfoldError, did_you_mean
from onnxfold.version import __version__

COMMANDS = ("optimize", "merge", "verify", "inspect", "diff", "bench", "probe", "passes")
DEBUG = "onnxfold.debug"  # A key of click's `meta`.
_ANYWHERE = ("--debug", "--quiet", "-q")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command: click.Command = getattr(import_module(f"onnxfold.cli.{cmd_name}"), cmd_name)
            return command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        if cmd_name.lower().endswith(".onnx") or os.path.exists(cmd_name):
            raise click.UsageError(
                f"A command comes first, as in `onnxfold optimize {cmd_name} -o OUTPUT`.", ctx
            )
        raise click.UsageError(f"Unknown command {cmd_name!r}.{did_you_mean(cmd_name, COMMANDS)}", ctx)

    def make_context(self, *args: Any, **settings: Any) -> click.Context:
        try:
            return super().make_context(*args, **settings)
        except KeyboardInterrupt:  # click would exit with 1, which means a mismatch.
            raise click.exceptions.Exit(INTERRUPTED) from None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Flags that come before the command are the command's."""
        start = next((index for index, word in enumerate(args) if word not in _ANYWHERE), 0)
        args = [*args[start : start + 1], *args[:start], *args[start + 1 :]]
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            _refuse(error, ctx)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _refuse(error, ctx)
        except (click.exceptions.Exit, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if ctx.meta.get(DEBUG):
                print_traceback(error)
            message, status = explain(error)
            print_error(message)
            ctx.exit(status)


def _refuse(error: click.UsageError, ctx: click.Context) -> NoReturn:
    print_error(f"{error.format_message()} See `{(error.ctx or ctx).command_path} --help`.")
    ctx.exit(error.exit_code)


def explain(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit status of a failure."""
    if isinstance(error, OnnxfoldError):
        return str(error), error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return "interrupted.", INTERRUPTED
    return f"{type(error).__name__}: {error}. --debug shows where.", OnnxfoldError.exit_status


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def onnxfold() -> None:
    """Make ONNX models smaller and faster, and check that they still compute the same."""
