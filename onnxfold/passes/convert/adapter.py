"""The table of adapters, and what they share. An adapter stages one node's meaning at the new opset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from onnxfold.infer import known_elements
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero, zero_implies_zero
from onnxfold.passes.convert.signature import UnconvertibleError, carried_attributes, check_signature
from onnxfold.rewrite import Builder
from onnxfold.rewrite.stage import Operand

# The node still has its old operator, and the builder the new opset. None means that the schemas suffice.
Converted: TypeAlias = Value | Sequence[Value] | None
Adapter: TypeAlias = Callable[[Node, Builder], Converted]

ADAPTERS: dict[str, Adapter] = {}  # For operators whose form or meaning changed.
EXPANSIONS: dict[str, Adapter] = {}  # For operators that the new opset lacks.


def _registrar(table: dict[str, Adapter], operators: Sequence[str]) -> Callable[[Adapter], Adapter]:
    def register(function: Adapter) -> Adapter:
        table.update(dict.fromkeys(operators, function))
        return function

    return register


def adapts(*operators: str) -> Callable[[Adapter], Adapter]:
    return _registrar(ADAPTERS, operators)


def expands(*operators: str) -> Callable[[Adapter], Adapter]:
    return _registrar(EXPANSIONS, operators)


def crosses(node: Node, build: Builder, opset: int) -> bool:
    """Tell whether the conversion passes the change that this opset made, in either direction."""
    return (node.version >= opset) != (build.opset >= opset)


def rebuild(node: Node, build: Builder, *inputs: Operand, op: str = "", **changes: Any) -> list[Value]:
    """Stage the node at the new opset with these inputs and changed attributes; None removes one."""
    target = build.model.operator(op or node.op)
    attributes = carried_attributes(node, target, changes)
    count = max(index for index, value in enumerate(node.outputs) if value.name) + 1
    outputs = build.ops(target.name, *inputs, outputs=count, **attributes)
    staged = build.staged[-1]
    staged.name = node.name
    check_signature(staged, target)
    return outputs


def integers(node: Node, name: str, index: int) -> list[int]:
    """Read integers from an attribute or an input, for an opset that wants them as an attribute."""
    value = node.input(index)
    found = node.attributes.get(name, ()) if value is None else known_elements(value)
    if found is None or not all(isinstance(item, int) for item in found):
        raise UnconvertibleError(f"its input {name!r} is not constant")
    return [item for item in found if isinstance(item, int)]


def rank_of(value: Value) -> int:
    if value.rank is None:
        raise UnconvertibleError("the rank of its input is not known")
    return value.rank


def size_of(value: Value, axis: int) -> int:
    size = None if value.shape is None else value.shape[axis]
    if not isinstance(size, int):
        raise UnconvertibleError(f"axis {axis} of its input has no fixed size")
    return size


def reshape_like(build: Builder, value: Value, like: Value) -> Value:
    return reshape_literally(build, value, build.op("Shape", like))


def reshape_literally(build: Builder, x: Value, target: Value) -> Value:
    """Stage a Reshape in which a 0 is a size. Before opset 14, it always copies the input's size."""
    if build.opset >= 14:
        return build.op("Reshape", x, target, allowzero=1)
    if not copies_only_zeros(x, target):
        # All elements go on one last axis, after a 0 for each 0 of the target and a 1 for each other size.
        ones = build.op("Expand", [1], build.op("Shape", target))
        flags = build.op("Cast", build.op("Cast", target, to=dtypes.BOOL), to=dtypes.INT64)
        flat = build.reshape(x, build.concat([ones, build.const([-1])], 0))
        x = build.op("Expand", flat, build.concat([flags, build.const([1])], 0))
    return build.reshape(x, target)


def copies_only_zeros(x: Value, target: Value) -> bool:
    """Tell whether it makes no difference that a 0 in a Reshape's target stands for x's size."""
    sizes, own = known_elements(target), x.shape or ()
    if x.shape is not None and all(map(is_nonzero, own)):
        return True  # A tensor with elements fits no size of 0.
    return sizes is not None and all(
        zero_implies_zero(size, own[axis] if axis < len(own) else 1) for axis, size in enumerate(sizes)
    )
