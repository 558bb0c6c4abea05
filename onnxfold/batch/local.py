"""Run tasks on processes of this machine."""

from __future__ import annotations

import math
import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from onnxfold.batch.runner import Runner
from onnxfold.batch.task import Task
from onnxfold.report.schema import ModelReport
from onnxfold.worker import machine_bytes

# A job is the optimizer and its check, which may come to hold the weights of both models.
_BASE_BYTES = 512 * 2**20
_BYTES_PER_MODEL_BYTE = 2


def run_locally(tasks: Sequence[Task], jobs: int | None) -> Generator[tuple[Task, ModelReport], None, None]:
    """Yield each task as it ends. The largest start first, so that none is left to run alone at the end."""
    sizes = {task.source: model_bytes(task.source) for task in tasks}
    count = min(jobs or default_jobs(list(sizes.values()), usable_cores(), machine_bytes()), len(tasks))
    runners = [Runner() for _ in range(count)]
    idle: SimpleQueue[Runner] = SimpleQueue()
    for runner in runners:
        idle.put(runner)

    def run(task: Task) -> tuple[Task, ModelReport]:
        runner = idle.get()
        try:
            return task, runner.run(task)
        finally:
            idle.put(runner)

    with ThreadPoolExecutor(count) as threads:
        try:
            futures = [threads.submit(run, task) for task in sorted(tasks, key=lambda t: -sizes[t.source])]
            yield from (future.result() for future in as_completed(futures))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            for runner in runners:
                runner.close()


def default_jobs(sizes: Sequence[int], cores: int, memory: int) -> int:
    """Return how many of the largest models fit into three quarters of the memory, one for each core."""
    jobs, free = 0, memory * 3 // 4
    for size in sorted(sizes, reverse=True)[:cores]:
        free -= _BASE_BYTES + _BYTES_PER_MODEL_BYTE * size
        jobs += free >= 0
    return max(jobs, 1)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container's share, where it has one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_bytes().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def model_bytes(path: Path) -> int:
    """Estimate a model's size without parsing it, from the names that exporters give to external data."""
    names = (path.name, f"{path.name}.data", f"{path.name}_data", f"{path.stem}.data")
    return sum(os.path.getsize(file) for name in names if os.path.isfile(file := path.parent / name))
