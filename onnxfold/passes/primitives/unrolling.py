"""Write out the trips of a Loop or Scan whose number is known."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.ir import Graph, Node, Value, dtypes
from onnxfold.ops.accessors import from_front, is_pure
from onnxfold.passes.common.advice import how_to_fix
from onnxfold.passes.control_flow.bodies import LoopParts, behind_identity, can_copy, loop_parts
from onnxfold.passes.primitives.speller import NoSpellingError, Speller, known_rank
from onnxfold.rewrite import Builder


@dataclass(frozen=True)
class LoopOptions:
    max_trips: int = field(
        default=1024, metadata={"help": "The most trips of one loop that are written out."}
    )
    max_nodes: int = field(default=50_000, metadata={"help": "The most nodes that all loops may become."})


@dataclass
class _Spent:
    outlives_facts = True
    nodes: int = 0
    # Only writing the trips out shows that they are too many, so that is done once.
    endless: dict[Node, str] = field(default_factory=dict)


def unrolled(node: Node, build: Builder) -> dict[Value, Value] | str:
    """Stage what replaces each output, or say why not."""
    if (loop := loop_parts(node)) is None or not can_copy(node):
        return "it has the batch axis of opset 8, or a body that cannot be copied"
    if not is_pure(node):
        return (
            "its body draws random numbers or has an unknown operator, whose copies would not share a state"
        )
    if any(_is_optional(item.current) != _is_optional(item.first) for item in loop.carried):
        return "it carries an optional"
    try:
        results = _loop(node, loop, build) if node.op == "Loop" else _scan(node, loop, build)
    except NoSpellingError as error:
        return str(error)
    build.context.state(_Spent).nodes += sum(1 for staged in build.staged for _ in staged.walk())
    return {old: new for old, new in zip(node.outputs, results, strict=True) if new is not None}


def _is_optional(value: Value) -> bool:
    return value.container is not None and value.container.HasField("optional_type")


def _loop(node: Node, loop: LoopParts, build: Builder) -> list[Value | None]:
    """The condition is followed trip by trip, so `while i < 5` counts as known too."""
    count, start, spent = node.input(0), node.input(1), build.context.state(_Spent)
    trips = None if count is None else _count(count, build)
    counter, condition = loop.body.inputs[:2]
    if node in spent.endless:
        raise NoSpellingError(spent.endless[node])
    if trips is not None and _never_stops_early(loop.body):
        _check_limits(node, trips, build)
    going = build.const(np.full(_declared_shape(condition), True if start is None else _holds(start)))
    carried = [item.first for item in loop.carried]
    steps: list[list[Value]] = []
    while (trips is None or len(steps) < trips) and _holds(going):
        try:
            _check_limits(node, len(steps) + 1, build, "or more ")
        except NoSpellingError as error:
            spent.endless[node] = str(error)
            raise
        number = build.const(np.full(_declared_shape(counter), len(steps), np.int64))
        going, *results = build.inline(
            loop.body, dict(zip(loop.body.inputs, [number, going, *carried], strict=True))
        )
        if start is None and not _holds(going):
            raise NoSpellingError("it has no condition, but its body gives one, and runtimes differ on that")
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    stacks = [_stacked([step[i] for step in steps], 0, *pair, build) for i, pair in enumerate(loop.collected)]
    return [*carried, *stacks]


def _count(count: Value, build: Builder) -> int:
    known = known_elements(count)
    if known and isinstance(known[0], int):
        return max(known[0], 0)
    flag = how_to_fix(build.model, count, known) if known else ""
    raise NoSpellingError(_unknown(flag))


def _unknown(flag: str) -> str:
    return "its number of trips is not known; " + (
        f"{flag} would fix it" if flag else "it depends on the data"
    )


def _holds(condition: Value) -> bool:
    known = known_elements(condition)
    if known not in ((0,), (1,)):
        raise NoSpellingError("whether it goes on depends on the data")
    return known == (1,)


def _never_stops_early(body: Graph) -> bool:
    return behind_identity(body.outputs[0]) is body.inputs[1] or known_elements(body.outputs[0]) == (1,)


def _declared_shape(value: Value) -> tuple[int, ...]:
    """Runtimes give the counter and the condition the rank that the body declares."""
    return (
        (1,) * len(value.declared.type.tensor_type.shape.dim) if value.declared else value.static_shape or ()
    )


def _scan(node: Node, loop: LoopParts, build: Builder) -> list[Value | None]:
    sources = node.inputs[len(loop.carried) :]
    known_rank(*sources)
    listed = zip(sources, node.attr("scan_input_axes") or [0] * len(sources), strict=True)
    axes = [axis for x, given in listed for axis in from_front([given], x.rank) or ()]
    sizes = [(x.shape or ())[axis] for x, axis in zip(sources, axes, strict=True)]
    trips = next((size for size in sizes if isinstance(size, int)), None)
    if trips is None:
        raise NoSpellingError(_unknown(how_to_fix(build.model, sources[0], sizes)))
    _check_limits(node, trips, build)
    backward = node.attr("scan_input_directions") or [0] * len(sources)
    carried, steps = [item.first for item in loop.carried], []
    for trip in range(trips):
        places = [trips - 1 - trip if is_backward else trip for is_backward in backward]
        pieces = [_piece(*where, build) for where in zip(sources, axes, places, strict=True)]
        results = build.inline(loop.body, dict(zip(loop.body.inputs, carried + pieces, strict=True)))
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    zeros = [0] * len(loop.collected)
    ways = zip(
        node.attr("scan_output_axes") or zeros, node.attr("scan_output_directions") or zeros, strict=True
    )
    return [
        *carried,
        *[
            _stacked([step[i] for step in steps[:: -1 if prepends else 1]], axis, *loop.collected[i], build)
            for i, (axis, prepends) in enumerate(ways)
        ],
    ]


def _piece(x: Value, axis: int, place: int, build: Builder) -> Value:
    return Speller(build).first(
        lambda: build.op("Gather", x, build.const(place), axis=axis),
        lambda: build.squeeze(build.slice(x, [place], [place + 1], [axis]), [axis]),
    )


def _stacked(steps: list[Value], axis: int, step: Value, stack: Value, build: Builder) -> Value | None:
    if not stack.uses:
        return None
    if steps:
        return build.concat([build.unsqueeze(value, [axis]) for value in steps], axis)
    if step.static_shape is None or step.dtype not in dtypes.ORDINARY:
        raise NoSpellingError("it makes no trip, and the shape of what it would collect is not known")
    return build.const(np.moveaxis(np.zeros((0, *step.static_shape)), 0, axis), step.dtype)


def _check_limits(node: Node, trips: int, build: Builder, vague: str = "") -> None:
    options, spent = build.context.options(LoopOptions), build.context.state(_Spent)
    remedy = "under [passes.unroll-loops] in the config raises it"
    if trips > options.max_trips:
        raise NoSpellingError(
            f"its {trips:,} {vague}trips are over the limit of {options.max_trips:,}; max_trips {remedy}"
        )
    if spent.nodes + trips * _size(node) > options.max_nodes:
        raise NoSpellingError(
            f"its trips would pass the limit of {options.max_nodes:,} nodes; max_nodes {remedy}"
        )


def _size(loop: Node) -> int:
    """Count the nodes of one trip, with those that cut its inputs and stack its outputs, and inner trips."""
    size: int = len(loop.outputs) + loop.attr("num_scan_inputs", 0)
    for node in loop.attr("body"):
        is_counted = node.op == "Loop" and node.input(0) and _never_stops_early(node.attr("body"))
        trips = node.inputs[0].scalar if is_counted else None
        size += sum(1 for _ in node.walk()) if trips is None else max(trips, 0) * _size(node)
    return size
