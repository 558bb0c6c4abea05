"""Judge a lossy candidate by an error budget, in place of tolerances."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfold.runtimes import RunError, Values
from onnxfold.verification.acceptance import check_budget
from onnxfold.verification.accuracy import accuracy_of, distances
from onnxfold.verification.check import CheckSetup, IfLost
from onnxfold.verification.inputs.edge_cases import EMPTY
from onnxfold.verification.inputs.search import Case
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.model import ProbeSession
from onnxfold.verification.reference import Reference
from onnxfold.verification.verdict import Accuracy, Status

NO_DATA = "real inputs, on which the error can be many times larger; --data gives some"


def accuracy_on(runs: Sequence[tuple[Case, Values]], outputs: Sequence[str], setup: CheckSetup) -> Accuracy:
    names = {name: name.removesuffix(taps.as_float("")) for name in outputs}
    check_budget(setup.acceptance.budget, names.values())
    found = [distances(case.outputs, got, outputs) for case, got in runs]
    renamed = [{names[name]: each for name, each in sample.items()} for sample in found]
    return accuracy_of(renamed, setup.acceptance.budget, generated=setup.options.data is None)


def judged(accuracy: Accuracy) -> tuple[Status, str]:
    output = accuracy.tightest
    if output is None or output.budget is None:
        return "unverified", "nothing was compared: the runs were empty or all NaN"
    if output.share <= 1:
        return "verified", "the outputs are within the budget"
    if output.error == float("inf"):
        return (
            "mismatch",
            f"the output {output.name!r} has another shape, or NaN, Inf or zeros in other places",
        )
    error, budget = (f"{100 * share:.3g}%" for share in (output.error, output.budget))
    return (
        "mismatch",
        f"the output {output.name!r} has a relative error of {error}, and the budget is {budget}",
    )


def fault_on_sizes(reference: Reference, session: ProbeSession, outputs: Sequence[str]) -> str | None:
    """At unusual sizes, the candidate need only run and give outputs of the right kind."""
    for edge in reference.edge_cases:
        if edge.case is None or edge.style is not None:
            continue
        try:
            with reference.risking(IfLost(blames_candidate=True, trying=edge.kind)):
                got = session.run(edge.feed, outputs, reference.run_seconds)
        except RunError as error:
            if error.exhausted or edge.kind == EMPTY:  # onnxruntime's own fusions may refuse an empty batch.
                continue
            return f"does not run on {edge.kind}, where the other does: {error}"
        for name in outputs:
            want = edge.case.outputs[name]
            if (
                getattr(want, "shape", None) != getattr(got[name], "shape", None)
                and not reference.source.flow.steps
            ):
                return f"gives {name!r} another shape on {edge.kind}"
    return None
