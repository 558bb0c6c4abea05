"""Say in plain lines what a check covered, and what it did not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from onnx import NodeProto

from onnxfold.verification.inputs.search import Case
from onnxfold.verification.probes.protos import all_nodes
from onnxfold.verification.probes.stubs import Guess
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import is_void

_MOST_LISTED = 4


def covered(reference: Reference, cases: Sequence[Case], provider: str) -> Iterator[str]:
    origin = "generated" if reference.search else "given"
    yield f"{counted(len(cases), 'run')} on {origin} inputs, with {provider}"
    required = [info.name for info in reference.proto.graph.input if info.name not in reference.stored]
    lines = (_listed([_described(n, case.feed[n]) for n in required if n in case.feed]) for case in cases)
    yield from (f"inputs {line}" for line in dict.fromkeys(lines) if line)
    if sides := {branch for branch in reference.branches if not branch.is_loop}:
        taken = {branch for case in cases for branch in case.taken}
        yield f"{len(taken & sides)} of {len(sides)} If branches"
    if count := len(reference.source.random_nodes):
        yield f"{counted(count, 'random operator')}, with the same draws in both models"
    if varied := _varied_defaults(reference, cases):
        some = "" if varied == len(reference.overridable) else "some of "
        yield f"other values for {some}the initializers that are also inputs"


def not_covered(reference: Reference, cases: Sequence[Case]) -> Iterator[str]:
    taken = {branch for case in cases for branch in case.taken}
    missed = [str(branch) for branch in reference.branches if branch not in taken]
    yield from (f"{branch} was never taken" for branch in missed[: 3 * _MOST_LISTED])
    if len(missed) > 3 * _MOST_LISTED:
        yield f"{len(missed) - 3 * _MOST_LISTED} more branches were never taken"
    if reference.search and (fixed := reference.search.unvaried()):
        yield f"only one size ran for {_listed([f'{label} ({size})' for label, size in fixed])}"
    for op, count in Counter(node.op_type for node in reference.stubs.nodes).items():
        rest = "all after that" if reference.stubs.guess is Guess.NONE else "made-up values stood in"
        yield f"{counted(count, f'{op} node')}, which onnxruntime cannot run, and {rest}"
    if count := len(reference.overridable) - _varied_defaults(reference, cases):
        yield f"{counted(count, 'overridable initializer')} ran only as stored"
    if void := [repr(name) for name in reference.outputs if all(is_void(c.outputs[name]) for c in cases)]:
        yield f"in every run, {_listed(void)} was empty or NaN"
    if any(node.op_type == "SequenceMap" and _has_control_flow(node) for node in reference.nodes):
        yield "it is not known which branches and loops ran inside SequenceMap"


def _varied_defaults(reference: Reference, cases: Sequence[Case]) -> int:
    return len(reference.overridden) if any(case is reference.overriding for case in cases) else 0


def _has_control_flow(node: NodeProto) -> bool:
    return any(inner.op_type in ("If", "Loop") for item in node.attribute for inner in all_nodes(item.g))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _described(name: str, value: Any) -> str:
    if not hasattr(value, "shape"):
        return f"{name} absent" if value is None else f"{name} of {counted(len(value), 'element')}"
    if value.size == 1 and value.ndim < 2 and value.dtype.kind in "biu":
        return f"{name} = {value.item()}"
    return f"{name} {list(value.shape)}"


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
