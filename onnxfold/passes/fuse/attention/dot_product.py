"""Fuse scaled dot-product attention, with its mask, its grouped heads and its key-value cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from onnxfold.ir import Dim, Node, Shape, Value, dtypes
from onnxfold.ir.dim import Poly
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ir.dim_math import exact_div
from onnxfold.passes.fuse.attention import masks
from onnxfold.passes.fuse.attention.definitions import PASS
from onnxfold.passes.fuse.attention.heads import (
    Enlarger,
    Extent,
    Heads,
    as_packed,
    as_separate,
    packed_readers,
    readings,
    unpacked,
)
from onnxfold.passes.fuse.attention.masks import keeping_hidden_rows
from onnxfold.passes.fuse.attention.scores import (
    Scores,
    Weighted,
    nan_reaches_values,
    read_scores,
    read_weighted,
    zeroing_nan_rows,
)
from onnxfold.passes.fuse.formula import is_close
from onnxfold.passes.fuse.guarding import (
    is_always_too_large,
    will_be_guarded,
)
from onnxfold.passes.fuse.savings import FUSED_TYPES, nodes_saved, smallest
from onnxfold.passes.fuse.sizes import Sizes, accepted_sizes, accepts_float16, appends_to
from onnxfold.passes.fuse.views import lineage, origins, whole
from onnxfold.rewrite import Builder, Outcome
from onnxfold.rewrite.patch import Patch
from onnxfold.tuples import NamedTuple

_LIMIT = "Attention refuses an empty batch or sequence. --disable fuse-attention keeps such inputs working."
_NEEDS_REGULAR_INPUTS = (
    "Attention would refuse empty inputs; --opset or the option regular_inputs accepts that"
)
_LETS_NAN_THROUGH = "Attention would let a masked NaN through; the option regular_inputs accepts that"
_NEEDS_FLOAT16 = "Attention is less exact in float16; --opset or the option float16 accepts that"

Layout = Callable[[Builder, Heads], "Value | None"]


class Operand(NamedTuple):
    """Queries, keys or values: what the pattern reads, and each way to get its heads."""

    value: Value
    heads: list[Heads]


class Operands(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    cache: Sequence[Node] = ()  # The Concats that append the keys and the values to those of the past.
    scale: float = 1.0  # What the keys are multiplied by after that.


@PASS.rule("Softmax")
def fuse_attention(softmax: Node, build: Builder) -> Outcome:
    """`Softmax(scale * Q Kᵀ + mask) V` becomes Attention, and takes in the layout changes around it."""
    rank = softmax.output.rank
    if not build.has("Attention") or rank not in (3, 4) or softmax.attr("axis") not in (-1, rank - 1):
        return None
    if is_always_too_large(build.context, softmax.output):
        return None
    sizes = accepted_sizes(build.context)
    outcome = _fuse(softmax, build, sizes)
    if outcome is None and not sizes.assume:
        outcome = _fuse(softmax, build, Sizes(assume=True))
        return _NEEDS_REGULAR_INPUTS if isinstance(outcome, Mapping) else outcome
    if not isinstance(outcome, Mapping):
        return outcome
    if next(iter(outcome)).dtype == dtypes.FLOAT16 and not accepts_float16(build.context):
        return _NEEDS_FLOAT16
    may_be_empty = sizes.assume and softmax.output.static_shape is None
    if may_be_empty and build.target.has_quirk("attention-empty") and not will_be_guarded(build.context):
        build.context.note(f"{build.target.runtime}'s {_LIMIT}")
    return outcome


def _fuse(softmax: Node, build: Builder, sizes: Sizes) -> Outcome:
    if sizes.assume:
        sizes.align_caches(build.model.graph.inputs)
    scores, weighted = read_scores(softmax, sizes), read_weighted(softmax, sizes)
    if scores is None or weighted is None:
        return None
    tensors = [*scores.product.inputs, weighted.product.inputs[1]]
    dtype = tensors[0].dtype
    if dtype not in FUSED_TYPES or any(v.dtype != dtype or v.made_by("DequantizeLinear") for v in tensors):
        return None
    for tensor in tensors[1:] if sizes.assume else ():
        if concat := lineage(tensor)[-1].made_by("Concat"):
            sizes.bind_to_last_operand(concat)
    shapes = _head_shapes([*tensors, weighted.product.output], scores, sizes)
    if shapes is None or not _keeps_batch(softmax, scores, weighted, sizes):
        return None
    query, key, value = (
        Operand(tensor, list(readings(tensor, shape, sizes, transposed=index == 1)))
        for index, (tensor, shape) in enumerate(zip(tensors, shapes[:3], strict=True))
    )
    replaces_scores = any(step.node.op == "Where" for step in scores.masking)
    hides_nan = (replaces_scores or weighted.zeroes_nan) and not (
        sizes.regular or nan_reaches_values([*tensors[:2], *scores.biases], tensors[2])
    )
    fusion = _Fusion(build, sizes, scores, weighted, shapes, guards_nan=hides_nan and not replaces_scores)
    try:
        fusion.read_mask(softmax)
        best = smallest(fusion.candidates(Operands(query, key, value)))
    except masks.UnfitMaskError:
        return None
    return _LETS_NAN_THROUGH if best and hides_nan and replaces_scores else best


def _keeps_batch(softmax: Node, scores: Scores, weighted: Weighted, sizes: Sizes) -> bool:
    """Tell whether reshapes between the MatMuls leave batch and heads as the first one had them."""
    first, middle, last = (
        (sizes.of(value) or ())[:-2]
        for value in (scores.product.output, softmax.output, weighted.product.inputs[0])
    )
    return last == (first if scores.reshaped else middle)


def _head_shapes(tensors: Sequence[Value], scores: Scores, sizes: Sizes) -> list[Shape] | None:
    """Return the 4-D shapes of queries, transposed keys, values and result, if the operator takes them."""
    shapes = [sizes.of(tensor) or () for tensor in tensors]
    if all(len(shape) == 3 and shape[0] == shapes[0][0] for shape in shapes):
        heads = _merged_heads(tensors[0], scores, sizes)
        batch = exact_div(shapes[0][0], heads)
        shapes = [] if batch is None else [(batch, heads, *shape[1:]) for shape in shapes]
    if [len(shape) for shape in shapes] != [4, 4, 4, 4]:
        return None
    query, key, value, result = shapes
    batches = {shape[0] for shape in shapes}
    if len(batches) > 1 and any(isinstance(size, int) for size in batches):
        return None
    if result[1] != query[1] or not {key[1], value[1]} <= {1, query[1]}:
        return None
    if not all(isinstance(size, int) for size in (query[1], query[3], value[3])):
        return None
    provable = (size for shape in shapes for size in shape if not (sizes.assume and isinstance(size, Poly)))
    return shapes if all(map(is_nonzero, provable)) else None


def _merged_heads(query: Value, scores: Scores, sizes: Sizes) -> int:
    """Return how many heads share the first of three axes with the batch."""
    counts = [(sizes.of(value) or ())[1] for value in scores.reshaped if value.rank == 4]
    for _, view in origins(query, sizes):
        counts.extend(run.size for run in view.axes[0][-1:] if run.stride == view.shape[2])
    return next((count for count in counts if isinstance(count, int) and count > 0), 1)


class _Fusion:
    """Stages the operator in each form that the operands allow."""

    def __init__(
        self,
        build: Builder,
        sizes: Sizes,
        scores: Scores,
        weighted: Weighted,
        shapes: Sequence[Shape],
        guards_nan: bool,
    ) -> None:
        self._build, self._sizes, self._scores, self._weighted = build, sizes, scores, weighted
        self._result = weighted.product.output
        self._scores_shape: Shape = (*shapes[3][:3], shapes[2][2])
        self._result_shape: Shape = (*shapes[3][:3], shapes[2][3])
        self._batches = [shape[0] for shape in shapes[:3]]
        # Only a mask can make up for a single key; otherwise the product with the values fails.
        self._lengths = shapes[0][2], (shapes[1][3] if scores.masking else shapes[2][2])
        self._guards_nan = guards_nan
        self._enlarger = Enlarger(build)
        self._mask_batch: list[Extent] = []
        self._mask_rows: list[Extent] = []
        self._usual_scale = math.prod(size**-0.5 for size in shapes[0][3:] if isinstance(size, int))
        self._mask: Value | None = None
        self._is_causal = False
        self._precision: int | None = None

    def read_mask(self, softmax: Node) -> None:
        build, dtype = self._build, self._result.dtype
        self._precision = softmax.output.dtype if softmax.output.dtype != dtype else None
        mask = masks.additive_mask(build, self._scores.masking, self._scores_shape, dtype, self._sizes)
        if mask is not None:
            extents = [Extent(mask, axis, size) for axis, size in enumerate(self._sizes.of(mask) or ())]
            self._mask_batch, self._mask_rows = extents[-4:-3], extents[-2:-1]
        self._is_causal = mask is not None and masks.is_causal(mask, self._scores_shape, self._sizes)
        if mask is not None and not self._is_causal:
            self._mask = keeping_hidden_rows(build, mask, self._weighted.zeroes_nan, self._sizes)

    def candidates(self, operands: Operands) -> Iterator[Mapping[Value, Value]]:
        for variant in [*self._cached(operands), operands]:
            for layout, deepest in ((as_packed, False), (as_packed, True), (as_separate, False)):
                for replacements in self._staged(variant, layout, deepest):
                    # Something that the mask is made from may read the cache, which would form a cycle.
                    if not variant.cache or Patch(self._build, replacements).is_acceptable(lowering=False):
                        yield replacements

    def _cached(self, operands: Operands) -> Iterator[Operands]:
        """Yield the operands with only the new keys and values, if those are appended to a cache."""
        if {*self._batches[1:]} != {self._scores_shape[0]} or self._lengths[1] != self._scores_shape[3]:
            return
        found = [next(filter(_is_appended, part.heads), None) for part in (operands.key, operands.value)]
        key, value = found
        if (
            key is None
            or value is None
            or self._is_causal
            or value.view.scale != 1
            or key.number != value.number
        ):
            return
        cache = [node for node in (key.base.producer, value.base.producer) if node is not None]
        shapes = [self._sizes.of(node.inputs[1]) or () for node in cache]
        if cache[0] is cache[1] or len(shapes[0]) != 4 or shapes[0][:3] != shapes[1][:3]:
            return
        if not is_nonzero(shapes[0][2]) or any(node.graph is not self._result.graph for node in cache):
            return
        new = [
            Operand(node.inputs[1], [
                heads for heads in readings(node.inputs[1], shape, self._sizes)
                if heads.view.scale == 1 and heads.number == key.number
            ])
            for node, shape in zip(cache, shapes, strict=True)
        ]  # fmt: skip
        yield Operands(operands.query, new[0], new[1], cache, key.view.scale)

    def _choose(
        self, operand: Operand, number: Dim, layout: Layout, deepest: bool
    ) -> tuple[Value, float] | None:
        """Return the operand in this layout and its factor, from the base that frees most nodes."""
        staged = [
            (layout(self._build, heads), heads.view.scale)
            for heads in operand.heads
            if heads.number == number
        ]
        options = [(value, scale) for value, scale in reversed(staged) if value is not None and scale > 0]
        if deepest or not options:
            return options[0] if options else None
        return max(options, key=lambda option: nodes_saved({operand.value: option[0]}))

    def _staged(self, operands: Operands, layout: Layout, deepest: bool) -> Iterator[Mapping[Value, Value]]:
        build, (_, heads, _, size) = self._build, self._result_shape
        assert isinstance(heads, int) and isinstance(size, int)
        unscaled = Operand(operands.value.value, [h for h in operands.value.heads if h.view.scale == 1])
        groups = min({h.number for h in operands.key.heads} & {h.number for h in unscaled.heads}, default=0)
        query = self._choose(operands.query, heads, layout, deepest)
        key, value = (self._choose(part, groups, layout, deepest) for part in (operands.key, unscaled))
        if query is None or key is None or value is None:
            return
        scale = self._scores.scale * operands.scale * query[1] * key[1]
        if not (math.isfinite(scale) and 1e-30 < scale < 1e30):
            return
        is_packed, past = layout is as_packed, [node.inputs[0] for node in operands.cache]
        q, k, v = self._broadcast(query[0], key[0], value[0])
        y, *present = build.ops(
            "Attention",
            *(q, k, v, self._full_mask(q, k, past), *past),
            outputs=1 + len(past),
            q_num_heads=heads if is_packed else None,
            kv_num_heads=groups if is_packed else None,
            scale=None if is_close(scale, self._usual_scale, 3e-7) else scale,
            softcap=self._scores.softcap or None,
            is_causal=self._is_causal or None,
            softmax_precision=self._precision and dtypes.FLOAT,
        )
        if self._guards_nan:
            y = zeroing_nan_rows(build, y, present[1] if present else v)
        updated = {node.output: new for node, new in zip(operands.cache, present, strict=True)}
        if is_packed:
            for old, new in packed_readers(build, self._result, self._result_shape, y, self._sizes):
                yield {old: new, **updated}
            y = unpacked(build, y, heads, size)
        if self._result.rank == 3:
            y = build.reshape(y, build.concat([build.const([-1]), build.op("Shape", y, start=2)], 0))
        yield {self._result: y, **updated}

    def _broadcast(self, *operands: Value) -> tuple[Value, Value, Value]:
        """A dynamic size may be 1 at run time, which the MatMuls broadcast and the operator does not."""
        enlarged, (batch, _, queries, keys) = self._enlarger.enlarged, self._scores_shape
        own = [Extent(value, 0, size) for value, size in zip(operands, self._batches, strict=True)]
        q, k, v = (enlarged(extent, batch, [*own, *self._mask_batch]) for extent in own)
        axis = (q.rank or 0) - 2
        q = enlarged(Extent(q, axis, self._lengths[0]), queries, self._mask_rows)
        return q, enlarged(Extent(k, axis, self._lengths[1]), keys, [Extent(v, axis, keys)]), v

    def _full_mask(self, query: Value, key: Value, past: Sequence[Value]) -> Value | None:
        build = self._build

        def length(value: Value) -> Value:
            return build.op("Shape", value, start=-2, end=-1)

        def total() -> Value:
            return (
                build.op("Add", length(self._sizes.first_cache(past[0])), length(key))
                if past
                else length(key)
            )

        lengths = (lambda: length(query), total)
        return self._mask and masks.at_full_size(
            build, self._mask, self._scores_shape[2:], lengths, self._sizes
        )


def _is_appended(heads: Heads) -> bool:
    concat = heads.base.made_by("Concat")
    if concat is None or appends_to(concat) is None:
        return False
    return heads.view.offset == 0 and heads.view.axes == whole(heads.base_shape).axes
