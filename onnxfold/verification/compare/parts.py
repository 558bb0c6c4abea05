"""Two models to compare, and the parts that stand for them where the whole is too slow or too chaotic."""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import cached_property

from onnxfold.ir import dtypes
from onnxfold.runtimes import Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification.inputs.roles import small_constant
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.flow import HEAD_DEPTH, LAYOUT_OPS, Flow
from onnxfold.verification.probes.model import ModelUnderTest, ProbeSession
from onnxfold.verification.tolerance import Tolerances, is_float

_MOST_REGIONS = 16


class _Region(NamedTuple):
    start: str
    nodes: tuple[str, ...]  # What each computes, but for those that only move data.


class ModelPair:
    """Both models run on `feed`, which is ordinary. Making a part raises RunError if it does not."""

    def __init__(
        self, source: ModelUnderTest, candidate: ModelUnderTest, outputs: Sequence[str], feed: Values
    ) -> None:
        self.source, self.candidate = self._both = source, candidate
        self.outputs, self.feed = outputs, feed

    @cached_property
    def sessions(self) -> tuple[ProbeSession, ProbeSession]:
        return self.source.session(), self.candidate.session()

    @cached_property
    def _shared(self) -> dict[str, None]:
        ours, theirs = self.source.flow, self.candidate.flow
        return dict.fromkeys(n for n in ours.parents if n in theirs.parents and n not in ours.containers)

    def first_layers(self, depth: int, tolerances: Tolerances) -> ModelPair | None:
        """Cut after the last tensors within `depth` learned layers. Only these see an input's own values."""
        flow = self.source.flow
        early = [name for name in self._shared if flow.depth[name] <= depth]
        want, got = (model.up_to(early).fetch(self.feed, early) for model in self._both)
        # Another tool may have given a name other contents.
        agreeing = [n for n in want if n in got and tolerances.agree(flow, n, want[n], got[n])]
        inner = flow.above(agreeing) - {info.name for info in self.source.proto.graph.output}
        ends = [name for name in agreeing if name not in inner]
        source, candidate = (model.up_to(ends) for model in self._both)
        return ModelPair(source, candidate, ends, self.feed) if ends else None

    def rewritten_regions(self, tolerances: Tolerances) -> ModelPair | None:
        """Cut out later regions that are functions of one tensor, such as activations and normalizations.

        That tensor becomes an input. It must be able to hold any number, since a rewrite may rely on a range.
        Of regions that were rewritten alike, the first stands for all.
        """
        flow = self.source.flow
        free = self._shared.keys() & flow.unbounded
        kinds: dict[object, tuple[str, str]] = {}
        for name in (name for name in self._shared if flow.depth[name] >= HEAD_DEPTH and name not in free):
            before, after = (_region(model.flow, name, free) for model in self._both)
            if before and after and before.start == after.start and before.nodes != after.nodes:
                kinds.setdefault((before.nodes, after.nodes), (before.start, name))
        if not kinds:
            return None
        cuts, ends = zip(*list(kinds.values())[:_MOST_REGIONS], strict=True)
        inner = {n: v for n, v in self.source.up_to(cuts).fetch(self.feed, cuts).items() if is_float(v)}
        types = {name: dtypes.from_numpy(value.dtype) for name, value in inner.items()}
        source, candidate = (model.like(taps.cut_at(model.proto, types, ends)) for model in self._both)
        pair = ModelPair(source, candidate, ends, self.feed | inner)
        want, got = (session.run(pair.feed, list(session.outputs)) for session in pair.sessions)
        pair.outputs = [n for n in want if n in got and tolerances.agree(flow, n, want[n], got[n])]
        return pair if pair.outputs else None


def _region(flow: Flow, end: str, free: Set[str]) -> _Region | None:
    """Return how a tensor is computed from a single one of `free`, if that takes no layer and no step."""
    names = {end, *flow.above([end], stop_at=free)}
    starts = [name for name in names if name in free or not flow.parents.get(name)]
    inside = names.difference(starts)
    if len(starts) != 1 or starts[0] not in free or any(n in flow.layers or n in flow.steps for n in inside):
        return None
    nodes = []
    for node in {flow.producers[name] for name in inside}:
        if node.op not in LAYOUT_OPS:
            scalars = [c.item() for c in map(small_constant, node.inputs) if c is not None and c.size == 1]
            nodes.append(repr((node.op, () if node.subgraphs else node.attribute_key(), scalars)))
    return _Region(starts[0], tuple(sorted(nodes)))
