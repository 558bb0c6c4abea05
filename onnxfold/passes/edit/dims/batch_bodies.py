"""Follow the batch into the bodies of If, Loop and Scan, and out again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from onnxfold.ir import Graph, Node, Value
from onnxfold.ops.traits import RANDOM, SHAPE_READERS
from onnxfold.passes.edit.dims.editor import BakedError, shape_of
from onnxfold.passes.edit.dims.places import Place, Places

Walk = Callable[[Graph], None]


def follow(node: Node, taken: Graph | None, places: Places, walk: Walk) -> None:
    """`taken` is the branch that an If takes on every run. The other may not fit the shapes at all."""
    if not any(value in places for value in (*node.inputs, *node.captures())):
        return
    with places.editor.before(node):
        if node.op not in ("If", "Loop", "Scan") or (node.op == "Scan" and node.version < 9):
            raise BakedError("has no rule by which to follow the batch")
        if node.op != "Scan" and any(value in places for value in node.inputs[:2]):
            raise BakedError("decides once for the whole batch, where its items may disagree")
    if node.op == "If":
        _follow_branches(node, [taken] if taken else node.subgraphs, places, walk)
    else:
        _follow_loop(node, places, walk)


def _follow_branches(node: Node, branches: Sequence[Graph], places: Places, walk: Walk) -> None:
    for branch in branches:
        walk(branch)
    for index, value in enumerate(node.outputs):
        found = [places[result] for branch in branches if (result := branch.outputs[index]) in places]
        if found:
            place = found[0] if len({other[:2] for other in found}) == 1 else Place(0)
            for branch in branches:
                _return_at(branch, index, place, places)
            places.put(value, value.shape, place)


def _return_at(body: Graph, index: int, place: Place, places: Places) -> None:
    with places.editor.before(body.sink):
        body.sink.set_input(index, _at(body.outputs[index], place, places))


def _at(value: Value, place: Place, places: Places) -> Value:
    if (had := places.get(value)) is not None and had[:2] == place[:2]:
        return value
    shape = shape_of(value)
    if len(shape) <= place.axis:
        raise BakedError(f"has no axis for the batch in {value.name!r}")
    if had is not None and places.old > 1:
        raise BakedError(f"has the batch on another axis of {value.name!r} each time")
    return places.spread(value, shape, place, shape[place.axis])


def _follow_loop(node: Node, places: Places, walk: Walk) -> None:
    body, is_loop = node.subgraphs[0], node.op == "Loop"
    first, skipped = (2, 1) if is_loop else (0, 0)  # The trip count and the condition come first.
    count = len(node.inputs) - first - node.attr("num_scan_inputs", 0)
    with places.editor.before(node):
        _enter_scanned(node, count if not is_loop else len(node.inputs), places)
        states = _batched_states(node, first, skipped, count, places)
        for index in states:
            start, inner = node.inputs[first + index], body.inputs[first + index]
            place = places.get(start) or _likely_place(start, places)
            node.set_input(first + index, _at(start, place, places))
            places.put(inner, inner.shape, place)
    walk(body)
    for index in states:
        place = places[body.inputs[first + index]]
        _return_at(body, skipped + index, place, places)
        places.put(node.outputs[index], node.outputs[index].shape, place)
    with places.editor.before(node):
        if is_loop and body.outputs[0] in places:
            raise BakedError("ends once for the whole batch, where its items may disagree")
    axes = node.attr("scan_output_axes") or [0] * len(node.outputs)
    for value, step, axis in zip(node.outputs[count:], body.outputs[skipped + count :], axes, strict=False):
        if (held := places.get(step)) is not None:
            stacked = axis % ((step.rank or 0) + 1)
            places.put(value, value.shape, held._replace(axis=held.axis + (stacked <= held.axis)))


def _likely_place(start: Value, places: Places) -> Place:
    """A state that starts as a constant has no batch yet."""
    shape = shape_of(start)
    return Place(shape.index(places.old) if places.old in shape else 0)


def _enter_scanned(node: Node, first: int, places: Places) -> None:
    axes = node.attr("scan_input_axes") or [0] * len(node.inputs)
    for value, inner, axis in zip(node.inputs[first:], node.subgraphs[0].inputs[first:], axes, strict=False):
        if (place := places.get(value)) is not None:
            scanned = axis % len(shape_of(value))
            if scanned == place.axis:
                raise BakedError("steps through the items of the batch")
            places.put(inner, inner.shape, place._replace(axis=place.axis - (scanned < place.axis)))


def _batched_states(node: Node, first: int, skipped: int, count: int, places: Places) -> list[int]:
    """Return the carried values that come to depend on the items, after any number of trips."""
    body = node.subgraphs[0]
    states = {index for index in range(count) if node.inputs[first + index] in places}
    while True:
        reached = _reached(body, {body.inputs[first + index] for index in states}, places)
        more = {
            i
            for i in range(count)
            if body.outputs[skipped + i] in reached or body.outputs[skipped + i] in places
        }
        if more <= states:
            return sorted(states)
        states |= more


def _reached(body: Graph, starts: Collection[Value], places: Places) -> set[Value]:
    reached = set(starts)
    for node in body:
        read = (*node.inputs, *(node.captures() if node.subgraphs else ()))
        if node.op in RANDOM or (
            node.op not in SHAPE_READERS and any(value in reached or value in places for value in read)
        ):
            reached.update(node.outputs)
    return reached
