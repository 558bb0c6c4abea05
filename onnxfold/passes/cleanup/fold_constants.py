"""Compute nodes whose inputs are all constant, as long as the model does not grow by it."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from onnxfold.evaluate import Runtime, numpy_kernel
from onnxfold.ir import ArrayTensor, Node, Tensor, Value, derive
from onnxfold.passes.cleanup.fold_cost import is_bounded, is_quantization, output_bytes, work_of
from onnxfold.passes.common.operators import is_pure
from onnxfold.rewrite import ANY_OPERATOR, Builder, Outcome, Phase, define_pass

# A weight with more readers than this is not examined for folding them all at once.
MAX_GROUP = 256


@dataclass(frozen=True)
class FoldOptions:
    max_growth: int = field(default=16 * 1024, metadata={"help": "Bytes that one fold may add to the model."})
    max_total_growth: int = field(default=128 * 2**20, metadata={"help": "Bytes that all folds may add."})
    max_work: int = field(default=2**34, metadata={"help": "Elementary operations that all folds may take."})


PASS = define_pass(
    "fold-constants", Phase.SIMPLIFY, "Compute what depends on constants alone.", options=FoldOptions
)


@dataclass
class _Spent:
    outlives_facts = True
    growth: int = 0
    work: int = 0
    refused: set[tuple[Node, tuple[Value, ...]]] = field(default_factory=set)  # By onnxruntime.


@PASS.rule(ANY_OPERATOR, keeps_bits=True)
def fold_constant_node(node: Node, build: Builder) -> Outcome:
    """A node on constants becomes a constant, unless it is random, dequantizes or would grow the model."""
    if not _is_foldable(node):
        return None
    options, spent = build.context.options(FoldOptions), build.context.state(_Spent)
    allowance = max(options.max_growth, 0)
    group = [node]
    if _growth(group) > allowance:
        group = _all_readers(node, build)
        if _growth(group) > allowance:
            return None
    work = sum(map(work_of, group))
    total_allowance = max(options.max_total_growth, allowance)
    if spent.work + work > options.max_work or spent.growth + _growth(group) > total_allowance:
        build.context.note("Folding reached its cap on total growth or work; see [passes.fold-constants].")
        return None
    spent.work += work
    results: dict[Value, Tensor] = {}
    for member in group:
        if (tensors := _evaluate(member, build, spent)) is None:
            return None
        results.update(tensors)
    growth = sum(tensor.nbytes for tensor in results.values()) - _freed(group)
    if growth > allowance:
        return None
    spent.growth += growth
    return {value: build.const(tensor) for value, tensor in results.items()}


def _is_foldable(node: Node) -> bool:
    for value in node.inputs:
        if value.const is None and value.name:
            return False
    if not node.inputs or any(value.container is not None for value in node.outputs):
        return False
    if node.subgraphs and not all(value.const is not None for value in node.captures()):
        return False
    return is_pure(node) and not is_quantization(node) and is_bounded(node)


def _all_readers(node: Node, build: Builder) -> list[Node]:
    """Return every reader of the node's largest input, if all fold: together they free it."""
    weight = max(node.inputs, key=lambda value: value.const.nbytes if value.const else -1)
    if len(weight.uses) > MAX_GROUP:
        return [node]
    readers = weight.users
    foldable = all(_is_foldable(reader) and reader not in build.context.kept for reader in readers)
    return readers if foldable else [node]


def _growth(group: list[Node]) -> int:
    return sum(map(output_bytes, group)) - _freed(group)


def _freed(group: list[Node]) -> int:
    reads = Counter(value for node in group for value in node.inputs)
    return sum(v.const.nbytes for v, count in reads.items() if v.const is not None and count == len(v.uses))


def _evaluate(node: Node, build: Builder, spent: _Spent) -> dict[Value, Tensor] | None:
    sources = [value.const for value in node.inputs if value.const is not None]
    first = node.output
    if first.dtype and (kernel := numpy_kernel(node)) is not None:
        return {first: derive(first.dtype, first.static_shape or (), kernel, *sources)}
    if node.op == "Split" and (pieces := _split(node, sources[0])) is not None:
        return pieces
    attempt = (node, tuple(node.inputs))
    arrays = None if attempt in spent.refused else build.context.state(Runtime).run(node, build.model)
    if arrays is None:
        spent.refused.add(attempt)
        return None
    pairs = zip(node.outputs, arrays, strict=True)
    return {value: ArrayTensor(array) for value, array in pairs if array is not None and value.uses}


def _split(node: Node, whole: Tensor) -> dict[Value, Tensor] | None:
    shapes = [shape for value in node.outputs if (shape := value.static_shape) is not None]
    if len(shapes) < len(node.outputs) or sum(map(math.prod, shapes)) != whole.size:
        return None
    axis, start, pieces = node.attr("axis") % len(whole.shape), 0, {}
    for value, shape in zip(node.outputs, shapes, strict=True):
        index = (*[slice(None)] * axis, slice(start, start + shape[axis]))
        start += shape[axis]
        if value.uses:
            pieces[value] = derive(whole.dtype, shape, lambda x, index=index: x[index], whole)
    return pieces
