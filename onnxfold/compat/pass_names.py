"""What the names of onnxsim's passes and onnxslim's patterns mean here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from onnxfold.compat.keywords import cannot_honour
from onnxfold.errors import did_you_mean

FOLDING = ("fold-constants", "fold-shapes")
DEAD_ENDS, UNUSED_WEIGHTS = "eliminate_deadend", "eliminate_unused_initializer"
WIDENING, NAMING = "float16_to_float32", "set_unique_name_for_nodes"

_RESHAPES = "Flatten Reshape Squeeze Unsqueeze"
_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum"
# Whoever skips one of these counts on finding the operators. Several passes of ours may remove each.
_KEEPS = {
    "eliminate_consecutive_idempotent_ops": "Abs Ceil Floor Relu Reshape Round Sign",
    "eliminate_identity": "Identity",
    "eliminate_loop_with_const_trip_count": "Loop",
    "eliminate_nop_cast": "Cast",
    "eliminate_nop_concat": "Concat",
    "eliminate_nop_dropout": "Dropout",
    "eliminate_nop_expand": "Expand",
    "eliminate_nop_flatten": "Flatten",
    "eliminate_nop_pad": "Pad",
    "eliminate_nop_reduce": _REDUCTIONS,
    "eliminate_nop_reshape": "Reshape",
    "eliminate_nop_softmax": "LogSoftmax Softmax",
    "eliminate_nop_split": "Split",
    "eliminate_nop_transpose": "Transpose",
    "eliminate_nop_with_unit": "Add And Concat Div Mul Or Pow Sub",
    "eliminate_optional_get_element": "Optional OptionalGetElement",
    "eliminate_optional_has_element": "Optional OptionalHasElement",
    "eliminate_reshape_around_elementwise": "Reshape",
    "eliminate_reshape_family_on_constant": _RESHAPES,
    "eliminate_sequence_at_construct": "SequenceAt SequenceConstruct",
    "eliminate_sequence_length_construct": "SequenceConstruct SequenceLength",
    "eliminate_shape_gather": "Gather Shape",
    "eliminate_shape_op": "Shape",
    "eliminate_slice_after_shape": "Shape Slice",
    "fuse_bn_into_conv": "BatchNormalization",
    "fuse_concat_into_reshape": "Reshape",
    "fuse_consecutive_concats": "Concat",
    "fuse_consecutive_mul": "Mul",
    "fuse_consecutive_reduce": _REDUCTIONS,
    "fuse_consecutive_reduce_unsqueeze": "Unsqueeze",
    "fuse_consecutive_reshapes": "Reshape",
    "fuse_consecutive_slices": "Slice",
    "fuse_consecutive_squeeze_unsqueeze": "Squeeze Unsqueeze",
    "fuse_consecutive_squeezes": "Squeeze",
    "fuse_consecutive_transposes": "Transpose",
    "fuse_consecutive_unsqueezes": "Unsqueeze",
    "fuse_reshape_family": _RESHAPES,
    "fuse_split_gather_concat": "Concat Gather Split",
    "fuse_transpose_into_gemm": "Transpose",
    "rewrite_where": "Where",
    "dead_node_elimination": "Add Cast Concat Div Dropout Expand Identity Mul Pad Reshape Resize Slice Split "
    "Sub Transpose",
    "EliminationConcat": "Concat",
    "EliminationReshape": "Reshape",
    "EliminationReshapeAs": "Reshape",
    "EliminationSlice": "Slice",
    "EliminationTranspose": "Transpose",
    "EliminationTransposeAsReshape": "Transpose",
    "EliminationTransposeViewTranspose": "Transpose",
    "EliminationUnsqueeze": "Unsqueeze",
    "FusionConcatReshape": "Reshape",
    "FusionConvBN": "BatchNormalization",
    "FusionConvTransposeBN": "BatchNormalization",
    "FusionReduce": "Unsqueeze",
    "fold-batchnorm": "BatchNormalization",
}  # fmt: skip

# Here passes of ours do the same work.
_DISABLES = {
    "constant_folding": " ".join(FOLDING),
    "eliminate_common_subexpression": "merge-twins",
    "eliminate_duplicate_initializer": "merge-constants",
    "eliminate_if_with_const_cond": "inline-if",
    "fuse_add_bias_into_conv": "fold-scales",
    "fuse_attention": "fuse-attention",
    "fuse_gelu": "fuse-activations",
    "fuse_gqa": "fuse-attention",
    "fuse_layer_norm": "fuse-normalization",
    "fuse_matmul_add_bias_into_gemm": "merge-layers flatten-batch",
    "fuse_matmul_add_bias_into_gemm_batched": "merge-layers flatten-batch",
    "fuse_mul_into_conv": "fold-scales",
    "fuse_pad_into_conv": "fold-pads",
    "fuse_pad_into_pool": "fold-pads",
    "fuse_preceding_mul_into_conv": "fold-scales",
    "fuse_qkv": "merge-siblings",
    "fuse_rms_norm": "fuse-normalization",
    "fuse_rope": "fuse-attention",
    "subexpression_elimination": "merge-twins",
    "weight_tying": "merge-constants",
    "FusionConvAdd": "fold-scales",
    "FusionConvMul": "fold-scales",
    "FusionConvTransposeAdd": "fold-scales",
    "FusionConvTransposeMul": "fold-scales",
    "FusionGelu": "fuse-activations",
    "FusionGemm": "merge-layers flatten-batch",
    "FusionGemmAdd": "fold-scales merge-layers",
    "FusionGemmMul": "fold-scales",
    "FusionPadConv": "fold-pads",
}
# All that runs without onnxslim's `graph_fusion`.
_CLEANING = frozenset({
    *FOLDING, "guard-targets", "inline-functions", "inline-if", "merge-constants", "merge-twins",
    "remove-no-ops", "simplify-arithmetic",
})  # fmt: skip
# No default pass of ours does these, or they only choose how a constant is stored.
_IDLE = """
    nop eliminate_nop_monotone_argmax extract_constant_to_initializer fuse_consecutive_log_softmax
    fuse_lp_normalization rewrite_arg_reduce_select_last_index rewrite_bool_where
