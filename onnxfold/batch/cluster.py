"""Run tasks on a Dask cluster whose workers share our file system."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

from onnxfold.batch.local import model_bytes
from onnxfold.batch.runner import Runner
from onnxfold.batch.task import Task
from onnxfold.errors import OptionError
from onnxfold.report.schema import ModelReport, new_report
from onnxfold.version import __version__

CONNECT_SECONDS = 10


def run_on_cluster(
    tasks: Sequence[Task], address: str, say: Callable[[str], None]
) -> Generator[tuple[Task, ModelReport], None, None]:
    """Yield each task as it ends. Dask gives a lost worker's tasks to the others."""
    distributed = _import_dask()
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise OptionError(
            f"--scheduler {address}: cannot connect: {error}. Is `dask scheduler` running?"
        ) from error
    with client:
        if not client.nthreads():
            say(f"waiting for a worker to join {address}")
        by_future = {
            client.submit(
                optimize_on_worker, task, __version__, pure=False, priority=model_bytes(task.source)
            ): task
            for task in tasks
        }
        for future in distributed.as_completed(by_future, loop=client.loop):
            task = by_future[future]
            try:
                report = future.result()
            except (Exception, distributed.CancelledError) as error:
                cause = _cause(error)
                report = new_report(str(task.source), f"{task.source}: the cluster failed to run it: {cause}")
            yield task, report


def _cause(error: BaseException) -> str:
    cause = getattr(error, "reason", None) or " ".join(f"{type(error).__name__}: {error}".split())
    return f"{cause}. Run the batch again to resume it."


def _import_dask() -> Any:
    try:
        import distributed
    except ImportError as error:
        raise OptionError("--scheduler needs Dask. Install it with: pip install distributed") from error
    for name in ("distributed", "distributed.client"):  # Their failures reach us as exceptions too.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return distributed


def optimize_on_worker(task: Task, version: str) -> ModelReport:
    """The model gets a process of its own, so that its crash or hang cannot take a Dask worker along."""
    if version != __version__:
        cause = f"a worker has onnxfold {__version__}, and this machine {version}. Install the same on both."
        return new_report(str(task.source), f"{task.source}: {cause}")
    with closing(Runner()) as runner:
        return runner.run(task)
