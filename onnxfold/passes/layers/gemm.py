"""MatMul and Add as Gemm."""

from __future__ import annotations

from onnxfold.ir import Node
from onnxfold.passes.algebra.identities import is_filled_with, keeps_shape
from onnxfold.passes.common.matching import operand_orders
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layers.definitions import LAYERS
from onnxfold.rewrite import Builder, Outcome


@LAYERS.rule("Add")
def matmul_add_to_gemm(node: Node, build: Builder) -> Outcome:
    """A product of two matrices and an Add that does not enlarge it become a Gemm."""
    for result, addend in operand_orders(node):
        product = result.sole_producer("MatMul", "Gemm")
        if product is None:
            continue
        bias = product.input(2)
        if (bias is not None and not is_filled_with(bias, 0)) or is_quantized(product) or is_quantized(node):
            continue
        if all(value.rank == 2 for value in product.inputs[:2]) and keeps_shape(addend, result):
            return build.op("Gemm", *product.inputs[:2], addend, **(product.attributes | {"beta": None}))
    return None
