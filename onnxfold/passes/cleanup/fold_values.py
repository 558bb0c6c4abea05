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
        results = self._in_float32(node, model) if _is_half_arithmetic(node) else self._compute(node, model)
        if results is None:
            self._refused.add(attempt)
            return None
        return {value: tensor for value, tensor in results.items() if value.uses}

    def result_of(self, nodes: Sequence[Node], end: Value, model: Model) -> Tensor | None:
        """Compute nodes that read only constants and each other, and return the tensor of one output."""
        known: dict[Value, Value] = {}
        for node in nodes:
            inputs = [known.get(value, value) for value in node.inputs]
            copy = Node(node.operator, node.graph, inputs, node.name, node.proto, node.overrides)
            for value in node.outputs:
                known[value] = twin = copy.add_output(value.name)
                twin.dtype, twin.shape, twin.uses = value.dtype, value.shape, value.uses
            if (results := self.outputs_of(copy, model)) is None:
                return None
            for twin, tensor in results.items():
                twin.set_const(ArrayTensor(tensor.numpy()))  # Deferred, each reader would compute it again.
        return known[end].const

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
        output, rounds = (
            wide.add_output(node.output.name),
            node.output.dtype == dtypes.FLOAT16 and node.op != "Cast",
        )
        output.dtype, output.shape = dtypes.FLOAT if rounds else node.output.dtype, node.output.shape
        results = self._compute(wide, model)
        if results is None:
            return None
        result = exact = results[output]
        if rounds:
            result = derive(dtypes.FLOAT16, exact.shape, lambda array: array, exact)
            uses = list(node.output.uses)
            for reader, index in uses:
                self._unrounded[reader, index] = (result, exact)
                if index == 0 and reader.op in ("Cast", "CastLike", "Identity"):  # These may go unfolded.
                    uses.extend(reader.output.uses)
        return {node.output: result}

    def _widened(self, node: Node, index: int) -> Value:
        value = node.inputs[index]
        if value.const is None or value.dtype != dtypes.FLOAT16:
            return value
        rounded, source = self._unrounded.get((node, index), (value.const, value.const))
        if rounded.content_key() != value.const.content_key():
            source = value.const  # A rewrite has changed this input since.
        wide = Value(value.name, value.graph)
        wide.set_const(derive(dtypes.FLOAT, source.shape, lambda array: array, source))
        return wide


def _is_half_arithmetic(node: Node) -> bool:
    if node.op not in _COMPUTED_WIDE or all(value.dtype != dtypes.FLOAT16 for value in node.inputs):
        return False
    return all(value.const is None or value.const.nbytes <= SMALL_BYTES for value in node.inputs)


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
