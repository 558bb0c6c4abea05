"""Fold BatchNormalization into the layer before it."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxfold.ir import Node
from onnxfold.passes.cleanup.fold_steps import scaled_steps
from onnxfold.passes.common.affine import absorb_output_affine, batchnorm_affine
from onnxfold.passes.common.weights import is_recentred
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass


@dataclass(eq=False, repr=False)
class BatchNormOptions:
    max_copy: int = field(
        default=256 * 1024,
        metadata={"help": "Bytes of the largest weight that is copied if two layers share it."},
    )
    max_copies: int = field(
        default=16 * 1024,
        metadata={"help": "Bytes that all copies of a weight may add if more layers share it."},
    )


PASS = define_pass(
    "fold-batchnorm",
    Phase.SIMPLIFY,
    "Fold BatchNormalization into the Conv, ConvTranspose or Gemm before it.",
    options=BatchNormOptions,
)


@PASS.rule("BatchNormalization")
def fold_batchnorm_into_layer(bn: Node, build: Builder) -> Outcome:
    """The layer's weights are scaled and its bias shifted, unless something else reads its result."""
    layer = bn.inputs[0].sole_producer("Conv", "ConvTranspose", "Gemm")
    affine = batchnorm_affine(bn) if layer is not None else None
    if layer is None or affine is None or is_recentred(bn.output):
        return None
    options = build.context.options(BatchNormOptions)
    limit = options.max_copy if len(layer.inputs[1].uses) <= 2 else options.max_copies
    is_quantized = layer.op == "Conv" and layer.inputs[1].made_by("DequantizeLinear") is not None
    return absorb_output_affine(layer, affine, build, limit, scaled_steps if is_quantized else None)
