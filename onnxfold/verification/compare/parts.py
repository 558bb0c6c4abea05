"""Two models to compare, and the parts that stand for them where the whole is too slow or too chaotic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from functools import cached_property, reduce
from operator import or_

import numpy as np

from onnxfold.ir import Node, dtypes
from onnxfold.runtimes import Values
from onnxfold.verification.inputs.roles import small_constant
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.flow import HEAD_DEPTH, LAYOUT_OPS, Flow
from onnxfold.verification.probes.model import ModelUnderTest, ProbeSession, side_by_side
from onnxfold.verification.probes.untouched import untouched
from onnxfold.verification.tolerance import Tolerances, is_float

_MOST_REGIONS = 16


class ModelPair:
    """Both models run on `feed`, which is ordinary. Making a part raises RunError if it does not.

    `known` are tensors of the source on that feed.
    """

    def __init__(
        self,
        source: ModelUnderTest,
        candidate: ModelUnderTest,
        outputs: Sequence[str],
        feed: Values,
        known: Values | None = None,
    ) -> None:
        self.source, self.candidate = self._both = source, candidate
        self.outputs, self.feed, self._known = outputs, feed, known or {}

    @cached_property
    def sessions(self) -> tuple[ProbeSession, ProbeSession]:
        return side_by_side(self.source.session, self.candidate.session)

    def _in_source(self, names: Sequence[str]) -> Values:
        missing = [name for name in names if name not in self._known]
        values = self._known | (self.source.up_to(missing).fetch(self.feed, missing) if missing else {})
        return {name: values[name] for name in names if name in values}

    @cached_property
    def _shared(self) -> dict[str, None]:
        ours, theirs = self.source.flow, self.candidate.flow
        return dict.fromkeys(n for n in ours.parents if n in theirs.parents and n not in ours.containers)

    def first_layers(self, depth: int, tolerances: Tolerances) -> ModelPair | None:
        """Cut after the last tensors within `depth` learned layers. Only these see an input's own values.

        What no rewrite touched is left out, so the part may have no outputs. None if nothing is shared.
        """
        flow = self.source.flow
        return self._part([name for name in self._shared if flow.depth[name] <= depth], set(), tolerances)

    def before_prediction(self, tolerances: Tolerances) -> ModelPair | None:
        """As `first_layers`, up to where layers decide the sizes. Steps and sizes hide what they read."""
        flow = self.source.flow
        read = {parent for name in (*flow.predicted, *flow.steps) for parent in flow.parents.get(name, ())}
        return self._part([name for name in self._shared if name not in flow.predicted], read, tolerances)

    def _part(self, early: list[str], watched: Set[str], tolerances: Tolerances) -> ModelPair | None:
        flow = self.source.flow
        same = untouched(self.source, self.candidate, early)
        if early and len(same) == len(early):
            return ModelPair(self.source, self.candidate, [], self.feed)
        early = [name for name in early if name not in same]
        kept = watched | {info.name for info in self.source.proto.graph.output}

        def last_of(names: list[str]) -> list[str]:
            inner = flow.above(names) - kept
            return [name for name in names if name not in inner]

        last = last_of(early)
        ends = self._agreeing(last, tolerances)
        if len(ends) < len(last) < len(early):  # Only then are all tensors held at once.
            ends = last_of(self._agreeing(early, tolerances))
        source, candidate = (model.up_to(ends) for model in self._both)
        return ModelPair(source, candidate, ends, self.feed) if ends else None

    def _agreeing(self, names: list[str], tolerances: Tolerances) -> list[str]:
        """Another tool may have given a name other contents."""
        want, got = side_by_side(
            lambda: self._in_source(names), lambda: self.candidate.up_to(names).fetch(self.feed, names)
        )
        return [n for n in want if n in got and tolerances.agree(self.source.flow, n, want[n], got[n])]

    def rewritten_regions(self, tolerances: Tolerances) -> ModelPair | None:
        """Cut out later regions that are functions of one tensor, such as activations and normalizations.

        That tensor becomes an input. It must be able to hold any number, since a rewrite may rely on a range.
        Of regions that were rewritten alike, the first stands for all.
        """
        flow = self.source.flow
        free = self._shared.keys() & flow.unbounded
        kinds: dict[object, tuple[str, str]] = {}
        ours, theirs = (_starts(model.flow, free) for model in self._both)
        late = {name for name in free if flow.depth[name] >= HEAD_DEPTH}
        before, after = _fingerprints(flow, ours, late), _fingerprints(self.candidate.flow, theirs, late)
        for name in self._shared:
            if name in before and ours[name] == theirs.get(name) and before[name] != after[name]:
                kinds.setdefault((before[name], after[name]), (ours[name], name))
        if not kinds:
            return None
        cuts, ends = zip(*list(kinds.values())[:_MOST_REGIONS], strict=True)
        inner = {n: v for n, v in self._in_source(cuts).items() if is_float(v)}
        types = {name: dtypes.from_numpy(value.dtype) for name, value in inner.items()}
        source, candidate = (model.like(taps.cut_at(model.proto, types, ends)) for model in self._both)
        pair = ModelPair(source, candidate, ends, self.feed | inner)
        want, got = (session.run(pair.feed, list(session.outputs)) for session in pair.sessions)
        pair.outputs = [n for n in want if n in got and tolerances.agree(flow, n, want[n], got[n])]
        return pair if pair.outputs else None


def _starts(flow: Flow, free: Set[str]) -> dict[str, str]:
    """Map each tensor that comes from a single one of `free`, with no layer and no step, to that one."""
    starts: dict[str, str] = {}
    for name, parents in flow.parents.items():
        found = {parent if parent in free else starts.get(parent) for parent in parents}
        is_plain = not (name in free or name in flow.layers or name in flow.steps)
        if is_plain and len(found) == 1 and (start := found.pop()):
            starts[name] = start
    return starts


def _fingerprints(flow: Flow, starts: Mapping[str, str], wanted: Set[str]) -> dict[str, int]:
    """Sum up what the nodes between a wanted start and each tensor compute, in whatever order."""
    regions: dict[str, list[str]] = defaultdict(list)
    for name, start in starts.items():
        if start in wanted:
            regions[start].append(name)
    found = {}
    for names in regions.values():
        places = {
            node: place for place, node in enumerate(dict.fromkeys(map(flow.producers.__getitem__, names)))
        }
        hashes = np.array([_computation(node) for node in places], np.int64)
        above: dict[str, int] = {}  # A bit for each node. Walking back from every tensor is far slower.
        for name in names:
            place = places[flow.producers[name]]
            above[name] = reduce(or_, (above.get(parent, 0) for parent in flow.parents[name]), 1 << place)
            packed = np.frombuffer(above[name].to_bytes(place // 8 + 1, "little"), np.uint8)
            found[name] = int(hashes[: place + 1] @ np.unpackbits(packed, count=place + 1, bitorder="little"))
    return found


def _computation(node: Node) -> int:
    """Return a hash of what a node computes, and 0 if it only moves data."""
    if node.op in LAYOUT_OPS:
        return 0
    scalars = [c.item() for c in map(small_constant, node.inputs) if c is not None and c.size == 1]
    return hash(repr((node.op, () if node.subgraphs else node.attribute_key(), scalars)))
