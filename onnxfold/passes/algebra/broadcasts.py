"""Shape constants so that they broadcast quickly."""

from __future__ import annotations

import math

from onnxfold.ir import Node, dtypes
from onnxfold.ops.traits import REDUCTIONS
from onnxfold.passes.algebra.definitions import FORMULAS
from onnxfold.passes.common.fusions import is_fused_factor
from onnxfold.passes.common.users import is_quantized
from onnxfold.rewrite import Builder, Outcome

_MANY_ELEMENTS = 1024


@FORMULAS.rule("Add", "Sub", "Mul", "Div", exact=True)
def give_scalar_full_rank(node: Node, build: Builder) -> Outcome:
    """A number beside a large tensor whose last axis is 1 gets that tensor's rank."""
    shape = node.output.shape
    if not shape or shape[-1] != 1 or node.output.dtype not in dtypes.FLOATS:
        return None
    if not build.target.is_slow_at("scalar-on-unit-axis"):
        return None
    number = next((value for value in node.inputs if value.scalar is not None), None)
    if number is None or number.array is None or number.rank == len(shape) or _is_fused_at_load(node, build):
        return None
    fixed = [size for size in shape if isinstance(size, int)]
    if math.prod(fixed) < _MANY_ELEMENTS and len(shape) - len(fixed) < 3:
        return None
    full = build.const(number.array.reshape([1] * len(shape)), stem=number.name)
    return build.like(node, *[full if value is number else value for value in node.inputs])


def _is_fused_at_load(node: Node, build: Builder) -> bool:
    """The constants of a spelt-out Gelu or norm are recognized only as scalars."""
    values = (*node.inputs, node.output)
    in_gelu = is_fused_factor(node, build) or any(
        v.made_by("Erf", "Tanh") or v.sole_user("Erf", "Tanh") for v in values
    )
    in_norm = any(value.made_by("Pow", *REDUCTIONS) for value in values)
    fuses = build.target.fuses
    return is_quantized(node) or (in_gelu and fuses("gelu")) or (in_norm and fuses("layer-norm"))
