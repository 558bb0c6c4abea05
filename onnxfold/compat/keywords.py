"""What both shims share: other tools' names for our passes, and the refusal of what we cannot do."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from onnxfold.api import Result
from onnxfold.errors import OptionError
from onnxfold.report.run import warnings_of

_GEMM = ("merge-layers", "flatten-batch")
_BATCHNORM = ("fold-batchnorm",)
FOLDING = ("fold-constants", "fold-shapes")

# The passes of ours that do what one of theirs does.
_PASSES = {
    "constant_folding": FOLDING,
    **dict.fromkeys(("eliminate_common_subexpression", "subexpression_elimination"), ("merge-twins",)),
    **dict.fromkeys(("eliminate_duplicate_initializer", "weight_tying"), ("merge-constants",)),
    **dict.fromkeys(("fuse_bn_into_conv", "FusionConvBN", "FusionConvTransposeBN"), _BATCHNORM),
    **dict.fromkeys(("fuse_matmul_add_bias_into_gemm", "fuse_matmul_add_bias_into_gemm_batched"), _GEMM),
    **dict.fromkeys(("fuse_pad_into_conv", "fuse_pad_into_pool", "FusionPadConv"), ("fold-pads",)),
    **dict.fromkeys(("fuse_add_bias_into_conv", "FusionConvAdd", "FusionConvMul"), ("fold-scales",)),
    "eliminate_if_with_const_cond": ("inline-if",),
    "fuse_qkv": ("merge-siblings",),
    "FusionGelu": ("fuse-activations",),
    "FusionGemm": _GEMM,
}


def cannot_honour(what: str, advice: str = "Leave it out.") -> OptionError:
    return OptionError(f"onnxfold cannot honour {what}. {advice}")


def refuse_others(keywords: Mapping[str, Any], harmless: Mapping[str, Iterable[Any]]) -> None:
    """Let a keyword through only at a value that asks for what we do anyway."""
    for name, value in keywords.items():
        if name not in harmless:
            raise cannot_honour(f"the keyword {name!r}")
        if value not in harmless[name]:
            raise cannot_honour(f"{name}={value!r}")


def skipping(names: Iterable[str]) -> dict[str, Any]:
    """Return the options that leave out these optimizations, named as we or they name them."""
    from onnxfold.pipeline.selection import all_passes

    ours = {definition.name: (definition.name,) for definition in all_passes()} if names else {}
    disabled: list[str] = []
    for name in names:
        if name not in _PASSES and name not in ours:
            raise cannot_honour(f"skipping {name!r}", "Name a pass that `onnxfold passes` lists instead.")
        disabled += (_PASSES | ours)[name]
    # Other passes fold BatchNormalization too, and the caller counts on finding it.
    return {"disable": disabled, "keep_ops": ["BatchNormalization"] if _BATCHNORM[0] in disabled else []}


def pass_on_warnings(result: Result) -> None:
    """These callers never see a report."""
    for warning in warnings_of(result.report["models"][0]):
        warnings.warn(f"onnxfold: {warning}", RuntimeWarning, stacklevel=3)
