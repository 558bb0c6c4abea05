"""Get an operator's function body from ONNX's schemas, and fit it to the model's opset.

ONNX writes each body for one opset, often a later one than the operator's own. Most of the
operators in it have only gained element types since, and serve as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import FunctionProto, helper

from onnxfold.ir import Model, Node, Value, dtypes
from onnxfold.ir.operators import NEWEST_OPSET, Operator, operator
from onnxfold.ops.traits import REDEFINED
from onnxfold.passes.common.schema_bodies import body_at, has_typed_inputs, why_body_differs
from onnxfold.passes.convert.adapter import Converted
from onnxfold.passes.convert.expansions import (
    expand_group_normalization,
    expand_layer_normalization,
    expand_packed_rotation,
    has_packed_heads,
)
from onnxfold.passes.convert.signature import UnconvertibleError
from onnxfold.rewrite import Builder, Outcome

_MVN_EPSILON = 1e-9  # As in ONNX's body.


def body_for(node: Node, model: Model) -> FunctionProto | str | None:
    """Return the body, or why it cannot be used; None if the operator has none at any opset."""
    owner = _first_with_body(node.operator)
    if owner is None:
        return None
    if reason := why_body_differs(node):
        return reason
    schema: Any = owner.schema  # Its stubs lack the calls that are needed here.
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    version = max((number for number in versions if number <= model.opset), default=min(versions))
    advice = f"; --opset {version} would allow it" if version > model.opset else ""
    if not _is_alike(node.operator, owner, list(node.attributes), len(node.inputs)):
        return f"ONNX defines no function body for it at opset {model.opset}{advice}"
    if not has_typed_inputs(node):
        return "the types of its inputs are not known"
    function = body_at(schema, version, node)
    if not function.node:
        return "ONNX defines no function body for these attributes and inputs"
    misfit = _fit(function, node, model)
    return (
        f"its function body needs a {misfit} that opset {model.opset} lacks{advice}" if misfit else function
    )


@cache
def _first_with_body(op: Operator) -> Operator | None:
    """Return the operator, or else its first later version, that has a body."""
    for opset in [op.opset] if "::" in op.key else range(op.opset, NEWEST_OPSET + 1):
        later = operator(op.domain, op.name, opset)
        schema: Any = later.schema
        if schema is not None and (schema.has_function or schema.has_context_dependent_function):
            return later
    return None


def _is_alike(ours: Operator, theirs: Operator, attributes: list[str], inputs: int) -> bool:
    """Tell whether a node with these attributes and this many inputs means the same in both versions."""
    if ours.schema is None or theirs.schema is None:
        return False
    if ours.version == theirs.version:
        return True
    if min(ours.version, theirs.version) < REDEFINED.get(ours.name, 0) <= max(ours.version, theirs.version):
        return False
    schemas = (ours.schema, theirs.schema)
    shared = ours.schema.attributes.keys() & theirs.schema.attributes.keys()
    # An attribute that became an input, as `axes` did, leaves the older version with one that is not shared.
    older = min(schemas, key=lambda schema: schema.since_version)
    return (
        {*attributes, *older.attributes} <= shared
        and all(ours.defaults.get(name) == theirs.defaults.get(name) for name in shared)
        and all(schema.min_input <= inputs <= schema.max_input for schema in schemas)
    )


def _fit(function: FunctionProto, call: Node, model: Model) -> str | None:
    """Edit the body to suit the call and the model's opset; return an operator that cannot be made to."""
    # A body leaves out the optional outputs that the call does.
    for index in reversed(range(len(function.output))):
        if index >= len(call.outputs):
            del function.output[index]
        elif not call.outputs[index].name:
            function.output[index] = function.input[0]
    written_for = next((entry.version for entry in function.opset_import if not entry.domain), model.opset)
    types = {name: value.dtype for name, value in zip(function.input, call.inputs, strict=False)}
    for node in function.node:
        ours = model.operator(node.op_type)
        if node.domain or node.op_type == "Constant":  # Constants become initializers.
            continue
        if node.op_type == "CastLike" and types.get(node.input[1]):
            cast = helper.make_node("Cast", node.input[:1], node.output, to=types[node.input[1]])
            node.CopyFrom(cast)
        elif not _is_alike(
            ours, operator("", node.op_type, written_for), [a.name for a in node.attribute], len(node.input)
        ):
            return node.op_type
    for entry in function.opset_import:
        entry.version = entry.version if entry.domain else model.opset
    return None


# These spell out the operators whose bodies in ONNX cancel, overflow or refuse some shapes.


def _softplus(node: Node, build: Builder) -> Converted:
    x, op = node.inputs[0], build.op
    tail = op("Log", op("Add", op("Exp", op("Neg", op("Abs", x))), build.const(1, x.dtype)))
    return op("Add", op("Relu", x), tail)


def _log_sum_exp(node: Node, build: Builder) -> Converted:
    x, axes, keeps = node.inputs[0], node.ints("axes", 1), bool(node.attr("keepdims"))
    if axes is None:
        raise UnconvertibleError("its axes are not constant")
    if not axes and node.attr("noop_with_empty_axes"):
        return x
    end = float(np.finfo(dtypes.to_numpy(x.dtype)).max)

    def largest(keepdims: bool) -> Value:  # Finite, since inf - inf would give NaN.
        return build.clip(build.reduce("ReduceMax", x, axes, keepdims), -end, end)

    total = build.reduce("ReduceSum", build.op("Exp", build.op("Sub", x, largest(True))), axes, keeps)
    return build.op("Add", build.op("Log", total), largest(keeps))


def _mean_variance(node: Node, build: Builder) -> Converted:
    x, axes, op = node.inputs[0], node.attr("axes"), build.op
    deviation = op("Sub", x, build.reduce("ReduceMean", x, axes))
    spread = op("Sqrt", build.reduce("ReduceMean", op("Mul", deviation, deviation), axes))
    return op("Div", deviation, op("Add", spread, build.const(_MVN_EPSILON, x.dtype)))


_BODIES: dict[str, Callable[[Node, Builder], Converted]] = {
    "GroupNormalization": expand_group_normalization,
    "LayerNormalization": expand_layer_normalization,
    "MeanVarianceNormalization": _mean_variance,
    "ReduceLogSumExp": _log_sum_exp,
    "RotaryEmbedding": expand_packed_rotation,
    "Softplus": _softplus,
}


def has_stable_body(node: Node) -> bool:
    if node.op not in _BODIES or (node.op == "RotaryEmbedding" and not has_packed_heads(node)):
        return False
    dtype = node.inputs[0].dtype
    return dtype in dtypes.FLOATS and not (node.op == "ReduceLogSumExp" and dtype == dtypes.BFLOAT16)


def stable_body(node: Node, build: Builder) -> Outcome:
    try:
        staged = _BODIES[node.op](node, build)
    except UnconvertibleError as error:
        return str(error)
    return dict(zip(node.outputs, staged, strict=False)) if isinstance(staged, Sequence) else staged
