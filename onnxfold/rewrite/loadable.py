"""Keep the result acceptable to onnx's inference, which the checker and onnxruntime run on loading.

The result shows onnx more sizes than the source did. It may then reject a node in a branch that is never
taken, round a size otherwise than runtimes do, or find that a declared shape is wrong. So follow what it will
see, and hide from it again what it would stumble over.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from contextlib import suppress

import numpy as np
from onnx import ValueInfoProto
from onnx.shape_inference import InferenceError

from onnxfold.infer.disputed import floor_mode_pads, is_plain_signal, misses_broadcast, sizes_at_runtime
from onnxfold.infer.elements import MAX_ELEMENTS
from onnxfold.infer.inference import UNSUITABLE
from onnxfold.infer.onnx_inference import SourceView, types_by_onnx
from onnxfold.ir import ArrayTensor, Graph, Node, Value, dtypes
from onnxfold.ir.value_types import Sizes, declarations, sizes_in, sizes_of, tensor_type
from onnxfold.ops.traits import ELEMENTWISE, ML, named
from onnxfold.rewrite.context import Context

# Where one of these runs, onnx finds the shape that we do. Asking it about each would only cost time.
_AGREED = ELEMENTWISE | named(
    """DequantizeLinear DynamicQuantizeLinear Gather Gemm GlobalAveragePool Identity LayerNormalization MatMul
    QuantizeLinear Shape Softmax Transpose Unsqueeze"""
)
_MAX_TRIED = 8

Answer = tuple[Sizes, ...] | None  # The sizes of each output; None if onnx rejects the node.


def keep_loadable(context: Context, source: SourceView) -> None:
    _Review(context, source).graph(context.model.graph)


class _Review:
    def __init__(self, context: Context, source: SourceView) -> None:
        self._context = context
        self._source = source
        self._claims: dict[Value, Sizes] = {}  # What onnx believes, where that is not what we write.
        self._answers: dict[Hashable, Answer] = {}

    def graph(self, graph: Graph) -> None:
        for value in graph.inputs if graph.owner is not None and not graph.is_foreign else ():
            if value.declared is not None and _conflict(sizes_in(value.declared.type), sizes_of(value)):
                value.declared = _declared_as(value.declared, None)
        for value, info in declarations(graph):
            if value.const is None and not (value.is_output and value.shape is not None):
                self._claim(value, sizes_in(info.type))
        for node in graph:
            for body in node.subgraphs:
                self.graph(body)
            if node.op == "If" and len(node.subgraphs) == 2:
                self._branches(node)
            elif node.op == "Loop" and node.subgraphs:
                self._stacks(node)
            elif node.inputs and node.operator.schema is not None and not node.subgraphs:
                self._node(node)
        for index in range(len(graph.outputs)):
            self._output(graph, index)

    def _seen(self, value: Value) -> Sizes:
        return self._claims[value] if value in self._claims else sizes_of(value)

    def _claim(self, value: Value, sizes: Sizes) -> None:
        known = sizes_of(value)
        if _conflict(sizes, known):
            value.shape = known = None  # Written down, the truth would fail the checker.
        if (merged := _merged(sizes, known)) != known:
            self._claims[value] = merged

    def _node(self, node: Node) -> None:
        ran = node.graph.owner is None and all(value.shape is not None for value in node.outputs)
        if ran and _is_agreed(node) and not any(value in self._claims for value in node.inputs):
            return
        answer = self._ask(node)
        # In the source, a false 1 may have been harmless only since no other value was known to have it.
        if self._is_trouble(node, answer) and (_is_belied(node, answer) or not self._was_as_plain(node)):
            answer = self._mend(node) or answer
        for value, sizes in zip(node.outputs, answer or (), strict=False):
            if value.const is None:
                self._claim(value, sizes)

    def _mend(self, node: Node) -> Answer:
        """Spell the node so that onnx counts right, or else hide as few inputs as will do."""
        if node.op == "Squeeze" and node.version < 11 and (axes := node.attr("axes")):
            node.set_attribute("axes", tuple(sorted(axes)))  # onnx then takes them to be in order.
            if not self._is_trouble(node, answer := self._ask(node)):
                return answer
        if node.op == "Einsum" and len(node.inputs) == 2 and node not in self._context.kept:
            _swap_operands(node)  # onnx takes each size from the first operand that has it.
            if not self._is_trouble(node, answer := self._ask(node)):
                return answer
            _swap_operands(node)
        if is_plain_signal(node):
            self._add_last_axis(node)
            return self._ask(node)
        with suppress(*UNSUITABLE):
            if (pads := floor_mode_pads(node, self._seen(node.inputs[0]))) is not None:
                node.set_attribute("pads", tuple(pads))
                node.set_attribute("ceil_mode", None)
                node.set_attribute("auto_pad", None)
                return self._ask(node)
        given = [value for value in dict.fromkeys(node.inputs) if value.name and value.dtype]
        computed = [value for value in given if value.const is None]
        for hidden in (*[[value] for value in computed[:_MAX_TRIED]], computed, given):
            if not self._is_trouble(node, answer := self._ask(node, hidden)):
                return answer if self._hide(node, hidden) else None
        return None

    def _add_last_axis(self, reader: Node) -> None:
        context, model, signal = self._context, self._context.model, reader.inputs[0]
        axes = Value(context.names.fresh("axes"), model.graph)
        axes.set_const(ArrayTensor(np.array([2], np.int64)))
        node = Node(model.operator("Unsqueeze"), reader.graph, [signal, axes])
        result = node.add_output(context.names.fresh(signal.name))
        result.dtype, result.shape = signal.dtype, (*(signal.shape or ()), 1)
        model.graph.add_initializer(axes)
        reader.graph.insert_before(reader, node)
        reader.set_input(0, result)

    def _is_trouble(self, node: Node, answer: Answer) -> bool:
        if answer is None or any(map(_conflict, answer, map(sizes_of, node.outputs))):
            return True
        if misses_broadcast(node, answer[0]):
            return True
        try:
            return _conflict(answer[0], sizes_at_runtime(node, self._seen(node.inputs[0])))
        except UNSUITABLE:
            return False

    def _ask(self, node: Node, hidden: Collection[Value] = ()) -> Answer:
        sizes = {value: None if value in hidden else self._seen(value) for value in node.inputs}
        operands = [
            v.const.content_key() if v not in hidden and v.const and v.const.size <= MAX_ELEMENTS else None
            for v in node.inputs
        ]
        types = [(v.dtype, sizes[v], bool(v.name), v.container and v) for v in node.inputs]
        # The attributes of a forest are the whole model, and not worth decoding to find its twin.
        attributes = node if node.operator.domain == ML else node.attribute_key()
        key = (node.operator, attributes, *types, *operands, *[not v.name for v in node.outputs])
        if key not in self._answers:
            shown = {
                value: tensor_type(value.dtype, sizes[value])
                for value in node.inputs
                if value.dtype and (value in hidden or value in self._claims)
            }
            try:
                found = types_by_onnx(node, self._context.model.opsets, MAX_ELEMENTS + 1, shown)
                self._answers[key] = tuple(sizes_in(found[v]) if v in found else None for v in node.outputs)
            except (InferenceError, ValueError, RuntimeError, IndexError):
                self._answers[key] = None
        return self._answers[key]

    def _was_as_plain(self, node: Node) -> bool:
        """Tell whether the source showed onnx as much of this node's inputs, so that nothing got worse."""
        if node.proto is None or len(node.proto.input) != len(node.inputs):
            return False
        return all(
            name in self._source.constants
            if value.const is not None
            else self._source.sizes.get(name) == self._seen(value)
            for name, value in zip(node.proto.input, node.inputs, strict=True)
        )

    def _output(self, graph: Graph, index: int) -> None:
        value, info = graph.outputs[index], graph.output_infos[index]
        declared, seen = sizes_in(info.type), self._seen(value)
        if declared is None or not _conflict(declared, seen):
            return
        maker = value.producer
        if maker is not None and maker.graph is graph and maker.operator.schema and not maker.subgraphs:
            # No `value_info` is written for an output, so onnx knows of it only what it infers.
            answer = self._ask(maker)
            seen = seen if answer is None else answer[maker.outputs.index(value)]
            if not _conflict(declared, seen):
                return
        if graph.owner is not None and not graph.is_foreign:
            graph.output_infos[index] = _declared_as(info, None)
            return
        # Exporters write -1 for a size that they do not know.
        plain = tuple(None if size is not None and size < 0 else size for size in declared)
        if not _conflict(plain, seen):
            graph.output_infos[index] = _declared_as(info, plain)
        elif self._source.is_accepted and (veil := self._veil(value, graph.sink)) is not None:
            graph.sink.set_input(index, veil)

    def _returned(self, body: Graph, index: int) -> Sizes:
        return _merged(sizes_in(body.output_infos[index].type), self._seen(body.outputs[index]))

    def _branches(self, node: Node) -> None:
        for index, value in enumerate(node.outputs[: min(len(body.outputs) for body in node.subgraphs)]):
            first, second = (self._returned(body, index) for body in node.subgraphs)
            both = _merged(first, second)  # Until opset 11 onnx takes the two shapes for one.
            if node.version >= 11:
                if first is not None and second is not None and len(first) == len(second):
                    self._claim(
                        value, tuple([a if a == b else None for a, b in zip(first, second, strict=True)])
                    )
            elif not _conflict(first, second) and (
                first == second or both in (sizes_of(value), self._source.sizes.get(value.name))
            ):
                self._claim(value, both)
            elif self._source.is_accepted:
                for body in node.subgraphs:
                    if (veil := self._veil(body.outputs[index], body.sink)) is not None:
                        body.sink.set_input(index, veil)

    def _stacks(self, loop: Node) -> None:
        """After no trip, runtimes shape a stack by what onnx knows of one step. That must not get less."""
        body, carried = loop.subgraphs[0], max(len(loop.inputs) - 2, 0)
        for index, stack in enumerate(loop.outputs[carried : len(body.outputs) - 1], carried + 1):
            info, step = body.output_infos[index], self._returned(body, index)
            if stack.uses and stack.shape is None and (step is None or None in step):
                before = self._source.sizes.get(info.name)
                if not _conflict(before, step) and (both := _merged(before, step)) != step:
                    body.output_infos[index], step = _declared_as(info, both), both
            if step is not None:
                self._claim(stack, (None, *step))

    def _hide(self, reader: Node, values: Collection[Value]) -> bool:
        for value in values:
            if (veil := self._veil(value, reader)) is None:
                return False
            for index in [index for index, other in enumerate(reader.inputs) if other is value]:
                reader.set_input(index, veil)
        return True

    def _veil(self, value: Value, reader: Node) -> Value | None:
        """Pass a value through a Loop of no trips: onnx follows no shape there, and no runtime folds it."""
        context, model = self._context, self._context.model
        body = Graph()
        for stem, dtype in (("trip", dtypes.INT64), ("going", dtypes.BOOL), ("carried", value.dtype)):
            given = body.add_input(context.names.fresh(stem))
            given.dtype, given.shape = dtype, None if stem == "carried" else ()
        for given in body.inputs[1:]:
            body.append(copy := Node(model.operator("Identity"), body, [given]))
            result = copy.add_output(context.names.fresh(given.name))
            result.dtype, result.shape = given.dtype, given.shape
        body.set_outputs([node.output for node in body])
        inputs = [Value(context.names.fresh(stem), model.graph) for stem in ("trips", "starts")]
        for constant, number in zip(inputs, (np.int64(0), np.True_), strict=True):
            constant.set_const(ArrayTensor(np.array(number)))
        loop = Node(model.operator("Loop"), reader.graph, [*inputs, value], overrides={"body": body})
        loop.adopt([body])
        loop.add_output(context.names.fresh(value.name)).dtype = value.dtype
        if not loop.operator.accepts(value.dtype, 2) or context.is_unwanted(loop):
            return None
        for constant in inputs:
            model.graph.add_initializer(constant)
        reader.graph.insert_before(reader, loop)
        context.note(f"A Loop of no trips hides the shape of {value.name!r}, which onnx would reject.")
        return loop.output


