"""Say in plain lines what a check covered, and what it did not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from onnxfold.verification.inputs.search import Case
from onnxfold.verification.probes.stand_ins import Guess
from onnxfold.verification.reference import Reference

_MOST_LISTED = 4


def covered(reference: Reference, cases: Sequence[Case], provider: str) -> Iterator[str]:
    origin = "generated" if reference.search else "given"
    yield f"{counted(len(cases), 'run')} on {origin} inputs, with {provider}"
    required = [info.name for info in reference.proto.graph.input if info.name not in reference.stored]
    lines = (_listed([_described(n, case.feed[n]) for n in required if n in case.feed]) for case in cases)
    yield from (f"inputs {line}" for line in dict.fromkeys(lines) if line)
    if reference.branches:
        taken = {branch for case in cases for branch in case.taken}
        yield f"{len(taken)} of {len(reference.branches)} If branches"
    if count := len(reference.subject.random_nodes):
        yield f"{counted(count, 'random operator')}, with the same draws in both models"
    if any(case is reference.overriding for case in cases):
        yield "other values for the initializers that are also inputs"


def not_covered(reference: Reference, cases: Sequence[Case]) -> Iterator[str]:
    taken = {branch for case in cases for branch in case.taken}
    missed = [str(branch) for branch in reference.branches if branch not in taken]
    yield from (f"{branch} was never taken" for branch in missed[: 3 * _MOST_LISTED])
    if len(missed) > 3 * _MOST_LISTED:
        yield f"{len(missed) - 3 * _MOST_LISTED} more branches were never taken"
    if reference.search and (fixed := reference.search.unvaried()):
        yield f"only one size ran for {_listed([f'{label} ({size})' for label, size in fixed])}"
    for op, count in Counter(node.op_type for node in reference.stand_ins.nodes).items():
        rest = "all after that" if reference.stand_ins.guess is Guess.NONE else "made-up values stood in"
        yield f"{counted(count, f'{op} node')}, which onnxruntime cannot run, and {rest}"
    if reference.overridable and not any(case is reference.overriding for case in cases):
        yield f"{counted(len(reference.overridable), 'overridable initializer')} ran only as stored"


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
