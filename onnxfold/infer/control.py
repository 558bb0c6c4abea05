"""Facts of If, Loop and Scan, and of their bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxfold.infer.elements import known_elements
from onnxfold.infer.facts import copy_type, refine_elements, refine_shape
from onnxfold.infer.registry import Partial, axis_in
from onnxfold.infer.types import adopt_type
from onnxfold.ir import Dim, Graph, Node, Shape, Value, dtypes
from onnxfold.ir.dim import Atom, Poly, symbol, symbols_of
from onnxfold.ir.dim_bounds import at_least, upper_bound

_MAX_TRIPS = 2**62
_MAX_TRIALS = 4
# Each level of trials multiplies the work, so deeper loops assume nothing about what they carry.
_MAX_TRIAL_DEPTH = 2

InferBody = Callable[[Graph], None]


def infer_control(node: Node, infer_body: InferBody) -> bool:
    """Infer a node that has bodies; tell whether the facts of its outputs changed."""
    before = [(v.dtype, v.container is None, v.shape, v.symbolic) for v in node.outputs]
    if node.op == "If" and len(node.subgraphs) == 2:
        _infer_if(node, infer_body)
    elif node.op == "Loop" and len(node.subgraphs[0].inputs) == len(node.inputs) >= 2:
        _infer_loop(node, infer_body)
    elif node.op == "Scan" and node.version >= 9 and len(node.subgraphs[0].inputs) == len(node.inputs):
        _infer_scan(node, infer_body)
    else:
        for body in node.subgraphs:
            _adopt_declared_types(body.inputs)
            infer_body(body)
    _adopt_declared_types(node.outputs)
    return before != [(v.dtype, v.container is None, v.shape, v.symbolic) for v in node.outputs]


def _adopt_declared_types(values: Sequence[Value]) -> None:
    for value in values:
        if value.declared is not None:
            adopt_type(value, value.declared.type)


def _agreed(first: Partial, second: Partial) -> Partial:
    if first is None or second is None or len(first) != len(second):
        return None
    return [a if a == b else None for a, b in zip(first, second, strict=True)]


def taken_branch(node: Node) -> Graph | None:
    """Return the branch that an If takes on every run."""
    condition = known_elements(node.inputs[0]) if node.inputs else None
    if condition not in ((0,), (1,)):
        return None
    branch: Graph | None = node.attr("then_branch" if condition == (1,) else "else_branch")
    return branch


def _infer_if(node: Node, infer_body: InferBody) -> None:
    for body in node.subgraphs:
        infer_body(body)
    if (taken := taken_branch(node)) is not None:
        for value, result in zip(node.outputs, taken.outputs, strict=False):
            refine_shape(value, result.shape)
            refine_elements(value, known_elements(result))
    # The branches share no symbol of their own, so whatever they agree on is about outer ones.
    for value, first, second in zip(node.outputs, *[body.outputs for body in node.subgraphs], strict=False):
        if (first.container is None) == (second.container is None):
            copy_type(value, first)
            copy_type(value, second)
        refine_shape(value, _agreed(first.shape, second.shape))
        refine_elements(value, _agreed(known_elements(first), known_elements(second)))


def _infer_loop(node: Node, infer_body: InferBody) -> None:
    body = node.subgraphs[0]
    counter, condition, *carried = body.inputs
    counter.dtype, condition.dtype = dtypes.INT64, dtypes.BOOL
    # Runtimes give these two the rank that the body declares.
    for value in (counter, condition):
        declared = adopt_type(value, value.declared.type) if value.declared else None
        if declared is not None and all(dim == 1 for dim in declared):
            refine_shape(value, declared if value is counter or _passes_condition_on(body) else None)
    trips = (known_elements(node.inputs[0]) or [None])[0] if node.input(0) else None
    if counter.symbolic is None and counter.shape is not None:
        last = _MAX_TRIPS if trips is None else min(max(upper_bound(trips) - 1, 0), _MAX_TRIPS)
        refine_elements(counter, [symbol(high=last)])
    _carry(node, node.inputs[2:], carried, body.outputs[1:], infer_body)
    starts = node.input(1) is None or known_elements(node.inputs[1]) == (1,)
    runs = starts and (node.input(0) is None or (trips is not None and at_least(trips, 1)))
    goes_on = _passes_condition_on(body) or (bool(body.outputs) and known_elements(body.outputs[0]) == (1,))
    outer = _outer_symbols(node)
    for value, step in zip(node.outputs[len(carried) :], body.outputs[1 + len(carried) :], strict=False):
        copy_type(value, step)
        # After no trip at all, even the rank is the runtime's guess.
        if runs and step.shape is not None:
            refine_shape(value, [trips if goes_on else None, *_outside(step.shape, outer)])


def _passes_condition_on(body: Graph) -> bool:
    returned = body.outputs[0] if body.outputs else None
    if returned is not None and (copy := returned.made_by("Identity")) is not None:
        returned = copy.inputs[0]
    return returned is body.inputs[1]


def _infer_scan(node: Node, infer_body: InferBody) -> None:
    body = node.subgraphs[0]
    states = len(node.inputs) - node.attr("num_scan_inputs", 0)
    axes = node.attr("scan_input_axes") or [0] * len(node.inputs)
    length: Dim | None = None
    for source, value, axis in zip(node.inputs[states:], body.inputs[states:], axes, strict=False):
        copy_type(value, source)
        if source.shape and -len(source.shape) <= axis < len(source.shape):
            sizes = list(source.shape)
            length = sizes.pop(axis)
            refine_shape(value, sizes)
    _carry(node, node.inputs[:states], body.inputs[:states], body.outputs, infer_body)
    axes = node.attr("scan_output_axes") or [0] * len(node.outputs)
    outer = _outer_symbols(node)
    for value, step, axis in zip(node.outputs[states:], body.outputs[states:], axes, strict=False):
        copy_type(value, step)
        if step.shape is not None and -len(step.shape) - 1 <= axis <= len(step.shape):
            runs = length is not None and at_least(length, 1)
            stacked = [dim if runs else None for dim in _outside(step.shape, outer)]
            stacked.insert(axis_in(axis, len(stacked) + 1), length)
            refine_shape(value, stacked)


def _outer_symbols(node: Node) -> frozenset[Atom]:
    values = [*node.inputs, *node.captures()]
    return symbols_of(dim for value in values for dim in (*(value.shape or ()), *(value.symbolic or ())))


def _outside(shape: Shape, outer: frozenset[Atom]) -> list[Dim | None]:
    """Forget the sizes that depend on a body's own symbols, which stand for one trip only."""
    return [None if isinstance(dim, Poly) and not dim.symbols <= outer else dim for dim in shape]


