"""Which rule is tried first on a node. Neither imports nor the place of a file have a say."""

from __future__ import annotations

from onnxfold.rewrite.registry import PASSES

# fmt: off
# Passes start by phase, and within a phase in this order. Users' passes follow ours.
PASS_ORDER = (
    # Edit
    "edit-interface",
    # Simplify
    "inline-functions", "inline-if", "remove-no-ops", "merge-constants", "merge-twins", "fold-constants",
    "fold-batchnorm", "fold-shapes", "simplify-operands", "resolve-squeezes",
    "drop-broadcasts", "simplify-indexing", "share-shapes",
    "simplify-arithmetic", "simplify-casts", "simplify-logic", "fold-pads", "simplify-quantization",
    "fold-preprocessing", "merge-layout", "simplify-einsum", "resolve-sequences", "prune-control-flow",
    "share-weights",
    "fold-edits",
    # Opset
    "convert-opset",
    # Lower
    "unroll-rnn", "lower-qdq", "lower-batchnorm", "batchnorm-to-conv", "batchnorm-4d", "matmul-to-conv",
    "respell",
    "unroll-loops", "lower-einsum", "lower-scatter", "lower-mod", "lower-pow", "lower-erf",
    "lower-reduce-max", "lower-range",
    "lower-functions",  # It takes whatever the others leave.
    # Fuse
    "shorten-shapes", "fuse-activations", "respell-gelu", "fuse-attention", "fuse-pixel-shuffle",
    "fuse-reductions", "fuse-unguarded", "fuse-normalization", "fuse-group-norm",
    # Compact
    "guard-targets", "fold-lookups", "fold-scales", "merge-layers", "merge-siblings", "shorten-formulas",
    "shorten-attention", "share-splits", "move-layout", "flatten-batch", "hoist-from-bodies", "reduce-ranks",
    # Tune
    "unsigned-activations", "dft-to-gemm", "conv-before-resize", "conv-to-gemm", "winograd-conv",
    "conv-to-2d", "pad-channels", "fuse-skip-norm", "guard-attention",
    # Fit
    "lower-ranks",
    # Precision
    "lower-int64", "convert-fp16", "narrow-weights", "quantize",
)

# For the passes whose rules lie in several files. The rules of any other are tried as they stand in its file.
RULE_ORDER = {
    "fold-edits": ("fold-channel-order", "read-int32-input", "take-last-position-early"),
    "simplify-arithmetic": (
        "remove-neutral-operand", "drop-neutral-operands", "cancel-negation", "absorb-negated-term",
        "remove-idle-clip", "merge-clips", "merge-reductions",
    ),
    "simplify-indexing": (
        "gather-range-to-slice", "gather-flattened-to-slice", "fold-range-comparison",
        "scatter-range-to-concat", "masked-scatter-to-where", "nonzero-of-ones-to-range",
    ),
    "merge-layout": (
        "merge-transposes", "merge-reshapes", "reshape-by-axes", "collapse-layout-chain", "flatten-concats",
        "rejoin-pieces", "merge-slices", "cut-from-concat-operand", "merge-splits",
    ),
    "resolve-sequences": (
        "construct-edited-sequence", "read-constructed-sequence", "split-into-tensors", "read-unbound-tensor",
        "collect-instead-of-appending",
    ),
    "prune-control-flow": (
        "prune-branch-outputs", "swap-negated-branches", "prune-loop-values", "inline-short-loop",
    ),
    "respell": (
        "reduce-axis-by-axis", "spell-out-reduction", "clip-in-float",
        "hide-exact-gelu", "compute-on-one-row", "spell-out-mish", "spell-out-softsign",
        "give-gemm-a-vector-bias", "pad-before-conv", "pad-before-average", "normalize-4d-view",
        "merge-blocks-into-conv", "slice-last-state", "unsqueeze-in-steps", "slice-whole-shape",
        "gather-backwards", "reflect-on-4d-view", "spell-pad-defaults",
    ),
    "fuse-attention": (
        "fuse-attention", "fuse-rotary-embedding", "fuse-rotated-pairs", "fuse-partial-rotation",
    ),
    "shorten-formulas": (
        "sum-over-count-to-mean", "cancel-root-and-square", "hypotenuse-of-halves", "shorten-tanh-of-cubic",
        "precompute-mask-values", "absorb-reciprocal", "give-scalar-full-rank",
    ),
    "share-splits": (
        "gather-reordered-pieces", "concat-before-shared-work", "work-before-split", "work-before-slices",
        "fold-reshape-into-gather", "split-instead-of-cuts", "split-after-common-cut",
        "slice-instead-of-split", "reshape-before-split", "gather-instead-of-unbinding",
    ),
    "move-layout": (
        "merge-computed-reshapes", "shorten-layout-chain", "remove-unit-reduction",
        "fold-reshape-into-reduction", "move-reshapes", "drop-leading-ones", "unsqueeze-before-pad",
        "move-transposes", "fold-transpose-into-gemm", "fold-transpose-of-gemm", "fold-transpose-into-einsum",
    ),
    "hoist-from-bodies": (
        "hoist-common-start", "sink-common-end", "hoist-loop-invariants",
    ),
}
# fmt: on


def put_in_order() -> None:
    """Sort the registered passes and their rules."""
    for name in sorted(PASSES, key=lambda name: _place(name, PASS_ORDER)):
        PASSES[name] = PASSES.pop(name)
    put_rules_in_order()


def put_rules_in_order() -> None:
    for name in RULE_ORDER.keys() & PASSES.keys():
        rules = PASSES[name].rules
        # To a run in another thread, a list that is being sorted in place would look empty.
        rules[:] = sorted(rules, key=lambda rule: _place(rule.name, RULE_ORDER[name]))


def _place(name: str, order: tuple[str, ...]) -> int:
    return order.index(name) if name in order else len(order)
