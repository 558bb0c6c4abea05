"""Run the cases in a runtime, and write what it got right as a target file."""

from __future__ import annotations

import json
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from onnxfold.errors import UnverifiedError
from onnxfold.io import scratch_folder
from onnxfold.ir.operators import NEWEST_OPSET
from onnxfold.probing.cases import Case, X, all_cases, case
from onnxfold.probing.conditions import Trial, conditions, trial_of
from onnxfold.probing.models import Sample, among_floats, plain_sample
from onnxfold.runtimes import NotInstalledError, Usage
from onnxfold.runtimes.isolated import Isolated, Refusal
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.target.parsing import FORMAT_VERSION
from onnxfold.tuples import NamedTuple
from onnxfold.verification.elsewhere.distance import BY_NORM, WRONG, conformed
from onnxfold.verification.tolerance import Tolerance

_SECONDS_PER_CASE = 60
_USUAL_OPSET = 17
_FAILURES_TO_GIVE_UP = 3
_WIDTH = 110


class Findings(NamedTuple):
    summary: str
    text: str  # Of the target file.


def probe(name: str, progress: Callable[[str], None], cases: Iterable[Case] | None = None) -> Findings:
    """Raises UnverifiedError if the runtime is not installed."""
    with scratch_folder() as scratch, np.errstate(all="ignore"):
        try:
            runtime = Isolated(name, scratch, _SECONDS_PER_CASE)
        except NotInstalledError as error:
            raise UnverifiedError(f"{name} cannot be probed: {error}") from None
        with closing(runtime):
            prober = _Prober(runtime, scratch / "case.onnx")
            max_opset = prober.max_opset()
            trials: dict[str, list[Trial]] = defaultdict(list)
            for each in sorted(all_cases() if cases is None else cases, key=lambda each: each.op):
                progress(f"trying {each.op}")
                if _is_hopeless(trials.get(each.op, ())):
                    continue
                if trial := prober.trial(each):
                    trials[each.op].append(trial)
    return _findings(name, runtime.version, max_opset, trials)


def _is_hopeless(trials: Sequence[Trial]) -> bool:
    return len(trials) >= _FAILURES_TO_GIVE_UP and not any(trial.passed for trial in trials)


class _Prober:
    def __init__(self, runtime: Isolated, path: Path) -> None:
        self._runtime, self._path, self._reference = runtime, path, OnnxRuntime()

    def trial(self, case: Case) -> Trial | None:
        plain = plain_sample(case, self._reference)
        if plain is None:
            return None
        return trial_of(plain, self._is_right(plain) or self._is_right(among_floats(plain)))

    def max_opset(self) -> int:
        for opset in range(NEWEST_OPSET, _USUAL_OPSET - 1, -1):
            if self._is_right(plain_sample(case("Relu", X, opset=opset), self._reference)):
                return opset
        raise UnverifiedError(f"{self._runtime.name} {self._runtime.version} does not even compute a Relu.")

    def _is_right(self, sample: Sample | None) -> bool:
        if sample is None:
            return False
        self._path.write_bytes(sample.model.SerializeToString())
        results = self._runtime.run(self._path, Usage([sample.feed], list(sample.outputs)))
        gap = Tolerance(0.0, acceptance=BY_NORM).gap
        return not isinstance(results, Refusal) and all(
            gap(want, conformed(want, results[0][name])).peak <= WRONG
            for name, want in sample.outputs.items()
        )


def _findings(name: str, version: str, max_opset: int, trials: Mapping[str, Sequence[Trial]]) -> Findings:
    allowed = sorted(op for op, group in trials.items() if any(trial.passed for trial in group))
    tables, unexplained = [], []
    for op in allowed:
        lines, rest = conditions(trials[op])
        tables += ["", f"[operators.{op}]", *lines] if lines else []
        unexplained += [op] if rest else []
    outcomes = [trial.passed for group in trials.values() for trial in group]
    summary = (
        f"{name} {version} got {sum(outcomes)} of {len(outcomes)} one-node cases right, "
        f"and runs {len(allowed)} of {len(trials)} operators."
    )
    doubts = f" These fail in some form that no condition rules out: {', '.join(unexplained)}." * bool(
        unexplained
    )
    lines = [
        *_wrapped(f"Written by `onnxfold probe {name}`. {summary}{doubts}", "# "),
        f"version = {FORMAT_VERSION}",
        f'probed = "{name}"',
        f"description = {json.dumps(f'{name} {version} on a CPU, found by probing it.')}",
        *[f"max_opset = {max_opset}"] * (max_opset < NEWEST_OPSET),
        "allow = [",
        *_wrapped(" ".join(f'"{op}",' for op in allowed), "    "),
        "]",
        *tables,
    ]
    return Findings(summary, "\n".join(lines) + "\n")


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)
