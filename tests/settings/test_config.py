from pathlib import Path

import pytest

import onnxfold
from onnxfold.errors import OptionError
from onnxfold.pipeline import Options
from onnxfold.settings.config import find_config, load_config
from onnxfold.settings.layers import options_from
from tests.commands import save, small_model

CONFIG = """\
version = 1
enable = ["unroll-rnn"]  # r\u00e9seau
max-bytes = "2 MB"
jobs = 2

[input-shape]
"x:0" = [1, 3]

[passes.fold-constants]
max-growth = 5

[[overrides]]
match = "npu/**/*.onnx"
disable = "unroll-rnn"
"""


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(text, name="onnxfold.toml", encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def options_for(config, source):
    return options_from(*config.layers_for(Path(source)))


@pytest.mark.parametrize(
    "text",
    [
        CONFIG,
        "\ufeff" + CONFIG,
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("\n", " \t\n\t").rstrip(),
        CONFIG.replace("max-", "max_").replace("[1, 3]", '"1x3"'),
    ],
    ids=["plain", "bom", "crlf", "spaces", "spellings"],
)
def test_ways_of_saving_give_one_result(text):
    config = load_config(written(text))
    assert config.run == {"jobs": 2}
    assert options_for(config, "a.onnx") == Options(
        enable=("unroll-rnn",),
        max_bytes=2_000_000,
        input_shape={"x:0": (1, 3)},
        passes={"fold-constants": {"max_growth": 5}},
    )
    assert options_for(config, "npu/a.onnx").enable == ()


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["onnxfold.toml", "pyproject.toml"])
def test_other_encodings_are_named(name, encoding):
    written(f"[tool.onnxfold]\n{CONFIG}", name, encoding)
    with pytest.raises(OptionError, match=f"{name}: not UTF-8"):
        find_config()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("enabel = []", "Did you mean 'enable'"),
        ("job = 2", "Did you mean 'jobs'"),
        ('strict = "yes"', "true or false"),
        ("version = 2", "version 2"),
        ("[overrides]\nmatch = 'a'", "two brackets"),
        ("[[overrides]]\nfp16 = true", "override 1: it needs the models"),
        ("[[overrides]]\nmatches = 'a'", "Did you mean 'match'"),
        ("[[overrides]]\nmatch = 'a'\njobs = 1", "holds for the whole run"),
        ("cache = true\nno-cache = true", "twice"),
        ("fp16 = true\n[tool.onnxfold]\nstrict = true", "outside"),
        ("fp16 = True", "line 1"),
        ("\nfp16 =\u00a0true", r"line 2.*which reads 'fp16 =\\xa0true'"),
    ],
)
def test_mistakes_are_named(text, words):
    with pytest.raises(OptionError, match=f"^onnxfold.toml: .*{words}"):
        load_config(written(text))


def test_our_own_file_comes_before_the_project_file():
    written("not toml at all", "pyproject.toml")
    assert find_config().settings == {}
    written('[project]\ndependencies = ["onnxfold"]', "pyproject.toml")
    assert find_config().settings == {}
    with pytest.raises(OptionError, match=r"no \[tool.onnxfold\]"):
        load_config(Path("pyproject.toml"))
    written("[tool.onnxfold]\nopset = 17", "pyproject.toml")
    assert find_config().settings == {"opset": 17}
    written("opset = 18")
    assert find_config().settings == {"opset": 18}


def test_paths_lead_from_the_file():
    text = 'output = "out/"\nreport = "r.md"\ndata = "d.npz"\ntarget = "t.toml"\n'
    config = load_config(written(f'{text}[[overrides]]\nmatch = "*"\ntarget = "no-rnn"', "ci/c.toml"))
    assert Path(config.run["output"]) == Path("ci/out") and config.run["output"].endswith("/")
    assert config.run["report"] == (Path("ci/r.md"),)
    assert (*config.settings["data"], Path(config.settings["target"])) == (
        Path("ci/d.npz"),
        Path("ci/t.toml"),
    )
    assert options_for(config, "a.onnx").target == "no-rnn"


@pytest.mark.parametrize(
    ("glob", "source", "matches"),
    [
        ("yolo*.onnx", "far/away/yolo8.onnx", True),
        ("yolo*.onnx", "yolo/a.onnx", False),
        ("npu/*.onnx", "c[1]/npu/a.onnx", True),
        ("npu/*.onnx", "npu/a.onnx", False),
        ("npu/*.onnx", "c[1]/npu/deep/a.onnx", False),
        ("npu/", "c[1]/npu/deep/a.onnx", True),
        ("npu\\**\\a.onnx", "c[1]/npu/a.onnx", True),
        ("../zoo/**", "zoo/x/y/a.onnx", True),
    ],
)
def test_overrides_match_from_the_files_folder(glob, source, matches):
    config = load_config(written(f"[[overrides]]\nmatch = ['{glob}']\nfp16 = true", "c[1]/c.toml"))
    assert options_for(config, source).fp16 == matches


def test_python_reads_a_config_only_if_it_is_named():
    config = written("verify = false\n[[overrides]]\nmatch = 'a.onnx'\nmax-nodes = 0")
    with pytest.raises(onnxfold.GateError):
        onnxfold.optimize(save(small_model(), "a.onnx"), config=config)
    assert onnxfold.optimize("a.onnx", config=config, max_nodes=1).status == "unverified"
    assert onnxfold.optimize("a.onnx", verify=False).status == "unverified"


def test_a_pinned_file_is_found_from_the_configs_folder(tmp_path):
    (tmp_path / "c.toml").write_text('pin = { mask = "mask.npy", rate = "8000" }')
    pins = load_config(tmp_path / "c.toml").settings["pin"]
    assert pins == {"mask": str(tmp_path / "mask.npy"), "rate": "8000"}
