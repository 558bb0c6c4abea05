import pytest

from onnxfold import OptionError
from onnxfold.pipeline import selection
from onnxfold.pipeline.selection import make_plan
from onnxfold.settings.layers import options_from


def passes(*layers):
    return [selected.definition.name for selected in make_plan(options_from(*layers)).passes]


@pytest.mark.parametrize(
    "text",
    [
        "x:1,3,8,8",
        "x:1x3x8x8",
        "x:[1, 3, 8, 8]",
        "x: (1, 3, 8, 8,)",
        "x:1 3 8 8",
        "x:1X3X8X8",
        "x:1\u00d73\u00d78\u00d78",
    ],
)
def test_shapes_as_people_type_them(text):
    assert options_from({"input-shape": text}).input_shape == {"x": (1, 3, 8, 8)}


def test_names_with_colons_and_dims_that_stay_dynamic():
    options = options_from({"input_shapes": ["input:0:max_length,-1,?,3", "scalar:"]})
    assert options.input_shape == {"input:0": ("max_length", None, None, 3), "scalar": ()}


@pytest.mark.parametrize(
    ("text", "size"), [("5000", 5000), ("5MB", 5_000_000), ("1.5 GiB", 3 * 2**29), (7, 7)]
)
def test_sizes(text, size):
    assert options_from({"max_bytes": text}).max_bytes == size


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enabel": []}, "Did you mean 'enable'"),
        ({"enable": "fold-batchnrom"}, "Did you mean 'fold-batchnorm'"),
        ({"disable": "merge-twins", "enable": "merge-twins"}, "both enabled and disabled"),
        ({"enable": "lower-batchnorm,batchnorm-4d"}, "both lower BatchNormalization"),
        ({"enable": "convert-fp16"}, "--fp16 turns it on"),
        ({"passes": {"fold-constants": {"max-grwth": 1}}}, "Did you mean 'max-growth'"),
        ({"passes": {"fold-constants": {"max-growth": "lots"}}}, "expected a size"),
        ({"test_shape": "1,3,8,8"}, "expected NAME:"),
        ({"input_shape": "x:1,,8"}, "'' is no dim"),
        ({"input_shape": "x:Nx3x8x8"}, "is no dim"),
        ({"input_shape": ["x:1", "x:2"]}, "given twice"),
        ({"test_shape": "x:batch,3"}, "needs a size"),
        ({"fp16": "yes"}, "true or false"),
        ({"rtol": -1}, "rtol: expected a finite number"),
        ({"atol": "nan"}, "atol: expected a finite number"),
        ({"check_timeout": 0}, "check-timeout: expected more than 0"),
        ({"check_memory": "0MB"}, "check-memory: expected more than 0"),
        ({"seed": -1}, "0 or more"),
        ({"weights": "outside"}, "one of auto, inline, external"),
        ({"fp16": True, "no-fp16": True}, "given twice"),
        ({"opset": 3}, "must be from 7"),
        ({"strict": True, "no-verify": True}, "cannot go with"),
    ],
)
def test_bad_settings_name_their_cause(settings, message):
    with pytest.raises(OptionError, match=message):
        passes(settings)


def test_selecting_and_ordering():
    assert passes({"only": "none"}) == []
    assert passes({"only": "fold-batchnorm,inline-if"}) == ["inline-if", "fold-batchnorm"]
    assert passes({"pipeline": ["fold-batchnorm", "inline-if"]}) == ["fold-batchnorm", "inline-if"]
    assert passes({"pipeline": ["inline-if"], "enable": "lower-qdq"}) == ["inline-if", "lower-qdq"]
    assert "unroll-rnn" not in passes({})


def test_flags_win_over_the_config():
    config = {
        "enable": ["unroll-rnn", "lower-qdq"],
        "disable": "merge-twins",
        "dim": {"a": 1, "b": 2},
        "strict": True,
    }
    flags = {"disable": "unroll-rnn", "enable": "merge-twins", "dim": "a=3", "verify": False, "seed": None}
    chosen = set(passes(config, flags))
    assert chosen & {"unroll-rnn", "lower-qdq", "merge-twins"} == {"lower-qdq", "merge-twins"}
    options = options_from(config, flags)
    assert (options.dim, options.verify, options.strict) == ({"a": 3, "b": 2}, False, False)
    assert passes(config, {"only": "inline-if"}) == ["edit-interface", "inline-if"]


def test_a_plugin_is_found_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text(
        "import onnxfold\n@onnxfold.rule('Abs', name='from-plugin')\ndef leave(node, build): pass\n"
    )
    (info := tmp_path / "my_rules-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-rules\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[onnxfold.passes]\nmine = my_rules\n")
    monkeypatch.syspath_prepend(tmp_path)
    selection.load_plugins.cache_clear()
    assert passes({"only": "from-plugin"}) == ["from-plugin"]
