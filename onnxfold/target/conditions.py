"""The conditions under which a device runs an operator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from onnx import defs

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.operators import Operator
from onnxfold.tuples import NamedTuple

_INDEX_TYPES = frozenset({"tensor(int32)", "tensor(int64)"})
# Their schemas allow int32, but onnx's inference reads Pad's axes as int64, and so does CenterCropPad's body.
_INT64_OPERANDS = {("Pad", 3), ("CenterCropPad", 1)}
_VARIADIC = defs.OpSchema.FormalParameterOption.Variadic


class Choice(NamedTuple):
    """The values that a rank or an attribute may take: those listed, or a range."""

    values: tuple[Any, ...] | None = None
    low: float | None = None
    high: float | None = None

    def admits(self, value: Any) -> bool:
        """A list passes if it is listed whole, or if each of its elements passes."""
        if self.values is not None and value in self.values:
            return True
        if isinstance(value, tuple):
            return all(map(self.admits, value))
        if self.values is not None or not isinstance(value, int | float):
            return False
        return (self.low is None or value >= self.low) and (self.high is None or value <= self.high)

    def __str__(self) -> str:
        if self.values is not None:
            return " or ".join(map(spelt, self.values)) or "none"
        ends = (("at least", self.low), ("at most", self.high))
        return " and ".join(f"{word} {spelt(end)}" for word, end in ends if end is not None)


def spelt(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(spelt, value))}]"
    return f"{value:g}" if isinstance(value, float) else repr(value)


class TensorLimits(NamedTuple):
    """What one tensor must be like. None sets no condition."""

    types: frozenset[int] | None = None
    rank: Choice | None = None
    constant: bool | None = None
    given: bool | None = None

    def complaint(self, value: Value | None) -> str | None:
        """Return the end of a sentence about the value that says what is wrong; None if it passes."""
        if value is None:
            return "left out" if self.given else None
        if self.given is False:
            return "given"
        if self.constant is not None and self.constant != (value.const is not None):
            return "not constant" if self.constant else "constant"
        if self.types is not None and value.dtype not in self.types:
            found = f"of type {dtypes.name(value.dtype)}" if value.dtype else "of unknown type"
            return f"{found} (allowed: {', '.join(map(dtypes.name, sorted(self.types))) or 'none'})"
        if self.rank is not None and not self.rank.admits(value.rank):
            found = "of unknown rank" if value.rank is None else f"of rank {value.rank}"
            return f"{found} (allowed: {self.rank})"
        return None


class OperatorLimits(NamedTuple):
    """What a node must be like. `inputs` is keyed by the schema's names, or by positions."""

    types: frozenset[int] | None = None
    rank: Choice | None = None
    attributes: Mapping[str, Choice] = {}
    inputs: Mapping[str, TensorLimits] = {}

    def complaint(self, node: Node) -> str | None:
        """Describe the first condition that the node breaks, as in `with clip = 3`."""
        for name, choice in self.attributes.items():
            value = node.attr(name)
            if value is not None and not choice.admits(value):
                return f"with {name} = {spelt(value)} (allowed: {choice})"
        for name, limits in self.inputs.items():
            for index in _positions(node, name):
                if found := limits.complaint(node.input(index)):
                    return f"with input {name} {found}"
        if self.rank is not None and (found := TensorLimits(rank=self.rank).complaint(node.input(0))):
            return f"with an input {found}"
        return None if self.types is None else data_complaint(node, TensorLimits(self.types))

    def needs_constant(self, node: Node, index: int) -> bool:
        return any(
            limits.constant and index in _positions(node, name) for name, limits in self.inputs.items()
        )


def data_complaint(node: Node, limits: TensorLimits) -> str | None:
    """Check the inputs and outputs that carry data, as opposed to shapes, indices and conditions."""
    is_input_data, is_output_data = data_flags(node.operator)
    for role, values, flags in (
        ("input", node.inputs, is_input_data),
        ("output", node.outputs, is_output_data),
    ):
        for index, value in enumerate(values):
            is_data = value.name and value.container is None and flags[min(index, len(flags) - 1)]
            if is_data and (found := limits.complaint(value)):
                return f"with an {role} {found}"
    return None


@cache
def data_flags(op: Operator) -> tuple[list[bool], list[bool]]:
    """A parameter holds data where the schema gives a choice of types other than index types."""

    def flags(formals: Sequence[Any]) -> list[bool]:
        return [len(item.types) > 1 and not item.types <= _INDEX_TYPES for item in formals] or [True]

    return (flags(op.schema.inputs), flags(op.schema.outputs)) if op.schema else ([True], [True])


class Slot(NamedTuple):
    """The place of one of a node's inputs or outputs."""

    is_output: bool
    position: int

    def of(self, node: Node) -> Value:
        return (node.outputs if self.is_output else node.inputs)[self.position]


def narrowable_slots(node: Node) -> list[list[Slot]]:
    """Return the places that hold int64 where ONNX also allows int32, grouped by the type that they share."""
    groups: dict[str, list[Slot]] = {}
    for is_output, values in ((False, node.inputs), (True, node.outputs)):
        for position, value in enumerate(values):
            if value.dtype == dtypes.INT64 and (name := _type_with_int32(node.operator, is_output, position)):
                groups.setdefault(name, []).append(Slot(is_output, position))
    return list(groups.values())


@cache
def _type_with_int32(op: Operator, is_output: bool, position: int) -> str | None:
    if op.schema is None:
        return "unknown"
    if not is_output and (op.key, position) in _INT64_OPERANDS:
        return None
    formals = op.schema.outputs if is_output else op.schema.inputs
    formal = formals[min(position, len(formals) - 1)] if formals else None
    return formal.type_str if formal is not None and "tensor(int32)" in formal.types else None


def int64_complaint(node: Node) -> str | None:
    """A Cast, and an Identity that names an output, lead to where int64 must be: those are judged there."""
    if node.op in ("", "Cast", "Constant") or (node.op == "Identity" and node.output.is_output):
        return None
    groups = narrowable_slots(node)
    return f"with an {'output' if groups[0][0].is_output else 'input'} of type int64" if groups else None


def _positions(node: Node, name: str) -> Iterator[int]:
    if name.isdecimal():
        yield int(name)
        return
    names, is_variadic = _input_names(node.operator)
    if name in names:
        first = names.index(name)
        yield from range(first, len(node.inputs) if is_variadic and name == names[-1] else first + 1)


@cache
def _input_names(op: Operator) -> tuple[list[str], bool]:
    formals = op.schema.inputs if op.schema else []
    return [item.name for item in formals], bool(formals) and formals[-1].option == _VARIADIC
