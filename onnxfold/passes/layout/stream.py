"""Merge the batch axes of the tensors between linear layers.

Gemm takes matrices only. At rank 2 the Reshapes around each Gemm go, and so does the Add after each MatMul.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from onnxfold.ir import Node, Shape, Value
from onnxfold.ir.dim import Poly, product
from onnxfold.ops.axes import ALONG_AXES, acted_axes
from onnxfold.ops.traits import (
    ARG_REDUCTIONS,
    BROADCASTING,
    ELEMENTWISE,
    LAYER_NORMS,
    REDUCTIONS,
    RESHAPES,
)
from onnxfold.passes.common.affine import as_vector, is_row
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layout.definitions import STREAM
from onnxfold.passes.layout.neighbours import MOVABLE, holds_sizes, readers_among
from onnxfold.passes.layout.region_search import convert_region
from onnxfold.passes.layout.regions import Change
from onnxfold.passes.layout.routes import Hop
from onnxfold.passes.layout.spelling import Route, Step, computed_target, reshaped_constant, spelt_alike
from onnxfold.passes.shapes.recipes import stage_dims
from onnxfold.rewrite import Builder, Outcome

_ROW_WISE = ELEMENTWISE | ALONG_AXES | {"MatMul"}


class _Rows(Change):
    """Tensors of the shape `(*batch, n)` become matrices."""

    patience = 100

    def __init__(self, batch: Shape, build: Builder) -> None:
        super().__init__("rows", build)
        self._batch = batch
        self._rows = product(batch)
        self._computed: dict[Step, Shape] = {}
        self._computed_routes: dict[tuple[Shape, Shape], Route | None] = {}
        self._first: Node | None = None  # The earliest node staged so far, and a tensor that it reads.
        self._sample: Value | None = None
        self._products: dict[Node, list[Value]] = {}
        self._targets: dict[Shape, Value] = {}

    def hops_in(self, shape: Shape) -> list[Hop]:
        return [Hop(shape, (self._rows, shape[-1]))]

    def hop_out(self, shape: Shape) -> Hop:
        return Hop((self._rows, shape[-1]), shape)

    def route(self, hops: Sequence[Hop]) -> Route | None:
        route = super().route(hops)
        if route is not None or any(hop.perm is not None for hop in hops):
            return route
        ends = hops[0].before, hops[-1].after
        if ends not in self._computed_routes:
            self._computed_routes[ends] = self._computed_route(*ends)
        return self._computed_routes[ends]

    def _computed_route(self, source: Shape, wanted: Shape) -> Route | None:
        count = len(self._batch)
        if wanted[:count] != self._batch or any(isinstance(size, Poly) for size in wanted[count:]):
            return None
        if (spelt := computed_target(source, wanted, self.build.opset)) is None:
            return None

        def reshape(x: Value, build: Builder) -> Value:
            return build.op("Reshape", x, self._measure(spelt[0]), allowzero=spelt[1])

        self._computed[reshape] = wanted
        return [reshape]

    def overhead(self, steps: Iterable[Step]) -> int:
        """Each new target takes a Concat, and the first a Shape too."""
        shapes = {self._computed[step] for step in steps if step in self._computed}
        root = self.build.root
        if root.op == "Reshape" and root.inputs[1].const is None and root.output.rank != 2:
            return len(shapes - {root.output.shape})
        return len(shapes) + 1 if shapes else 0

    def _measure(self, dims: Shape) -> Value:
        """Stage a list that starts with the batch axes, from what exists before the region."""
        build, first, sample = self.build, self._first, self._sample
        assert first is not None and sample is not None
        if dims not in self._targets:
            target = stage_dims(build, dims, first)
            if target is None:
                numbers = [size for size in dims if isinstance(size, int)]
                known = [*(sample.shape or ()), *numbers]
                listed = build.concat([build.op("Shape", sample), build.const(numbers)], 0)
                target = build.op("Gather", listed, [known.index(size) for size in dims])
            self._targets[dims] = target
        return self._targets[dims]

    def _is_stream(self, value: Value) -> bool:
        shape = value.shape
        return shape is not None and shape[:-1] == self._batch and value.dtype in MOVABLE

    def carried(self, node: Node) -> Sequence[int] | None:
        op, last = node.op, len(self._batch)
        if op not in _ROW_WISE or not all(self._is_stream(v) or not v.name for v in node.outputs):
            return None
        if op in BROADCASTING or op == "Concat":
            carried = [i for i, v in enumerate(node.inputs) if v.const is None and self._is_stream(v)]
            others = [value for index, value in enumerate(node.inputs) if index not in carried]
            if op == "Concat":
                return carried if not others and acted_axes(node) == [last] else None
            return carried if carried and all(map(_is_one_row, others)) else None
        if (
            node.inputs[0].const is not None
            or not self._is_stream(node.inputs[0])
            or holds_sizes(node.output)
        ):
            return None
        fits = node.inputs[1].rank == 2 if op == "MatMul" else acted_axes(node) in ([], [last])
        return [0] if fits and (op not in LAYER_NORMS or all(map(_is_one_row, node.inputs[1:]))) else None

    def rebuild(self, node: Node, inputs: list[Value], build: Builder) -> list[Value]:
        if self._first is None:
            self._first, self._sample = node, node.inputs[(self.carried(node) or [0])[0]]
        for index, value in enumerate(inputs):
            if value.const is not None and len(value.const.shape) > 2:
                inputs[index] = reshaped_constant(value, value.const.shape[-1:], build)
        if node.op == "MatMul":
            self._products[node] = inputs
        elif node.op == "Add" and (layer := _layer_before(node, build)) and layer in self._products:
            addend = inputs[1 - node.inputs.index(layer.output)]
            is_bias = is_row(addend, (node.output.shape or ())[-1])
            return [build.op("Gemm", *self._products[layer], as_vector(addend, build) if is_bias else addend)]
        return build.along(node, inputs, [self._last_axis(node)] if node.op in ALONG_AXES else [])

    def _last_axis(self, node: Node) -> int:
        if node.op in REDUCTIONS or node.op in ARG_REDUCTIONS:
            return min(*spelt_alike(node, [len(self._batch)], self.build), 1)
        return -1 if self.build.opset >= 11 and node.op != "Slice" else 1

    def saving(self, node: Node, members: Container[Node]) -> int:
        add = node if node.op == "Add" else node.output.sole_user("Add") if node.op == "MatMul" else None
        if add is None or (add is not node and add not in members):
            return 0
        layer = _layer_before(add, self.build)
        return int(layer is node or (add is node and layer in members))


def _is_one_row(value: Value) -> bool:
    """Tell whether an operand is the same for every row, and can be read at rank 2."""
    if not value.name:
        return True
    if value.shape is None or any(size != 1 for size in value.shape[:-1]):
        return False
    return len(value.shape) <= 2 or can_rewrite(value)


def _layer_before(add: Node, build: Builder) -> Node | None:
    """Return the MatMul that would become a Gemm with this Add."""
    for value in add.inputs:
        layer = value.sole_producer("MatMul")
        if layer is not None and layer.inputs[1].rank == 2 and value.shape == add.output.shape:
            has_bias = any(is_row(other, (value.shape or (0,))[-1]) for other in add.inputs)
            if not has_bias and layer.inputs[1].const is not None and build.target.avoids("gemm-matrix-bias"):
                return None
            return layer if build.target.has_kernel("Gemm", value.dtype, build.opset) else None
    return None


@STREAM.rule("MatMul", *sorted(RESHAPES), exact=True)
def flatten_batch_axes(node: Node, build: Builder) -> Outcome:
    """Linear layers, norms and activations work on one matrix of rows, where that saves nodes."""
    is_way_in = node.op != "MatMul" and node.output.rank == 2
    stream, matrix = (node.inputs[0], node.output) if is_way_in else (node.output, node.inputs[0])
    shape = stream.shape
    if shape is None or len(shape) < 3 or not isinstance(shape[-1], int):
        return None
    if node.op == "MatMul":
        if build.target.avoids("merged-batch") or build.target.is_slow_at("gemm-bias"):
            return None  # The other ways in start where the source has merged it.
        add = stream.sole_user("Add")
        seeds = [node] if add is not None and _layer_before(add, build) is node else []
    elif is_way_in:
        seeds = [maker] if (maker := stream.made_by(*_ROW_WISE)) else []
    else:
        seeds = readers_among(stream, _ROW_WISE) if matrix.rank == 2 else []
    if not seeds or (node.op != "MatMul" and matrix.shape != (product(shape[:-1]), shape[-1])):
        return None
    rows = _Rows(shape[:-1], build)
    if node.op == "MatMul" and rows.route([rows.hop_out(shape)]) is None:
        return None
    return convert_region(seeds, rows, build)
