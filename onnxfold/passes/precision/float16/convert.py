"""Convert a model to float16, keeping its interface and its fragile operators in float32."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxfold.passes.precision.float16.choice import choose_precisions
from onnxfold.passes.precision.float16.fragile import is_layer
from onnxfold.passes.precision.float16.retype import retype
from onnxfold.rewrite import Context, Phase, define_pass


@dataclass(frozen=True)
class HalfOptions:
    float32_ops: tuple[str, ...] = field(
        default=(), metadata={"help": "Further operators to keep in float32."}
    )
    float32_nodes: tuple[str, ...] = field(
        default=(), metadata={"help": "Nodes to keep in float32, by name."}
    )
    # The largest magnitude that each tensor reached in a run, filled in by the pipeline.
    ranges: Mapping[str, float] = field(default_factory=dict)


PASS = define_pass(
    "convert-fp16",
    Phase.PRECISION,
    "Compute in float16, keeping the interface and fragile operators in float32.",
    default=False,
    options=HalfOptions,
)


@PASS.step
def convert_to_float16(context: Context) -> bool:
    """Weights and operators become float16 where their ranges allow, with one Cast at each border."""
    options = context.options(HalfOptions)
    context.reset_facts()  # No earlier pass may have run to infer the types.
    choice = choose_precisions(context, options.ranges, options.float32_ops, options.float32_nodes)
    if not (choice.half or any(map(is_layer, choice.half_weights))):
        context.note("--fp16 found no float32 operator that it could convert.")
        return False
    if not options.ranges:
        context.warn("--fp16 could not run the model, so only its constants were checked for overflow.")
    retype(context, choice)
    context.reset_facts()
    return True
