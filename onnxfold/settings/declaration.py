"""How an option is declared. Its flag, config key, Python keyword, help and cache key follow from that."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from onnxfold.settings import parsing
from onnxfold.tuples import NamedTuple

EVERY_COMMAND = ("*",)

Form = Literal["switch", "single", "repeated", "table"]
Parser = Callable[[Any], Any]  # Takes text, a TOML or Python value, or its own result. Raises ValueError.


class Option(NamedTuple):
    """The functions below take a metavar, a parser and the help, and the rest as keywords."""

    form: Form
    metavar: str
    parse: Parser
    help: str
    default: Any = None
    commands: tuple[str, ...] = ("optimize",)  # Those that have the flag.
    help_in: Mapping[str, str] = {}  # By command, where it means something else there.
    short: str = ""
    opposite: str = ""  # Of a switch, in place of --no-NAME.
    completes: Literal["passes", "runtimes", "targets", "words"] | None = None
    # In a config, files lead from its folder. The contents of those that are read are in the cache key.
    files: Literal["read", "written"] | None = None
    is_file: Callable[[str, Path], bool] = lambda text, folder: True  # Where only some texts name one.
    changes_result: bool = True  # Else it is left out of the cache key.

    def belongs_to(self, command: str) -> bool:
        return command in self.commands or self.commands == EVERY_COMMAND

    def summary(self, command: str) -> str:
        shown = "on" if self.default is True else self.default
        has_default = self.default is True or (self.form == "single" and self.default is not None)
        return self.help_in.get(command, self.help) + f" Default: {shown}." * has_default

    def names_file(self, item: Any, folder: Path = Path()) -> bool:
        return bool(self.files) and isinstance(item, str | Path) and self.is_file(str(item), folder)

    def files_in(self, value: Any) -> list[Path]:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
        return [Path(item) for item in items if self.names_file(item)]

    def anchored(self, value: Any, folder: Path) -> Any:
        """Make the files in a parsed value lead from this folder."""

        def anchor(item: Any) -> Any:
            if not self.names_file(item, folder):
                return item
            return type(item)(os.path.join(folder, os.path.expanduser(item)).removeprefix(f".{os.sep}"))

        if isinstance(value, dict):
            return {name: anchor(item) for name, item in value.items()}
        return tuple(map(anchor, value)) if isinstance(value, tuple) else anchor(value)


def _declare(form: Form, metavar: str, parse: Parser, help: str, **details: Any) -> Any:
    option = Option(form, metavar, parse, help, **details)
    if form == "table":
        return field(default_factory=dict, metadata={Option: option})
    return field(default=option.default, metadata={Option: option})


single = partial(_declare, "single")  # --NAME VALUE
repeated = partial(_declare, "repeated", default=())  # --NAME A --NAME B, and the parser gets both.
table = partial(_declare, "table")  # Repeated, and parsed to a dict. Layers of settings merge key by key.
switch = partial(_declare, "switch", "", parsing.switch, default=False)  # --NAME and --no-NAME


def names(metavar: str, help: str, **details: Any) -> Any:
    """Repeated, and also with commas."""
    return repeated(f"{metavar},...", parsing.names, help, **details)


def choice(words: str, help: str, **details: Any) -> Any:
    """One of the words, which have bars between them."""
    return single(words, partial(parsing.one_of, words.split("|")), help, completes="words", **details)
