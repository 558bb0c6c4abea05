"""Run onnxfold and its peers side by side, and write the results into docs/benchmarks.md.

    pip install '.[bench]'      # in a fresh environment, without torch
    python -m scripts.benchmark

Needs Linux or macOS, and a machine that is doing nothing else.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata, util
from pathlib import Path

import onnx

from scripts.benchmark_models import GENERATED, REAL, fetch
from scripts.benchmark_report import CHECKED, ORT, UNCHECKED, Measurement, ModelResult, write_docs

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
CACHE = Path.home() / ".cache" / "onnxfold-benchmark"
RESULTS_VERSION = 1
# A run that takes longer than this is not repeated: noise no longer matters.
REPEAT_BELOW_SECONDS = 15

# The basic level is the one whose output is plain ONNX.
ORT_PROGRAM = """
import os, sys, onnxruntime
source, output = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
options.optimized_model_filepath = output
if os.path.exists(source + ".data"):
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "out.data")
onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
"""
# A child starts with its parent's peak memory, so a bare interpreter starts each tool.
LAUNCHER = """
import os, resource, signal, sys, time
seconds, memory, log, *command = sys.argv[1:]
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, (int(memory), int(memory)))
to_log = [(os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_CREAT, 0o600), (os.POSIX_SPAWN_DUP2, 1, 2)]
start = time.perf_counter()
child = os.posix_spawn(command[0], command, os.environ, file_actions=to_log, setpgroup=0)
for stop in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
    signal.signal(stop, lambda *_: os.killpg(child, signal.SIGKILL))
