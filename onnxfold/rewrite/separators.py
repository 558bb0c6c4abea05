"""Keep apart the neighbours that the runtime mishandles on loading, if the source kept them apart."""

from __future__ import annotations

import numpy as np

from onnxfold.infer import known_elements
from onnxfold.infer.onnx_inference import SourceView
from onnxfold.ir import ArrayTensor, Node, Value, dtypes
from onnxfold.ir.dim_bounds import at_least
from onnxfold.ir.dim_names import DimNames
from onnxfold.ir.value_types import declarations
from onnxfold.ops.traits import DEQUANTIZE, QUANTIZE, SHAPE_READERS
from onnxfold.rewrite.context import Context
from onnxfold.rewrite.packed_products import newly_packed

_FUSED_WITH_QUANTIZERS = ("MatMul", "Mul", "Where")
_PASSING_QUANTIZATION = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_TYPED_QUANTIZERS = 21  # The opset that brought `output_dtype`.


def separate_misfused(context: Context, source: SourceView) -> None:
    slices, pads = (
        context.target.has_quirk("gather-of-range"),
        context.target.has_quirk("pad-before-max-pool"),
    )
    if context.model.opset >= _TYPED_QUANTIZERS and context.target.has_quirk("moved-int8"):
        for node in context.model.graph.all_nodes():
            if node.op == "DequantizeLinear" and _is_int8_activation(node):
                _requantize_moved(context, node, source)
    for product in newly_packed(context):
        _separate(context, [(product, 1)], [0, 0])
    dequantized: set[Value] = set()
    nodes = context.model.graph.all_nodes()
    for node in nodes:
        if node.op in DEQUANTIZE and len(node.inputs) > 1 and node.inputs[1].scalar is not None:
            dequantized.add(node.output)
        elif node.op in _PASSING_QUANTIZATION and not dequantized.isdisjoint(node.inputs[:1]):
            dequantized.add(node.output)
            _separate_from_bodies(context, node)
        if slices and node.op == "Gather" and len(node.inputs) == 2 and _is_misread_as_slice(node):
            _separate(context, [(node, 1)], [-1])
        elif pads and node.op == "MaxPool" and node.inputs and _loses_its_zeros(node, source):
            _separate(context, [(node, 0)], [0] * (len(node.attr("kernel_shape", ())) + 2))
        elif node.op == "Softmax" and node.inputs and node.inputs[0].static_shape is None:
            _keep_bias_apart(context, node)
        elif node.op in ("Add", "Mul") and _is_misread_as_parameter(node):
            parameter, data = node.inputs
            node.set_input(0, data)
            node.set_input(1, parameter)
        if node.op in _FUSED_WITH_QUANTIZERS:
            for reader, index in _misread_scales(node, dequantized):
                if rank := reader.inputs[index].rank:
                    _separate(context, [(reader, index)], [0] * rank)
    float16 = {node for node in nodes if node.outputs and _passes_dim_names(node)}
    if float16 and context.target.has_quirk("float16-dim-names"):
        _stop_dim_names(context, source, float16)


def _keep_bias_apart(context: Context, softmax: Node) -> None:
    add = _fused_maker(softmax.inputs[0], "Add")
    if add is not None and context.target.has_quirk("bias-softmax-empty"):
        _spell_as_sum(context, add)


def _spell_as_sum(context: Context, add: Node) -> None:
    """A Sum of two is the same work as an Add, and is not fused."""
    if add not in context.kept and context.model.opset >= 8 and context.target.has("Sum"):
        add.set_operator(context.model.operator("Sum"))


def _passes_dim_names(node: Node) -> bool:
    """A Cast that rounds always runs in float16, and so does a Gather with no node before it."""
    if node.output.dtype != dtypes.FLOAT16 or node.output.static_shape is not None:
        return False
    if node.op == "Gather":
        return any(value.producer for value in node.inputs)
    return node.op != "Cast" or all(value.dtype != dtypes.FLOAT for value in node.inputs)


