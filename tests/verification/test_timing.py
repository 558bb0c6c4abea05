from types import SimpleNamespace

import pytest

from onnxfold.errors import OptionError
from onnxfold.report.formats.terminal import render
from onnxfold.report.timings import timing_blocks
from onnxfold.runtimes import Capabilities
from onnxfold.verification import CheckOptions
from onnxfold.verification.timing import Stopwatch, TimingOptions, _take_turns, spread
from tests.support import parse
from tests.verification.helpers import saved


def test_models_take_turns_and_alternate_who_is_first():
    order = []
    times = _take_turns([lambda: order.append("a"), lambda: order.append("b")], lambda done, _: done == 3)
    assert "".join(order) == "abbaab"
    assert list(map(len, times)) == [3, 3]


def test_a_runtime_that_only_runs_files_can_be_timed(tmp_path):
    path, feeds = saved(parse("(float x) => (float y) { y = Neg(x) }"), tmp_path), []
    session = SimpleNamespace(inputs=["x"], run=lambda feed, names: feeds.append(feed))
    runtime = SimpleNamespace(
        name="abacus", version="1", provider="beads", capabilities=Capabilities(), load=lambda *_: session
    )
    stopwatch = Stopwatch(runtime, CheckOptions(), lambda _: None)
    result = stopwatch.time([path], {"x": 1, "label": 2}, TimingOptions(runs=3))
    assert (result["abacus"], result["models"][0]["run"]["count"], feeds[-1]) == ("1", 3, {"x": 1})
    with pytest.raises(OptionError, match="abacus has no optimization level 'none'"):
        stopwatch.time([path], {"x": 1}, TimingOptions(level="none"))


def test_spread():
    assert spread([5, 1, 100, 2, 3]) == {"median": 3, "low": 2, "high": 5, "min": 1, "count": 5}
    assert spread([7])["high"] == 7


def test_a_difference_within_the_spread_is_called_noise():
    times = spread([0.001, 0.002, 0.003])
    result = {
        "runtime": "onnxruntime",
        "onnxruntime": "1",
        "provider": "CPU",
        "level": "all",
        "threads": None,
        "inputs": {"x": [1]},
        "models": [{"source": name, "load": times, "run": times} for name in "ab"],
        "speedup": {"load": spread([0.7, 1.1, 1.3]), "run": spread([1.9, 2, 2.1])},
    }
    shown = render(timing_blocks(result))
    assert "2 ms  1.5 ms to 2.5 ms" in shown
    assert "loads 1.10x as fast (0.90x to 1.20x), which is within the noise." in shown
    assert "runs 2.00x as fast (1.95x to 2.05x)." in shown
