"""`onnxfold passes`."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import click

from onnxfold.cli import flags
from onnxfold.cli.console import print_blocks, print_json
from onnxfold.report.blocks import Block, Line, Table


@flags.with_options
@click.command()
@click.argument("names", metavar="[PASS]...", nargs=-1, shell_complete=flags.complete_passes)
@flags.as_json
def passes(names: tuple[str, ...], as_json: bool, debug: bool) -> None:
    """List the passes in the order in which they run, or the rules and options of those named."""
    from onnxfold.pipeline.selection import FLAGS, all_passes
    from onnxfold.rewrite.registry import find_pass

    known = all_passes()
    described = [
        {
            "name": definition.name,
            "summary": definition.summary,
            "default": definition.default and definition.name not in FLAGS,
            "flag": FLAGS.get(definition.name),
            "rules": [{"name": rule.name, "summary": rule.summary} for rule in definition.rules],
            "options": [
                {
                    "name": item.name.replace("_", "-"),
                    "default": item.default,
                    "summary": item.metadata["help"],
                }
                for item in (fields(definition.options) if definition.options else ())
                if "help" in item.metadata
            ],
        }
        for definition in (map(find_pass, names) if names else known)
    ]
    if as_json:
        print_json({"schema": 1, "passes": described})
    elif names:
        print_blocks(block for item in described for block in _details(item))
    else:
        print_blocks([Table("", ("Pass", "Default", "Summary"), [_row(item) for item in described])])


def _row(item: dict[str, Any]) -> tuple[str, str, str]:
    summary = item["summary"] + (f" Turned on by {item['flag']}." if item["flag"] else "")
    return item["name"], "on" if item["default"] else "off", summary


def _details(item: dict[str, Any]) -> list[Block]:
    import json

    options = [
        (option["name"], json.dumps(option["default"]), option["summary"]) for option in item["options"]
    ]
    return [
        Line("{} ({} by default): {}".format(*_row(item)), "title"),
        Table("", ("Rule", "Summary"), [(rule["name"], rule["summary"]) for rule in item["rules"]]),
        Table("", ("Option", "Default", "Summary"), options),
    ]
