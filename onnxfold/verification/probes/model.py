"""A model under test: its proto without weights, and the sessions made from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from onnx import ModelProto, NodeProto

from onnxfold.io import weightless_proto
from onnxfold.ir import Model
from onnxfold.ir.from_proto import model_from_proto
from onnxfold.runtimes import CPU, Level, LoadOptions, RunError, Runtime, Session, Values
from onnxfold.verification.probes import taps, weights
from onnxfold.verification.probes.branches import Branch, BranchCounter, with_branches_inlined
from onnxfold.verification.probes.flow import Flow
from onnxfold.verification.probes.protos import (
    all_graphs,
    all_nodes,
    copy_of,
    prune,
    rename_inside,
    set_outputs,
)
from onnxfold.verification.probes.randomness import is_random
from onnxfold.worker import default_memory

Result = TypeVar("Result")
_KEPT_SESSIONS, _KEPT_BYTES = 8, 2 << 20
_PACKED_COPIES = 6  # Up to four sessions are open at once, and their runs need room too.


def side_by_side(first: Callable[[], Result], second: Callable[[], Result]) -> tuple[Result, Result]:
    """Work on two models at once. A session loads on one core, and leaves Python free meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(second)
        return first(), other.result()


def read_proto(path: Path, allow_outside_weights: bool) -> tuple[ModelProto, str | None]:
    """Return a model that probes can work on, and the folder from which its weights lead."""
    proto, folder = weightless_proto(path, allow_outside_weights=allow_outside_weights)
    hidden = [node for function in proto.functions for node in function.node]
    if any(is_random(node) or node.op_type in ("If", "Loop", "Scan") for node in hidden):
        from onnx.inliner import inline_local_functions

        with suppress(RuntimeError):  # onnxruntime will say what is wrong with it.
            proto = inline_local_functions(proto)
    return proto, folder


class ProbeSession:
    """Takes what it needs from a feed. Random operators go on from run to run until `rewind`."""

    def __init__(self, load: Callable[[], Session], is_random: bool) -> None:
        self._load, self.is_random, self._has_drawn = load, is_random, False
        self._session = load()
        self.outputs, self.opset_ran_as = self._session.outputs, self._session.opset_ran_as

    def rewind(self) -> None:
        if self._has_drawn:
            self._session, self._has_drawn = self._load(), False

    def run(self, feed: Values, names: Sequence[str], seconds: float | None = None) -> Values:
        given = {name: feed.get(name.removesuffix(taps.FED)) for name in self._session.inputs}
        self._has_drawn = self.is_random
        results = self._session.run({n: v for n, v in given.items() if v is not None}, names, seconds)
        return {n: v.values() if type(v).__name__ == "SparseTensor" else v for n, v in results.items()}


