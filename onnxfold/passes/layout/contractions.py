"""Plan one Mul or MatMul, with changes of layout around it, for a product of two labelled tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from onnxfold.ir import Value
from onnxfold.ir.dim_bounds import differ, is_nonzero
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

UNIT = "1"  # The label of an axis of size 1 that is put in for a product.


class Move(NamedTuple):
    """From the labels `had` to the labels `wanted`. A label that only one of them holds has size 1."""

    had: str
    wanted: str

    @property
    def perm(self) -> list[int]:
        kept = [label for label in self.had if label in self.wanted]
        return [kept.index(label) for label in self.wanted if label in kept]

    @property
    def transposes(self) -> bool:
        return self.perm != sorted(self.perm)

    @property
    def reshapes(self) -> bool:
        return len(self.had) != len(self.wanted)

    def stage(self, x: Value, build: Builder) -> Value:
        x = build.squeeze(x, [axis for axis, label in enumerate(self.had) if label not in self.wanted])
        added = [axis for axis, label in enumerate(self.wanted) if label not in self.had]
        return build.unsqueeze(build.transpose(x, self.perm), added)


class Product(NamedTuple):
    op: str
    operands: tuple[tuple[Value, Move], ...]
    result: Move

    def stage(self, build: Builder) -> Value:
        operands = [move.stage(x, build) for x, move in self.operands]
        return self.result.stage(build.op(self.op, *operands), build)


def products(
    operands: Sequence[Value], terms: Sequence[str], result: str, build: Builder
) -> Iterator[Product]:
    """Yield the ways to multiply two operands without a diagonal, summing over one shared label at most."""
    if any(len(set(term)) < len(term) for term in terms):
        return
    summed = set("".join(terms)) - set(result)
    if not summed:
        moves = [Move(term, _broadcast(term, result)) for term in terms]
        yield Product("Mul", tuple(zip(operands, moves, strict=True)), Move(result, result))
        return
    inner = summed.pop()
    sizes = [
        (x.shape or ())[term.index(inner)] for x, term in zip(operands, terms, strict=True) if inner in term
    ]
    # Einsum broadcasts a summed axis of size 1, and MatMul does not.
    if summed or len(sizes) != 2 or not (sizes[0] == sizes[1] or all(differ(size, 1) for size in sizes)):
        return
    for step in (1, -1):
        for found in _matmuls(operands[::step], terms[::step], inner, result):
            if not (build.target.has_quirk("matmul-empty-batch") and _may_stretch_to_nothing(found)):
                yield found


def _broadcast(term: str, labels: str) -> str:
    """Return the labels from the first that the term has: broadcasting adds the others."""
    return labels[min((labels.index(label) for label in term if label in labels), default=len(labels)) :]


def _matmuls(operands: Sequence[Value], terms: Sequence[str], inner: str, result: str) -> Iterator[Product]:
    left, right = terms
    # The last labels first, since they need no Transpose where any does without.
    own = [[label for label in a[::-1] if label not in b] for a, b in ((left, right), (right, left))]
    vectors = ["" if term == inner else UNIT for term in terms]
    for row, column in product(own[0] or vectors[:1], own[1] or vectors[1:]):
        batch = "".join(label for label in result if label not in (row, column))
        moves = (
            Move(left, _broadcast(left, batch) + row + inner),
            Move(right, _broadcast(right, batch) + inner + column),
        )
        yield Product("MatMul", tuple(zip(operands, moves, strict=True)), Move(batch + row + column, result))


def _may_stretch_to_nothing(matmul: Product) -> bool:
    """Tell whether a batch axis that one operand lacks may be empty. A lone matrix on the right suits any."""
    left, right = (dict(zip(move.had, x.shape or (), strict=True)) for x, move in matmul.operands)
    batches = [move.wanted[:-2] for _, move in matmul.operands]
    if not batches[1] and len(right) > 1:
        return False
    pairs = [(left.get(label, 1), right.get(label, 1)) for label in "".join(batches)]
    return any(1 in pair and not all(map(is_nonzero, pair)) for pair in pairs)
