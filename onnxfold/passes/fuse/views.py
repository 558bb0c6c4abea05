"""Follow reshapes, transposes, slices and repeats as strides, to learn where each element comes from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfold.infer.shapes_indexing import cut_span, listed_cuts
from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ir.dim import product
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops.accessors import permutation
from onnxfold.ops.traits import REORDERING, RESHAPES
from onnxfold.passes.common.matching import with_constant
from onnxfold.passes.fuse.formula import scalar_beside
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.tuples import NamedTuple

_TRACED = (*REORDERING, "Expand", "Tile", "Split", "Slice", "Gather", "Mul", "Div")
_MAX_CHAIN = 12


class Run(NamedTuple):
    """Evenly spaced elements. A stride of 0 repeats one."""

    size: Dim
    stride: Dim


Axis = tuple[Run, ...]  # Nested runs, outermost first. An axis of size 1 has none.


class View(NamedTuple):
    """A tensor, as `scale` times some elements of a flattened base."""

    axes: tuple[Axis, ...]
    offset: Dim = 0
    scale: float = 1.0

    @property
    def shape(self) -> Shape:
        return tuple(product(run.size for run in axis) for axis in self.axes)

    @property
    def order(self) -> Axis:
        """The elements in sequence, whatever the shape."""
        return _merged([run for axis in self.axes for run in axis])

    def transposed(self, perm: Sequence[int]) -> View:
        return self._replace(axes=tuple(self.axes[axis] for axis in perm))

    def reshaped(self, shape: Shape) -> View | None:
        runs, axes = list(self.order), []
        for size in shape:
            axis = []
            while size != 1:
                if not runs or size == 0 or runs[0].size == 0:
                    return None
                if (left := exact_div(size, runs[0].size)) is not None:
                    axis.append(runs.pop(0))
                    size = left
                elif (inner := exact_div(runs[0].size, size)) is not None:
                    axis.append(Run(size, runs[0].stride * inner))
                    runs[0], size = Run(inner, runs[0].stride), 1
                else:
                    return None
            axes.append(tuple(axis))
        return None if runs else self._replace(axes=tuple(axes))

    def with_axis(self, axis: int, runs: Sequence[Run]) -> View:
        axes = list(self.axes)
        axes[axis] = _merged(runs)
        return self._replace(axes=tuple(axes))

    def narrowed(self, axis: int, start: Dim, count: Dim) -> View | None:
        if len(self.axes[axis]) > 1:
            return None
        stride = self.axes[axis][0].stride if self.axes[axis] else 0
        return self.with_axis(axis, [Run(count, stride)])._replace(offset=self.offset + start * stride)


def _merged(runs: Sequence[Run]) -> Axis:
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].stride == run.size * run.stride:
            merged[-1] = Run(merged[-1].size * run.size, run.stride)
        elif run.size != 1:
            merged.append(run)
    return tuple(merged)


def whole(shape: Shape) -> View:
    return View(tuple(_merged([Run(size, product(shape[axis + 1 :]))]) for axis, size in enumerate(shape)))


def scaled_operand(node: Node) -> tuple[Value, float] | None:
    """Read a Mul or a Div as a value times a number."""
    x, constant = with_constant(node) or (None, None)
    number = None if x is None or constant is None else scalar_beside(constant, x)
    return (x, number if node.op == "Mul" else 1 / number) if x is not None and number else None


def advance(view: View, value: Value, sizes: Sizes) -> View | None:
    """Return the view of a value, given that of its producer's data input."""
    node, shape = value.producer, sizes.of(value)
    if node is None or shape is None:
        return None
    if node.op in RESHAPES:
        return view.reshaped(shape)
    if node.op == "Transpose":
        perm = permutation(node)
        return view.transposed(perm) if perm is not None and len(perm) == len(view.axes) else None
    if node.op in ("Mul", "Div"):
        scaled = scaled_operand(node)
        return scaled and view._replace(scale=view.scale * scaled[1])
    if node.op in ("Expand", "Tile"):
        return _repeated(view, shape)
    if node.op == "Slice":
        return _sliced(view, node, sizes)
    axis = node.attr("axis")
    if not -len(view.axes) <= axis < len(view.axes):
        return None
    if node.op == "Gather":
        picked = _gathered(view, axis, node.inputs[1].ints or [])
        return picked and picked.reshaped(shape)
    before = [sizes.of(output) for output in node.outputs[: node.outputs.index(value)]]
    start: Dim = 0
    for piece in before:
        if piece is None:
            return None
        start = start + piece[axis]
    return view.narrowed(axis, start, shape[axis])


def _repeated(view: View, shape: Shape) -> View | None:
    view = view._replace(axes=((),) * (len(shape) - len(view.axes)) + view.axes)
    for axis, (old, new) in enumerate(zip(view.shape, shape, strict=True)):
        copies = exact_div(new, old) if old != 0 else None
        if copies is None:
            return None
        view = view.with_axis(axis, [Run(copies, 0), *view.axes[axis]])
    return view


def _sliced(view: View, node: Node, sizes: Sizes) -> View | None:
    if (cuts := listed_cuts(node)) is None:
        return None
    for cut in cuts:
        regular = cut._replace(start=sizes.dim(cut.start), end=sizes.dim(cut.end))
        span = cut_span(regular, view.shape[cut.axis]) if cut.step == 1 else None
        narrowed = span and view.narrowed(cut.axis, *span)
        if narrowed is None:
            return None
        view = narrowed
    return view


def _gathered(view: View, axis: int, indices: list[int]) -> View | None:
    """Read indices that take consecutive elements, each the same number of times."""
    if not indices or indices[0] < 0:
        return None
    copies = indices.count(indices[0])
    if len(indices) % copies or indices != [indices[0] + at // copies for at in range(len(indices))]:
        return None
    narrowed = view.narrowed(axis, indices[0], len(indices) // copies)
    return narrowed and narrowed.with_axis(axis, [*narrowed.axes[axis], Run(copies, 0)])


def lineage(value: Value) -> list[Value]:
    """Return the value and those before it that are only moved or scaled on the way, nearest first."""
    chain = [value]
    while len(chain) < _MAX_CHAIN and (node := chain[-1].made_by(*_TRACED)) and node.graph is value.graph:
        if node.op not in ("Mul", "Div"):
            chain.append(node.inputs[0])
        elif scaled := scaled_operand(node):
            chain.append(scaled[0])
        else:
            break
    return chain


def origins(value: Value, sizes: Sizes) -> Iterator[tuple[Value, View]]:
    """Yield the value itself and each base that it is a view of, nearest first."""
    chain = lineage(value)
    for depth, base in enumerate(chain):
        shape = sizes.of(base)
        view = None if shape is None else whole(shape)
        for step in reversed(chain[:depth]):
            view = view and advance(view, step, sizes)
        if view is not None:
            yield base, view
