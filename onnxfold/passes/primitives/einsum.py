"""Any Einsum: diagonals and lone sums first, and then one product for each pair of operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from onnxfold.ir import Dim, Node, Value
from onnxfold.ir.dim_bounds import differ
from onnxfold.ops.einsum import equation_of
from onnxfold.passes.layout.contractions import Move, products
from onnxfold.passes.primitives.progressions import positions
from onnxfold.passes.primitives.sizes import Extent, axis_size, grouped, shape_of, shaped
from onnxfold.passes.primitives.speller import NoSpellingError, Speller, known_rank
from onnxfold.rewrite import END
from onnxfold.tuples import NamedTuple

_TYPICAL_SIZE = 64  # Of a dynamic axis, to order the products.
_MAX_ORDERED = 16  # More operands than this are multiplied from left to right.
_MAX_TERMS = 2**26  # That a product without MatMul may hold at once.


class _Term(NamedTuple):
    value: Value
    labels: str

    def size(self, label: str) -> Dim:
        return (self.value.shape or ())[self.labels.index(label)]

    def axes(self, labels: str) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def extents(self, labels: str) -> list[Extent]:
        return [[(self.value, axis)] for axis in self.axes(labels)]


def spell_einsum(node: Node, speller: Speller) -> Value:
    known_rank(*node.inputs)
    if (equation := equation_of(node)) is None:
        raise NoSpellingError("its equation is not valid, or runtimes differ on it")
    terms = [_Term(*pair) for pair in zip(node.inputs, equation.terms, strict=True)]
    terms = [_without_diagonals(speller, term) for term in terms]
    for index, term in enumerate(terms):
        needed = equation.result + "".join(other.labels for other in terms[:index] + terms[index + 1 :])
        terms[index] = _summed(speller, term, needed)
    while len(terms) > 1:
        pairs = combinations(range(min(len(terms), _MAX_ORDERED)), 2)
        i, j = min(pairs, key=lambda pair: _result_size(terms, pair, equation.result))
        labels = _result_labels(terms, (i, j), equation.result)
        terms[i] = _Term(_product(speller, terms[i], terms.pop(j), labels), labels)
    return Move(terms[0].labels, equation.result).stage(terms[0].value, speller.build)


def _result_labels(terms: list[_Term], pair: tuple[int, int], result: str) -> str:
    """Return the labels of a pair that are still needed, in the order of the final result."""
    needed = result + "".join(term.labels for index, term in enumerate(terms) if index not in pair)
    return "".join(label for label in dict.fromkeys(needed) if any(label in terms[i].labels for i in pair))


def _result_size(terms: list[_Term], pair: tuple[int, int], result: str) -> int:
    sizes = {label: terms[index].size(label) for index in pair for label in terms[index].labels}
    return _estimate([sizes[label] for label in _result_labels(terms, pair, result)])


def _estimate(sizes: Sequence[Dim]) -> int:
    return math.prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in sizes)


def _without_diagonals(speller: Speller, term: _Term) -> _Term:
    """With a pair of axes merged, the diagonal is every (n + 1)th element."""
    build, (x, labels) = speller.build, term
    label = next((label for label in labels if labels.count(label) > 1), None)
    if label is None:
        return term
    pair = [labels.index(label), labels.rindex(label)]
    rest = [axis for axis in range(len(labels)) if axis not in pair]
    flat, last = grouped(build, x, [*[[axis] for axis in rest], pair]), len(rest)
    count = axis_size(build, x, pair[0])
    stride = speller.op("Add", count, 1)
    diagonal = speller.first(
        lambda: build.op("Slice", flat, [0], [END], [last], stride) if build.opset >= 10 else None,
        lambda: build.op("Gather", flat, speller.op("Mul", positions(speller, count), stride), axis=last),
    )
    return _without_diagonals(speller, _Term(diagonal, "".join(labels[axis] for axis in rest) + label))


def _summed(speller: Speller, term: _Term, needed: str) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    build, kept = speller.build, "".join(label for label in term.labels if label in needed)

    def by_product_with_ones() -> Value | None:
        rows = grouped(build, term.value, [term.axes(kept), axes])
        count = (rows.shape or ())[1]
        if not isinstance(count, int):
            return None
        ones = build.const(np.ones((count, 1)), rows.dtype)
        return shaped(build, build.op("MatMul", rows, ones), term.extents(kept))

    total = speller.first(lambda: build.reduce("ReduceSum", term.value, axes, False), by_product_with_ones)
    return _Term(total, kept)


def _product(speller: Speller, a: _Term, b: _Term, result: str) -> Value:
    build = speller.build
    if a.value.const is not None and b.value.const is None:
        a, b = b, a  # Weights go on the right, where runtimes pack them and a Conv can take them.
    ways = sorted(
        products([a.value, b.value], [a.labels, b.labels], result, build),
        key=lambda way: (
            way.operands[0][0].const is not None,
            sum(move.transposes + move.reshapes for move in (way.result, *[m for _, m in way.operands])),
        ),
    )
    # A label of one operand that becomes a batch axis would repeat the other's matrix for each position.
    direct = [way for way in ways if way.op == "Mul" or _has_plain_batch(a, b)]
    return speller.first(
        lambda: direct[0].stage(build) if direct else None,
        lambda: _by_one_matmul(speller, a, b, result),
        lambda: _by_sum_of_products(speller, a, b, result),
    )


def _has_plain_batch(a: _Term, b: _Term) -> bool:
    return len(b.labels) <= 2 or all(len(set(p.labels) - set(q.labels)) <= 1 for p, q in ((a, b), (b, a)))


def _by_one_matmul(speller: Speller, a: _Term, b: _Term, result: str) -> Value:
    """Merge the axes of each kind: `[batch, rows, inner]` times `[batch, inner, columns]`."""
    build = speller.build
    a, b = _stretched(speller, a, b), _stretched(speller, b, a)
    batch = "".join(label for label in result if label in a.labels and label in b.labels)
    inner = "".join(label for label in a.labels if label not in result)
    rows, columns = ("".join(c for c in result if c in term.labels and c not in batch) for term in (a, b))
    lead = [batch] if batch else []
    left = grouped(build, a.value, [a.axes(labels) for labels in (*lead, rows, inner)])
    right = grouped(build, b.value, [b.axes(labels) for labels in (*lead, inner, columns)])
    whole = shaped(build, build.op("MatMul", left, right), a.extents(batch + rows) + b.extents(columns))
    return Move(batch + rows + columns, result).stage(whole, build)


def _stretched(speller: Speller, term: _Term, other: _Term) -> _Term:
    """Einsum broadcasts any axis of size 1, so such an axis takes the other operand's size."""
    short = [
        label
        for label in term.labels
        if label in other.labels and term.size(label) != other.size(label) and not differ(term.size(label), 1)
    ]
    if not short:
        return term
    extents = [other.extents(label)[0] if label in short else [] for label in term.labels]
    return term._replace(value=speller.build.op("Expand", term.value, shape_of(speller.build, extents)))


def _by_sum_of_products(speller: Speller, a: _Term, b: _Term, result: str) -> Value:
    labels = "".join(dict.fromkeys(result + a.labels))
    terms = speller.op(
        "Mul", *[Move(term.labels, labels).stage(term.value, speller.build) for term in (a, b)]
    )
    if math.prod(size for size in terms.shape or () if isinstance(size, int)) > _MAX_TERMS:
        raise NoSpellingError(f"without MatMul it would hold over {_MAX_TERMS:,} products at once")
    return _summed(speller, _Term(terms, labels), result).value
