"""`--trace` and `--save-after`."""

import os
import subprocess
from pathlib import Path

import onnx
import pytest

import onnxfold
from tests.commands import ENVIRONMENT, PROGRAM, cli, save
from tests.support import operators, parse

TEXT = "(float[4] x) => (float[4] y) { a = Identity(x) b = Identity(a) c = Neg(b) d = Neg(c) y = Sin(d) }"


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(parse(TEXT), "m.onnx")


def saved(name):
    return operators(onnx.load(f"{name}.opt.onnx"))


def test_a_trace_has_a_numbered_line_for_each_rewrite():
    ran = cli("optimize", "m.onnx", "--trace", "--no-verify", "-q")
    assert (ran.status, ran.out) == (0, "")
    assert ran.err.splitlines() == [
        "m.onnx: 1 remove-no-ops/remove-identity at 'Identity -> a': Identity => nothing",
        "m.onnx: 2 remove-no-ops/remove-identity at 'Identity -> b': Identity => nothing",
        "m.onnx: 3 simplify-arithmetic/cancel-negation at 'Neg -> d': Neg Neg => nothing",
    ]


def test_names_in_a_trace_stay_plain_text():
    model = parse(TEXT)
    model.graph.node[0].name = "\x1b[2J\nforged"
    ran = cli("optimize", save(model, "a\x1bb.onnx"), "--trace", "--no-verify", "-q")
    assert ran.err.count("\n") == 3 and "\x1b" not in ran.err and "forged" in ran.err


def test_a_closed_reader_of_the_trace_changes_no_status():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*PROGRAM, "optimize", "m.onnx", "--trace", "--no-verify"]
    status = subprocess.call(command, env=ENVIRONMENT, stdout=writer, stderr=writer)
    os.close(writer)
    assert (status, saved("m")) == (0, ["Sin"])


def test_graphs_are_saved_after_a_count_and_after_a_pass():
    ran = cli("optimize", "m.onnx", "-o", "out/r.onnx", "--no-verify", "--save-after", "0,1,remove-no-ops,99")
    assert saved("out/r.after-0") == operators(parse(TEXT))
    assert saved("out/r.after-1") == ["Identity", "Neg", "Neg", "Sin"]
    assert saved("out/r.after-remove-no-ops") == ["Neg", "Neg", "Sin"]
    assert saved("out/r.after-99") == operators(onnx.load("out/r.onnx")) == ["Sin"]
    assert "r.after-1.opt.onnx" in ran.out


def test_a_pass_that_is_idle_or_unknown_is_named():
    ran = cli("optimize", "m.onnx", "--no-verify", "--save-after", "fold-batchnorm")
    assert ran.status == 0 and "fold-batchnorm rewrote nothing" in ran.err
    ran = cli("optimize", "m.onnx", "--no-verify", "--save-after", "fold-batchnrom")
    assert ran.status == 2 and "Did you mean 'fold-batchnorm'" in ran.err
    assert not list(Path().glob("*after*"))


def test_the_graph_before_a_rule_that_raises_is_saved():
    onnxfold.rule("Sin", name="raises")(lambda node, build: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        onnxfold.optimize(parse(TEXT), enable="raises", save_after=2, debug=True, verify=False)
    assert saved("model.after-2") == ["Neg", "Neg", "Sin"]


def test_a_batch_does_the_work_again_and_takes_no_saved_graph_for_a_source(capfd):
    for _ in range(2):
        assert cli("optimize", ".", "--no-verify", "--trace", "--save-after", "1").status == 0
        assert capfd.readouterr().err.count("remove-no-ops") == 2
    assert sorted(map(str, Path().glob("*.onnx"))) == ["m.after-1.opt.onnx", "m.onnx", "m.opt.onnx"]
