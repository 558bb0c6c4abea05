"""Make flags of the declared options. They only collect text, which is then parsed as a config's is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import click

from onnxfold.cli.group import DEBUG
from onnxfold.settings.declaration import Option
from onnxfold.settings.options import OPTIONS, PER_MODEL, flag_of
from onnxfold.settings.parsing import RUNTIME_NAMES

Decorator = Callable[[Any], Any]

# Paths are not checked here: what is wrong with one is an error of the model that it belongs to.
PATH = click.Path(readable=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")


def flag(names: str, metavar: str, summary: str, **details: Any) -> Decorator:
    """A flag that one command keeps to itself, and that is no option of a config."""
    return click.option(*names.split(), metavar=metavar, help=summary, **details)


def with_options(command: click.Command) -> click.Command:
    """Give a command the flag of each option that is declared for it."""
    title = str(command.name)
    for name, each in OPTIONS.items():
        # A merge ends in an optimization of one model.
        if each.belongs_to(title) or (title == "merge" and name in PER_MODEL and each.belongs_to("optimize")):
            command.params.append(_flag(name, each, title))
    return command


def _flag(name: str, option: Option, command: str) -> click.Option:
    spelling, repeats = flag_of(name), option.form in ("repeated", "table")
    details: dict[str, Any] = {"help": option.summary(command) + " Repeatable." * repeats, "default": None}
    if option.form == "switch":  # Left out, it is None, so that the config decides.
        spelling += f"/{option.opposite or flag_of(f'no_{name}')}"
        details["callback"] = _remember_debug if name == "debug" else None
    else:
        details |= {"metavar": option.metavar, "multiple": repeats, "type": PATH if option.files else str}
        details["shell_complete"] = option.completes and _COMPLETERS[option.completes]
    return click.Option([*option.short.split(), spelling, name], **details)


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that were typed."""
    return {name: value for name, value in flags.items() if value is not None and value != ()}


def complete_passes(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from onnxfold.pipeline.selection import FLAGS, all_passes

    earlier, comma, last = typed.rpartition(",")
    names = [definition.name for definition in all_passes() if definition.name not in FLAGS]
    return [earlier + comma + name for name in names if name.startswith(last)]


def _complete_targets(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from onnxfold.target import builtin_targets

    names = [name for name in builtin_targets() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


def _complete_words(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [word for word in str(parameter.metavar).split("|") if word.startswith(typed)]


def _complete_runtimes(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [name for name in RUNTIME_NAMES if name.startswith(typed)]


_COMPLETERS = {
    "passes": complete_passes,
    "runtimes": _complete_runtimes,
    "targets": _complete_targets,
    "words": _complete_words,
}


def _remember_debug(context: click.Context, parameter: click.Parameter, value: bool | None) -> bool | None:
    context.meta[DEBUG] = value
    return value
