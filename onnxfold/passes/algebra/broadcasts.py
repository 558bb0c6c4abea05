"""Shape constants so that they broadcast quickly."""

from __future__ import annotations

import math

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import REDUCTIONS
from onnxfold.passes.algebra.definitions import FORMULAS
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.scales.folding import ends_gelu
from onnxfold.rewrite import Builder, Outcome

_MANY_ELEMENTS = 1024


@FORMULAS.rule("Add", "Sub", "Mul", "Div", exact=True)
def give_scalar_full_rank(node: Node, build: Builder) -> Outcome:
    """A number beside a large tensor whose last axis is 1 gets that tensor's rank.

    onnxruntime otherwise takes the elements one call at a time, which is some 60 times slower.
    """
    shape = node.output.shape
    if not shape or shape[-1] != 1 or node.output.dtype not in dtypes.FLOATS:
        return None
    number = next((value for value in node.inputs if value.scalar is not None), None)
    if number is None or number.array is None or number.rank == len(shape) or _is_fused_at_load(node):
        return None
    fixed = [size for size in shape if isinstance(size, int)]
    if math.prod(fixed) < _MANY_ELEMENTS and len(shape) - len(fixed) < 3:
        return None
    full = build.const(number.array.reshape([1] * len(shape)), stem=number.name)
    return build.like(node, *[full if value is number else value for value in node.inputs])


def _is_fused_at_load(node: Node) -> bool:
    """Runtimes recognize the constants of a spelt-out Gelu or norm only as scalars."""
    return is_quantized(node) or ends_gelu(node) or any(map(_is_beside_fusion, (*node.inputs, node.output)))


def _is_beside_fusion(value: Value) -> bool:
    return bool(value.made_by("Erf", "Tanh", "Pow", *REDUCTIONS) or value.sole_user("Erf", "Tanh"))
