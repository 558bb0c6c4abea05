"""Calibration: which tensors the samples reach, their shapes and their ranges.

The graph reduces each tensor as it is made, so memory does not grow with the samples.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from onnx import ModelProto, NodeProto, helper

from onnxfold.passes.precision.quantize.form import Range
from onnxfold.runtimes import Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification.probes.model import ModelUnderTest
from onnxfold.verification.probes.protos import copy_of, set_outputs

_HEADROOM = 1.1  # Other inputs go further than the samples.


class Observation(NamedTuple):
    reached: set[str]  # The results of nodes outside loops.
    shapes: dict[str, tuple[int, ...]]  # On the first sample that reached each.
    ranges: dict[str, Range]


def observe(
    model: ModelUnderTest, feeds: Sequence[Values], shaped: Collection[str], ranged: Collection[str]
) -> Observation:
    seen = Observation(set(), {}, {})
    for group in ([feed] for feed in feeds) if model.has_branches else [feeds if ranged else feeds[:1]]:
        flat = model.along_path_of(group[0])
        names = {name for node in flat.proto.graph.node for name in node.output}
        seen.reached.update(names)
        names.update(info.name for info in flat.proto.graph.input)
        shapes, ranges = (
            sorted(names.intersection(shaped) - seen.shapes.keys()),
            sorted(names.intersection(ranged)),
        )
        if not (shapes or ranges):
            continue
        taps = [("Shape", name) for name in shapes] + [
            (op, n) for n in ranges for op in ("ReduceMin", "ReduceMax")
        ]
        session = flat.session(_tapped(flat.proto, taps), sizes_first=True)
        for feed in group:
            found = session.run(feed, list(session.outputs))
            for name in shapes:
                seen.shapes.setdefault(name, tuple(found[_tap("Shape", name)].tolist()))
            for name in ranges:
                low, high = (_HEADROOM * float(found[_tap(op, name)]) for op in ("ReduceMin", "ReduceMax"))
                known = seen.ranges.get(name, (math.inf, -math.inf))
                seen.ranges[name] = min(known[0], low), max(known[1], high)
    return seen._replace(ranges={n: span for n, span in seen.ranges.items() if all(map(math.isfinite, span))})


def _tap(op: str, name: str) -> str:
    return f"{name} ({op})"


def _tapped(proto: ModelProto, taps: list[tuple[str, str]]) -> ModelProto:
    """Each tap follows its tensor's node at once, or the tensor would stay in memory until the end."""
    after: dict[str, list[NodeProto]] = {}
    for op, name in taps:
        node = helper.make_node(op, [name], [_tap(op, name)], keepdims=None if op == "Shape" else 0)
        after.setdefault(name, []).append(node)
    probe = copy_of(proto)
    graph = probe.graph
    del graph.node[:]
    graph.node.extend(tap for info in graph.input for tap in after.get(info.name, ()))
    for node in proto.graph.node:
        graph.node.extend([node, *(tap for name in node.output for tap in after.get(name, ()))])
    set_outputs(graph, [_tap(op, name) for op, name in taps])
    return probe