def _stop_dim_names(context: Context, source: SourceView, float16: set[Node]) -> None:
    """A name that stands for several sizes must stop at a Reshape, where a float16 node would pass it on."""
    graphs = context.model.graph.graphs()
    misleading = DimNames(graphs, [pair for graph in graphs for pair in declarations(graph)]).misleading
    dynamic = [value for graph in graphs for value in graph.values() if value.static_shape is None]
    for value in filter(misleading.__contains__, dynamic):
        uses = [use for use in value.uses if use[0] in float16]
        if value.shape and not all(_read_before(reader, value, source) for reader, _ in uses):
            _separate(context, uses, [0] * len(value.shape))


def _read_before(reader: Node, value: Value, source: SourceView) -> bool:
    proto = reader.proto
    return proto is not None and value.name in proto.input and proto.output[0] in source.float16


def _is_misread_as_slice(gather: Node) -> bool:
    maker = _fused_maker(gather.inputs[1], "Range")
    if maker is None or _were_neighbours(maker, gather):
        return False
    bounds = [known_elements(value) for value in maker.inputs[:2]]
    return not all(bound and at_least(bound[0], 0) for bound in bounds)


def _loses_its_zeros(pool: Node, source: SourceView) -> bool:
    cast = _fused_maker(pool.inputs[0], "Cast")
    pad = _fused_maker((cast or pool).inputs[0], "Pad")
    if pad is None or pad.attr("mode") != "constant" or pad.attr("value"):
        return False
    if any(value.name and value.const is None for value in pad.inputs[1:]):
        return False
    if (fill := pad.input(2)) is not None and fill.scalar != 0:
        return False
    was_fused = _were_neighbours(pad, cast or pool) and (cast is None or _were_neighbours(cast, pool))
    operands = pad.proto.input[1:] if pad.proto else ()
    return not (was_fused and all(not name or name in source.constants for name in operands))


def _misread_scales(node: Node, dequantized: set[Value]) -> list[tuple[Node, int]]:
    """Return the new edges to quantizers with several scales, where the integer kernel takes one."""
    makers = {
        index: x.producer for index, x in enumerate(node.inputs) if x.producer and x.producer.op in DEQUANTIZE
    }
    count = sum(index in makers or x in dequantized for index, x in enumerate(node.inputs))
    if count < (1 if node.op == "Where" else 2):
        return []
    weights = makers.get(1) if node.op == "MatMul" and node.inputs[1].rank == 2 else None
    if weights is not None and weights.attr("axis") in (1, -1) and not weights.attr("block_size"):
        del makers[1]  # It does take one for each column of a matrix.
    edges = [
        (node, i) for i, maker in makers.items() if _has_scales(maker) and not _were_neighbours(maker, node)
    ]
    readers = [reader for reader, index in node.output.uses if reader.op in QUANTIZE and not index]
    return edges + [
        (reader, 0) for reader in readers if _has_scales(reader) and not _were_neighbours(node, reader)
    ]


def _has_scales(quantizer: Node) -> bool:
    scale = quantizer.input(1)
    return scale is not None and scale.shape not in ((), (1,))


def _is_misread_as_parameter(node: Node) -> bool:
    """A normalization's scale or bias is taken to be the last operand with as many axes as were reduced."""
    if node.frozen or len(node.inputs) != 2 or node.inputs[0].rank != node.inputs[1].rank:
        return False
    return _is_normalized_whole(node.inputs[1]) and not _is_normalized_whole(node.inputs[0])


def _is_normalized_whole(value: Value) -> bool:
    scaling = _fused_maker(value, "Mul")
    for quotient in scaling.inputs if scaling else [value]:
        div = _fused_maker(quotient, "Div")
        root = div and _fused_maker(div.inputs[-1], "Sqrt")
        total = root and _fused_maker(root.inputs[0], "Add")
        means = [_fused_maker(term, "ReduceMean") for term in total.inputs] if total else []
        if any(mean and len(mean.ints("axes", 1) or ()) == quotient.rank for mean in means):
            return True
    return False


def _fused_maker(value: Value, op: str) -> Node | None:
    maker = value.producer
    return maker if maker is not None and maker.op == op and maker.inputs and len(value.uses) == 1 else None


def _were_neighbours(maker: Node, reader: Node) -> bool:
    return bool(maker.proto and reader.proto and not set(maker.proto.output).isdisjoint(reader.proto.input))


