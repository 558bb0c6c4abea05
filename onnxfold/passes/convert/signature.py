"""What the schemas say about moving a node to another version of its operator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx.defs import OpSchema

from onnxfold.ir import Node, dtypes
from onnxfold.ir.operators import Operator
from onnxfold.ops.traits import EARLY_NEGATIVE_AXES, VALUE_SINCE

_NEGATIVE_AXES_SINCE = 11
# These only concern types that the older operator refuses, or state what it did anyway.
_DISPENSABLE = frozenset({"saturate", "round_mode", "stash_type"})
_OPTIONAL = OpSchema.FormalParameterOption.Optional


class UnconvertibleError(Exception):
    """A node has no equivalent at the new opset. The message says why."""


def check_attribute_types(node: Node) -> None:
    """Refuse a malformed attribute, which could not be written again under the schema's type."""
    specs = node.operator.schema.attributes if node.operator.schema else {}
    for attribute in node.proto.attribute if node.proto else ():
        spec = specs.get(attribute.name)
        is_own = attribute.name not in (node.overrides or ())
        if is_own and spec is not None and attribute.type != int(spec.type):  # type: ignore[call-overload]
            raise UnconvertibleError(f"its attribute {attribute.name!r} has the wrong type")


def check_class_weights(node: Node) -> None:
    """Refuse a loss without one weight for each class. onnx notices that at some opsets only."""
    if node.op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss") and (weights := node.input(2)):
        sizes = [*(node.inputs[0].shape or ())[1:2], *(weights.shape or ())]
        if len({size for size in sizes if isinstance(size, int)}) > 1:
            raise UnconvertibleError("it does not have one weight for each class")


def carried_attributes(node: Node, target: Operator, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that mean at the target what the node's do now, with the changes applied."""
    if target.schema is None:
        raise UnconvertibleError(f"that opset has no {target.name}")
    known, defaults = target.schema.attributes, node.operator.defaults
    attributes = {name: v for name, v in defaults.items() if target.defaults.get(name, v) != v}
    attributes = {**attributes, **node.attributes, **changes}
    carried = {}
    for name, value in attributes.items():
        if value is None:
            continue
        if isinstance(value, str) and VALUE_SINCE.get((node.op, name, value), 0) > target.opset:
            raise UnconvertibleError(f"that opset has no {name} {value!r}")
        if name in known:
            carried[name] = value
        elif not _is_neutral(node, name, value):
            raise UnconvertibleError(f"that opset has no attribute {name!r}")
    if target.opset < _NEGATIVE_AXES_SINCE and target.name not in EARLY_NEGATIVE_AXES:
        _count_axes_from_front(node, carried)
    return carried


def _is_neutral(node: Node, name: str, value: Any) -> bool:
    if name == "dilations":
        return all(step == 1 for step in value)
    return name in _DISPENSABLE or value == node.operator.defaults.get(name)


def _count_axes_from_front(node: Node, attributes: dict[str, Any]) -> None:
    def from_front(axis: int) -> int:
        rank = (node.output if node.op == "Unsqueeze" else node.inputs[0]).rank
        if axis < 0 and rank is None:
            raise UnconvertibleError("that opset has no negative axes, and the rank is not known")
        return axis + (rank or 0) if axis < 0 else axis

    if "axis" in attributes:
        attributes["axis"] = from_front(attributes["axis"])
    if "axes" in attributes:
        attributes["axes"] = tuple(map(from_front, attributes["axes"]))


def check_signature(node: Node, target: Operator) -> None:
    """Refuse a node whose inputs or outputs the target's schema does not allow."""
    schema = target.schema
    if schema is None:
        raise UnconvertibleError(f"that opset has no {target.name}")
    for kind, values, formals, most in (
        ("input", node.inputs, schema.inputs, schema.max_input),
        ("output", node.outputs, schema.outputs, schema.max_output),
    ):
        for index, formal in enumerate(formals):
            is_required = formal.option != _OPTIONAL and formal.min_arity > 0
            if is_required and not (index < len(values) and values[index].name):
                raise UnconvertibleError(f"that opset requires the {kind} {formal.name!r}")
        for index, value in enumerate(values):
            if index >= most:
                raise UnconvertibleError(f"that opset has no {kind} number {index + 1}")
            formal = formals[min(index, len(formals) - 1)]
            if value.container is not None:
                name = (value.container.WhichOneof("value") or "").removesuffix("_type")
                allowed = any(item.startswith(name[:3]) for item in formal.types)
            else:
                name = dtypes.name(value.dtype)
                allowed = not value.dtype or f"tensor({name})" in formal.types
            if not allowed:
                raise UnconvertibleError(f"that opset's {target.name} has no {name} {kind} {formal.name!r}")
