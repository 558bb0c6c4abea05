"""Lower GRU, LSTM and RNN to plain operators."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxfold.ir import Node
from onnxfold.ops.traits import RECURRENT
from onnxfold.passes.common.advice import how_to_fix
from onnxfold.passes.lower import rnn_steps
from onnxfold.passes.lower.rnn_cells import activations_of
from onnxfold.passes.lower.rnn_frame import Frame
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


@dataclass(frozen=True)
class UnrollOptions:
    max_steps: int = field(default=512, metadata={"help": "The most time steps that are written out."})
    loops: bool = field(
        default=True,
        metadata={"help": "Use a Scan or Loop where the steps are more, or their number unknown."},
    )


PASS = define_pass(
    "unroll-rnn",
    Phase.LOWER,
    "Write GRU, LSTM and RNN out as plain operators, one step at a time.",
    default=False,
    options=UnrollOptions,
    removes=RECURRENT,
)


@PASS.rule(*RECURRENT)
def unroll_recurrence(node: Node, build: Builder) -> Outcome:
    """One input projection, then the cell for each step; in a Scan or Loop if the steps cannot be counted."""
    x, _, recurrence = node.inputs[:3]
    hidden = node.attr("hidden_size") or (recurrence.shape[-1] if recurrence.shape else None)
    if not isinstance(hidden, int) or not (x.dtype or node.inputs[1].dtype):
        return "its hidden size or its type is not known"
    if node.attr("direction") not in _DIRECTIONS:
        return f"ONNX defines no direction {node.attr('direction')!r}"
    activations = activations_of(node, _DIRECTIONS[node.attr("direction")], build.context)
    if isinstance(activations, str):
        return activations
    if node.attr("clip", 1) <= 0:
        return "its clip is not positive"
    lengths = node.input(4)
    if lengths is not None and lengths.const is not None and lengths.const.summary.min < 0:
        return "one of its sequence_lens is negative"
    steps = x.shape[node.attr("layout", 0)] if x.shape else None
    options = build.context.options(UnrollOptions)
    if steps == 0:
        return "its input has no time steps"
    frame = Frame(build, node, hidden, activations)
    if not frame.can_end_sequences:
        return "its sequence_lens need a Where, or a Gather and a fixed batch"
    if isinstance(steps, int) and steps <= options.max_steps:
        return rnn_steps.written_out(frame, steps)
    if isinstance(steps, int):
        cause = f"its {steps} steps are over the limit of {options.max_steps}"
        remedy = f"max_steps = {steps} under [passes.unroll-rnn] in the config would write them out"
    else:
        flag = how_to_fix(build.model, x, [] if steps is None else [steps])
        cause = "its number of steps is not known"
        remedy = f"{flag} would fix it" if flag else "it depends on the data"
    kind = _loop_operator(build) if options.loops else None
    if kind is None:
        return f"{cause}, and neither Scan nor Loop is allowed; {remedy}"
    build.context.note(f"unroll-rnn made {node.label!r} a {kind}, since {cause}; {remedy}.")
    repeat = rnn_steps.scan if kind == "Scan" else rnn_steps.loop
    return rnn_steps.repeated(frame, repeat)


def _loop_operator(build: Builder) -> str | None:
    # The Scan of opset 8 has a batch axis of its own.
    if build.opset >= 9 and build.can_use("Scan"):
        return "Scan"
    return "Loop" if build.can_use("Loop") else None
