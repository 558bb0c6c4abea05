"""`--data`, from flags and from the config."""

from pathlib import Path

from tests.commands import cli

SAMPLE = '{"x": [[1, 2, 3, 4]]}'


def test_a_second_flag_does_not_hide_the_first():
    Path("a.json").write_text(SAMPLE)
    ran = cli("optimize", "m.onnx", "--data", "missing.npz", "--data", "a.json")
    assert ran.status == 2 and "missing.npz" in ran.err


def test_a_config_lists_data_from_its_own_folder():
    Path("conf").mkdir()
    Path("conf/a.json").write_text(SAMPLE), Path("conf/b.json").write_text("[[1, 2]]")
    Path("conf/c.toml").write_text('data = ["a.json", "b.json"]')
    ran = cli("optimize", "m.onnx", "--config", "conf/c.toml")
    assert ran.status == 2 and "b.json: the input 'x' has shape" in ran.err


def test_a_report_does_not_replace_the_data():
    Path("a.json").write_text(SAMPLE)
    Path("onnxfold.toml").write_text('data = "a.json"')
    for words in (["optimize", "m.onnx"], ["verify", "m.onnx", "m.onnx", "--data", "a.json"]):
        assert cli(*words, "--report", "a.json").status == 2
    assert Path("a.json").read_text() == SAMPLE