def _carry(
    node: Node,
    firsts: Sequence[Value],
    inputs: Sequence[Value],
    nexts: Sequence[Value],
    infer_body: InferBody,
) -> None:
    """Give the carried values, inside and after the loop, the sizes that no trip changes."""
    body = node.subgraphs[0]
    _adopt_declared_types(inputs)
    for value, first in zip(inputs, firsts, strict=True):
        copy_type(value, first)
    kept: Sequence[Partial] = [first.shape for first in firsts]
    # That every trip starts with a shape does not show that the last one ends with it.
    if any(
        first.shape is not None and not first.shape == value.shape == following.shape
        for value, first, following in zip(inputs, firsts, nexts, strict=False)
    ):
        kept = _invariant_shapes(body, inputs, nexts, kept, infer_body)
    for value, shape in zip(inputs, kept, strict=True):
        refine_shape(value, shape)
    infer_body(body)
    for last, value, following, shape in zip(node.outputs, inputs, nexts, kept, strict=False):
        copy_type(last, following if value.container is not None else value)
        refine_shape(last, shape)


def _invariant_shapes(
    body: Graph,
    inputs: Sequence[Value],
    nexts: Sequence[Value],
    guess: Sequence[Partial],
    infer_body: InferBody,
) -> Sequence[Partial]:
    """Weaken a guess until one trip that starts from it also ends in it. Leave no trace of the trials."""
    nothing = [None] * len(inputs)
    if len(nexts) < len(inputs) or _loop_depth(body) > _MAX_TRIAL_DEPTH:
        return nothing
    saved = [(v, v.shape, v.symbolic) for graph in body.graphs() for v in graph.values() if v.const is None]
    carried = set(inputs)
    try:
        for _ in range(_MAX_TRIALS):
            for value, *_facts in saved:
                if value.graph is not body or value.producer is not None or value in carried:
                    value.shape = value.symbolic = None
            for value, shape in zip(inputs, guess, strict=True):
                refine_shape(value, shape)
            infer_body(body)
            held = [_agreed(shape, following.shape) for shape, following in zip(guess, nexts, strict=False)]
            if all(new == (old if old is None else list(old)) for old, new in zip(guess, held, strict=True)):
                return held
            guess = held
        return nothing
    finally:
        for value, shape, symbolic in saved:
            value.shape, value.symbolic = shape, symbolic


def _loop_depth(graph: Graph) -> int:
    depth = 0
    while (owner := graph.owner) is not None:
        depth += owner.op != "If"
        graph = owner.graph
    return depth
