import os
import re
from pathlib import Path

import onnx
import pytest

import onnxfold
from tests.commands import MODELS, cli, files_under, reported, save, unrunnable_model
from tests.support import operators, parse


def test_a_default_run_verifies_writes_and_tells():
    ran, (model,) = reported("optimize", "m.onnx")
    assert (ran.status, ran.err) == (0, "")
    assert operators(onnx.load("m.opt.onnx")) == ["Relu"]
    expected = {"source": "m.onnx", "output": "m.opt.onnx", "status": "verified", "rolled_back": []}
    assert model | expected | {"nodes_before": 2, "nodes_after": 1} == model
    for line in (r"Identity +1 +0 +-1", r"Nodes +2 +1 +-50%", r"remove-no-ops +1", r"verified: .*error 0"):
        assert re.search(f"^{line}$", ran.out, re.MULTILINE), line
    assert "\x1b" not in ran.out


def test_quiet_prints_only_the_warning_of_an_unverified_model():
    save(unrunnable_model(), "u.onnx")
    ran = cli("optimize", "u.onnx", "-q")
    assert (ran.status, ran.out) == (0, "")
    assert ran.err.startswith("warning: u.onnx: unverified: ")
    assert Path("u.opt.onnx").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["m.onnx", "--enable", "unrol-rnn"], 2, "Did you mean 'unroll-rnn'?"),
        (["m.onnx", "--enable", "lower-batchnorm,batchnorm-to-conv"], 2, "both lower"),
        (["m.onnx", "--opset", "new"], 2, "opset"),
        (["m.onnx", "--jobs", "0"], 2, "jobs"),
        (["m.onnx", "--config", "gone.toml"], 2, "gone.toml"),
        (["gone.onnx"], 3, "gone.onnx: no such file"),
        (["m.onnx", "-o", "m.onnx/out.onnx"], 3, "cannot be written"),
        (["m.onnx", "--max-nodes", "0"], 4, "--max-nodes allows 0"),
        (["m.onnx", "--max-bytes", "10B"], 4, "--max-bytes allows 10"),
        (
            [MODELS / "gru.onnx", "-o", "g.onnx", "--target", "no-rnn", "--disable", "unroll-rnn"],
            4,
            "lacks GRU",
        ),
    ],
)
def test_a_failure_is_one_line_and_a_report_and_no_model(arguments, status, words):
    ran, (model,) = reported("optimize", *arguments, "--no-verify")
    assert ran.status == model["exit_status"] == status
    assert model["status"] == ("gate-failed" if status == 4 else "error")
    assert words in ran.err and ran.err.count("\n") == 1
    assert sorted(os.listdir()) == ["m.onnx", "report.json"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["optimize", "m.onnx", "--no-verfy"], 2, "--no-verify"),
        (["optimise", "m.onnx"], 2, "Did you mean 'optimize'?"),
        (["m.onnx", "out.onnx"], 2, "onnxfold optimize m.onnx -o"),
        (["optimize", "m.onnx", "out.onnx"], 2, "onnxfold optimize m.onnx -o out.onnx"),
        (["optimize", "m.onnx", "out.onnx", "3"], 2, "onnxfold optimize m.onnx -o out.onnx"),
        (["optimize", "m.onnx", "--report", "r.txt"], 2, ".json, .md, .xml"),
        (["optimize", "m.onnx", "-o", "m.json", "--report", "m.json"], 2, "is a model"),
        (["optimize", "m.onnx", "--report", "m.onnx/r.json"], 3, "not a folder"),
    ],
)
def test_a_mistyped_command_touches_nothing(arguments, status, words):
    before = files_under(".")
    ran = cli(*arguments)
    assert ran.status == status
    assert words in ran.err and ran.err.count("\n") == 1
    assert files_under(".") == before


def test_an_output_typed_second_that_exists_is_not_harmed():
    old = Path("m.onnx").read_bytes()
    Path("out.onnx").write_bytes(old)
    ran = cli("optimize", "m.onnx", "out.onnx", "--no-verify", "--jobs", "1")
    assert "-o out.onnx" in ran.err
    assert Path("m.onnx").read_bytes() == Path("out.onnx").read_bytes() == old


