"""Three ways to run a cell over time: written out, in a Scan, and in a Loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnxfold.ir import Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.passes.lower.rnn_frame import Direction, Frame
from onnxfold.passes.primitives.sizes import axis_size

# One direction's last states, and its outputs over time if anything reads them.
Run: TypeAlias = tuple[list[Value], Value | None]
Repeater: TypeAlias = Callable[[Frame, Direction, Sequence[Value]], Run]


def written_out(frame: Frame, steps: int) -> dict[Value, Value]:
    """Stage each step. Time lies along the columns, so one Split and one Concat serve a batch of any size."""
    build = frame.build
    flat = build.op("Flatten", frame.projection(batch_first=True), axis=1)
    pieces = build.split(flat, frame.widths * steps, 1)
    shortest = longest = steps
    if frame.lengths is not None:
        known = frame.lengths.const
        shortest, longest = (0, steps) if known is None else (min(end, steps) for end in known.summary)
    running = {t: frame.is_running(build.const(t, dtypes.INT32)) for t in range(shortest, longest)}
    padding = [frame.zeros()] * (steps - longest) if longest < steps else []
    outputs, last_states = [], []
    for direction in frame.directions:
        states, by_step = frame.first_states(direction, full_batch=longest == 0), {}
        for t in reversed(range(longest)) if direction.backwards else range(longest):
            projected = frame.pieces_of(direction, pieces, t)
            states, by_step[t] = frame.advance(direction.cell, projected, states, running.get(t))
        outputs.append([by_step[t] for t in range(longest)] + padding)
        last_states.append(states)
    columns = build.concat([output for step in zip(*outputs, strict=True) for output in step], 1)
    sequence = build.reshape(columns, [0, steps, len(outputs), frame.hidden])
    return frame.results(
        sequence if frame.batch_first else build.transpose(sequence, [1, 2, 0, 3]), last_states
    )


def repeated(frame: Frame, repeat: Repeater) -> dict[Value, Value]:
    """Stage one Scan or Loop for each direction."""
    build = frame.build
    projection = frame.projection(batch_first=False)
    has_steps = None
    if not (projection.shape and is_nonzero(projection.shape[0])) and build.target.has_quirk("scan-no-steps"):
        # Take one step for nothing.
        # The length of a Slice is `min(steps, 1)` at any opset, and in a form that tract can follow.
        has_steps = axis_size(build, build.slice(projection, [0], [1], [0]), 0)
        missing = build.op("Sub", build.const([1]), has_steps)
        projection = build.concat([projection, frame.blank_steps(missing)], 0)
    pieces = build.split(projection, frame.widths, 2)
    runs = [repeat(frame, item, frame.pieces_of(item, pieces)) for item in frame.directions]
    stacks = [build.unsqueeze(stack, [1]) for _, stack in runs if stack is not None]
    sequence = build.concat(stacks, 1) if stacks else None
    last_states = [states for states, _ in runs]
    if has_steps is not None:
        factor = build.cast(has_steps, frame.dtype)
        last_states = [[build.op("Mul", state, factor) for state in states] for states in last_states]
        sequence = sequence and frame.without_blank_steps(sequence, has_steps)
    if sequence is not None and frame.batch_first:
        sequence = build.transpose(sequence, [2, 0, 1, 3])
    return frame.results(sequence, last_states)


def scan(frame: Frame, direction: Direction, pieces: Sequence[Value]) -> Run:
    build, backwards = frame.build, direction.backwards
    firsts = frame.first_states(direction, full_batch=True)
    counters = []
    if frame.lengths is not None:
        start = _last_step(frame, _step_count(frame, pieces)) if backwards else build.const(0)
        counters.append(build.cast(start, dtypes.INT32))
    with build.body() as body:
        steps = [frame.body_input(dtypes.INT32) for _ in counters]
        states = [frame.body_input(frame.dtype, [None, frame.hidden]) for _ in firsts]
        projected = [frame.body_input(frame.dtype, [None, None]) for _ in pieces]
        running = frame.is_running(steps[0]) if steps else None
        states, output = frame.advance(direction.cell, projected, states, running)
        steps = [build.op("Add", step, build.const(-1 if backwards else 1, dtypes.INT32)) for step in steps]
        stacked = _stacked(frame, output)
        body.set_outputs([*steps, *states, *stacked])
    results = build.ops(
        "Scan", *counters, *firsts, *pieces, outputs=len(body.outputs), body=body,
        num_scan_inputs=len(pieces),
        scan_input_directions=[1] * len(pieces) if backwards else None,
        scan_output_directions=[1] if backwards and stacked else None,
    )  # fmt: skip
    return results[len(counters) : len(counters) + len(firsts)], results[-1] if stacked else None


def loop(frame: Frame, direction: Direction, pieces: Sequence[Value]) -> Run:
    build, backwards = frame.build, direction.backwards
    firsts, count = frame.first_states(direction, full_batch=True), _step_count(frame, pieces)
    last = _last_step(frame, count)
    with build.body() as body:
        step, goes_on = frame.body_input(dtypes.INT64), frame.body_input(dtypes.BOOL)
        states = [frame.body_input(frame.dtype, [None, frame.hidden]) for _ in firsts]
        step = build.op("Sub", last, step) if backwards else step
        projected = [build.op("Gather", piece, step) for piece in pieces]
        running = None if frame.lengths is None else frame.is_running(build.cast(step, dtypes.INT32))
        states, output = frame.advance(direction.cell, projected, states, running)
        stacked = _stacked(frame, output)
        # The steps in the order of their visit are the indices that put the outputs back in order.
        order = [step] if backwards and stacked else []
        body.set_outputs([build.op("Identity", goes_on), *states, *stacked, *order])
    always = build.const(True, dtypes.BOOL)
    results = build.ops("Loop", count, always, *firsts, outputs=len(body.outputs) - 1, body=body)
    stack = build.op("Gather", *results[-2:]) if order else results[-1]
    return results[: len(firsts)], stack if stacked else None


def _stacked(frame: Frame, output: Value) -> list[Value]:
    return [frame.build.op("Identity", output)] if frame.node.used_output(0) else []


def _step_count(frame: Frame, pieces: Sequence[Value]) -> Value:
    return frame.build.squeeze(axis_size(frame.build, pieces[0], 0), [0])


def _last_step(frame: Frame, count: Value) -> Value:
    return frame.build.op("Sub", count, frame.build.const(1))
