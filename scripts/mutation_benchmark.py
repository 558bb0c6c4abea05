"""Damage models one change at a time, and count how often the check notices.

    python -m scripts.mutation_benchmark FOLDER --results mutants.jsonl --peers peers/bin/python

FOLDER holds NAME/model.onnx, with the model's own inputs beside it as NAME/feed_*.npz. Those only
decide which mutants matter: the check never sees them. A second run goes on where the first stopped.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxfold.runtimes import RunError, Values
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification import Check
from onnxfold.verification.probes.model import ModelUnderTest, read_proto
from onnxfold.verification.probes.protos import copy_of
from onnxfold.verification.probes.randomness import seed_like
from scripts.mutants import MUTATIONS, Mutator, NoSiteError

Row = dict[str, Any]
MATTERS = 0.01  # The relative L2 distance of an output.
PEERS = ("onnxsim", "onnxslim")
TRIES = 6  # For a mutant that still runs: one that does not is too easy to catch.


class Peers:
    """The peers' checks, in a process of their own environment."""

    def __init__(self, python: str | None) -> None:
        self._python, self.is_on = python, python is not None
        self._process: subprocess.Popen[str] | None = None

    def ask(self, source: Path, other: Path, feed: Values, tools: Sequence[str]) -> dict[str, str]:
        """They get the shapes of the model's own inputs, without which onnxsim would mostly stop."""
        if self._python is None or not tools:
            return {}
        command = [self._python, str(Path(__file__).with_name("peer_checks.py"))]
        pipes: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
        }
        self._process = self._process or subprocess.Popen(command, text=True, **pipes)
        assert self._process.stdin and self._process.stdout
        shapes = {name: value.shape for name, value in feed.items()}
        request = {"source": str(source), "other": str(other), "shapes": shapes, "tools": list(tools)}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return dict(json.loads(answer))
        self.close()
        return dict.fromkeys(tools, "stopped")

    def close(self) -> None:
        if self._process:
            self._process.communicate()
            self._process = None


def open_model(path: Path) -> ModelUnderTest:
    model = ModelUnderTest(*read_proto(path, allow_outside_weights=False), OnnxRuntime())
    seed_like(model.random_nodes, model.random_nodes, 0)
    return model


def outputs_on(path: Path, feeds: Sequence[Values]) -> list[Values | None]:
    """Return the outputs for each feed, or None where the model fails."""
    results: list[Values | None] = [None] * len(feeds)
    try:
        session = open_model(path).session()
        for index, feed in enumerate(feeds):
            results[index] = session.run(feed, list(session.outputs), seconds=120)
    except RunError:
        pass
    return results


