"""What the drivers of all runtimes but onnxruntime share. Each computes in float32, on the CPU."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxfold.runtimes import Capabilities, LoadOptions, RunError, Usage, Values

if TYPE_CHECKING:
    from onnx import ModelProto

Forward = Callable[[Values], Sequence[Any]]  # From all inputs to all outputs, both in the graph's order.
_MOST_CHARACTERS = 300


class Driver(ABC):
    name: str
    version: str
    provider = "CPU"
    capabilities = Capabilities()
    names_node = ""  # A pattern whose group, in a message, is the name of the node that failed.
    noise = ""  # A pattern for the parts of messages that tell a user nothing.

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    @abstractmethod
    def prepare(self, path: Path, usage: Usage, threads: int) -> Forward:
        """Load a file. The current folder is new, and lasts as long as the result. May raise anything."""

    def load(self, model: Path | ModelProto, options: LoadOptions) -> _Session:
        assert isinstance(model, Path)
        path, home = model.absolute(), os.getcwd()
        folder = tempfile.mkdtemp(dir=self._scratch)
        os.chdir(folder)
        try:
            forward = self.prepare(path, options.usage, options.threads)
        except Exception as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise self.explain(error) from error
        finally:
            os.chdir(home)
        weakref.finalize(forward, shutil.rmtree, folder, ignore_errors=True)
        return _Session(forward, options.usage, self.explain)

    def explain(self, error: Exception) -> RunError:
        message = str(error) or type(error).__name__
        named = re.findall(self.names_node, message) if self.names_node else []
        words = " ".join((re.sub(self.noise, " ", message) if self.noise else message).split())
        found = RunError(words[:_MOST_CHARACTERS].rstrip(". "))
        found.node = named[-1] if named else None
        return found


class _Session:
    opset_ran_as: int | None = None

    def __init__(self, forward: Forward, usage: Usage, explain: Callable[[Exception], RunError]) -> None:
        self._forward, self._explain = forward, explain
        self.inputs: Collection[str] = list(usage.feeds[0])
        self.outputs: Collection[str] = usage.outputs

    def run(
        self, feed: Mapping[str, Any], names: Sequence[str] | None, seconds: float | None = None
    ) -> Values:
        try:
            results = self._forward({name: feed[name] for name in self.inputs})
        except Exception as error:
            raise self._explain(error) from error
        if len(results) != len(self.outputs):
            raise RunError(f"it gives {len(results)} of {len(self.outputs)} outputs")
        values = dict(zip(self.outputs, results, strict=True))
        return values if names is None else {name: values[name] for name in names}


@contextmanager
def printing_to(log: Path) -> Iterator[None]:
    """Catch what native code prints, which is all that some runtimes say of a failure."""
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with log.open("wb") as file:
        _flush()
        for stream in saved:
            os.dup2(file.fileno(), stream)
        try:
            yield
        finally:
            _flush()
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)


def complaints(log: Path, pattern: str) -> str:
    """Return the first few different lines of a log that match."""
    lines = log.read_text(errors="replace").splitlines()
    return "; ".join(list(dict.fromkeys(line.strip() for line in lines if re.search(pattern, line)))[:3])


def _flush() -> None:
    with suppress(OSError, TypeError):  # Windows has no such handle, and then words may come late.
        ctypes.CDLL(None).fflush(None)
