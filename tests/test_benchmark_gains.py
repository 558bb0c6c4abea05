"""The benchmark's own arithmetic, and its edit of the page."""

import argparse
import math
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from scripts import benchmark_gains
from scripts.benchmark_gains_report import START, Gain, write_docs
from scripts.benchmark_report import END
from tests.support import parse

# It makes the model double its input, and notes the feeds that it was given.
TOOL = """
import pathlib, sys, numpy, onnx
source, output, data = sys.argv[1:]
model = onnx.load(source)
model.graph.node[0].op_type = "Add"
onnx.save(model, output)
seen = sorted(int(numpy.load(file)["x"][0]) for file in pathlib.Path(data).iterdir())
pathlib.Path(source).with_name("seen").write_text(str(seen))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="The benchmark needs POSIX.")
def test_a_result_is_judged_on_feeds_that_its_tool_never_saw(tmp_path, monkeypatch):
    def commands(*paths):
        programs = {"doubles": TOOL, "spoils": "import sys; open(sys.argv[2], 'w').write('x')", "quits": ""}
        return {tool: [sys.executable, "-c", program, *paths] for tool, program in programs.items()}

    monkeypatch.setattr(benchmark_gains, "commands", commands)
    monkeypatch.setattr(benchmark_gains, "RACE_SECONDS", 0)
    onnx.save(parse("(float[1] x) => (float[1] y) { y = Mul(x, x) }"), source := tmp_path / "model.onnx")
    feeds = [{"x": np.array([value], np.float32)} for value in (2, 4, 3, 8)]
    args = argparse.Namespace(cache=tmp_path, timeout=120, memory=64)
    gain, *others = (benchmark_gains.measure(tool, source, feeds, args) for tool in commands())

    assert (tmp_path / "seen").read_text() == "[2, 3]"
    assert (gain.error, gain.worst, gain.smaller) == (0.625, 0.75, 1)
    assert [other.failure for other in others] == ["does not run", "failed"]


@pytest.mark.parametrize("got", [[3.0], [3.0, math.nan]])
def test_another_shape_or_a_nan_is_an_infinite_error(got):
    assert benchmark_gains.relative_error(np.array([3.0, 3.0]), np.array(got)) == math.inf


def test_only_its_own_part_of_the_page_is_replaced(tmp_path):
    page, other = tmp_path / "page.md", f"<!-- another part -->\nkept\n{END}\n"
    page.write_text(f"{other}{START}\nstale\n{END}\n{other}")
    results = {
        "a": {
            "onnxfold": Gain(1, 1, "", 4, 2, 0.01, 0.02),
            "onnxsim": Gain(1, 1, "", 0.5, 1, math.inf, math.inf),
        },
        "b": {"onnxfold": Gain(9, 1, "", 1, 8, 0.03, 0.04), "onnxsim": Gain(1, 1, "failed")},
    }
    write_docs(results, "A machine.", page)

    text = page.read_text()
    assert text.startswith(other) and text.endswith(f"{END}\n{other}") and "stale" not in text
    assert "| onnxfold | 2 of 2 | 2.00x | 1.00x | 4.00x | 2.0% | 3.0% | 4.0% | 9 s |" in text
    assert "| onnxsim | 1 of 2 | 0.50x |" in text and "| onnxsim | 0.50x / 1.00x / inf | failed |" in text
    titles = ElementTree.parse(tmp_path / "page-gains.svg").findall(".//{*}title")
    assert [title.text[0] for title in titles if ":" in title.text] == ["a", "a", "b"]
