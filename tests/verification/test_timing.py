from onnxfold.report.formats.terminal import render
from onnxfold.report.timings import timing_blocks
from onnxfold.verification.timing import _take_turns, spread


def test_models_take_turns_and_alternate_who_is_first():
    order = []
    times = _take_turns([lambda: order.append("a"), lambda: order.append("b")], lambda done, _: done == 3)
    assert "".join(order) == "abbaab"
    assert list(map(len, times)) == [3, 3]


def test_spread():
    assert spread([5, 1, 100, 2, 3]) == {"median": 3, "low": 2, "high": 5, "min": 1, "count": 5}
    assert spread([7])["high"] == 7


def test_a_difference_within_the_spread_is_called_noise():
    times = spread([0.001, 0.002, 0.003])
    result = {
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
