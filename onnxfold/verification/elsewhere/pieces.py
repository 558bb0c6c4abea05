"""Run a candidate, or the part of it that leads to some tensors, in another runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, external_data_helper, helper

from onnxfold.io import model_files, weightless_proto
from onnxfold.ir import dtypes
from onnxfold.runtimes import RunError, Usage, Values
from onnxfold.runtimes.isolated import Isolated, Refusal
from onnxfold.tuples import NamedTuple
from onnxfold.verification.elsewhere.distance import WRONG, distance
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.model import ModelUnderTest, read_proto
from onnxfold.verification.probes.protos import add_node, names_read
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import Gap, is_float


class Outcome(NamedTuple):
    refusal: Refusal | None = None
    gaps: Mapping[str, Gap] = {}  # Each tensor's worst over all runs.

    @property
    def wrong(self) -> list[str]:
        return [name for name, gap in self.gaps.items() if gap.peak > WRONG]


class Pieces:
    """`model` is the candidate in onnxruntime, which tells what its inner tensors should be."""

    def __init__(
        self, runtime: Isolated, reference: Reference, path: Path, feeds: Sequence[Values], scratch: Path
    ) -> None:
        self._runtime, self._path, self.feeds, self._scratch = runtime, path, feeds, scratch
        self._is_trusted = reference.setup.options.allow_outside_weights
        proto, self._folder = read_proto(path, self._is_trusted)
        self.model = ModelUnderTest(proto, self._folder, reference.runtime)
        self._known: dict[tuple[str, ...], Outcome | None] = {}

    def whole(self) -> list[Values] | Refusal:
        """Run the very file."""
        return self._runtime.run(self._path, usage_of_file(self._path, self.feeds, self._is_trusted))

    def expected(self, names: Sequence[str]) -> list[Values]:
        """Return those of the tensors that numpy can hold, for each feed. Raises RunError."""
        session = self.model.session(self.model.up_to(names).proto)
        return [session.run(feed, [name for name in names if name in session.outputs]) for feed in self.feeds]

    def judged(self, want: Sequence[Values], got: Sequence[Values] | Refusal) -> Outcome:
        if isinstance(got, Refusal):
            return Outcome(got)
        pairs = list(zip(want, got, strict=True))
        flow = self.model.flow
        return Outcome(gaps={n: max(distance(flow, n, a[n], b[n]) for a, b in pairs) for n in want[0]})

    def up_to(self, *names: str) -> Outcome | None:
        """Run the part that computes these tensors. None if no such model can be made."""
        if names not in self._known:
            self._known[names] = self._try(names)
        return self._known[names]

    def _try(self, names: Sequence[str]) -> Outcome | None:
        try:
            want = self.expected(names)
        except RunError:
            return None
        if not all(isinstance(values.get(name), np.ndarray) for values in want for name in names):
            return None
        proto, path = self.model.up_to(names).proto, self._scratch / "piece.onnx"
        returned = _declare_interface(proto, want)
        external_data_helper.load_external_data_for_model(proto, self._folder or "")
        if proto.ByteSize() >= 2**31:
            return None
        path.write_bytes(proto.SerializeToString())
        got = self._runtime.run(path, _usage(proto, self.feeds))
        if not isinstance(got, Refusal):
            got = [{name: values[alias] for name, alias in returned.items()} for values in got]
        return self.judged(want, got)


def usage_of_file(path: Path, feeds: Sequence[Values], allow_outside_weights: bool) -> Usage:
    proto, _ = weightless_proto(path, allow_outside_weights=allow_outside_weights)
    _, *weights = model_files(path, allow_outside_weights=allow_outside_weights)
    return _usage(proto, feeds)._replace(weight_files=weights)


def _usage(proto: ModelProto, feeds: Sequence[Values]) -> Usage:
    stored = {tensor.name for tensor in proto.graph.initializer}
    inputs = [info.name for info in proto.graph.input if info.name not in stored]
    outputs = [info.name for info in proto.graph.output]
    return Usage([{name: feed.get(name) for name in inputs} for feed in feeds], outputs)


def _declare_interface(proto: ModelProto, runs: Sequence[Values]) -> dict[str, str]:
    """Make a pruned model one that any runtime takes. Return the name under which each output comes."""
    graph = proto.graph
    returned = {}
    del graph.output[:]
    for name, value in runs[0].items():
        returned[name], dtype = name, dtypes.from_numpy(value.dtype)
        if not is_float(value):  # Not every runtime hands out integers, or its own type for sizes.
            returned[name] = add_node(graph, "Cast", [name], taps.as_float(name), to=(dtype := dtypes.FLOAT))
        sizes = zip(*(values[name].shape for values in runs), strict=False)
        shape = [each[0] if len(set(each)) == 1 else None for each in sizes]
        graph.output.append(helper.make_tensor_value_info(returned[name], dtype, shape))
    read = {name for node in graph.node for name in names_read(node)} | runs[0].keys()
    inner = {name for node in graph.node for name in node.output} - set(returned.values())
    for items, wanted in ((graph.input, read), (graph.initializer, read), (graph.value_info, inner)):
        for index in reversed(range(len(items))):
            if items[index].name not in wanted:
                del items[index]
    return returned
