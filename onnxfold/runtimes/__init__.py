"""What onnxfold asks of a runtime, and the errors that it gets back. Each runtime is one module here.

onnxruntime is the reference: it runs the source and the probes. Another need only give a file's outputs.
Runtimes crash and hang, so whole models are loaded only in a worker.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from onnxfold.tuples import NamedTuple

if TYPE_CHECKING:
    from onnx import ModelProto

Values = dict[str, Any]  # Arrays, lists of arrays, maps and None, by name.
Level = Literal["none", "basic", "extended", "all"]  # Of a runtime's own optimizer.
CPU = "CPUExecutionProvider"


class Capabilities(NamedTuple):
    protos: bool = False  # It loads protos whose weights stay in their files, so it can run probes.
    levels: tuple[Level, ...] = ("all",)


class Usage(NamedTuple):
    """How a file will be run. Converters trace a model on examples, and some runtimes know no names."""

    feeds: Sequence[Values] = ()  # Each has just the inputs that must be fed, in the graph's order.
    outputs: Sequence[str] = ()  # All of the graph's, in order.
    weight_files: Sequence[Path] = ()


class LoadOptions(NamedTuple):
    level: Level = "all"
    threads: int = 0  # 0 leaves it to the runtime.
    timed: bool = False  # Load as for deployment. Else spare memory, and leave idle cores to others.
    weights: str | None = None  # The folder from which a proto's external data leads.
    sizes_first: bool = False  # Size nodes run at once, and do not keep their inputs alive.
    late_weights: bool = False  # Nodes run in their order, and no large weight is computed while loading.
    packed: bool = False  # Weights are copied into the kernels' own layout, as they are when `timed`.
    pooled: bool = False  # Tensors come from an arena. Many small outputs would else pin the heap.
    takes_turns: bool = False  # Such sessions never run at once, so they share their working memory.
    any_opset: bool = False  # A proto that is too new runs under the newest numbers that are known.
    usage: Usage = Usage()  # All but onnxruntime need it.


class Session(Protocol):
    inputs: Collection[str]  # Those with a default too.
    outputs: Collection[str]  # Those that numpy can hold.
    opset_ran_as: int | None  # See `any_opset`.

    def run(
        self, feed: Mapping[str, Any], names: Sequence[str] | None, seconds: float | None = None
    ) -> Values:
        """Return these outputs, or all. Give up after `seconds`, if the runtime can. Raises RunError."""


class Runtime(Protocol):
    name: str
    version: str
    provider: str
    capabilities: Capabilities

    def load(self, model: Path | ModelProto, options: LoadOptions) -> Session:
        """Raises RunError."""


class NodeTime(NamedTuple):
    """One call of one kernel. A node with a body has only the time that is not its nodes'."""

    name: str
    operator: str
    seconds: float
    shape: list[int] | None  # Of its first output.
    provider: str = CPU


@runtime_checkable
class Profiler(Protocol):
    """What a runtime may offer besides."""

    def profile(
        self, model: Path, options: LoadOptions, feeds: Iterable[Mapping[str, Any]]
    ) -> list[list[NodeTime]]:
        """Run each feed, leaving out what the model does not take, and return each run's calls."""


class NotInstalledError(Exception):
    """A runtime cannot be used here. The message says how to install it."""


class RunError(Exception):
    """A model does not load or run. `node` and `operator` name the innermost node that failed, if known.

    `sizes` are those that the runtime quoted, which may suggest a feed that fits.
    """

    exhausted = False

    def __init__(
        self, cause: str, node: str | None = None, operator: str | None = None, sizes: Sequence[int] = ()
    ) -> None:
        super().__init__(cause if node is None else f"{operator} node {node!r}: {cause}")
        self.node, self.operator, self.sizes = node, operator, sizes


class MissingOperatorError(RunError):
    """The runtime has no kernel for `operator`."""


class TooNewError(MissingOperatorError):
    """The model failed to load under the newest opset that is known. `operator` may be None."""


class BadValueError(RunError):
    """An index, a length or a divisor is out of range."""


class ExhaustedError(RunError):
    """Time or memory ran out, which says nothing of the model."""

    exhausted = True


class RunTimeoutError(ExhaustedError):
    """A run was given up."""
