"""Find the fewest nodes that do what a chain of Transposes and changes of shape does.

Any such chain cuts the source's elements into blocks of axes and reorders the blocks. Reshapes leave
that order alone, so the chain needs one Transpose at most, with a Reshape on either side.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from onnxfold.ir import Dim, Node, Shape
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops.accessors import permutation
from onnxfold.passes.layout.spelling import Route, reshape_route
from onnxfold.tuples import NamedTuple


class Hop(NamedTuple):
    """A Transpose by `perm`, or else a change of shape. `node` does it, if it exists already."""

    before: Shape
    after: Shape
    perm: tuple[int, ...] | None = None
    node: Node | None = None


_Transposition = tuple[Shape, tuple[int, ...]]  # A shape, and how its axes are permuted.


class _Block(NamedTuple):
    place: tuple[int, ...]  # Sorts the blocks as the source has them.
    size: Dim


def permuted(shape: Shape, perm: Sequence[int]) -> Shape:
    return tuple([shape[axis] for axis in perm])


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def transpose_hop(shape: Shape, perm: Sequence[int]) -> Hop:
    return Hop(shape, permuted(shape, perm), tuple(perm))


def hop_of(node: Node) -> Hop | None:
    """Describe a layout node whose shapes are known."""
    before, after = node.inputs[0].shape, node.output.shape
    if after is None:
        return None
    if node.op != "Transpose":
        return None if before is None else Hop(before, after, None, node)
    perm = permutation(node)
    if perm is None or len(perm) != len(after):
        return None
    return Hop(permuted(after, inverse(perm)), after, tuple(perm), node)


class KnownRoutes(dict[Hashable, Route | None]):
    """The routes planned in this run. Every layer of a model asks for the same ones."""

    def shortest(self, hops: Sequence[Hop]) -> Route | None:
        last = hops[-1].node
        given = (
            (last.inputs[1], last.attr("allowzero")) if last is not None and last.op == "Reshape" else None
        )
        key = given, hops[-1].after, *[(hop.before, hop.perm) for hop in hops]
        if key not in self:
            self[key] = _shortest_route(hops)
        return self[key]


def _shortest_route(hops: Sequence[Hop]) -> Route | None:
    """Plan the fewest nodes for these hops; None if their shapes cannot be spelt without computing."""
    source, last = hops[0].before, hops[-1]
    transposes = tuple([(hop.before, hop.perm) for hop in hops if hop.perm is not None])
    if not transposes:
        return reshape_route(source, last.after, last.node)
    if len(transposes) == len(hops):
        perm = transposes[0][1]
        for _, following in transposes[1:]:
            perm = tuple([perm[axis] for axis in following])
        moved = [axis for axis in perm if source[axis] != 1]
        return [] if moved == sorted(moved) and source == last.after else _transpose(perm)
    best = None
    for shape, perm in _candidates(source, transposes, last.after):
        before = reshape_route(source, shape)
        after = None if before is None else reshape_route(permuted(shape, perm), last.after, last.node)
        if before is not None and after is not None:
            route = before + (_transpose(perm) if list(perm) != sorted(perm) else []) + after
            best = route if best is None or len(route) < len(best) else best
    return best


def _transpose(perm: Sequence[int]) -> Route:
    return [lambda x, build: build.transpose(x, perm)]


def _candidates(source: Shape, transposes: tuple[_Transposition, ...], wanted: Shape) -> list[_Transposition]:
    """Return the single Transposes, each of some view of the source, that do the work of these."""
    blocks = _joined([_Block((axis,), size) for axis, size in enumerate(source)])
    for shape, perm in transposes:
        if (axes := _cut(blocks, shape)) is None:
            return []
        blocks = _joined([block for axis in perm for block in axes[axis]])
    if len(blocks) == 1:
        return [(source, tuple(range(len(source))))]
    order = sorted(range(len(blocks)), key=lambda index: blocks[index].place)
    of_blocks = tuple([blocks[index].size for index in order]), tuple(inverse(order))
    found = _of_source(source, blocks, wanted), _into_result(blocks, wanted), of_blocks
    return [candidate for candidate in found if candidate is not None]


def _joined(blocks: Sequence[_Block]) -> list[_Block]:
    """Join the neighbours that are neighbours in the source too."""
    ranks = {place: rank for rank, place in enumerate(sorted(block.place for block in blocks))}
    joined: list[_Block] = []
    previous = -2
    for place, size in blocks:
        if ranks[place] == previous + 1:
            joined[-1] = _Block(joined[-1].place, joined[-1].size * size)
        else:
            joined.append(_Block((ranks[place],), size))
        previous = ranks[place]
    return joined or [_Block((0,), 1)]


def _cut(blocks: Sequence[_Block], shape: Shape) -> list[list[_Block]] | None:
    """Deal the blocks out to the axes of a shape, dividing those that span several."""
    waiting = [block for block in reversed(blocks) if block.size != 1]
    axes: list[list[_Block]] = []
    for missing in shape:
        axes.append([])
        while missing != 1:
            if not waiting or missing == 0:
                return None
            block = waiting.pop()
            if (rest := exact_div(missing, block.size)) is None:
                if (inner := exact_div(block.size, missing)) is None:
                    return None
                waiting.append(_Block((*block.place, 1), inner))
                block, rest = _Block((*block.place, 0), missing), 1
            axes[-1].append(block)
            missing = rest
    return None if waiting else axes


def _of_source(source: Shape, blocks: list[_Block], wanted: Shape) -> _Transposition | None:
    """Transpose the source as it is, which needs each block to be made of whole axes."""
    in_source = sorted(blocks, key=lambda block: block.place)
    axes = [_Block((axis,), size) for axis, size in enumerate(source)]
    parts = _cut(axes, tuple(block.size for block in in_source))
    if parts is None or any(len(axis.place) > 1 for part in parts for axis in part):
        return None
    order = [axis.place[0] for block in blocks for axis in parts[in_source.index(block)]]
    ones = [axis for axis, size in enumerate(source) if size == 1]
    if len(source) == len(wanted) and wanted.count(1) == len(ones):
        pending = iter(ones), iter(order)
        perm = [next(pending[size != 1]) for size in wanted]
    else:
        perm = order
        for axis in ones:
            perm.insert(axis, axis)
    return source, tuple(perm)


def _into_result(blocks: list[_Block], wanted: Shape) -> _Transposition | None:
    """Transpose into the final shape, which needs each of its axes to lie within one block."""
    axes = _cut(blocks, wanted)
    if axes is None or any(len(axis) > 1 for axis in axes):
        return None
    order = sorted((axis for axis, parts in enumerate(axes) if parts), key=lambda axis: axes[axis][0].place)
    for axis, parts in enumerate(axes):
        if not parts:
            order.insert(axis, axis)
    return permuted(wanted, order), tuple(inverse(order))
