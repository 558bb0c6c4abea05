"""Compute the outputs of a node whose inputs are constant."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxfold.evaluate import NodeEvaluator, numpy_kernel
from onnxfold.ir import ArrayTensor, Model, Node, Tensor, Value, derive, dtypes
from onnxfold.ir.tensor import SMALL_BYTES
from onnxfold.ops.traits import ELEMENTWISE, REDUCTIONS

_COMPUTED_WIDE = ELEMENTWISE | REDUCTIONS | {"Gemm", "LogSoftmax", "MatMul", "Softmax"}


class Folder:
    """Holds what one run's folds share."""

    outlives_facts = True

    def __init__(self) -> None:
        self._runtime = NodeEvaluator()
        self._refused: set[tuple[Node, tuple[Value, ...]]] = set()
        # (reader, input position) to a float16 result, and the float32 one that it was rounded from.
        self._unrounded: dict[tuple[Node, int], tuple[Tensor, Tensor]] = {}

    def outputs_of(self, node: Node, model: Model) -> dict[Value, Tensor] | None:
        """Return the tensor for each output that is read; None where the node cannot be computed."""
        attempt = (node, tuple(node.inputs))
        if attempt in self._refused:
            return None
        is_wide = _is_half_arithmetic(node) and all(
            value.const is None or value.const.nbytes <= SMALL_BYTES for value in node.inputs
        )
        results = self._in_float32(node, model) if is_wide else self._compute(node, model)
        if results is None:
            self._refused.add(attempt)
            return None
        return {value: tensor for value, tensor in results.items() if value.uses}

    def result_of(self, nodes: Sequence[Node], end: Value, model: Model) -> Tensor | None:
        """Compute nodes that read only constants and each other, and return the tensor of one output."""
        known: dict[Value, Value] = {}  # Results of float16 arithmetic are held in float32.
        for node in nodes:
            is_wide = _is_half_arithmetic(node)
            inputs = [
                _converted(known[value], dtypes.FLOAT if is_wide and _is_half(value) else value.dtype)
                if value in known
                else self._widened(node, index)
                if is_wide
                else value
                for index, value in enumerate(node.inputs)
            ]
            copy = Node(node.operator, node.graph, inputs, node.name, node.proto, node.overrides)
            for value in node.outputs:
                known[value] = twin = copy.add_output(value.name)
                twin.dtype = dtypes.FLOAT if is_wide and _is_rounded(node) else value.dtype
                twin.shape, twin.uses = value.shape, value.uses
            if (results := self.outputs_of(copy, model)) is None:
                return None
            for twin, tensor in results.items():
                twin.set_const(ArrayTensor(tensor.numpy()))  # Deferred, each reader would compute it again.
        result = known[end].const
        return result if result is None or result.dtype == end.dtype else self._rounded(end, result)

    def _compute(self, node: Node, model: Model) -> dict[Value, Tensor] | None:
        sources = [value.const for value in node.inputs if value.const is not None]
        first = node.output
        if first.dtype and (kernel := numpy_kernel(node)) is not None:
            shape, row = first.static_shape or (), _first_row(node)
            rows = None if row is None else _rows(sources[0], row, shape)
            return {first: rows or derive(first.dtype, shape, kernel, *sources)}
        if node.op == "Split" and (pieces := _split(node, sources[0])) is not None:
            return pieces
        arrays = self._runtime.run(node, model)
        if arrays is None:
            return None
        pairs = zip(node.outputs, arrays, strict=True)
        return {value: ArrayTensor(array) for value, array in pairs if array is not None}

    def _in_float32(self, node: Node, model: Model) -> dict[Value, Tensor] | None:
        """Round a run of float16 arithmetic only at its end, as onnxruntime does."""
        inputs = [self._widened(node, index) for index in range(len(node.inputs))]
        wide = Node(node.operator, node.graph, inputs, node.name, node.proto, node.overrides)
        output, rounds = wide.add_output(node.output.name), _is_rounded(node)
        output.dtype, output.shape = dtypes.FLOAT if rounds else node.output.dtype, node.output.shape
        results = self._compute(wide, model)
        if results is None:
            return None
        return {node.output: self._rounded(node.output, results[output]) if rounds else results[output]}

    def _rounded(self, value: Value, exact: Tensor) -> Tensor:
        """Round to float16, and keep the float32 for the readers that may fold next."""
        result = derive(dtypes.FLOAT16, exact.shape, lambda array: array, exact)
        uses = list(value.uses)
        for reader, index in uses:
            self._unrounded[reader, index] = (result, exact)
            if index == 0 and reader.op in ("Cast", "CastLike", "Identity"):  # These may go unfolded.
                uses.extend(reader.output.uses)
        return result

    def _widened(self, node: Node, index: int) -> Value:
        value = node.inputs[index]
        if value.const is None or value.dtype != dtypes.FLOAT16:
            return value
        rounded, source = self._unrounded.get((node, index), (value.const, value.const))
        if rounded.content_key() != value.const.content_key():
            source = value.const  # A rewrite has changed this input since.
        return _holding(value, source, dtypes.FLOAT)


def _holding(like: Value, tensor: Tensor, dtype: int) -> Value:
    value = Value(like.name, like.graph)
    value.set_const(derive(dtype, tensor.shape, lambda array: array, tensor))
    return value


def _converted(value: Value, dtype: int) -> Value:
    return value if value.const is None or value.dtype == dtype else _holding(value, value.const, dtype)


def _is_half(value: Value) -> bool:
    return value.dtype == dtypes.FLOAT16


def _is_rounded(node: Node) -> bool:
    return _is_half(node.output) and node.op != "Cast"


def _is_half_arithmetic(node: Node) -> bool:
    return node.op in _COMPUTED_WIDE and any(map(_is_half, node.inputs))


def _split(node: Node, whole: Tensor) -> dict[Value, Tensor] | None:
    shapes = [shape for value in node.outputs if (shape := value.static_shape) is not None]
    if len(shapes) < len(node.outputs) or sum(map(math.prod, shapes)) != whole.size:
        return None
    axis, start, pieces = node.attr("axis") % len(whole.shape), 0, {}
    for value, shape in zip(node.outputs, shapes, strict=True):
        index = (*[slice(None)] * axis, slice(start, start + shape[axis]))
        if value.uses:
            rows = None if axis else _rows(whole, start, shape)
            pieces[value] = rows or derive(whole.dtype, shape, lambda x, index=index: x[index], whole)
        start += shape[axis]
    return pieces


def _first_row(node: Node) -> int | None:
    """Return where a valid Gather or Slice starts, if it takes adjacent rows of a large tensor."""
    whole = node.inputs[0].const
    if node.op not in ("Gather", "Slice") or whole is None or whole.nbytes <= SMALL_BYTES:
        return None
    leading, count = (0, -len(whole.shape)), whole.shape[0]
    if node.op == "Gather":
        index = node.inputs[1].scalar
        return int(index) % count if index is not None and node.attr("axis") in leading else None
    starts, axes = node.ints("starts", 1) or [], node.ints("axes", 3) or [0]
    if len(starts) != 1 or axes[0] not in leading or node.ints("steps", 4) not in ([], [1]):
        return None
    return slice(starts[0], None).indices(count)[0]


def _rows(whole: Tensor, first: int, shape: tuple[int, ...]) -> Tensor | None:
    """One layer of a stack of weights then costs its own bytes, and not those of the stack."""
    return whole.stretch(first * math.prod(whole.shape[1:]), shape)
