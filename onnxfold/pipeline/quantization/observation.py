"""Calibration: which tensors the samples reach, their shapes, their ranges and the power of their channels.

The graph reduces each tensor as it is made, so memory does not grow with the samples.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from onnxfold.ir import Array, dtypes
from onnxfold.ops.traits import AXES_INPUT_SINCE
from onnxfold.passes.precision.quantize.form import Range
from onnxfold.runtimes import Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification.probes.model import ModelUnderTest
from onnxfold.verification.probes.protos import copy_of, set_outputs

_HEADROOM = 1.1  # Other inputs go further than the samples.
_OUTCOMES = (False, True)
_TINY = np.finfo(np.float32).tiny


class Channels(NamedTuple):
    axis: int
    rank: int


class Wanted(NamedTuple):
    """The names of the tensors for each figure."""

    shapes: Collection[str]
    ranges: Collection[str]
    powers: Mapping[str, Channels]
    is_live: Collection[str] = ()
    outcomes: Collection[str] = ()


class Observation(NamedTuple):
    reached: set[str]  # The results of nodes outside loops.
    shapes: dict[str, tuple[int, ...]]  # On the first sample on which each was not empty.
    ranges: dict[str, Range]
    powers: dict[str, Array]  # Each channel's share of a row's squares, summed over the rows.
    is_live: dict[str, bool]  # Whether it was ever other than empty or zero.
    outcomes: dict[str, set[bool]]  # What the elements of a condition have been.


class _Tap(NamedTuple):
    name: str
    nodes: list[NodeProto]  # The last gives the figure.


def observe(model: ModelUnderTest, feeds: Sequence[Values], wanted: Wanted, opset: int) -> Observation:
    seen = Observation(set(), {}, {}, {}, {}, {})
    for group in ([feed] for feed in feeds) if model.has_branches else [feeds]:
        flat = model.along_path_of(group[0])
        names = {name for node in flat.proto.graph.node for name in node.output}
        seen.reached.update(names)
        names.update(info.name for info in flat.proto.graph.input)
        shapes = sorted(name for name in names.intersection(wanted.shapes) if _lacks_shape(seen, name))
        idle = sorted(name for name in names.intersection(wanted.is_live) if not seen.is_live.get(name))
        ranges, powers = (sorted(names.intersection(each)) for each in (wanted.ranges, wanted.powers))
        conditions = sorted(names.intersection(wanted.outcomes))
        taps = [
            *(_Tap(name, [_node("Shape", name)]) for name in shapes),
            *(_Tap(n, [_node(op, n, keepdims=0)]) for n in ranges for op in ("ReduceMin", "ReduceMax")),
            *(_Tap(name, [_node("ReduceL1", name)]) for name in idle),
            *(_power_tap(name, wanted.powers[name], opset) for name in powers),
            *(_count_tap(name, outcome) for name in conditions for outcome in _OUTCOMES),
        ]
        if not taps:
            continue
        session = flat.session(_tapped(flat.proto, taps), sizes_first=True, pooled=True)
        for feed in group:
            found = session.run(feed, list(session.outputs))
            for name in shapes:
                if _lacks_shape(seen, name):
                    seen.shapes[name] = tuple(found[_named("Shape", name)].tolist())
            for name in idle:
                seen.is_live[name] = seen.is_live.get(name) or bool(found[_named("ReduceL1", name)].any())
            for name in ranges:
                low, high = (_HEADROOM * float(found[_named(op, name)]) for op in ("ReduceMin", "ReduceMax"))
                known = seen.ranges.get(name, (math.inf, -math.inf))
                seen.ranges[name] = min(known[0], low), max(known[1], high)
            for name in powers:
                if np.isfinite(power := found[_named("power", name)].ravel()).all():
                    seen.powers[name] = seen.powers.get(name, 0) + power
            for name in conditions:
                met = (outcome for outcome in _OUTCOMES if found[_named(f"count of {outcome}", name)].any())
                seen.outcomes.setdefault(name, set()).update(met)
            if not (ranges or powers or conditions) and all(seen.is_live[name] for name in idle):
                break
    return seen._replace(ranges={n: span for n, span in seen.ranges.items() if all(map(math.isfinite, span))})


def _lacks_shape(seen: Observation, name: str) -> bool:
    return 0 in seen.shapes.get(name, (0,))


def _named(figure: str, name: str) -> str:
    return f"{name} ({figure})"


def _node(op: str, name: str, keepdims: int | None = None) -> NodeProto:
    return helper.make_node(op, [name], [_named(op, name)], keepdims=keepdims)


def _count_tap(name: str, outcome: bool) -> _Tap:
    flags, ones = name if outcome else _named("Not", name), _named(f"ones for {outcome}", name)
    cast = helper.make_node("Cast", [flags], [ones], to=dtypes.FLOAT)
    count = helper.make_node("ReduceL1", [ones], [_named(f"count of {outcome}", name)])
    return _Tap(name, [cast, count] if outcome else [_node("Not", name), cast, count])


def _power_tap(name: str, channels: Channels, opset: int) -> _Tap:
    """Each row counts the same. A language model's first token can be a thousand times the others."""
    nodes: list[NodeProto] = []

    def add(figure: str, op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [_named(figure, name)], **attributes))
        return _named(figure, name)

    def total(figure: str, x: str, axes: list[int]) -> str:
        if opset < AXES_INPUT_SINCE["ReduceSum"]:
            return add(figure, "ReduceSum", x, axes=axes)
        listed = add(f"axes of {figure}", "Constant", value=numpy_helper.from_array(np.array(axes, np.int64)))
        return add(figure, "ReduceSum", x, listed)

    squares = add("squares", "Mul", name, name)
    tiny = add("tiny", "Constant", value=numpy_helper.from_array(np.array(_TINY)))
    rows = add("nonzero rows", "Add", total("rows", squares, [channels.axis]), tiny)
    others = [axis for axis in range(channels.rank) if axis != channels.axis]
    total("power", add("shares", "Div", squares, rows), others)
    return _Tap(name, nodes)


def _tapped(proto: ModelProto, taps: list[_Tap]) -> ModelProto:
    """Each tap follows its tensor's node at once, or the tensor would stay in memory until the end."""
    after: dict[str, list[NodeProto]] = {}
    for name, nodes in taps:
        after.setdefault(name, []).extend(nodes)
    probe = copy_of(proto)
    graph = probe.graph
    del graph.node[:]
    graph.node.extend(tap for info in graph.input for tap in after.get(info.name, ()))
    for node in proto.graph.node:
        graph.node.extend([node, *(tap for name in node.output for tap in after.get(name, ()))])
    set_outputs(graph, [tap.nodes[-1].output[0] for tap in taps])
    return probe
