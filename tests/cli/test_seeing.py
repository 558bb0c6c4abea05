"""Finding names, cutting by glob, and commands on folders."""

import json
from pathlib import Path

import onnx
import pytest

import onnxfold
from tests.commands import cli, reported, save, small_model
from tests.support import normal, parse


def named_model():
    model = parse(
        """(float[N,4] x) => (float[N,4] y, float[N,4] z) {
        a = MatMul(x, w) b = Relu(a) c = Sin(b) d = Cos(b) z = Neg(d) y = Add(c, d) }""",
        {"w": normal(4, 4)},
    )
    names = {"a": "/l0/a", "b": "/l0/b", "c": "t[0]", "d": "t0", "w": "/l0/w"}
    for node in model.graph.node:
        node.name = f"/block/{node.op_type}"
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    model.graph.initializer[0].name = "/l0/w"
    return model


def matching(model, *arguments):
    return json.loads(cli("inspect", save(model, "n.onnx"), "--json", *arguments).out)["matching_nodes"]


@pytest.mark.parametrize(
    ("glob", "expected"),
    [("*/M*", "MatMul"), ("Relu", "Relu"), ("/l0/*", "MatMul Relu"), ("t[0]", "Sin"), ("t[0-9]", "Cos"),
     ("t[[]*", "Sin"), ("*[0]x", ""), ("relu", "")],
)  # fmt: skip
def test_nodes_match_by_name_operator_or_output(glob, expected):
    assert [node["operator"] for node in matching(named_model(), "--nodes", glob)] == expected.split()


def test_nodes_show_their_values_at_the_sizes_given():
    for flags, size in (([], "N"), (["--dim", "N=3"], 3)):
        (node,) = matching(named_model(), "--nodes", "MatMul", *flags)
        values = [(v["name"], v["type"], v["shape"], v["constant"]) for v in node["inputs"] + node["outputs"]]
        assert values == [
            ("x", "float", [size, 4], False), ("/l0/w", "float", [4, 4], True),
            ("/l0/a", "float", [size, 4], False)
        ]  # fmt: skip
    assert "[4, 4] constant" in cli("inspect", "n.onnx", "--nodes", "MatMul").out


def test_nodes_in_bodies_and_behind_unknown_operators():
    model = parse(
        """(float[8] x, bool p) => (float[8] y, float[2] z) { z = acme.Magic(x) y = If(p) <
        then_branch = t() => (float[8] a) { a = Sin(x) },
        else_branch = e() => (float[8] b) { b = Neg(x) }> }""",
        domains=["acme"],
    )
    magic, sine = matching(model, "--nodes", "Sin", "--nodes", "Magic")
    assert (sine["inside"], magic["outputs"][0]["shape"], magic["outputs"][0]["declared"]) == (
        "If -> y",
        [2],
        True,
    )


@pytest.mark.parametrize(
    ("cut", "inputs", "outputs"),
    [
        ({"outputs": "/l0/*"}, "x", "/l0/a /l0/b"),
        ({"outputs": "t[0]"}, "x", "t[0]"),
        ({"outputs": "t*,z"}, "x", "t[0] t0 z"),
        ({"outputs": "?"}, "x", "y z"),
        ({"inputs": "/l0/*"}, "/l0/b", "y z"),
        ({"inputs": "t*", "outputs": "z"}, "t0", "z"),
    ],
)
def test_globs_in_a_cut(cut, inputs, outputs):
    graph = onnxfold.optimize(named_model(), verify=False, **cut).model.graph
    assert [" ".join(info.name for info in side) for side in (graph.input, graph.output)] == [inputs, outputs]


def test_a_cut_by_glob_is_verified_and_an_empty_one_refused():
    path = save(named_model(), "n.onnx")
    _, (model,) = reported("optimize", path, "--inputs", "/l0/*", "--outputs", "t*")
    assert model["status"] == "verified" and len(onnx.load("n.opt.onnx").graph.output) == 2
    ran = cli("optimize", path, "--outputs", "/block/*")
    assert ran.status == 2 and "n.onnx: --outputs: no value of the main graph matches" in ran.err


def test_inspect_takes_a_folder_and_goes_on_after_a_bad_file():
    save(small_model(), "zoo/a/m.onnx")
    save(named_model(), "zoo/m.opt.onnx")
    assert cli("inspect", "zoo").out.count(".onnx") == 2
    Path("zoo/bad.onnx").write_text("?")
    ran = cli("inspect", "zoo", "--json", "--nodes", "Sin")
    found = json.loads(ran.out)
    assert ran.status == 3 and [Path(error["source"]).name for error in found["errors"]] == ["bad.onnx"]
    assert [(model["nodes"], len(model["matching_nodes"])) for model in found["models"]] == [(2, 0), (6, 1)]


def test_verify_pairs_the_models_of_two_folders():
    for name in (
        "a/same.onnx",
        "a/sub/other.onnx",
        "a/zlost.onnx",
        "a/out/same.opt.onnx",
        "a/out/extra.onnx",
    ):
        save(small_model(), name)
    save(small_model("Abs"), "a/out/sub/other.onnx")
    ran, models = reported("verify", "a", "a/out")
    assert (ran.status, [model["status"] for model in models]) == (1, ["verified", "mismatch", "unverified"])
    assert "extra.onnx" in ran.err
    assert cli("verify", "a", "a/same.onnx").status == 2


def test_a_model_is_never_its_own_counterpart():
    save(small_model(), "a/m.onnx")
    assert cli("verify", "a", "./a").status == 5
    save(small_model("Abs"), "a/m.opt.onnx")
    assert cli("verify", "a/m.onnx", "a").status == 1
