"""Find the layers that follow a product and can stay in Conv's layout, and rewrite them together."""

from __future__ import annotations

import heapq
from collections import Counter
from dataclasses import dataclass, field

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.axes import acted_axes, acts_on_trailing_axes, data_inputs
from onnxfold.ops.traits import DEQUANTIZE, ELEMENTWISE, LAYER_NORMS, QUANTIZE, REDUCTIONS
from onnxfold.passes.common.matching import is_single
from onnxfold.passes.lower.common import arranged
from onnxfold.passes.lower.conv_layout import Layout
from onnxfold.passes.lower.conv_product import PRODUCTS, Product, read_product
from onnxfold.rewrite import Builder

# Devices that want Convs run these along any axis.
_ALONG_AXES = REDUCTIONS | LAYER_NORMS | {"Concat", "LogSoftmax", "Softmax", "Split"}


@dataclass
class _Earlier:
    """What earlier regions found."""

    views: dict[tuple[Value, Layout], Value] = field(default_factory=dict)
    # These lead to no product. Remembering them keeps the search linear.
    dead_ends: set[Node] = field(default_factory=set)


class ConvRegion:
    """The nodes that share one layout, from a first product on."""

    def __init__(self, build: Builder, first: Product, data: Value, layout: Layout) -> None:
        self._build, self._first, self._data, self._layout = build, first, data, layout
        self._earlier = build.context.state(_Earlier)
        self._products = {first.node: first}
        self._views: dict[Value, Value] = {}

    def rewrite(self) -> dict[Value, Value]:
        build, layout = self._build, self._layout
        nodes = self._pruned(self._explore())
        for split in self._feeding_splits(nodes):
            self._stage(split)
        moved = {node: None for node in nodes if self._stage(node)}
        results = {}
        for node in moved:
            for old in node.outputs:
                if any(reader not in moved for reader, _ in old.uses):
                    results[old] = layout.leave(build, self._views[old])
                    self._earlier.views[results[old], layout] = self._views[old]
        return results

    def _explore(self) -> list[Node]:
        """Return, in order, all nodes that could work in the layout."""
        root = self._first.node
        found: list[Node] = []
        inside: set[Value] = set()
        # Products that read the same data, as in a gated MLP, share its view.
        siblings = [
            n for n, index in self._data.uses if n.op in PRODUCTS and index == 0 and n.order > root.order
        ]
        waiting = {node.order: node for node in (root, *siblings) if node.graph is root.graph}
        orders = sorted(waiting)
        while orders:
            node = waiting[heapq.heappop(orders)]
            if node is not root and not self._joins(node, inside):
                continue
            found.append(node)
            inside.update(node.outputs)
            for reader in (reader for value in node.outputs for reader, _ in value.uses):
                if reader.graph is root.graph and reader.order not in waiting:
                    waiting[reader.order] = reader
                    heapq.heappush(orders, reader.order)
        return found

    def _joins(self, node: Node, inside: set[Value]) -> bool:
        if node.frozen or node in self._earlier.dead_ends:
            return False
        if node.op in PRODUCTS:
            return self._is_layer(node, inside)
        # Runtimes have no Squeeze or Transpose for types like float8.
        if any(dtypes.is_rare(value.dtype) for value in node.inputs + node.outputs):
            return False
        if not self._works_in_layout(node):
            return False
        operands = data_inputs(node)
        others = [value for value in operands if value not in inside]
        if len(others) == len(operands) or any(value in inside for value in node.inputs[len(operands) :]):
            return False
        # An operand that is computed later may depend on the region, which would then be left and entered.
        return all(self._layout.takes(value) and self._comes_first(value) for value in others)

    def _is_layer(self, node: Node, inside: set[Value]) -> bool:
        product = read_product(node, self._build) if self._build.context.is_unwanted(node) else None
        if not isinstance(product, Product) or not product.keeps_rank or product.flip_data:
            return False
        if any(value in inside for value in node.inputs[1:]) or not product.suits(self._layout):
            return False
        if not self._layout.convolves(product.data):
            return False
        self._products[node] = product
        return product.data in inside or product.data is self._data

    def _works_in_layout(self, node: Node) -> bool:
        if node.op in ELEMENTWISE or node.op == "PRelu":
            return True
        if node.op in QUANTIZE or node.op in DEQUANTIZE:
            return is_single(node.inputs[1]) and not node.attr("block_size")
        axes = self._axes(node) if node.op in _ALONG_AXES and node.attr("keepdims", 1) else None
        if axes and acts_on_trailing_axes(node):  # The height and the width follow, so they must be 1.
            is_flat = self._layout.rows is not None or self._layout.rank == 2
            plain = all(v.rank == 1 and v.const is not None for v in node.inputs[1:] if v.name)
            return is_flat and plain and len(node.outputs) == 1 and axes == [1]
        return bool(axes)

    def _axes(self, node: Node) -> list[int]:
        """Return where the axes that a node acts on lie in the layout; none unless each has a place."""
        places = [self._layout.axis(axis) for axis in acted_axes(node) or ()]
        return [] if None in places else [place for place in places if place is not None]

    def _comes_first(self, value: Value) -> bool:
        producer = value.made_by(*DEQUANTIZE)
        return self._first.node.can_read(value if producer is None else producer.inputs[0])

    def _pruned(self, nodes: list[Node]) -> list[Node]:
        """Keep what leads to a product, and the bias and activation that follow one."""
        kept: set[Node] = set()
        inside = {value for node in nodes for value in node.outputs}
        for node in reversed(nodes):
            # A Concat of many results, such as unrolled steps, leaves the layout once for all of them.
            joined = sum(value in inside for value in node.inputs) if node.op == "Concat" else 0
            is_goal = node.op in PRODUCTS or (joined > 2 and 2 * joined >= len(node.inputs))
            if is_goal or any(reader in kept for v in node.outputs for reader, _ in v.uses):
                kept.add(node)
        for node in nodes:
            if node not in kept and _is_tail(node, kept) and not self._is_lowered_pair(node):
                kept.add(node)
        self._earlier.dead_ends.update(node for node in nodes if node not in kept)
        return [node for node in nodes if node in kept]

    def _is_lowered_pair(self, node: Node) -> bool:
        """A Q that is to be lowered stays beside its DQ, so that no integers are needed between them."""
        return node.op in QUANTIZE and self._build.context.is_unwanted(node)

    def _feeding_splits(self, nodes: list[Node]) -> list[Node]:
        """Return the Splits before the region whose input is cheaper to lay out than their pieces."""
        inside = set(nodes)
        operands = dict.fromkeys(value for node in nodes for value in data_inputs(node))
        counts = Counter(split for v in operands if (split := v.made_by("Split")) and split not in inside)
        return [
            split
            for split, count in counts.items()
            if count > 2
            and split.inputs[0].rank == self._layout.rank
            and self._layout.takes(split.inputs[0])
            and self._works_in_layout(split)
        ]

    def _stage(self, node: Node) -> bool:
        """Stage a node's copy in the layout; tell whether the target takes it as well as the node."""
        build = self._build
        if node.op in PRODUCTS:
            product = self._products[node]
            data = self._data if product is self._first else product.data
            self._views[node.output] = product.convolve(build, self._view(data), self._layout)
            return True
        count = len(data_inputs(node))
        inputs = [
            *map(self._view, node.inputs[:count]),
            *[v if v.name else None for v in node.inputs[count:]],
        ]
        if node.op in LAYER_NORMS:
            inputs[1:] = [value and arranged(build, value, (0, None, None), 1) for value in inputs[1:]]
        outputs = build.along(node, inputs, self._axes(node))
        copy = outputs[0].producer
        if copy is not None and build.context.is_unwanted(copy) and not build.context.is_unwanted(node):
            return False
        self._views.update(zip(node.outputs, outputs, strict=True))
        return True

    def _view(self, value: Value) -> Value:
        if value not in self._views:
            known = self._earlier.views.get((value, self._layout))
            is_live = known is not None and known.producer is not None and known.producer.attached
            if known is not None and is_live and self._first.node.can_read(known):
                self._views[value] = known
            else:
                self._views[value] = self._layout.enter(self._build, value)
        return self._views[value]


def _is_tail(node: Node, kept: set[Node]) -> bool:
    """Tell whether moving the node adds no change of layout. A DQ stays beside the operator that it feeds."""
    if node.op in DEQUANTIZE or node.op in _ALONG_AXES:
        return False
    operands = [value for value in data_inputs(node) if value.const is None]
    if not all(value.producer in kept for value in operands):
        return False
    return any(len(value.uses) == node.inputs.count(value) for value in operands)
