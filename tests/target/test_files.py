import re
from pathlib import Path

import pytest

import onnxfold.target
from onnxfold.errors import OptionError
from onnxfold.passes.lower import lowerings_for
from onnxfold.rewrite.registry import PASSES
from onnxfold.target import builtin_targets, load_target

CLEAN = 'version = 1\nmax_opset = 17\ndeny = ["GRU"]\n\n[operators.Conv]\nrank = [4]\ntypes = ["float"]\n'


def loaded(tmp_path, text):
    path = tmp_path / "device.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_target(path)


@pytest.mark.parametrize("name", builtin_targets())
def test_builtin_targets_load(name):
    target = load_target(name)
    assert (target.name, bool(target.description)) == (name, True)
    assert set(lowerings_for(target)) <= PASSES.keys()


@pytest.mark.parametrize("name", [name for name in builtin_targets() if name != "tract"])
def test_builtin_patterns_can_be_copied(name):
    assert load_target(Path(onnxfold.target.__file__).with_name("builtin") / f"{name}.toml") == load_target(
        name
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('["GRU"]', '"GRU"').replace("[4]", "4"),
        CLEAN.replace('"GRU"', '"ai.onnx::GRU"').replace("float", "float32"),
    ],
)
def test_other_spellings_mean_the_same(tmp_path, text):
    assert loaded(tmp_path, text) == loaded(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('deny = ["GRU"]', "starts with `version = 2`"),
        ("version = 3", "reads versions 1 to 2"),
        ("version = 1\ndeny = [GRU]", "not valid TOML"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ('version = 1\ndenny = ["GRU"]', "Did you mean 'deny'"),
        ('version = 1\ndeny = ["gru"]', "Did you mean 'GRU'"),
        ('version = 1\ndeny = ["LabelEncoder"]', "Did you mean 'ai.onnx.ml::LabelEncoder'"),
        ("version = 1\ndeny = [1]", "list of strings"),
        ('version = 1\ndeny = ["GRU"]\nallow = ["GRU"]', "also allows"),
        ('version = 1\nmax_opset = "17"', "whole number"),
        ("version = 1\nmax_opset = 3", "at least 7"),
        ('version = 1\ntypes = ["flaot"]', "Did you mean 'float'"),
        ('version = 1\nprefer = "batchnorm-conv"', "Did you mean 'batchnorm-to-conv'"),
        (CLEAN + "static_shapes = true", "above the first"),
        (
            CLEAN + "attributes.stride = 1",
            "'operators.Conv.attributes.stride' is no attribute of Conv.*'strides'",
        ),
        (CLEAN + 'attributes.group = "1"', "takes numbers"),
        (CLEAN + 'attributes.auto_pad = "SAME_UPER"', "Did you mean 'SAME_UPPER'"),
        ('version = 1\noperators.GRU.attributes.direction = "Forward"', "Did you mean 'forward'"),
        (CLEAN + "attributes.auto_pad = 0", "takes strings"),
        (CLEAN + "attributes.group = { most = 1 }", "no setting"),
        (CLEAN + "inputs.weights.constant = true", "no input of Conv"),
        ("version = 1\noperators = 3", "must be a table"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(OptionError, match=f"device.toml: .*{message}"):
        loaded(tmp_path, text)


def test_the_example_in_the_docs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "targets.md").read_text(encoding="utf-8")
    target = loaded(tmp_path, re.search(r"```toml\n(.*?)```", page, re.S)[1])
    assert [target.has(op) for op in ("Conv", "Add", "MatMul")] == [True, True, False]


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(OptionError, match="Did you mean 'tract'"):
        load_target("trakt")


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(OptionError, match="cannot be read"):
        load_target(tmp_path)
