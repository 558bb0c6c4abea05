"""Optimize seeded random graphs, compare each with its source, and count how often each rule fired.

Run it from the checkout: python -m scripts.fuzz_graphs --count 50000
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from typing import Any

import onnx

import onnxfold
from onnxfold.pipeline.selection import all_passes
from scripts.random_graphs.trial import Outcome, random_model, try_seed

BATCH = 1000


def show(seed: int, options: dict[str, Any]) -> None:
    model, _ = random_model(seed)
    print(onnx.printer.to_text(model), try_seed(seed, **options), sep="\n")
    print(onnx.printer.to_text(onnxfold.optimize(model, verify=False, **options).model))


def try_seeds(seeds: range, jobs: int, options: dict[str, Any]) -> Iterator[tuple[int, Outcome]]:
    """Yield each seed's outcome, and survive the graphs that crash onnxruntime."""
    while seeds:
        with ProcessPoolExecutor(jobs) as pool, suppress(BrokenProcessPool):
            for outcome in pool.map(partial(try_seed, **options), seeds[:BATCH]):
                yield seeds[0], outcome
                seeds = seeds[1:]
            continue
        # The crash may have come from a seed beside this one, so try it alone.
        alone = in_own_process(seeds[0], **options)
        if alone is None and in_own_process(seeds[0], source_only=True) is not None:
            alone = Outcome(ran=True, fault="the process crashed, which it does not on the source")
        yield seeds[0], alone or Outcome()
        seeds = seeds[1:]


def in_own_process(seed: int, **options: Any) -> Outcome | None:
    with ProcessPoolExecutor(1) as pool, suppress(BrokenProcessPool):
        return pool.submit(try_seed, seed, **options).result()
    return None


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--count", type=int, default=50_000)
    cli.add_argument("--start", type=int, default=0, help="the first seed")
    cli.add_argument("--jobs", type=int, default=1)
    cli.add_argument("--enable", help="also run these passes")
    cli.add_argument("--opset", type=int)
    cli.add_argument("--show", type=int, metavar="SEED", help="print one graph before and after")
    args = cli.parse_args()
    options = {name: value for name in ("enable", "opset") if (value := getattr(args, name))}
    if args.show is not None:
        show(args.show, options)
        return 0
    seeds = range(args.start, args.start + args.count)
    fired: Counter[str] = Counter()
    ran = faults = 0
    for seed, outcome in try_seeds(seeds, args.jobs, options):
        ran += outcome.ran
        fired.update(outcome.rules)
        if outcome.fault:
            faults += 1
            print(f"seed {seed}: {outcome.fault}\n    rules: {' '.join(outcome.rules)}", flush=True)
    for definition in all_passes():
        if definition.rules and (definition.default or definition.name in (args.enable or "")):
            print(
                definition.name + ":",
                ", ".join(f"{rule.name} {fired[rule.name]}" for rule in definition.rules),
            )
    print(f"{args.count} graphs, {ran} ran in onnxruntime, {faults} faults")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