signal.alarm(int(seconds))
_, status, usage = os.wait4(child, 0)
print(status, time.perf_counter() - start, usage.ru_maxrss / 1024 ** (2 if sys.platform == "darwin" else 1))
"""


def commands(source: str, output: str) -> dict[str, list[str]]:
    onnxfold = [str(BIN / "onnxfold"), "optimize", source, "-o", output]
    return {
        UNCHECKED: [*onnxfold, "--no-verify"],
        CHECKED: onnxfold,
        "onnxsim": [str(BIN / "onnxsim"), source, output],
        "onnxslim": [str(BIN / "onnxslim"), source, output],
        ORT: [sys.executable, "-c", ORT_PROGRAM, source, output],
    }


def count_nodes(path: Path) -> int:
    """Count the nodes that compute: in subgraphs and called functions too, and without Constant."""
    model = onnx.load(path, load_external_data=False)
    functions = {(function.domain, function.name): function for function in model.functions}

    def count(nodes: Iterable[onnx.NodeProto]) -> int:
        total = 0
        for node in nodes:
            function = functions.get((node.domain, node.op_type))
            total += count(function.node) if function else node.op_type != "Constant"
            total += sum(count(attribute.g.node) for attribute in node.attribute if attribute.HasField("g"))
        return total

    return count(model.graph.node)


def launch(command: list[str], output: Path, args: argparse.Namespace) -> Measurement:
    """Run a tool in the folder of its output, where the file `log` gets what it prints."""
    limits = [str(args.timeout), str(int(args.memory * 2**30)), str(output.with_name("log"))]
    # onnxsim deletes weight files of its working folder, so that must not be the source's.
    launched = subprocess.check_output(
        [sys.executable, "-S", "-c", LAUNCHER, *limits, *command], cwd=output.parent
    )
    status, seconds, peak = map(float, launched.split())
    if status or not output.exists():
        return Measurement(seconds, peak, failure="timed out" if seconds >= args.timeout else "failed")
    return Measurement(seconds, peak)


def run_once(tool: str, source: Path, args: argparse.Namespace, earlier: Measurement | None) -> Measurement:
    with tempfile.TemporaryDirectory(dir=args.cache) as folder:
        output, log = Path(folder, "out.onnx"), Path(folder, "log")
        run = launch(commands(str(source), str(output))[tool], output, args)
        if run.failure:
            return run
        seconds, peak = run.seconds, run.peak_mib
        unverified = tool == CHECKED and "unverified" in log.read_text(errors="replace")
        if earlier is None:
            return Measurement(seconds, peak, count_nodes(output), unverified=unverified)
        return Measurement(
            min(seconds, earlier.seconds), min(peak, earlier.peak_mib), earlier.nodes, unverified
        )


def measure(name: str, source: Path, args: argparse.Namespace) -> ModelResult:
    """Take the tools in turn, round after round, so that a slow moment falls on all alike."""
    files = list(source.parent.glob(f"{source.name}*"))
    for file in files:  # Or the first tool would read from the disk, and the others from memory.
        with file.open("rb") as contents, open(os.devnull, "wb") as nowhere:
            shutil.copyfileobj(contents, nowhere)
    nbytes = sum(file.stat().st_size for file in files)
    result = ModelResult(name, name in GENERATED, nbytes, count_nodes(source), {})
    for _ in range(args.rounds):
        for tool in commands("", ""):
            earlier = result.tools.get(tool)
            if earlier is None or (not earlier.failure and earlier.seconds < REPEAT_BELOW_SECONDS):
                result.tools[tool] = run_once(tool, source, args, earlier)
    for tool, run in result.tools.items():
        outcome = run.failure or f"{run.nodes} nodes{', unverified' * run.unverified}"
        print(f"{name:18}{tool:22}{run.seconds:7.2f} s{run.peak_mib:8.0f} MiB  {outcome}", flush=True)
    return result


def prepare_environment() -> None:
    """Give every tool the same start: installed here, compiled to bytecode, and without torch."""
    if missing := [tool for tool in ("onnxfold", "onnxsim", "onnxslim") if not (BIN / tool).exists()]:
        sys.exit(f"{', '.join(missing)}: not installed beside {sys.executable}. Run: pip install '.[bench]'")
    if util.find_spec("torch"):
        sys.exit("torch is installed, and onnxsim would spend seconds importing it. Use a fresh environment.")
    for package in ("onnxfold", "onnxsim", "onnxslim", "onnx", "onnxruntime"):
        spec = util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            compileall.compile_dir(folder, quiet=2)


def describe_machine(packages: Iterable[str]) -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    return (
        f"{platform.system()} on {os.cpu_count()} cores ({cpu or platform.machine()}) with "
        f"{physical_gib():.0f} GiB; Python {platform.python_version()}, {versions}."
    )


def describe_setup(args: argparse.Namespace) -> str:
    machine = describe_machine(("onnxfold", "onnxsim", "onnxslim", "onnx", "onnxruntime", "numpy"))
    return (
        f"{machine} Best of {args.rounds} rounds. "
        f"A run was stopped after {args.timeout} s, and could allocate {args.memory:.0f} GiB."
    )


def physical_gib() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--timeout", type=int, default=120, help="seconds for one run (default: 120)")
    add("--memory", type=float, default=physical_gib() * 0.6, help="GiB for one process, on Linux")
    add("--cache", type=lambda text: Path(text).resolve(), default=CACHE, help="holds the models")
    add("--docs", type=Path, default=ROOT / "docs" / "benchmarks.md", help="the page to update")
    add("--update", action="store_true", help="keep the last results of the models that are not run")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", help=f"models to run (default: all): {', '.join(REAL | GENERATED)}")
    add("--also", type=Path, action="append", default=[], metavar="FOLDER", help="add FOLDER/*/model.onnx")
    add("--rounds", type=int, default=3)
    add_shared_arguments(parser)
    args = parser.parse_args()
    args.local = {p.parent.name: p.resolve() for f in args.also for p in sorted(f.glob("*/model.onnx"))}
    known = [*(dict.fromkeys(REAL) | args.local), *GENERATED]
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"unknown models: {', '.join(unknown)}")
    args.names = args.names or known
    return args


def main() -> None:
    args = parse_arguments()
    prepare_environment()
    args.cache.mkdir(parents=True, exist_ok=True)
    sources = {name: args.local.get(name) or fetch(name, args.cache) for name in args.names}
    os.sync()  # Writing back what was just downloaded would slow the first runs.
    stored = args.cache / "results.json"
    results: dict[str, ModelResult] = {}
    if (
        args.update
        and stored.exists()
        and (last := json.loads(stored.read_text()))["version"] == RESULTS_VERSION
    ):
        for fields in last["models"]:
            tools = {tool: Measurement(**run) for tool, run in fields["tools"].items()}
            results[fields["name"]] = ModelResult(**fields | {"tools": tools})
    for name, source in sources.items():
        results[name] = measure(name, source, args)
        models = [asdict(result) for result in results.values()]
        stored.write_text(json.dumps({"version": RESULTS_VERSION, "models": models}, indent=1))
    write_docs(list(results.values()), describe_setup(args), args.docs)
    print(f"Wrote {args.docs} and its chart. Every figure is in {stored}.")


if __name__ == "__main__":
    main()
