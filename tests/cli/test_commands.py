import json
import re

import pytest

from onnxfold import __version__
from tests.commands import MODELS, cli, reported, save, small_model, unrunnable_model


def test_version():
    assert cli("--version").out == f"onnxfold {__version__}\n"


def test_passes_says_which_are_on():
    listing = cli("passes").out
    assert re.search(r"^fold-batchnorm +on +\w", listing, re.MULTILINE)
    assert re.search(r"^unroll-rnn +off +\w", listing, re.MULTILINE)
    (described,) = json.loads(cli("passes", "fold-constants", "--json").out)["passes"]
    assert described["options"][0] | {"name": "max-growth", "default": 16384} == described["options"][0]
    assert "max-growth" in cli("passes", "fold-constants").out
    assert cli("passes", "fold-constant").status == 2


@pytest.mark.parametrize(
    ("first", "second", "status", "word"),
    [
        (small_model(), small_model(), 0, "verified"),
        (small_model(), small_model("Abs"), 1, "mismatch"),
        (unrunnable_model(), unrunnable_model(), 5, "unverified"),
    ],
    ids=["same", "different", "unrunnable"],
)
def test_verify(first, second, status, word):
    ran, (model,) = reported("verify", save(first, "a.onnx"), save(second, "b.onnx"))
    assert (ran.status, model["status"]) == (status, word)
    assert re.search(f"^{word}", ran.out, re.MULTILINE)
    assert bool(ran.err) == bool(status)


def test_inspect_shows_the_interface_and_what_a_target_lacks():
    ran = cli("inspect", "m.onnx")
    assert ran.status == 0 and re.search(r"^x +float +\[N, 4\]$", ran.out, re.MULTILINE)
    ran = cli("inspect", MODELS / "gru.onnx", "--target", "no-rnn", "--json")
    assert ran.status == 4
    assert {item["operator"] for item in json.loads(ran.out)["target"]["violations"]} == {"GRU"}
    assert "no-rnn lacks GRU" in cli("inspect", MODELS / "gru.onnx", "--target", "no-rnn").out
    assert cli("inspect", "gone.onnx").status == 3


def test_bench_runs_both_models_on_the_shape_given():
    result = json.loads(
        cli("bench", "m.onnx", "m.onnx", "--runs", "4", "--test-shape", "x:7,4", "--json").out
    )
    assert result["inputs"] == {"x": [7, 4]}
    assert [model["run"]["count"] for model in result["models"]] == [4, 4]
    assert 0 < result["speedup"]["run"]["low"] <= result["speedup"]["run"]["high"]


def test_bench_names_the_model_that_does_not_load():
    ran = cli("bench", "m.onnx", save(unrunnable_model(), "u.onnx"))
    assert ran.status == 3 and ran.err.startswith("error: u.onnx: onnxruntime cannot load it")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("onnxfold op", "plain,optimize"),
        ("onnxfold optimize --enable lower-qdq,unroll-r", "plain,lower-qdq,unroll-rnn"),
        ("onnxfold inspect --target no-", "plain,no-rnn"),
        ("onnxfold optimize m", "file,m"),
    ],
)
def test_completion(monkeypatch, capfdbinary, typed, offered):
    from onnxfold.cli.group import onnxfold

    monkeypatch.setenv("_ONNXFOLD_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    with pytest.raises(SystemExit):
        onnxfold.main([], prog_name="onnxfold")
    assert capfdbinary.readouterr().out.decode().split() == [offered]
