import re
from dataclasses import replace
from pathlib import Path

import pytest

import onnxfold.target
from onnxfold.errors import OptionError
from onnxfold.ir import dtypes
from onnxfold.passes.lower import lowerings_for
from onnxfold.rewrite.registry import PASSES
from onnxfold.runtimes.catalog import RUNTIMES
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


@pytest.mark.parametrize("name", [name for name in builtin_targets() if name not in RUNTIMES])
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
        ('version = 1\nextends = "tract"', "needs `version = 2`"),
        ('version = 2\nextends = "trakt"', "Did you mean 'tract'"),
        ("version = 2\nquirks.serial-sum = false", "Did you mean 'serial-sums'"),
        ('version = 2\nfusions.gelu = "false"', "true, false or a sentence"),
        ("version = 2\nkernels.conv = true", "Did you mean 'Conv'"),
        ("version = 2\nkernels.Conv.duoble = true", "Did you mean 'double'"),
        ("version = 2\nkernels.Conv.until = false", "must be an opset"),
        ('version = 2\nkernels.Conv = ["float"]', "must be a table"),
        ("version = 1\noperators = 3", "must be a table"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(OptionError, match=f"device.toml: .*{message}"):
        loaded(tmp_path, text)


def test_the_examples_in_the_docs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "targets.md").read_text(encoding="utf-8")
    npu, extended, engine = (loaded(tmp_path, text) for text in re.findall(r"```toml\n(.*?)```", page, re.S))
    assert [npu.has(op) for op in ("Conv", "Add", "MatMul")] == [True, True, False]
    assert [extended.has(op) for op in ("Conv", "Erf", "GRU")] == [True, False, False]
    assert (extended.name, extended.max_opset, extended.static_shapes) == ("device", 13, True)
    assert [engine.fuses("gelu"), engine.fuses("layer-norm")] == [False, True]
    assert engine.has_kernel("Swish", dtypes.FLOAT, 25)


@pytest.mark.parametrize("name", builtin_targets())
def test_extending_alone_changes_only_the_name(tmp_path, name):
    target = loaded(tmp_path, f'version = 2\nextends = "{name}"')
    assert target == replace(load_target(name), name="device", description="")


@pytest.mark.parametrize(
    ("parent", "setting"), [("no-rnn", "operators.GRU = {}"), ("conv-npu", 'allow = "GRU"')]
)
def test_an_extension_can_allow_more(tmp_path, parent, setting):
    target = loaded(tmp_path, f'version = 2\nextends = "{parent}"\n{setting}')
    assert [target.has("GRU"), target.has("LSTM")] == [True, False]


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(OptionError, match="Did you mean 'tract'"):
        load_target("trakt")


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(OptionError, match="cannot be read"):
        load_target(tmp_path)
