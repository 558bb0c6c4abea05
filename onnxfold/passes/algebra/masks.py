"""Arithmetic on a boolean mask has two possible results, which one Where can choose between."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import COMPARISONS
from onnxfold.passes.algebra.definitions import FORMULAS
from onnxfold.passes.algebra.elementwise import precomputed
from onnxfold.passes.common.ranges import NUMBERS
from onnxfold.rewrite import Builder, Outcome


@FORMULAS.rule("Add", "Sub", "Mul", "Div", "Neg", "Cast", *COMPARISONS, exact=True)
def precompute_mask_values(node: Node, build: Builder) -> Outcome:
    """Scalar arithmetic on a cast mask, as in `(1 - mask) * -1e4`, becomes a Where, a Cast or the mask."""
    variables = [value for value in node.inputs if value.const is None]
    source = variables[0].made_by("Cast", "Where") if len(variables) == 1 else None
    if source is None or source.inputs[0].dtype != dtypes.BOOL or node.output.dtype not in NUMBERS:
        return None
    mask, x = source.inputs[0], variables[0]
    numbers = [value for value in (*source.inputs[1:], *node.inputs) if value is not x]
    if x.dtype not in NUMBERS or not all(value.scalar is not None for value in numbers):
        return None
    # A mask that others read too stays, and a Where is slower than the node that it would replace.
    if node.output.dtype != dtypes.BOOL and (len(x.uses) > 1 or source.graph is not node.graph):
        return None
    cases = source.inputs[1:] or [build.const(number, x.dtype) for number in (1, 0)]
    yes, no = (precomputed(node, {x: case}, build) for case in cases)
    return None if yes is None or no is None else _choose(mask, yes, no, build)


def _choose(mask: Value, yes: Value, no: Value, build: Builder) -> Value | None:
    cases, keeps_rank = (yes.scalar, no.scalar), max(yes.rank or 0, no.rank or 0) <= (mask.rank or 0)
    if cases == (1, 0) and not np.signbit(no.scalar) and keeps_rank:
        return build.cast(mask, yes.dtype)
    if yes.dtype != dtypes.BOOL:
        return build.op("Where", mask, yes, no) if build.has("Where") else None
    if yes.scalar == no.scalar:
        return None
    true = np.ones(max(yes.static_shape or (), no.static_shape or ()), bool)
    return build.op("And" if yes.scalar else "Xor", mask, true)
