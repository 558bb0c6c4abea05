"""A runtime in a process of its own. Several end their process on a model that they do not like."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from onnxfold.runtimes import LoadOptions, NotInstalledError, RunError, Runtime, Usage, Values
from onnxfold.runtimes.catalog import not_installed, open_runtime, require
from onnxfold.tuples import NamedTuple
from onnxfold.worker import Worker, WorkerLostError


class Refusal(NamedTuple):
    reason: str
    node: str | None = None  # The name of the node, if the runtime told it.
    exhausted: bool = False  # Time or memory ran out.


class Isolated:
    """Starts anew after a crash, and must be closed. Raises NotInstalledError."""

    def __init__(self, name: str, scratch: Path, seconds: float, memory: float | None = None) -> None:
        require(name)
        self.name, self._scratch, self._seconds, self._memory = name, scratch, seconds, memory
        self._worker: Worker | None = None
        try:
            self.version: str = self._ask("version")
        except WorkerLostError as lost:
            raise not_installed(name, f"{name} cannot be imported ({lost})") from None

    def run(self, path: Path, usage: Usage) -> list[Values] | Refusal:
        """Load a file once, and return its outputs on each feed."""
        try:
            return cast("list[Values] | Refusal", self._ask("run", path, usage))
        except WorkerLostError as lost:
            return Refusal(str(lost), exhausted=not lost.crashed)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _ask(self, *call: Any) -> Any:
        # A worker that writes is asked to end before it is killed, and so can end its converter.
        setup = self.name, self._scratch
        self._worker = self._worker or Worker(f"{__name__}:Host", setup, self.name, self._memory, writes=True)
        try:
            answer = self._worker.ask(*call, seconds=self._seconds)
            if isinstance(answer, NotInstalledError):
                raise answer
        except BaseException:
            self.close()
            raise
        return answer


def silence() -> None:
    """In a worker, keep what native code prints from the user's terminal."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)


class Host:
    """The worker's side."""

    def __init__(self, setup: tuple[str, Path], notify: Callable[[Any], None]) -> None:
        self._name, self._scratch = setup
        os.chdir(self._scratch)  # Where a crash may leave its core.
        silence()

    @cached_property
    def _runtime(self) -> Runtime:
        runtime = open_runtime(self._name, self._scratch)
        gc.freeze()  # The worker collects after each answer.
        return runtime

    def version(self) -> str | NotInstalledError:
        try:
            return self._runtime.version
        except NotInstalledError as error:
            return error

    def run(self, path: Path, usage: Usage) -> list[Values] | Refusal:
        try:
            session = self._runtime.load(path, LoadOptions(threads=1, usage=usage))
            return [session.run(feed, None) for feed in usage.feeds]
        except RunError as error:
            return Refusal(str(error), error.node, error.exhausted)