def test_check_writes_reports_and_no_model():
    ran = cli(
        "optimize", "m.onnx", "--check", "--no-verify", *(f"--report=r/r.{x}" for x in ("md", "xml", "html"))
    )
    assert ran.status == 0 and "No model was written" in ran.out
    assert list(files_under(".")) == ["m.onnx", "r/r.html", "r/r.md", "r/r.xml"]


@pytest.mark.parametrize(("output", "written"), [("new/", "new/m.onnx"), (".", "m.opt.onnx"), ("x", "x")])
def test_a_single_output_may_be_a_folder(output, written):
    assert cli("optimize", "m.onnx", "--no-verify", "-o", output).status == 0
    assert files_under(".").keys() == {"m.onnx", written}


@pytest.mark.parametrize("shape", ["1,3,8,8", "1x3x8x8", "[1, 3, 8, 8]", "(1,3,8,8)"])
@pytest.mark.parametrize("name", ["x", "serving:x:0"])
def test_shapes_as_people_type_them(name, shape):
    model = parse("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    save(model, "m.onnx")
    assert cli("optimize", "m.onnx", "--no-verify", "--input-shape", f"{name}:{shape}").status == 0
    dims = onnx.load("m.opt.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_value for dim in dims] == [1, 3, 8, 8]


def test_flags_win_over_the_config_both_ways():
    Path("onnxfold.toml").write_text('check = true\nverify = false\nmax-nodes = 0\noutput = "c.onnx"\n')
    assert cli("optimize", "m.onnx").status == 4
    assert cli("optimize", "m.onnx", "--max-nodes", "1").status == 0 and not Path("c.onnx").exists()
    assert cli("optimize", "m.onnx", "--max-nodes", "1", "--write").status == 0 and Path("c.onnx").exists()
    assert cli("optimize", "m.onnx", "--no-config", "--no-verify").status == 0 and Path("m.opt.onnx").exists()


def test_only_debug_shows_a_traceback():
    assert "Traceback" not in cli("optimize", "gone.onnx", "--no-verify").err
    assert "Traceback" in cli("optimize", "gone.onnx", "--no-verify", "--debug").err
    assert "Traceback" in cli("optimize", "m.onnx", "--opset", "x", "--debug").err


def test_a_rollback_is_shown_and_fails_a_strict_run():

    @onnxfold.rule("Relu", name="wrong")
    def drop_relu(node, build):
        return node.inputs[0]

    ran = cli("optimize", "m.onnx", "--enable", "wrong")
    assert ran.status == 0 and re.search(r"Rolled back\n  drop-relu \(wrong\) at ", ran.out)
    assert ran.err.startswith("warning: m.onnx: rolled back drop-relu") and "--save-repro" in ran.err
    ran = cli("optimize", "m.onnx", "--enable", "wrong", "--strict", "-o", "strict.onnx")
    assert ran.status == 1 and "drop-relu" in ran.err and not Path("strict.onnx").exists()


def test_quiet_and_debug_may_come_before_the_command():
    ran = cli("-q", "--debug", "optimize", "m.onnx", "--no-verify")
    assert (ran.status, ran.out, ran.err) == (0, "", "")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--strict", "optimize", "m.onnx"], 2),
        (["optimize", "m.onnx", "-o", "-"], 2),
        (["optimize", "m.onnx", "--no-verify", "-o", "m.onnx/out.onnx"], 3),
    ],
)
def test_an_error_is_all_that_is_printed(arguments, status):
    ran = cli(*arguments)
    assert (ran.status, ran.out, len(ran.err.splitlines())) == (status, "", 1)


def test_a_flood_of_warnings_is_cut_short_but_not_in_the_report():
    names = ",".join(f"missing{number}" for number in range(40))
    ran, (model,) = reported("optimize", "m.onnx", "--no-verify", "--keep-nodes", names)
    assert len(model["warnings"]) == 40
    assert ran.err.splitlines()[12:] == ["warning: m.onnx: and 28 more"]


def test_flags_overrule_a_quiet_config_that_debugs():
    Path("onnxfold.toml").write_text("quiet = true\ndebug = true\nallow-outside-weights = true\n")
    ran = cli("optimize", "gone.onnx", "--no-verify", "--no-debug", "--no-allow-outside-weights")
    assert ran.status == 3 and "Traceback" not in ran.err
    assert "Wrote" in cli("optimize", "m.onnx", "--no-verify", "--no-quiet").out
