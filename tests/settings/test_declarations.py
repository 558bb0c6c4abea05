"""All that follows from an option's declaration, and the manual's tables, which must agree with it."""

import re
from dataclasses import fields, replace
from pathlib import Path

import pytest

import onnxfold
from onnxfold.batch.cache import Keys
from onnxfold.cli.group import COMMANDS
from onnxfold.cli.group import onnxfold as program
from onnxfold.settings.layers import options_from, parse_settings
from onnxfold.settings.options import OPTIONS, PER_MODEL, PER_RUN, Options, RunOptions, flag_of
from tests.commands import ROOT

SWITCHES = [name for name, option in OPTIONS.items() if option.form == "switch"]


def section(page, title):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    return text.split(f"\n## {title}\n")[1].split("\n## ")[0]


def first_cells(text):
    return " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manuals_tables_have_the_flags_of_each_command_and_no_others(command):
    listed = set(re.findall(r"--[\w-]+", first_cells(section("commands", command)))) | {"--debug"}
    if command == "merge":  # Its section refers to those of `optimize`.
        listed |= {
            f"--{name.replace('_', '-')}" for name, each in PER_MODEL.items() if each.belongs_to("optimize")
        }
    flags = [{*each.opts, *each.secondary_opts} for each in program.get_command(None, command).params]
    flags = [spellings for spellings in flags if min(spellings).startswith("--")]
    assert [spellings for spellings in flags if not spellings & listed] == []
    assert listed <= set().union(*flags)


def test_the_manual_names_the_keys_without_a_flag_and_those_of_the_whole_run():
    keys = first_cells(section("config", "Keys"))
    assert all(name in keys for name, option in OPTIONS.items() if not option.commands)
    sentence = section("config", "Overrides").split("those of the whole run:")[1]
    assert set(re.findall(r"`([\w-]+)`", sentence)) == {name.replace("_", "-") for name in PER_RUN}


def test_an_option_that_holds_paths_says_whether_they_are_read():
    holding = [item.name for item in (*fields(Options), *fields(RunOptions)) if "Path" in item.type]
    assert holding and all(OPTIONS[name].files for name in holding)


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_has_an_opposite_everywhere(name):
    assert parse_settings({f"no-{name}": True}) == {name: False}
    command = program.get_command(None, next(filter(OPTIONS[name].belongs_to, COMMANDS)))
    (flag,) = (each for each in command.params if each.name == name)
    assert flag.secondary_opts == [OPTIONS[name].opposite or flag_of(f"no_{name}")]


def test_a_parser_takes_its_own_result():
    defaults = {name: getattr(Options(), name) for name in PER_MODEL}
    assert options_from(defaults) == Options()


def test_the_cache_key_follows_each_option_that_changes_the_result():
    keys = Keys()
    for name, option in PER_MODEL.items():
        differs = keys.key_of(replace(Options(), **{name: "other"})) != keys.key_of(Options())
        assert differs == option.changes_result, name


def test_the_cache_key_follows_files_that_are_read_and_no_others(tmp_path):
    def keys():
        return [Keys().key_of(options_from({name: tmp_path})) for name in ("custom_ops", "save_repro")]

    before = keys()
    Path(tmp_path, "new").write_text("content")
    assert [old == new for old, new in zip(before, keys(), strict=True)] == [False, True]


def test_help_in_python_lists_the_keywords():
    assert all(f"{name}: " in onnxfold.optimize.__doc__ for name in PER_MODEL)
    assert "rtol: " in onnxfold.verify.__doc__ and "fp16" not in onnxfold.verify.__doc__
    with pytest.raises(onnxfold.OptionError, match="'fp16' is an option of optimize"):
        onnxfold.verify("a.onnx", "b.onnx", fp16=True)
