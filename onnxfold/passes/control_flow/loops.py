"""What a Loop or Scan carries, returns or computes for nothing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.ir import Node, Value
from onnxfold.ir.dim_bounds import at_least
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.control_flow.bodies import (
    Carried,
    LoopParts,
    behind_identity,
    can_copy,
    copy_body,
    is_movable,
    loop_parts,
    stacked_along,
)
from onnxfold.passes.control_flow.definitions import HOIST, PRUNE, SEQUENCES
from onnxfold.passes.control_flow.failures import cannot_fail
from onnxfold.passes.layout.neighbours import MOVABLE
from onnxfold.rewrite import Builder, Outcome


def _live_values(loop: LoopParts, wanted: Iterable[Value]) -> set[Value]:
    """Return the body's values that these need, on this trip or through a carried value."""
    following = {item.current: item.following for item in loop.carried}
    live: set[Value] = set()
    waiting = list(wanted)
    while waiting:
        value = waiting.pop()
        if value not in live and value.graph is loop.body:
            live.add(value)
            if value.producer is not None:
                waiting += value.producer.inputs + (
                    value.producer.captures() if value.producer.subgraphs else []
                )
            elif value in following:
                waiting.append(following[value])
    return live


def _needed(
    loop: LoopParts, changing: list[Carried], wanted: list[Carried], results: list[Value]
) -> list[Carried]:
    """Return the wanted carried values, and the changing ones that they or these results depend on."""
    live = _live_values(loop, results + [item.following for item in wanted])
    needed = {*wanted, *[item for item in changing if item.current in live]}
    return [item for item in loop.carried if item in needed]


