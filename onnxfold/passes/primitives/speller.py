"""Choose, among ways to compute one thing, the first that the opset and the target can run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxfold.ir import Node, Value, dtypes
from onnxfold.rewrite import Builder

_FOLDING_DEPTH = 6

# Stages a value. None means that it does not apply to these operands.
Spelling = Callable[[], Value | None]


class NoSpellingError(Exception):
    """No way is left. The message says why."""


class Speller:
    """Small steps, each in whichever operators are there. A number takes the type of the tensor beside it."""

    def __init__(self, build: Builder) -> None:
        self.build = build

    def first(self, *spellings: Spelling) -> Value:
        """Stage the first spelling that works; else raise with the reason against the first that applied."""
        staged, reasons = self.build.staged, []
        start, freezing = len(staged), self.build.freezing
        for spelling in spellings:
            try:
                value = spelling()
                reason = next(filter(None, map(self._lack, staged[start:])), None)
            except NoSpellingError as error:
                value, reason = None, str(error)
            if value is not None and reason is None:
                return value
            reasons.append(reason)
            del staged[start:]
            self.build.freezing = freezing
        raise NoSpellingError(next(filter(None, reasons), "no simpler operators give the same result"))

    def _lack(self, node: Node) -> str | None:
        build, name = self.build, node.operator.name
        if node.operator.schema is None:
            return f"it needs {name}, which opset {build.opset} lacks"
        for index, value in enumerate(node.inputs):
            if value.dtype and not node.operator.accepts(value.dtype, index):
                return f"it needs {name} for {dtypes.name(value.dtype)}, which opset {build.opset} lacks"
        if _folds(node.output):
            return None
        if not build.target.has_kernel(name, dtype := node.output.dtype, build.opset):
            return f"it needs {name} for {dtypes.name(dtype)}, which {build.target.runtime} lacks"
        if not build.context.is_unwanted(node) or self._is_lowered_later(node):
            return None
        return f"it needs {name}, and {build.target.objection(node) or 'that is lowered too'}"

    def _is_lowered_later(self, node: Node) -> bool:
        context, target = self.build.context, self.build.target
        if node.op in context.lowered or target.objects_to_operator(node):
            is_layer = node.op == "MatMul" and _folds(node.inputs[1]) and node.inputs[1].rank == 2
            return is_layer and any("MatMul" in each.definition.removes for each in context.plan.passes)
        # Ranks and int64 are brought down last, for the whole graph.
        return any(
            value.dtype == dtypes.INT64
            or (target.max_rank is not None and (value.rank or 0) > target.max_rank)
            for value in node.inputs + node.outputs
        )

    def op(self, op: str, *operands: Value | float, **attributes: Any) -> Value:
        dtype = next(item.dtype for item in reversed(operands) if isinstance(item, Value))
        inputs = [item if isinstance(item, Value) else self.build.const(item, dtype) for item in operands]
        return self.build.op(op, *inputs, **attributes)

    def cast(self, x: Value, dtype: int) -> Value:
        if x.const is not None and x.dtype != dtype:
            return self.build.derive(lambda array: array, x, dtype=dtype)
        return self.build.cast(x, dtype)

    def sub(self, a: Value | float, b: Value) -> Value:
        return self.first(lambda: self.op("Sub", a, b), lambda: self.op("Add", a, self.op("Mul", b, -1)))

    def neg(self, x: Value) -> Value:
        return self.first(lambda: self.op("Neg", x), lambda: self.op("Mul", x, -1))

    def reciprocal(self, x: Value) -> Value:
        return self.first(lambda: self.op("Div", 1, x), lambda: self.op("Reciprocal", x))

    def abs(self, x: Value) -> Value:
        return self.first(lambda: self.op("Abs", x), lambda: self.op("Mul", x, self.sign(x)))

    def less(self, a: Value | float, b: Value | float) -> Value:
        return self.first(lambda: self.op("Less", a, b), lambda: self.op("Greater", b, a))

    def is_negative(self, x: Value) -> Value:
        """Return 1 or 0, in the type of `x`. Before opset 9 only floats compare, and they keep the sign."""
        tests = (lambda: self.less(x, 0), lambda: self.less(self.cast(x, dtypes.FLOAT), 0))
        return self.cast(self.first(*tests[: 1 if x.dtype in dtypes.FLOATS else 2]), x.dtype)

    def sign(self, x: Value) -> Value:
        """Return -1 or 1. For a zero it may be that zero."""
        return self.first(
            lambda: self.op("Sign", x), lambda: self.op("Add", self.op("Mul", self.is_negative(x), -2), 1)
        )

    def extreme(self, op: str, a: Value, b: Value) -> Value:
        """Stage a Max or a Min of two."""
        return self.first(
            lambda: self.op(op, a, b),
            lambda: self.op("Where", self.less(a, b) if op == "Max" else self.less(b, a), b, a),
        )

    def clip(self, x: Value, low: float, high: float) -> Value:
        def by_extremes() -> Value:
            lowest, highest = (self.build.const(end, x.dtype) for end in (low, high))
            return self.extreme("Min", self.extreme("Max", x, lowest), highest)

        return self.first(lambda: self.build.clip(x, low, high), by_extremes)


def _folds(value: Value, depth: int = _FOLDING_DEPTH) -> bool:
    """Tell whether a value is constant, or is staged from constants alone and so will be."""
    node = value.producer
    if value.const is not None or node is None or node.attached or not depth:
        return value.const is not None or not value.name
    return all(_folds(x, depth - 1) for x in node.inputs)


def in_float32(speller: Speller, x: Value) -> Value:
    """Widen a short float, as runtimes do for a function of it."""
    return speller.cast(x, dtypes.FLOAT) if x.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else x


def known_rank(*values: Value) -> None:
    if any(value.shape is None for value in values):
        raise NoSpellingError("the rank of its input is not known")
