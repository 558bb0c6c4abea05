"""Read the bodies of If, Loop and Scan, copy them with another interface, and stack what a body collects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import ValueInfoProto

from onnxfold.ir import Graph, Node, Value
from onnxfold.ops.accessors import is_pure
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple


class Carried(NamedTuple):
    first: Value
    current: Value
    following: Value
    last: Value


class LoopParts(NamedTuple):
    body: Graph
    control: int  # How many inputs come before the carried values: a Loop's trip count and condition.
    carried: list[Carried]
    collected: list[tuple[Value, Value]]  # What each trip gives, and the stack of them.


def loop_parts(node: Node) -> LoopParts | None:
    body = node.attr("body")
    if len(body.inputs) != len(node.inputs) or (node.op == "Scan" and node.version < 9):
        return None
    control = 2 if node.op == "Loop" else 0
    count = len(node.inputs) - control - node.attr("num_scan_inputs", 0)
    results = body.outputs[control // 2 :]
    if count < 0 or len(results) != len(node.outputs):
        return None
    columns = node.inputs[control:], body.inputs[control:], results, node.outputs
    carried = [Carried(*values) for values in zip(*columns, strict=False)][:count]
    return LoopParts(body, control, carried, list(zip(results[count:], node.outputs[count:], strict=True)))


def behind_identity(value: Value) -> Value:
    """Return the value that an output's Identity only gives a name to."""
    identity = value.made_by("Identity")
    return value if identity is None else identity.inputs[0]


def can_copy(node: Node) -> bool:
    """Tell whether the bodies hold no initializer, such as a sparse one, that must stay where it is."""
    return not any(body.initializers for body in node.subgraphs)


def is_movable(node: Node, build: Builder) -> bool:
    """Tell whether a node of a body may be computed in the graph around it instead."""
    if node.subgraphs or node.frozen or node.op == "Identity" or node in build.context.kept:
        return False
    if node.operator.name.endswith("uantizeLinear"):  # Quantization stays with what it wraps.
        return False
    return is_pure(node) and all(value.container is None for value in node.outputs)


def copy_body(body: Graph, bound: Mapping[Value, Value], outputs: Sequence[Value], build: Builder) -> Graph:
    """Copy a body without the inputs in `bound`, which become outer values, and with other outputs."""
    infos = dict(zip(body.outputs, body.output_infos, strict=True))
    with build.body(like=body) as copy:
        inputs = {value: bound.get(value) or build.copy_input(value) for value in body.inputs}
        build.inline(body, inputs, keep_names=True)
        # Names are unique while passes run, and the copy has kept them.
        made = {value.name: value for node in copy for value in node.outputs}
        values = [inputs.get(v) or (made[v.name] if v.graph is body and v.producer else v) for v in outputs]
        copy.set_outputs(values, [infos.get(value, ValueInfoProto(name=value.name)) for value in outputs])
    return copy


def stacked_along(x: Value, axis: int, concat: Node, build: Builder) -> Value | None:
    """Return what a ConcatFromSequence stacks from the slices of `x` along `axis`."""
    wanted, rank = concat.attr("axis"), x.rank
    if not concat.attr("new_axis"):
        return None
    if wanted == axis:
        return x
    if rank is None or not -rank <= wanted < rank:
        return None
    perm = [other for other in range(rank) if other != axis]
    perm.insert(wanted % rank, axis)
    return build.transpose(x, perm)
