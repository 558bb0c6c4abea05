"""Measure the speed, size and error of each tool's result, and write them into docs/benchmarks.md.

    pip install '.[bench]'      # in a fresh environment, without torch
    python -m scripts.benchmark_gains

Needs Linux or macOS, and a machine that is doing nothing else.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from scripts.benchmark import BIN, add_shared_arguments, describe_machine, launch, prepare_environment
from scripts.benchmark_feeds import FEEDS, Feed
from scripts.benchmark_gains_report import Gain, Results, write_docs
from scripts.benchmark_models import fetch

RESULTS_VERSION = 1
RACES = 5
RACE_SECONDS = 0.15

_READ_FEEDS = """
import pathlib, sys, numpy
source, output, data = sys.argv[1:]
feeds = [dict(numpy.load(file)) for file in sorted(pathlib.Path(data).iterdir())]
"""
ORT_DYNAMIC = """
import sys
from onnxruntime.quantization import quantize_dynamic
quantize_dynamic(*sys.argv[1:])
"""
ORT_STATIC = f"""{_READ_FEEDS}
from onnxruntime.quantization import CalibrationDataReader, quantize_static
class Reader(CalibrationDataReader):
    def get_next(self):
        return feeds.pop() if feeds else None
quantize_static(source, output, Reader())
"""
# The steps of --static-quantize, which takes no data from files.
ONNXSIM_STATIC = f"""{_READ_FEEDS}
import onnx, onnxsim
onnx.save(onnxsim.quantize_static(onnxsim.simplify(source)[0], calibration_data=feeds), output)
"""


def commands(source: str, output: str, data: str) -> dict[str, list[str]]:
    onnxfold = [str(BIN / "onnxfold"), "optimize", source, "-o", output, "--data", data]
    return {
        "onnxfold": onnxfold,
        "onnxfold --tune": [*onnxfold, "--tune"],
        "onnxfold --shrink": [*onnxfold, "--shrink"],
        "onnxfold --quantize, 2%": [*onnxfold, "--quantize", "--max-error", "2%"],
        "onnxfold --quantize, 5%": [*onnxfold, "--quantize", "--max-error", "5%"],
        "onnxruntime, dynamic": [sys.executable, "-c", ORT_DYNAMIC, source, output],
        "onnxruntime, static": [sys.executable, "-c", ORT_STATIC, source, output, data],
        "onnxsim, dynamic": [str(BIN / "onnxsim"), source, output, "--dynamic-quantize"],
        "onnxsim, static": [sys.executable, "-c", ONNXSIM_STATIC, source, output, data],
    }


def open_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def first_outputs(path: Path, feeds: Sequence[Feed]) -> list[Any]:
    session = open_session(path)
    return [session.run(None, feed)[0] for feed in feeds]


def relative_error(want: Any, got: Any) -> float:
    """It is worked out here, so that onnxfold does not mark its own work."""
    if want.shape != got.shape or not np.isfinite(got).all():
        return math.inf
    gap, size = (float(np.linalg.norm(side)) for side in (want.astype(np.float64) - got, want))
    return gap / size if size else math.inf if gap else 0.0


def speedup(source: Path, result: Path, feed: Feed) -> float:
    """The two take turns, and their best runs count. Races load anew, as the layout of memory matters."""
    ratios = []
    for _ in range(RACES):
        sessions, best, turns = [open_session(source), open_session(result)], [math.inf, math.inf], 0
        end = time.perf_counter() + RACE_SECONDS
        while turns < 4 or time.perf_counter() < end:
            turns += 1
            for side, session in enumerate(sessions):
                start = time.perf_counter()
                session.run(None, feed)
                best[side] = min(best[side], time.perf_counter() - start)
        ratios.append(best[0] / best[1])
    return median(ratios)


def bytes_of(model: Path) -> int:
    return sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*"))


def measure(tool: str, source: Path, feeds: Sequence[Feed], args: argparse.Namespace) -> Gain:
    """The tool gets the even feeds, and the odd ones judge its result."""
    with tempfile.TemporaryDirectory(dir=args.cache) as scratch:
        folder, held_out = Path(scratch), feeds[1::2]
        output, data = folder / "out.onnx", folder / "data"
        data.mkdir()
        for number, feed in enumerate(feeds[::2]):
            np.savez(data / f"{number:02}.npz", **feed)
        run = launch(commands(str(source), str(output), str(data))[tool], output, args)
        if run.failure:
            return Gain(run.seconds, run.peak_mib, run.failure)
        wanted = first_outputs(source, held_out)
        try:
            errors = list(map(relative_error, wanted, first_outputs(output, held_out)))
        except Exception:  # onnxruntime's errors share no other base.
            return Gain(run.seconds, run.peak_mib, "does not run")
        faster, smaller = speedup(source, output, held_out[0]), bytes_of(source) / bytes_of(output)
        return Gain(run.seconds, run.peak_mib, "", faster, smaller, fmean(errors), max(errors))


def stored_results(file: Path) -> Results:
    last = json.loads(file.read_text()) if file.exists() else {}
    models = last["models"] if last.get("version") == RESULTS_VERSION else {}
    return {name: {tool: Gain(**gain) for tool, gain in tools.items()} for name, tools in models.items()}


def describe_setup() -> str:
    cpu_info = Path("/proc/cpuinfo")
    vnni = (
        f" The CPU {'has' if 'vnni' in cpu_info.read_text() else 'lacks'} VNNI." if cpu_info.exists() else ""
    )
    return f"{describe_machine(('onnxfold', 'onnxsim', 'onnx', 'onnxruntime'))}{vnni}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"models to run (default: all): {', '.join(FEEDS)}")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no model after this long")
    add_shared_arguments(parser)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in FEEDS]:
        parser.error(f"unknown models: {', '.join(unknown)}")
    return args


def main() -> None:
    args = parse_arguments()
    prepare_environment()
    args.cache.mkdir(parents=True, exist_ok=True)
    jobs = {name: (fetch(name, args.cache), list(FEEDS[name](args.cache))) for name in args.names or FEEDS}
    stored, end = args.cache / "gains.json", time.monotonic() + 60 * args.minutes
    results = stored_results(stored) if args.update else {}
    for name, (source, feeds) in jobs.items():
        results[name] = {}
        for tool in commands("", "", ""):
            gain = results[name][tool] = measure(tool, source, feeds, args)
            print(f"{name:12}{tool:26}{gain.seconds:6.1f} s{gain.peak_mib:7.0f} MiB  {gain}", flush=True)
        models = {model: {tool: asdict(g) for tool, g in tools.items()} for model, tools in results.items()}
        stored.write_text(json.dumps({"version": RESULTS_VERSION, "models": models}, indent=1))
        write_docs(results, describe_setup(), args.docs)  # A run that is stopped keeps its finished models.
        if time.monotonic() > end:
            break
    print(f"Wrote {args.docs} and its plot, for {', '.join(results)}. Every figure is in {stored}.")


if __name__ == "__main__":
    main()
