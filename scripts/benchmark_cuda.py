"""Optimize models with --target cuda, and time each against its source on the GPU.

python -m scripts.benchmark_cuda FOLDER ..., where each holds model.onnx and feed_*.npz, as
`scripts.gpu_models` writes them. It exits 1 unless all verify on CUDA with nothing rolled back.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from json import loads
from pathlib import Path
from typing import Any

import numpy as np

from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.settings.options import CheckOptions
from onnxfold.verification.timing import Stopwatch, TimingOptions


def optimized(folder: Path, output: Path) -> dict[str, Any]:
    report = output.with_suffix(".json")
    command = ["optimize", folder / "model.onnx", "-q", "--target", "cuda", "-o", output, "--report", report]
    subprocess.run([sys.executable, "-m", "onnxfold", *map(str, command)], check=False)
    return dict(loads(report.read_text(encoding="utf-8"))["models"][0])


def is_sound(report: dict[str, Any]) -> bool:
    return bool(report["runtime"]) and report["runtime"]["status"] == "right" and not report["rolled_back"]


def speedups(stopwatch: Stopwatch, folder: Path, output: Path, seconds: float) -> list[tuple[float, float]]:
    """Return the source's milliseconds and the result's speed against it, for each feed."""
    paths, timing = [folder / "model.onnx", output], TimingOptions(seconds=seconds, loads=1)
    results = [
        stopwatch.time(paths, dict(np.load(feed)), timing) for feed in sorted(folder.glob("feed_*.npz"))
    ]
    return [(1e3 * each["models"][0]["run"]["median"], each["speedup"]["run"]["median"]) for each in results]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each model and feed")
    parser.add_argument("--jobs", type=int, default=4, help="models to optimize at a time")
    arguments = parser.parse_args()
    runtime = OnnxRuntime("cuda")
    card = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    print(f"{card.splitlines()[0]}, onnxruntime-gpu {runtime.version}\n")
    print("| Model | Verified | Opset | Nodes on the CPU | Source ms and speed, for each feed |")
    print("|---|---|--:|--:|---|")
    stopwatch, rows = Stopwatch(runtime, CheckOptions(), lambda _: None), []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        outputs = [Path(scratch, f"{index}.onnx") for index in range(len(arguments.folders))]
        reports = list(pool.map(optimized, arguments.folders, outputs))  # All end before any timing starts.
        for folder, output, report in zip(arguments.folders, outputs, reports, strict=True):
            if not is_sound(report):
                print(f"| {folder.name} | no: {report['message']}; rolled back: {report['rolled_back']} |")
                continue
            rows.append(speedups(stopwatch, folder, output, arguments.seconds))
            times = "; ".join(f"{source:.2f}, {speedup:.2f}x" for source, speedup in rows[-1])
            on_cpu = len(report["check"]["placement"]["on_cpu"])
            print(f"| {folder.name} | yes | {report['opset_after']} | {on_cpu} | {times} |", flush=True)
    means = (statistics.geometric_mean(ratio for _, ratio in column) for column in zip(*rows, strict=False))
    print(f"| Geometric mean of {len(rows)} | | | | {'; '.join(f'{mean:.2f}x' for mean in means)} |")
    return 0 if all(map(is_sound, reports)) else 1


if __name__ == "__main__":
    sys.exit(main())