class Runner:
    """Runs models in another process, since damage can crash onnxruntime."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))

    def outputs_on(self, path: Path, feeds: Sequence[Values]) -> list[Values | None]:
        try:
            return self._pool.submit(outputs_on, path, feeds).result()
        except BrokenProcessPool:
            self._pool = ProcessPoolExecutor(1, get_context("spawn"))
            return [None] * len(feeds)

    def close(self) -> None:
        self._pool.shutdown()


def distance(want: Any, got: Any) -> float:
    if isinstance(want, list):  # A classifier's maps.
        want, got = (np.array([list(row.values()) for row in rows]) for rows in (want, got))
    if want.shape != got.shape:
        return math.inf
    if want.dtype.kind not in "fiub":
        return float(np.mean(want != got))
    size = max(float(np.linalg.norm(want.astype(float))), 1e-3)
    return float(
        np.nan_to_num(np.linalg.norm(want.astype(float) - got) / size, nan=math.inf, posinf=math.inf)
    )


def movement(expected: Sequence[Values | None], actual: Sequence[Values | None]) -> float:
    pairs = [(want, got) for want, got in zip(expected, actual, strict=True) if want]
    return max(distance(want[name], got[name]) if got else math.inf for want, got in pairs for name in want)


def mutant_rows(home: Path, wanted: Sequence[tuple[str, int]], peers: Peers) -> Iterator[Row]:
    feeds = [dict(np.load(file)) for file in sorted(home.glob("feed_*.npz"))]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        source, path = folder / "source.onnx", folder / "mutant.onnx"
        # Mutants share this weight file, and hold only the tensor that they change.
        external: dict[str, Any] = {"save_as_external_data": True, "size_threshold": 1 << 16}
        onnx.save(onnx.load(home / "model.onnx"), source, location="weights", **external)
        proto = onnx.load(source, load_external_data=False)
        model = open_model(source)
        runner = stack.enter_context(closing(Runner()))
        expected = runner.outputs_on(source, feeds)
        measured = [node.output[0] for node in proto.graph.node if node.op_type == "Shape"]
        shapes = {name: tuple(v) for name, v in model.fetch(feeds[0], measured).items()} if measured else {}
        shapes |= {name: value.shape for name, value in feeds[0].items()}
        # A tool that cannot pass the model against itself catches nothing.
        able = [
            tool for tool, answer in peers.ask(source, source, feeds[0], PEERS).items() if answer == "same"
        ]
        check = stack.enter_context(Check(source, foreign=True))
        for kind, number in wanted:
            row: Row = {"model": home.name, "kind": kind, "number": number, "moved": 0.0}
            random = np.random.default_rng([zlib.crc32(f"{home.name} {kind}".encode()), number])
            for _ in range(TRIES):
                mutant = copy_of(proto)
                try:
                    change = MUTATIONS[kind](Mutator(mutant, folder, shapes, random))
                except NoSiteError:
                    continue
                path.unlink(missing_ok=True)
                onnx.save(mutant, path)
                if (actual := runner.outputs_on(path, feeds))[0]:
                    row |= {"change": change, "moved": min(movement(expected, actual), 1e30)}
                    break
            if row["moved"] > MATTERS:
                verdict = check.compare(path)
                answers = peers.ask(source, path, feeds[0], able)
                row |= {"onnxfold": verdict.status == "mismatch", "reason": verdict.reason}
                row |= {tool: answers.get(tool, "same") != "same" for tool in PEERS if peers.is_on}
            yield row


def _cells(rows: Sequence[Row]) -> list[str]:
    shared = [row for row in rows if PEERS[0] in row]
    caught = [str(sum(row[tool] for row in shared)) for tool in ("onnxfold", *PEERS)]
    return [f"{sum(row['onnxfold'] for row in rows)} of {len(rows)}", str(len(shared)), *caught]


def summarize(rows: Sequence[Row]) -> None:
    """Print the table of docs/verification.md. Its last four columns cover what the peers have seen."""
    counted = [row for row in rows if row["moved"] > MATTERS]
    print(f"{sum('change' in row for row in rows)} mutants ran; {len(counted)} moved an output by over 1%.\n")
    models = len({row["model"] for row in rows})
    print(f"| Damage | onnxfold, {models} models | Given to all | onnxfold | {' | '.join(PEERS)} |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind in MUTATIONS:
        cells = _cells([row for row in counted if row["kind"] == kind])
        print(f"| {kind.capitalize()} | {' | '.join(cells)} |")
    print(f"| **All** | {' | '.join(f'**{cell}**' for cell in _cells(counted))} |")
    for row in counted:
        if not row["onnxfold"]:
            print(f"Missed in {row['model']}, moved by {row['moved']:.3g}: {row['change']} ({row['reason']})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help="names in the folder; by default all")
    parser.add_argument("--count", type=int, default=5, help="mutants of each kind for each model")
    parser.add_argument("--results", type=Path, default=Path("mutants.jsonl"), help="one line a mutant")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has onnxsim and onnxslim")
    args = parser.parse_intermixed_args()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    rows = {(row["model"], row["kind"], row["number"]): row for row in map(json.loads, lines)}
    peers = Peers(args.peers)
    # A mutant that the peers have not seen is done again once they are given.
    done = {key for key, row in rows.items() if not peers.is_on or PEERS[0] in row or row["moved"] <= MATTERS}
    for name in args.models or sorted(file.parent.name for file in args.folder.glob("*/model.onnx")):
        wanted = [(kind, n) for n in range(args.count) for kind in MUTATIONS if (name, kind, n) not in done]
        for row in mutant_rows(args.folder / name, wanted, peers) if wanted else ():
            rows[name, row["kind"], row["number"]] = row
            with args.results.open("a") as results:
                print(json.dumps(row), file=results)
        peers.close()
    summarize(list(rows.values()))


if __name__ == "__main__":
    main()