def _is_agreed(node: Node) -> bool:
    if node.op == "Conv":  # A window that does not fit is rounded otherwise.
        sizes = sizes_of(node.output) or ()
        return node.attr("auto_pad") == "NOTSET" and all(size is None or size > 0 for size in sizes)
    return node.op in _AGREED


def _is_belied(node: Node, answer: Answer) -> bool:
    return answer is not None and misses_broadcast(node, answer[0])


def _swap_operands(einsum: Node) -> None:
    terms, arrow, result = einsum.attr("equation").partition("->")
    einsum.set_attribute("equation", ",".join(terms.split(",")[::-1]) + arrow + result)
    for index, value in enumerate(einsum.inputs[::-1]):
        einsum.set_input(index, value)


def _conflict(first: Sizes, second: Sizes) -> bool:
    if first is None or second is None or first == second:
        return False
    return len(first) != len(second) or any(
        a != b and None not in (a, b) for a, b in zip(first, second, strict=True)
    )


def _merged(first: Sizes, second: Sizes) -> Sizes:
    if first is None or second is None or len(first) != len(second):
        return second if first is None else first
    return tuple([b if a is None else a for a, b in zip(first, second, strict=True)])


def _declared_as(info: ValueInfoProto, sizes: Sizes) -> ValueInfoProto:
    """Return a declaration with other sizes. Open dims keep their names."""
    changed = ValueInfoProto()
    changed.CopyFrom(info)
    if not changed.type.HasField("tensor_type"):
        return changed
    tensor = changed.type.tensor_type
    if sizes is None:
        tensor.ClearField("shape")
        return changed
    tensor.shape.SetInParent()
    for axis, size in enumerate(sizes):
        dim = tensor.shape.dim[axis] if axis < len(tensor.shape.dim) else tensor.shape.dim.add()
        if size is None:
            dim.ClearField("dim_value")
        else:
            dim.dim_value = size
    return changed
