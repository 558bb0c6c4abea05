"""What the fusions must know of the pass guard-attention, which later puts each of their nodes into an If."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from onnxfold.ir import Node, Value, dtypes
from onnxfold.rewrite import Context

GUARDED = ("Attention", "RotaryEmbedding")
GUARD = "guard-attention"  # The name of the pass, of its rule, and of both branches.


@dataclass(eq=False, repr=False)
class GuardOptions:
    most_scores: int = field(
        default=2**21,
        metadata={"help": "Where the target's float32 Attention is slow on large inputs, the most scores "
                  "(batch by heads by queries by keys) for which it is used."},
    )  # fmt: skip


class SourceNodes:
    """The origins of the source's own such nodes, which keep their behaviour."""

    outlives_facts = True

    def __init__(self) -> None:
        self.origins: set[int] = set()


def will_be_guarded(context: Context) -> bool:
    plan = context.plan
    is_on = any(selected.definition.name == GUARD for selected in plan.passes)
    return is_on and context.target.has("If") and all(rule != GUARD for rule, _ in plan.bans)


def is_in_guard(node: Node) -> bool:
    return node.graph.owner is not None and node.graph.proto is not None and node.graph.proto.name == GUARD


def most_scores(context: Context, dtype: int) -> int | None:
    """Return the size beyond which the spelt-out form is faster, if there is one."""
    if dtype != dtypes.FLOAT or not context.target.is_slow_at("large-attention"):
        return None
    becomes_float16 = any(selected.definition.name == "convert-fp16" for selected in context.plan.passes)
    return None if becomes_float16 else context.options(GuardOptions).most_scores


def is_always_too_large(context: Context, scores: Value) -> bool:
    limit = most_scores(context, scores.dtype)
    return limit is not None and math.prod(n for n in scores.shape or () if isinstance(n, int)) > limit
