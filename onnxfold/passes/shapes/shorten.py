"""Compute each distinct dim or list of dims once, in the fewest nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfold.infer.registry import ELEMENTS
from onnxfold.infer.reshape_target import expand_factors, with_copies
from onnxfold.ir import Node, Shape, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero, zero_implies_zero
from onnxfold.passes.shapes.recipes import (
    MAX_LENGTH,
    Catalog,
    Planner,
    data_readers,
    doomed_with,
    is_guard,
    key_of,
)
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

SHARE = define_pass("share-shapes", Phase.SIMPLIFY, "Compute equal dims once, however they are spelt.")
# Most shape arithmetic dies while simplifying, so what is left is worth the search only after that.
SHORTEN = define_pass(
    "shorten-shapes", Phase.FUSE, "Compute the dims that must stay dynamic in the fewest nodes."
)

_MAX_GROUP = 16


@SHARE.rule(*ELEMENTS, keeps_bits=True)
def share_equal_dims(node: Node, build: Builder) -> Outcome:
    """A value gives way to an earlier one that holds the same dims."""
    value = node.output
    if value.symbolic is None:
        return None
    catalog, key = build.context.state(Catalog), key_of(value)
    for source in node.inputs[:2]:
        if source.symbolic is not None and source.producer is None:
            catalog.add(source)
        if source.symbolic is not None and key_of(source) == key:
            return source
    for equal in catalog.equal_to(key):
        if equal is not value and node.can_read(equal):
            return equal
    if node.op == "Shape":
        catalog.add_measured(node.inputs[0])
    catalog.add(value)
    return None


def _is_plannable(value: Value) -> bool:
    dims = value.symbolic
    return (
        dims is not None and value.dtype == dtypes.INT64 and value.rank in (0, 1) and len(dims) <= MAX_LENGTH
    )


def _plan_all(values: Sequence[Value], place: Node, doomed: set[Node], build: Builder) -> Planner | None:
    planner = Planner(build, place, doomed, [*values, place.output])
    for value in values:
        recipe = planner.plan(value.symbolic or (), value.rank or 0)
        if recipe is None:
            return None
        planner.chosen.append(recipe)
    return planner


@SHORTEN.rule(*ELEMENTS, keeps_bits=True)
def shorten_dim_arithmetic(node: Node, build: Builder) -> Outcome:
    """Shape arithmetic is built anew from its result, where that takes fewer nodes."""
    value = node.output
    if value.symbolic is None or not _is_plannable(value) or is_guard(value, build):
        return None
    doomed = doomed_with([node])
    planner = _plan_all([value], node, doomed, build) if len(doomed) > 1 else None
    if planner is None or len(planner.parts(planner.chosen)) >= len(doomed):
        return None
    return planner.stage(planner.chosen[0])


@SHORTEN.rule("Shape", "Gather", "Slice", "Squeeze", "Unsqueeze", keeps_bits=True)
def bypass_dim_source(node: Node, build: Builder) -> Outcome:
    """The readers of a shape or a dim all get theirs elsewhere, where that takes fewer nodes."""
    value = node.output
    if value.symbolic is None or not 1 < len(value.uses) <= _MAX_GROUP:
        return None
    readers = value.users
    if not all(r.op in ELEMENTS and r.graph is node.graph and _is_plannable(r.output) for r in readers):
        return None
    results = [reader.output for reader in readers]
    doomed = doomed_with(readers)
    planner = _plan_all(results, min(readers, key=lambda reader: reader.order), doomed, build)
    if planner is None:
        return None
    parts = planner.parts(planner.chosen)
    if len(parts) >= len(doomed) or not parts.isdisjoint(readers):
        return None
    return dict(zip(results, map(planner.stage, planner.chosen), strict=True))


@SHORTEN.rule("Shape", keeps_bits=True)
def measure_upstream(node: Node, build: Builder) -> Outcome:
    """A Shape reads an earlier tensor with the same dims, so that operators around its input can merge."""
    x, value = node.inputs[0], node.output
    if x.producer is None or value.symbolic is None or data_readers(x) > 1 or len(value.uses) > _MAX_GROUP:
        return None
    readers = value.users
    picks = all(r.op in ELEMENTS and r.graph is node.graph and _is_plannable(r.output) for r in readers)
    for group in [[node], readers] if picks else [[node]]:
        results, doomed = [member.output for member in group], doomed_with(group)
        # Planned for before the tensor is made, nothing can come from it.
        place = x.producer if x.graph is node.graph else node
        planner = _plan_all(results, place, doomed, build) if place is not node else None
        if planner is not None and len(planner.parts(planner.chosen)) <= len(doomed):
            return dict(zip(results, map(planner.stage, planner.chosen), strict=True))
    return None


@SHORTEN.rule("Reshape", "Expand", keeps_bits=True)
def shorten_target(node: Node, build: Builder) -> Outcome:
    """A computed target is spelt with 0, -1 or 1 where that takes fewer nodes, or one that exists serves."""
    target = node.inputs[1]
    if target.producer is None or len(target.uses) > _MAX_GROUP or next(iter(target.uses))[0] is not node:
        return None
    if is_guard(target, build):
        return None
    group = sorted(target.users, key=lambda reader: reader.order)
    if any(r.op != node.op or r.graph is not node.graph or r.frozen or r.inputs[0] is target for r in group):
        return None
    if any(reader.inputs[0].producer in group for reader in group):
        return None  # The copy would keep reading, and so keep, the node before it.
    spellings = [list(_spellings(reader)) for reader in group]
    doomed = doomed_with([], [target] * len(group))
    planner = Planner(build, group[0], doomed, [target])
    shared = [dims for dims in dict.fromkeys(spellings[0]) if all(dims in others for others in spellings[1:])]
    best = planner.cheapest(
        planner.plan(dims, 1) if len(doomed) > 1 else planner.ready(dims) for dims in shared
    )
    if best is None or len(planner.parts([best])) >= len(doomed):
        # A list that is made further on anyway costs nothing to make here: that one then gives way.
        made_later = (
            dims for dims in shared if dims != target.symbolic and _is_made_later(dims, target, build)
        )
        best = planner.cheapest(planner.plan(dims, 1) for dims in made_later)
        if best is None or not doomed or len(planner.parts([best])) > len(doomed):
            return None
    new = planner.stage(best)
    return {reader.output: build.like(reader, reader.inputs[0], new, allowzero=None) for reader in group}


def _is_made_later(dims: Shape, target: Value, build: Builder) -> bool:
    equals = build.context.state(Catalog).equal_to((dtypes.INT64, (len(dims),), dims))
    return any(equal.graph is target.graph and equal.producer and equal.uses for equal in equals)


def _spellings(node: Node) -> Iterator[Shape]:
    """Yield targets that give the node's output, the plainest first."""
    source, result = node.inputs[0].shape, node.output.shape
    if source is None or result is None or len(result) > MAX_LENGTH:
        return
    if node.op == "Reshape":
        yield from _reshape_spellings(node, source, result)
        return
    factors = expand_factors(source, result)
    yield from (result, factors)
    while len(factors) > 1 and factors[0] == 1 and len(source) == len(result):
        factors = factors[1:]
        yield factors


def _reshape_spellings(node: Node, source: Shape, result: Shape) -> Iterator[Shape]:
    # Without `allowzero`, a size that comes out as 0 copies the input's.
    safe = all(
        zero_implies_zero(size, source[axis]) if axis < len(source) else is_nonzero(size)
        for axis, size in enumerate(result)
    )
    doubtful = [axis for axis, size in enumerate(result) if not is_nonzero(size)]
    if safe:
        yield result
    if node.inputs[1].symbolic is not None and not node.attributes.get("allowzero"):
        yield with_copies(source, node.inputs[1].symbolic)
    for sizes in (result, with_copies(source, result)):
        if safe:
            yield sizes
        for axis in range(len(result)):
            if doubtful in ([], [axis]):
                yield (*sizes[:axis], -1, *sizes[axis + 1 :])
