"""What the HTML page shows of speed, precision and packages, and the order of outputs."""

import re

from onnxfold.report import content
from onnxfold.report.formats import page, plots
from onnxfold.report.lossy import accuracy_table
from onnxfold.report.run import Run
from onnxfold.report.schema import new_report
from onnxfold.runtimes import NodeTime
from onnxfold.verification.profile import summarize

MARKUP = '"><img src=x>'


def speed(before, after):
    def profile(times):
        return times and summarize([[NodeTime(op, op, time, [1], "") for op, time in times.items()]])

    return {
        "speedup": 2.0, "noise": 0.01, "seconds_before": 0.004, "seconds_after": 0.002, "threads": 1,
        "runtime": "onnxruntime", "clock": "wall", "inputs": [{"x": [1]}],
        "profile_before": profile(before), "profile_after": profile(after),
    }  # fmt: skip


def layer(name, form, error, nbytes=400):
    return {
        "weight": name, "node": name, "operator": "MatMul", "shape": [10, 10], "form": form, "error": error,
        "bytes_before": nbytes, "bytes_after": 100, "seconds_saved": 0.0, "reason": "",
    }  # fmt: skip


def rendered(**fields):
    report = new_report("m.onnx", exit_status=0) | {"nodes_before": 2, "nodes_after": 1} | fields
    return page.render(Run([report]))


def test_times_before_and_after_share_a_scale():
    text = rendered(speed=speed({"Conv": 0.003, MARKUP: 0.001}, {"Gemm": 0.002}))
    widths = [float(width) for width in re.findall(r'style="width:([\d.]+)%', text)]
    assert widths[:8] == [75, 0, 0, 50, 25, 0, 100, 50]
    assert "Runs 2.00x as fast" in text and "<img" not in text


def test_a_runtime_without_a_profiler_still_shows_its_speed():
    text = rendered(speed=speed(None, None))
    assert "Runs 2.00x as fast" in text and "Where the time goes" not in text


def test_each_layer_has_its_form_and_error():
    layers = [
        layer("a", "float", 0.0),
        layer(MARKUP, "int8-product", 0.02),
        layer("c", "int8-storage", 0.005),
    ]
    text = rendered(quantization={"speedup": None, "layers": [*layers, layer("d", "int8-static", None)]})
    assert re.findall(r'class="form-([\w-]+)" title="[^"]*"><i style="height:([\d.]+)%', text) == [
        ("float", "0.0"), ("int8-product", "100.0"), ("int8-storage", "25.0"), ("int8-static", "0.0"),
    ]  # fmt: skip
    assert "not measured for 1 layer." in text and "Weights by form" in text and "<img" not in text


def test_of_too_many_layers_the_largest_are_plotted(monkeypatch):
    monkeypatch.setattr(plots, "MAX_LAYERS", 2)
    layers = [layer(name, "float", 0.0, size) for name, size in (("a", 500), ("b", 400), ("c", 900))]
    text = plots.layer_plot({"speedup": 1.5, "layers": layers})
    assert re.findall(r'title="(\w)', text) == ["a", "c"] and "largest 2 of 3" in text


def test_a_batch_page_lists_package_files(batch_reports):
    package = {
        "source": "in", "output": "out", "copied": ["tokenizer.json"], "left_out": {"a.bin": "weights"},
        "warnings": ["a warning"], "errors": [MARKUP],
    }  # fmt: skip
    text = page.render(Run(batch_reports, is_batch=True, packages=[package]))
    assert all(
        part in text for part in ("Copied: tokenizer.json", "(weights): a.bin", "a warning", "&lt;img")
    )


def test_main_outputs_come_before_caches_and_a_failing_cache_is_never_hidden():
    errors = {f"present.{n}.key": 0.5 for n in range(9)} | {
        "present.9.key": 2,
        "logits": 0,
        "representation": 0,
    }
    figures = {"tolerance": 1, "budget": 1, "worst": 0, "cosine": None, "top1": None}
    outputs = [{"name": name, "error": error, **figures} for name, error in errors.items()]
    report = new_report("m.onnx") | {
        "check": {"outputs": outputs},
        "accuracy": {"outputs": outputs, "samples": 1, "generated": False},
    }

    def names(limit):
        tables = content.output_table(report, limit), accuracy_table(report, limit)
        first, second = ([row[0] for row in table.rows] for table in tables)
        assert first == second
        return first

    assert names(20)[:3] == ["logits", "representation", "present.0.key"]
    assert names(3) == ["logits", "representation", "present.9.key", "(9 others)"]
    assert names(2) == ["logits", "present.9.key", "(10 others)"]