def _separate(context: Context, uses: list[tuple[Node, int]], target: list[int]) -> None:
    """Put in a Reshape that changes nothing. It copies no data."""
    value, model = uses[0][0].inputs[uses[0][1]], context.model
    first = min((reader.within(value.graph) or reader for reader, _ in uses), key=lambda node: node.order)
    sizes = Value(f"{value.name}_same_shape", model.graph)
    sizes.set_const(ArrayTensor(np.array(target, np.int64)))
    node = Node(model.operator("Reshape"), first.graph, [value, sizes])
    copy = _add_copy(node, value)
    if not context.is_unwanted(node):
        model.graph.add_initializer(sizes)
        first.graph.insert_before(first, node)
        for reader, index in uses:
            reader.set_input(index, copy)


def _separate_from_bodies(context: Context, maker: Node) -> None:
    """A Sum keeps the runtime from quantizing anew a result that a body reads."""
    value, graph = maker.output, maker.graph
    captures = [(reader, index) for reader, index in value.uses if reader.graph is not graph]
    if not (captures and context.target.has_quirk("dequantized-capture")):
        return
    node = Node(context.model.operator("Sum"), graph, [value])
    copy = _add_copy(node, value)
    if not context.is_unwanted(node):
        graph.insert_before(maker.next, node)
        for reader, index in captures:
            reader.set_input(index, copy)


def _is_int8_activation(dequantize: Node) -> bool:
    if len(dequantize.inputs) != 3:
        return False
    x, *grid = dequantize.inputs
    is_per_tensor = all(value.const is not None and value.shape in ((), (1,)) for value in grid)
    return x.dtype == dtypes.INT8 and x.const is None and is_per_tensor


def _requantize_moved(context: Context, dequantize: Node, source: SourceView) -> None:
    """Write the pair that the runtime would put after each move, and get wrong. It changes no value."""
    waiting = [(dequantize, source.opset >= _TYPED_QUANTIZERS)]
    for node, was_so in waiting:
        value = node.output
        readers = [reader for reader, _ in value.uses if reader.op not in SHAPE_READERS]
        was_so = was_so and _has_same_readers(node, source)
        for reader in dict.fromkeys(readers):
            if reader.graph is node.graph and reader.op == "MatMul" and reader.inputs[0] is value:
                _keep_from_gemm(context, reader)
            elif reader.graph is node.graph and reader.op in _PASSING_QUANTIZATION:
                waiting.append((reader, was_so))
        # The runtime's own pair works if it has several readers.
        if node is not dequantize and len(readers) == 1 and readers[0].op not in QUANTIZE and not was_so:
            _requantize(context, value, dequantize)


def _keep_from_gemm(context: Context, matmul: Node) -> None:
    """To fuse a bias with rows of another rank than 2, the runtime would add a move of its own."""
    shape, add = matmul.inputs[0].static_shape, matmul.output.sole_user("Add")
    if add is None or shape is None or len(shape) == 2 or matmul.inputs[1].rank != 2:
        return
    if add.inputs[add.inputs[0] is matmul.output].rank in (1, None):
        _spell_as_sum(context, add)


def _has_same_readers(node: Node, source: SourceView) -> bool:
    readers = sorted(reader.op for reader, _ in node.output.uses if reader.op)
    return node.proto is not None and sorted(source.readers.get(node.proto.output[0], ())) == readers


def _requantize(context: Context, value: Value, dequantize: Node) -> None:
    graph, grid, uses = value.graph, dequantize.inputs[1:], list(value.uses)
    if value.dtype != grid[0].dtype or value.producer is None:
        return
    first = Node(context.model.operator("QuantizeLinear"), graph, [value, *grid])
    integers = first.add_output(f"{value.name}_quantized")
    integers.dtype, integers.shape = dtypes.INT8, value.shape
    second = Node(dequantize.operator, graph, [integers, *grid])
    copy = _add_copy(second, value)
    if not context.is_unwanted(first):
        for node in (second, first):
            graph.insert_before(value.producer.next, node)
        if value.is_output:
            value.name, copy.name = copy.name, value.name
        for reader, index in uses:
            reader.set_input(index, copy)


def _add_copy(node: Node, value: Value) -> Value:
    """A second run must arrive at the same name. One that clashes is changed at the end."""
    copy = node.add_output(f"{value.name}_apart")
    copy.dtype, copy.shape = value.dtype, value.shape
    return copy
