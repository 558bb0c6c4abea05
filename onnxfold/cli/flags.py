"""Flags that several commands share. They only collect text: `Options` parses it, as it does a config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import click

from onnxfold.cli.group import DEBUG

Decorator = Callable[[Any], Any]

# Paths are not checked here: what is wrong with one is an error of the model that it belongs to.
PATH = click.Path(readable=False)
_LISTED = "Repeatable, or with commas."


def flag(names: str, metavar: str, summary: str, **details: Any) -> Decorator:
    return click.option(*names.split(), metavar=metavar, help=summary, **details)


def repeatable(name: str, metavar: str, summary: str, **details: Any) -> Decorator:
    return flag(name, metavar, f"{summary} Repeatable.", multiple=True, **details)


def listed(name: str, metavar: str, summary: str, **details: Any) -> Decorator:
    return flag(name, metavar, f"{summary} {_LISTED}", multiple=True, **details)


def switch(names: str, summary: str) -> Decorator:
    """Left out, a switch is None, so that the config decides."""
    return click.option(*names.split(), is_flag=True, default=None, help=summary)


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that were typed."""
    return {name: value for name, value in flags.items() if value is not None and value != ()}


def complete_passes(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from onnxfold.pipeline.selection import FLAGS, all_passes

    earlier, comma, last = typed.rpartition(",")
    names = [definition.name for definition in all_passes() if definition.name not in FLAGS]
    return [earlier + comma + name for name in names if name.startswith(last)]


def complete_targets(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from onnxfold.target import builtin_targets

    names = [name for name in builtin_targets() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


def _remember_debug(context: click.Context, parameter: click.Parameter, value: bool | None) -> bool | None:
    context.meta[DEBUG] = value
    return value


debug = click.option(
    "--debug/--no-debug",
    is_flag=True,
    default=None,
    callback=_remember_debug,
    help="Show tracebacks of errors.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")
outside_weights = switch(
    "--allow-outside-weights/--no-allow-outside-weights",
    "Read external data from outside the model's folder.",
)

running = together(
    repeatable("--data", "PATH", "Your own inputs: .npz, .npy, .pb, .json, or a folder.", type=PATH),
    repeatable("--test-shape", "NAME:2,64", "Run with an input of this shape."),
    flag("--seed", "N", "Seed of the generated inputs. Default: 0."),
    flag("--provider", "NAME", "onnxruntime's execution provider, such as cuda. Default: cpu."),
    repeatable("--custom-ops", "LIBRARY", "A library of custom operators for onnxruntime.", type=PATH),
    outside_weights,
)
checking = together(
    running,
    flag("--rtol", "X", "Relative tolerance. Default: by each output's precision."),
    flag("--atol", "X", "Absolute tolerance. Default: by each output's scale."),
    flag("--check-timeout", "SECONDS", "Time limit of one comparison. Default: 300."),
    flag("--check-memory", "SIZE", "Memory limit of the check. Default: half of the machine's."),
)
reporting = together(
    repeatable("--report", "FILE", "Write a .json, .md, .xml (JUnit) or .html report.", type=PATH),
    switch("-q --quiet/--no-quiet", "Print only warnings and errors."),
    debug,
)
