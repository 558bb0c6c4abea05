"""Lower MatMul and Gemm to a 4-D 1x1 Conv."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from onnxfold.ir import Node
from onnxfold.passes.lower.conv_layout import Layout
from onnxfold.passes.lower.conv_product import PRODUCTS, read_product
from onnxfold.passes.lower.conv_region import ConvRegion
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass


@dataclass(frozen=True)
class ConvOptions:
    nonempty: bool = field(
        default=False,
        metadata={
            "help": "Promise that no dynamic axis but the first is ever 0, so that it can be Conv's width."
        },
    )


PASS = define_pass(
    "matmul-to-conv",
    Phase.LOWER,
    "Replace MatMul and Gemm with a 1x1 Conv, and keep its layout from layer to layer.",
    default=False,
    options=ConvOptions,
    removes=PRODUCTS,
)


@PASS.rule(*PRODUCTS)
def product_to_conv(node: Node, build: Builder) -> Outcome:
    """The features become channels, for this product and for the layers that follow it."""
    product = read_product(node, build)
    if isinstance(product, str):
        return product
    data = product.features_last(build)
    nonempty = build.context.options(ConvOptions).nonempty or not build.target.has_quirk("conv-empty-image")
    layout = Layout.of(data, nonempty)
    if not product.suits(layout):
        view = replace(product, addend=None).convolve(build, layout.enter(build, data), layout)
        return build.op("Add", layout.leave(build, view), product.scaled_addend(build))
    if product.keeps_rank:
        return ConvRegion(build, product, data, layout).rewrite()
    view = product.convolve(build, layout.enter(build, data), layout)
    return product.finished(build, layout.leave(build, view))
