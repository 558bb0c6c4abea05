"""Compute in int32 what the graph computes in int64, where that changes no result."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from onnxfold.infer.elements import RANGES
from onnxfold.ir import Array, ArrayTensor, Node, Value, dtypes
from onnxfold.ops.traits import COPYING
from onnxfold.passes.lower.int64_plan import Narrowing
from onnxfold.rewrite import ANY_OPERATOR, END, Builder, Context, Outcome, Phase, define_pass
from onnxfold.rewrite.patch import Patch
from onnxfold.target.conditions import Slot, int64_complaint

# Runtimes have a kernel for these in every operator that moves data.
_MOVED_TYPES = (dtypes.FLOAT, dtypes.FLOAT16, dtypes.DOUBLE, dtypes.BOOL)


@dataclass(frozen=True)
class Int64Options:
    assume_fit: bool = field(
        default=False, metadata={"help": "Promise that every int64 input and result lies within int32."}
    )


PASS = define_pass(
    "lower-int64",
    Phase.PRECISION,
    "Use int32 inside the graph, wherever the values fit and ONNX allows it.",
    default=False,
    options=Int64Options,
)


class _Refused(dict[int, str]):
    """By a node's origin, the name of a value that may not fit."""

    outlives_facts = True


@PASS.step
def narrow_int64(context: Context) -> bool:
    """Each node is put between Casts, and reads past the one after the node before it."""
    context.reset_facts()
    assume_fit = context.options(Int64Options).assume_fit
    plan, build, changed = Narrowing(context.model.graph, assume_fit), Builder(context), False
    context.state(_Refused).update((node.origin, value.name) for node, value in plan.refused.items())
    for node, slots in plan.slots.items():
        if (
            node.attached
            and node not in context.kept
            and not (node.op == "Identity" and node.output.is_output)
        ):
            build.start(node)
            changed |= _commit(_narrowed(node, slots, build), build)
    for node in context.model.graph.all_nodes():
        if node.op == "Cast" and node.attached and node not in context.kept:
            build.start(node)
            changed |= _commit(_cast_first(node, build), build)
    context.bars.append(int64_complaint)
    if changed and assume_fit:
        context.note(
            "lower-int64: as assume_fit promises, every int64 input and result must lie within int32."
        )
    elif changed and plan.has_dynamic_sizes:
        context.note(
            "lower-int64: sizes and indices are int32, so no tensor may have over a billion elements."
        )
    return changed


@PASS.rule(ANY_OPERATOR, keeps_bits=True)
def explain_int64(node: Node, build: Builder) -> Outcome:
    """A node that keeps int64 says which value may not fit."""
    name = build.context.state(_Refused).get(node.origin)
    if name is None or not int64_complaint(node):
        return None
    return (
        f"{name!r} is not proved to fit in int32; --input-type can change an input, "
        "and assume_fit under [passes.lower-int64] promises it"
    )


def _commit(replacements: dict[Value, Value], build: Builder) -> bool:
    patch = Patch(build, replacements)
    is_acceptable = patch.is_acceptable(lowering=True)
    if is_acceptable:
        patch.commit()
    return is_acceptable


def _cast_first(cast: Node, build: Builder) -> dict[Value, Value]:
    """What may not fit, but is only moved and then cast, as a mask is, is cast before it is moved."""
    x, moves = cast.inputs[0], []
    while x.dtype == dtypes.INT64 and (move := x.made_by(*COPYING)) is not None and len(move.outputs) == 1:
        moves.append(move)
        x = move.inputs[0]
    if not moves or cast.output.dtype not in _MOVED_TYPES:
        return {}
    x = build.like(cast, x)
    for move in reversed(moves):
        x = build.like(move, x, *[value if value.name else None for value in move.inputs[1:]])
    return {cast.output: x}


def _narrowed(node: Node, slots: list[Slot], build: Builder) -> dict[Value, Value]:
    inputs = [
        _as_int32(value, build, clamp=node.op == "Slice" and index > 0)
        if Slot(False, index) in slots
        else value
        for index, value in enumerate(node.inputs)
    ]
    if node.op == "Cast":
        outputs = [_as_int32(node.inputs[0], build)]
    elif node.op == "ConstantOfShape":
        outputs = build.like_all(
            node, *inputs, value=ArrayTensor(node.attr("value").numpy().astype(np.int32))
        )
    else:
        outputs = build.like_all(node, *[value if value.name else None for value in inputs])
    return {
        old: build.cast(new, old.dtype) for old, new in zip(node.outputs, outputs, strict=True) if old.uses
    }


def _as_int32(x: Value, build: Builder, clamp: bool = False) -> Value:
    if x.const is not None and x.dtype == dtypes.INT64:
        return build.derive(_clamped if clamp else lambda array: array, x, dtype=dtypes.INT32)
    widened = x.producer if x.producer is not None and x.producer.op == "Cast" else None
    if widened is not None and x.dtype == dtypes.INT64 and widened.inputs[0].dtype == dtypes.INT32:
        return widened.inputs[0]
    return build.cast(x, dtypes.INT32)


def _clamped(bounds: Array) -> Array:
    """Even backwards, onnxruntime reads a type's largest number as "all the rest". No other may become it."""
    low, high = RANGES[dtypes.INT32]
    return np.where(np.isin(bounds, (high, END)), high, np.clip(bounds, low, high - 1))
