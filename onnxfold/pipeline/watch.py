"""Show the driver's work, for `--trace` and `--save-after`."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from onnxfold.io import StagedOutput
from onnxfold.ir import Model
from onnxfold.pipeline.search import Replay
from onnxfold.report.schema import ModelReport
from onnxfold.report.text import counted, plain
from onnxfold.rewrite import Plan
from onnxfold.rewrite.log import Log
from onnxfold.settings.options import Options
from onnxfold.settings.output_names import OUTPUT_SUFFIX, default_output


class Watch:
    """Only candidates come through here: the replays of a bisection or a calibration stay silent."""

    def __init__(self, replay: Replay, options: Options, report: ModelReport, output: Path | None) -> None:
        self._replay, self._options, self._output = replay, options, output
        self._source = report["source"]

    def rewrite(self, plan: Plan) -> tuple[Model, Log]:
        # Graphs are saved first, as the rewrite under study may be one that ends the run.
        whole_log = cache(lambda: self._replay.rewrite(plan)[1])
        notes, warnings = [], []
        for point in self._options.save_after:
            if point.isdecimal():
                notes.append(self._save(plan, point, int(point)))
            elif own := [n for n, each in enumerate(whole_log().rewrites, 1) if each.pass_name == point]:
                notes.append(self._save(plan, point, own[-1]))
            else:
                warnings.append(f"--save-after: {point} rewrote nothing, so no graph is saved for it.")
        model, log = self._replay.rewrite(plan._replace(trace=self._print if self._options.trace else None))
        log.notes |= dict.fromkeys(notes)
        log.warnings |= dict.fromkeys(warnings)
        return model, log

    def _print(self, line: str) -> None:
        with suppress(OSError):  # A reader such as `head` has had enough.
            sys.stderr.write(
                plain(f"{self._source}: {line}") + "\n"
            )  # One write, as a batch's workers share it.

    def _save(self, plan: Plan, point: str, count: int) -> str:
        """The name ends like an output's, so that no batch takes the file for a source."""
        beside = self._output or Path(self._source.strip("<>"))
        named = beside if beside.name.endswith(OUTPUT_SUFFIX) else default_output(beside)
        label = re.sub(r"[^\w-]", "_", point)
        path = named.with_name(f"{named.name.removesuffix(OUTPUT_SUFFIX)}.after-{label}{OUTPUT_SUFFIX}")
        model, log = self._replay.rewrite(plan._replace(stop_after=count))
        with StagedOutput(model, path) as staged:
            staged.commit()
        return f"The graph after {counted(len(log.rewrites), 'rewrite')} is in {path}, unchecked."