"""
_DEFAULTS = frozenset({*_KEEPS, *_DISABLES, *_IDLE.split(), DEAD_ENDS, UNUSED_WEIGHTS, "graph_fusion"})

# onnxsim runs the rest only on request. These have a counterpart, or only make a model faster.
_EXTRAS: dict[str, dict[str, Any]] = {
    "adjust_add": {},
    "adjust_slice_and_matmul": {},
    "fuse_matmul_into_conv": {"enable": ["matmul-to-conv"]},
    "quantize_fp16": {"fp16": True},
    NAMING: {},
    WIDENING: {},
}
_EXTRA_FAMILIES = (
    "dynamic_quantize_", "gguf_", "ibert_", "magnitude_pruning_", "qoperator_quantize_", "quantize_",
    "rewrite_", "static_quantize_", "weight_only_quantize_",
)  # fmt: skip
_OTHER_EXTRAS = """
    adpq any_precision_llm aqlm attention_quantization cross_layer_equalization d2quant_dsq deepseek_fp8
    defuse_matmul_integer_to_float dilated_conv_to_taps double_quantization drop_by_drop explicit_auto_pad
    explicit_conv_padding fp6_llm fuse_reduce_sum_into_conv gemm_transA_to_transpose hqq icquant if4 intactkv
    iq4_nl kbvq_moe kmeans_quantization leptoquant lift_lexical_references llm_fp4 lo_bcq
    maxpool_rowmajor_when_indices_unused neg_to_mul nf4 nvfp4_quantization olive pow2_to_mul qoq quarot
    quip_sharp rank0_to_rank1 rename_input_output replace_einsum_with_matmul split_init split_large_gather
    split_predict zeroquant
"""


def _our_passes() -> dict[str, bool]:
    from onnxfold.pipeline.selection import all_passes

    return {definition.name: definition.default for definition in all_passes()}


def _is_extra(name: str) -> bool:
    return name in _EXTRAS or name.startswith(_EXTRA_FAMILIES) or name in _OTHER_EXTRAS.split()


def skipping(names: Iterable[str]) -> dict[str, Any]:
    """Return the options that leave out these optimizations, named as we or they name them."""
    disabled: list[str] = []
    kept: list[str] = []
    for name in names:
        kept += _KEEPS.get(name, "").split()
        disabled += _DISABLES.get(name, "").split()
        if name == "graph_fusion":
            disabled += [ours for ours, is_on in _our_passes().items() if is_on and ours not in _CLEANING]
        elif name in _our_passes():
            disabled.append(name)
        elif name not in _DEFAULTS and not _is_extra(name):
            hint = did_you_mean(name, [*sorted(_DEFAULTS), *_our_passes()]).strip()
            raise cannot_honour(f"skipping {name!r}, which names no pass", hint or "Leave it out.")
    return {"disable": disabled, "keep_ops": kept}


def adding(names: Iterable[str]) -> dict[str, Any]:
    """Return the options for onnxsim's `extra_optimizers`."""
    options: dict[str, Any] = {"enable": []}
    for name in names:
        if name in _EXTRAS:
            options |= _EXTRAS[name] | {"enable": options["enable"] + _EXTRAS[name].get("enable", [])}
        elif name in _our_passes():
            options["enable"].append(name)
        elif name not in _DEFAULTS:
            raise cannot_honour(
                f"the extra optimizer {name!r}", "Name a pass that `onnxfold passes` lists instead."
            )
    return options