class ModelUnderTest:
    """The proto is the model's own, but for seeds, stubs and names for nameless nodes.

    `memory` is what the worker may use, with None for the default. Copies of weights may take a part of it.
    """

    def __init__(
        self, proto: ModelProto, folder: str | None, runtime: Runtime, memory: float | None = 0
    ) -> None:
        self.proto, self.folder, self._runtime, self._memory = proto, folder, runtime, memory
        nodes = all_nodes(proto.graph)
        self.random_nodes: Sequence[NodeProto] = [node for node in nodes if is_random(node)]
        self.has_branches = any(node.op_type == "If" for node in nodes)
        self._has_counted = self.has_branches or any(node.op_type == "Loop" for node in nodes)
        self.kept: dict[object, ProbeSession] | None = None  # If set, the latest sessions serve again.
        self._flat: dict[frozenset[Branch], ModelUnderTest] = {}  # Along the latest path.

    @cached_property
    def ir(self) -> Model:
        return model_from_proto(self.proto)

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.ir.graph)

    @cached_property
    def computed_weights(self) -> weights.ComputedBytes:
        """Other providers have float16 kernels and a memory of their own, and run the model as it is."""
        is_cpu = self._runtime.provider == CPU
        return weights.computed_bytes(self.proto.graph) if is_cpu else weights.ComputedBytes()

    @cached_property
    def _is_packed(self) -> bool:
        needed = weights.packed_bytes(self.proto.graph) if self._runtime.provider == CPU else 0
        return bool(needed) and _PACKED_COPIES * needed < (
            default_memory() if self._memory is None else self._memory
        )

    def name_nodes(self) -> None:
        """Make node names unique, so that errors and branches can be traced to their nodes."""
        seen = set()
        for number, node in enumerate(all_nodes(self.proto.graph)):
            if not node.name or node.name in seen:
                node.name = next(filter(None, node.output), node.op_type)
            if node.name in seen:
                node.name += f" ({number})"
            seen.add(node.name)

    def forget_value_info(self) -> None:
        for graph in all_graphs(self.proto.graph):
            del graph.value_info[:]

    def session(
        self,
        probe: ModelProto | None = None,
        level: Level = "none",
        sizes_first: bool = False,
        folds: bool = True,
        pooled: bool = False,
    ) -> ProbeSession:
        """`folds`: the runtime's optimizer, if it is on, may compute large weights while it loads."""
        options = LoadOptions(
            level, weights=self.folder, sizes_first=sizes_first, pooled=pooled, any_opset=True
        )
        probe = probe or self.proto
        if self._is_packed:
            probe, options = weights.with_float_activations(probe), options._replace(packed=True)
        if self.computed_weights.total >= weights.LARGE_BYTES:
            options = options._replace(late_weights=level == "none" or not folds)
            probe = weights.with_weight_nodes(probe, first=not options.late_weights)
            if level == "none":
                weights.multiply_without_transposing(probe)
        load = partial(self._runtime.load, probe, options)
        if self.kept is None or self.random_nodes or len(data := probe.SerializeToString()) > _KEPT_BYTES:
            return ProbeSession(load, bool(self.random_nodes))
        session = self.kept.pop((data, options), None) or ProbeSession(load, is_random=False)
        self.kept[data, options] = session
        if len(self.kept) > _KEPT_SESSIONS:
            del self.kept[next(iter(self.kept))]
        return session

    def like(self, proto: ModelProto) -> ModelUnderTest:
        """Return a changed copy, which has the same weights."""
        model = ModelUnderTest(proto, self.folder, self._runtime, self._memory)
        model.kept = self.kept
        if self.computed_weights.total < weights.LARGE_BYTES:  # Then it need not be worked out again.
            model.computed_weights = self.computed_weights
        return model

    def up_to(self, names: Sequence[str]) -> ModelUnderTest:
        """Return the part of the model that computes these tensors."""
        proto = taps.exposing(self.proto, names)
        prune(proto.graph)
        return self.like(proto)

    def counting_session(self, measured: Sequence[str] = ()) -> tuple[ProbeSession, BranchCounter]:
        """Return a session that also says which branches it takes, and the sizes of these tensors."""
        is_probed = self._has_counted or bool(measured)
        probe = copy_of(self.proto) if is_probed else ModelProto()
        counter = BranchCounter(probe.graph)
        for name in measured:
            probe.graph.output.add(name=taps.add_size(probe.graph, name))
        return self.session(probe if is_probed else None, sizes_first=bool(measured)), counter

    def along_path_of(self, feed: Values) -> ModelUnderTest:
        """Return the model as one flat graph for this feed, so that its branches can be probed."""
        if not self.has_branches or self._path_finder is None:
            return self
        session, counter = self._path_finder
        session.rewind()
        counts = counter.read(session.run(feed, counter.outputs))
        taken = frozenset(filter(counts.get, counts))
        if taken not in self._flat:
            self._flat = {taken: self.like(with_branches_inlined(self.proto, taken))}
        return self._flat[taken]

    @cached_property
    def _path_finder(self) -> tuple[ProbeSession, BranchCounter] | None:
        """Only the part of the model that leads to an If outside loops. None if there is no such If."""
        self.name_nodes()
        probe = copy_of(self.proto)
        counter = BranchCounter(probe.graph, in_loops=False)
        set_outputs(probe.graph, counter.outputs)
        prune(probe.graph)
        return (self.session(probe), counter) if counter.outputs else None

    def renamed(self, names: Mapping[str, str]) -> ModelUnderTest:
        """Return the model with tensors renamed. Any that bore one of the new names makes way."""
        proto = copy_of(self.proto)
        rename_inside(proto.graph, {new: f"{new} (other)" for new in names.values()} | dict(names))
        return self.like(proto)

    def fetch(self, feed: Values, names: Sequence[str]) -> Values:
        """Return these tensors, but for those of a type that numpy lacks."""
        if not names:  # onnxruntime loads no model without outputs.
            return {}
        session = self.session(taps.exposing(self.proto, names))
        return session.run(feed, [name for name in dict.fromkeys(names) if name in session.outputs])

    def sizes(self, feed: Values, names: Sequence[str]) -> dict[str, int]:
        """Count the elements of these tensors, without holding them all at once."""
        if not names:
            return {}
        try:
            session = self.session(taps.measuring(self.proto, names), sizes_first=True)
        except RunError:  # Size has no kernel for the rarer types.
            names = list(self.session(taps.exposing(self.proto, names)).outputs)
            session = self.session(taps.measuring(self.proto, names), sizes_first=True)
        counts = session.run(feed, [name + taps.SIZE for name in names])
        return {name: int(counts[name + taps.SIZE]) for name in names}