@PRUNE.rule("Loop", "Scan", keeps_bits=True)
def prune_loop_values(node: Node, build: Builder) -> Outcome:
    """Carried values that never change become captures; those and the outputs that nothing needs go."""
    loop = loop_parts(node)
    if loop is None or not can_copy(node):
        return None
    condition = list(loop.body.outputs[: loop.control // 2])
    collected = [index for index, (_, stack) in enumerate(loop.collected) if stack.uses]
    steps = [loop.collected[index][0] for index in collected]
    changing = [item for item in loop.carried if not _never_changes(item)]
    kept = _needed(loop, changing, [item for item in changing if item.last.uses], condition + steps)
    if not kept and _needs_carried_value(node):
        kept = _needed(loop, changing, loop.carried[:1], [])
    if len(kept) + len(collected) == len(node.outputs):
        return None
    dropped = set(loop.carried).difference(kept)
    replacements = {item.last: item.first for item in loop.carried if item in dropped}
    if not any(item.last.uses for item in kept) and not collected:
        return replacements
    # What only a dropped value needs is dead in the copy, whatever it reads.
    bound = {item.current: item.first for item in loop.carried if item in dropped}
    body = copy_body(loop.body, bound, condition + [item.following for item in kept] + steps, build)
    attributes: dict[str, Any] = {"body": body}
    for name in ("scan_output_axes", "scan_output_directions"):
        if listed := node.attr(name):
            attributes[name] = [listed[index] for index in collected] or None
    inputs = [
        *node.inputs[: loop.control],
        *[item.first for item in kept],
        *node.inputs[loop.control + len(loop.carried) :],
    ]
    olds = [item.last for item in kept] + [loop.collected[index][1] for index in collected]
    outputs = build.like_all(node, *[v if v.name else None for v in inputs], outputs=len(olds), **attributes)
    return replacements | dict(zip(olds, outputs, strict=True))


def _never_changes(item: Carried) -> bool:
    # A body may declare an optional where it is given a plain value, and then read it as one.
    is_plain = item.current.container is None and item.last.container is None
    return is_plain and behind_identity(item.following) in (item.current, item.first)


def _needs_carried_value(node: Node) -> bool:
    """A Loop needs one before opset 11, and where its list of inputs would end in a skipped one."""
    return node.op == "Loop" and (node.version < 11 or node.input(1) is None)


def _trips(loop: Node) -> int | None:
    """Return 0 or 1 for a Loop that provably makes just so many trips."""
    count = loop.inputs[0].scalar if loop.input(0) else None
    starts = loop.inputs[1].scalar if loop.input(1) else True
    if starts is False or (count is not None and count <= 0):
        return 0
    return 1 if count == 1 and starts else None


@PRUNE.rule("Loop", keeps_bits=True)
def inline_short_loop(node: Node, build: Builder) -> Outcome:
    """A Loop of no trips passes its inputs on, and one of a single trip becomes its body."""
    loop = loop_parts(node)
    trips = None if loop is None else _trips(node)
    if loop is None or trips is None or not can_copy(node):
        return None
    if any(value.container is not None for item in loop.carried for value in item):
        return None
    if trips == 0:
        # After no trip, the shape of a stack is the runtime's guess.
        return (
            None
            if any(stack.uses for _, stack in loop.collected)
            else {c.last: c.first for c in loop.carried}
        )
    bound = {item.current: item.first for item in loop.carried}
    for value, start in zip(loop.body.inputs, (np.int64(0), np.True_), strict=False):
        if value.static_shape is None and any(reader.op not in ("", "Identity") for reader, _ in value.uses):
            return None
        bound[value] = build.const(np.full(value.static_shape or (), start))
    if loop.body.inputs[1].static_shape is None and loop.body.inputs[1] in map(
        behind_identity, loop.body.outputs[1:]
    ):
        return None
    results = build.inline(loop.body, bound)[1:]
    count = len(loop.carried)
    results[count:] = [build.unsqueeze(step, [0]) for step in results[count:]]
    return dict(zip(node.outputs, results, strict=True))


@SEQUENCES.rule("Loop", keeps_bits=True)
def collect_instead_of_appending(node: Node, build: Builder) -> Outcome:
    """A list that a Loop appends to on every trip, only to be stacked, becomes an output that it collects."""
    loop = loop_parts(node)
    if loop is None or not can_copy(node) or (len(loop.carried) == 1 and _needs_carried_value(node)):
        return None
    for item in loop.carried:
        append, stack = (
            item.following.sole_producer("SequenceInsert"),
            item.last.sole_user("ConcatFromSequence"),
        )
        if (
            append is None
            or stack is None
            or not item.first.made_by("SequenceEmpty")
            or not stack.attr("new_axis")
        ):
            continue
        if append.inputs[0] is not item.current or len(item.current.uses) > 1 or append.input(2):
            continue
        is_counter = append.inputs[1] is loop.body.inputs[0]
        if append.inputs[1].dtype not in MOVABLE or (is_counter and build.target.has_quirk("loop-counter")):
            continue
        kept = [other for other in loop.carried if other is not item]
        returned = [
            loop.body.outputs[0],
            *[other.following for other in kept],
            *[step for step, _ in loop.collected],
        ]
        body = copy_body(loop.body, {item.current: item.first}, [*returned, append.inputs[1]], build)
        olds = [other.last for other in kept] + [value for _, value in loop.collected]
        inputs = [node.input(0), node.input(1), *[other.first for other in kept]]
        *outputs, collected = build.like_all(node, *inputs, outputs=len(olds) + 1, body=body)
        if (stacked := stacked_along(collected, 0, stack, build)) is not None:
            return dict(zip(olds, outputs, strict=True)) | {stack.output: stacked}
    return None


def _always_runs(node: Node) -> bool:
    """Tell whether the body runs at least once."""
    if node.op == "Scan":
        shape, axis = node.inputs[-1].shape, (node.attr("scan_input_axes") or [0])[-1]
        return node.version >= 9 and bool(shape) and at_least((shape or ())[axis], 1)
    count = known_elements(node.inputs[0]) if node.input(0) else (1,)
    starts = node.input(1) is None or known_elements(node.inputs[1]) == (1,)
    return starts and count is not None and len(count) == 1 and at_least(count[0], 1)


@HOIST.rule("Loop", "Scan", exact=True)
def hoist_loop_invariants(node: Node, build: Builder) -> Outcome:
    """What every trip would compute alike is computed before the loop, if that cannot make a run fail."""
    body, always_runs = node.attr("body"), _always_runs(node)
    moved: dict[Value, Value] = {}
    for inner in body:
        inputs = [moved.get(value, value) if value.name else None for value in inner.inputs]
        if any(value is not None and value.graph is body for value in inputs) or not is_movable(inner, build):
            continue
        # An output would need an Identity in its place, and quantization stays with what it wraps.
        if any(value.is_output for value in inner.outputs) or is_quantized(inner):
            continue
        outputs = build.like_all(inner, *inputs)
        if always_runs or (outputs[0].producer is not None and cannot_fail(outputs[0].producer)):
            moved.update(zip(inner.outputs, outputs, strict=True))
    return moved or None
