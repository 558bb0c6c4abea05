"""Optimize seeded random graphs, compare each with its source, and count how often each rule fired.

Run it from the checkout: python -m scripts.fuzz_graphs --count 50000
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_bool
from itertools import cycle
from multiprocessing import Pipe, Process, RawValue
from multiprocessing.connection import Connection
from typing import Any

import onnx

import onnxfold
from onnxfold.pipeline.selection import all_passes
from onnxfold.rewrite.registry import name_of
from scripts.random_graphs.trial import Outcome, random_model, try_seed, with_tuning
from scripts.random_graphs.tuning import PASS_OPTIONS

BATCH = 1000  # Seeds for one process.


def show(seed: int, options: dict[str, Any]) -> None:
    model, _ = random_model(seed, "for_tuning" in options)
    print(onnx.printer.to_text(model), try_seed(seed, **options), sep="\n")
    print(onnx.printer.to_text(onnxfold.optimize(model, verify=False, **with_tuning(seed, **options)).model))


def try_seeds(seeds: range, jobs: int, options: dict[str, Any]) -> Iterator[tuple[int, Outcome]]:
    """Yield each seed's outcome, and survive the graphs that crash onnxruntime."""
    workers = [_in_worker(seeds[job::jobs], options) for job in range(jobs)]
    for seed, worker in zip(seeds, cycle(workers)):
        yield seed, next(worker)


def _in_worker(seeds: range, options: dict[str, Any]) -> Iterator[Outcome]:
    """A crash need not repeat, so it is judged by what the process was doing."""
    while seeds:
        batch, is_on_source = seeds[:BATCH], RawValue(c_bool, False)
        reader, writer = Pipe(duplex=False)
        worker = Process(target=_work, args=(batch, options, writer, is_on_source), daemon=True)
        worker.start()
        writer.close()
        with reader, suppress(EOFError):
            for _ in batch:
                yield reader.recv()
                seeds = seeds[1:]
        worker.join()
        if seeds and seeds[0] in batch:
            fault = f"the process crashed with status {worker.exitcode}, and not on the source"
            yield Outcome(source_crashed=True) if is_on_source.value else Outcome(ran=True, fault=fault)
            seeds = seeds[1:]


def _work(seeds: range, options: dict[str, Any], writer: Connection, is_on_source: c_bool) -> None:
    @contextmanager
    def on_source() -> Iterator[None]:
        is_on_source.value = True
        try:
            yield
        finally:
            is_on_source.value = False

    for seed in seeds:
        writer.send(try_seed(seed, on_source, **options))


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--count", type=int, default=50_000)
    cli.add_argument("--start", type=int, default=0, help="the first seed")
    cli.add_argument("--jobs", type=int, default=1)
    passes = cli.add_mutually_exclusive_group()
    passes.add_argument("--enable", help="also run these passes")
    passes.add_argument(
        "--tuning",
        dest="for_tuning",
        action="store_true",
        help="the motifs and passes of --tune and --shrink",
    )
    cli.add_argument("--opset", type=int)
    cli.add_argument("--show", type=int, metavar="SEED", help="print one graph before and after")
    args = cli.parse_args()
    options = {name: value for name in ("enable", "opset", "for_tuning") if (value := getattr(args, name))}
    if args.show is not None:
        show(args.show, options)
        return 0
    seeds = range(args.start, args.start + args.count)
    fired: Counter[str] = Counter()
    ran = faults = crashes = 0
    for seed, outcome in try_seeds(seeds, args.jobs, options):
        ran += outcome.ran
        fired.update(outcome.rules)
        if outcome.source_crashed:
            crashes += 1
            print(f"seed {seed}: the source crashes onnxruntime", flush=True)
        if outcome.fault:
            faults += 1
            print(f"seed {seed}: {outcome.fault}\n    rules: {' '.join(outcome.rules)}", flush=True)
    enabled = [*PASS_OPTIONS, "narrow-weights", "share-weights"] if args.for_tuning else args.enable or ""
    for definition in all_passes():
        rules = [*(rule.name for rule in definition.rules), *map(name_of, definition.steps)]
        if rules and (definition.default or definition.name in enabled):
            print(definition.name + ":", ", ".join(f"{rule} {fired[rule]}" for rule in rules))
    print(f"{args.count} graphs, {ran} ran in onnxruntime, {crashes} sources crashed it, {faults} faults")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
