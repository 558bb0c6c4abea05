"""Run a batch: find its models, skip those that are done, and hand out the others."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from onnxfold.batch import cache
from onnxfold.batch.discovery import Placed, discover
from onnxfold.batch.packages import complete_packages
from onnxfold.batch.task import Task
from onnxfold.pipeline import Options
from onnxfold.report.schema import ModelReport, PackageReport, new_report
from onnxfold.settings.options import RunOptions

DEFAULT_TIMEOUT = 1800.0

Progress = Callable[[int, int, str], None]  # Models done, models in all, and the latest news.


def run_batch(
    sources: Sequence[str], run: RunOptions, options_for: Callable[[Path], Options], progress: Progress
) -> tuple[list[ModelReport], list[PackageReport]]:
    """Return a report for each model, in the order of the sources. A model's failure is only reported."""
    found = discover(sources, run.output)
    keys = cache.Keys()
    tasks = [_task(model, options_for(model.source), run, keys) for model in found.models]
    reports: dict[Path, ModelReport] = {}
    if run.cache:
        with ThreadPoolExecutor(4) as threads:  # Hashing lets other threads run.
            hits = zip(tasks, threads.map(cache.look_up, tasks), strict=True)
            reports = {task.source: report for task, report in hits if report is not None}
    if pending := [task for task in tasks if task.source not in reports]:

        def say(news: str) -> None:
            progress(len(reports), len(tasks), news)

        _refuse_bad_plans(pending)
        say(f"{len(pending):,} to do")
        with closing(_execute(pending, run, say)) as finished:
            for task, report in finished:
                reports[task.source] = report
                say(f"{task.source}: {report['status']}")
    problems = [new_report(source, message) for source, message in found.problems.items()]
    packages = complete_packages(found.models, reports, mirrored=run.output is not None)
    problems += [new_report(each["source"], each["errors"][0]) for each in packages if each["errors"]]
    return [*(reports[task.source] for task in tasks), *problems], packages


def run_elsewhere(source: Path, output: Path, options: Options, run: RunOptions) -> ModelReport:
    """Run a single model under a time limit or on a cluster. It is never cached."""
    task = Task(source, output, options, os.getcwd(), run.timeout or math.inf)
    ((_, report),) = _execute([task], run, lambda news: None)
    return report


def _refuse_bad_plans(tasks: Sequence[Task]) -> None:
    """A misspelt pass ends the batch before it starts. Looking loads onnx, so it needs a reason."""
    for options in {task.key: task.options for task in tasks}.values():
        names = (options.enable, options.disable, options.only, options.pipeline, options.passes)
        if any(names) or options.deny or options.save_after or options.target or options.opset is not None:
            from onnxfold.pipeline.selection import make_plan

            make_plan(options)


def _task(model: Placed, options: Options, run: RunOptions, keys: cache.Keys) -> Task:
    entry = None if options.check else cache.entry_path(model.home, model.output)
    timeout = run.timeout or DEFAULT_TIMEOUT
    return Task(model.source, model.output, options, os.getcwd(), timeout, entry, keys.key_of(options))


def _execute(
    tasks: Sequence[Task], run: RunOptions, say: Callable[[str], None]
) -> Generator[tuple[Task, ModelReport], None, None]:
    if run.scheduler is None:
        from onnxfold.batch.local import run_locally

        return run_locally(tasks, run.jobs)
    from onnxfold.batch.cluster import run_on_cluster

    return run_on_cluster(tasks, run.scheduler, say)
