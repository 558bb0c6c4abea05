"""Compare one candidate with the source: interface, outputs, and where needed the insides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from onnxfold.io import load_model
from onnxfold.runtimes import CPU, LoadOptions, RunError, RunTimeoutError, TooNewError, Values
from onnxfold.verification.acceptance import BFLOAT16, EQUAL, FLOAT16, QUANTIZED, Acceptance
from onnxfold.verification.check import AT_ONCE, IfLost
from onnxfold.verification.compare import budgets, coverage, long_sums
from onnxfold.verification.compare.default_session import DefaultSession
from onnxfold.verification.compare.edges import EdgeComparison, Fault
from onnxfold.verification.compare.interface import interface_faults
from onnxfold.verification.compare.parts import ModelPair
from onnxfold.verification.diagnose.diagnosis import Diagnosis, diagnose
from onnxfold.verification.diagnose.pairing import Pairing
from onnxfold.verification.inputs import tables
from onnxfold.verification.inputs.edge_cases import EMPTY, LEAST, SPLIT, EdgeCase
from onnxfold.verification.inputs.search import Case
from onnxfold.verification.placement import Placement, find_placement
from onnxfold.verification.probes.branches import Branch
from onnxfold.verification.probes.model import ModelUnderTest, ProbeSession
from onnxfold.verification.probes.ranges import first_overflow
from onnxfold.verification.probes.stubs import NotComparableError
from onnxfold.verification.reference import Reference
from onnxfold.verification.spool import Spool
from onnxfold.verification.tolerance import Gap, Tolerances, is_void
from onnxfold.verification.verdict import Accuracy, OutputDifference, Status, Verdict

_PLACEMENT = "a trace of where the nodes ran"
_SLOWDOWN = 100  # A candidate that times out at this many times the source's time is stuck.
# Looking inside one sample is estimated to cost so many runs, and so much for its sessions.
_DIAGNOSIS_RUNS, _DIAGNOSIS_SECONDS = 20, 0.05


class Comparison:
    """`label` is what lines call the candidate."""

    def __init__(self, reference: Reference, path: Path, label: str) -> None:
        self._reference, self._path, self._label = reference, path, label
        self._setup, self._announce = reference.setup, reference.announce
        self._opset_ran_as = reference.opset_ran_as
        self._cases = list(self._reference.cases)
        self._tolerances = Tolerances(self._setup.options, self._setup.foreign)
        self._worst: dict[str, tuple[Gap, float]] = {}
        self._diagnoses: list[Diagnosis] = []
        self._missed: list[str] = []
        self._extras: list[str] = []
        self._edges: list[EdgeCase] = []
        self._accuracy: Accuracy | None = None
        self._provider = reference.runtime.provider  # The one that is credited with the runs.
        self._placement: Placement | None = None

    def verdict(self, proto: ModelProto, folder: str | None) -> Verdict:
        reference = self._reference
        for words in interface_faults(reference, proto.graph):
            return Verdict("mismatch", f"{self._label} {words}")
        inputs = {info.name for info in proto.graph.input}
        if self._setup.foreign and not inputs.issuperset(reference.overridable):
            self._cases = [case for case in self._cases if case is not reference.overriding]
        try:
            if reference.stubs.operators:
                reference.stubs.apply(proto.graph)
        except NotComparableError as error:
            return self._concluded("mismatch", f"{self._label} cannot be run: {error}")
        candidate = reference.under_test(proto, folder)
        returned = {info.name for info in proto.graph.output}
        self._outputs = [name for name in reference.outputs if name in returned]
        lost = [name for name in reference.outputs if name not in returned]
        if lost and not reference.stubs.operators:
            return self._concluded("unverified", f"the output {lost[0]!r} could not be read from both models")
        self._tolerances = Tolerances(self._setup.options, self._setup.foreign, self._acceptance(candidate))
        default = DefaultSession(reference, candidate, self._outputs, self._tolerances, self._label)
        cases = [] if self._setup.acceptance.budget else self._default_cases(reference.edge_cases)
        with default.running_ahead([case for _, case in cases]):
            verdict = self._verdict_of_runs(candidate, default)
            if verdict.status == "mismatch":  # Leaving waits for the other thread, whose load may never end.
                self._announce(IfLost(verdict=verdict))
        return verdict

    def _verdict_of_runs(self, candidate: ModelUnderTest, default: DefaultSession) -> Verdict:
        reference = self._reference
        try:
            with reference.risking(IfLost(blames_candidate=True)):
                # A budget is for what users get, and only the optimizer brings in the int8 kernels.
                session = candidate.session(level="all" if self._setup.acceptance.budget else "none")
            self._opset_ran_as = session.opset_ran_as or reference.opset_ran_as
            suspects = self._compare_outputs(session)
        except RunError as error:
            slowest = max(case.seconds for case in self._cases)
            is_stuck = isinstance(error, RunTimeoutError) and _SLOWDOWN * slowest < reference.run_seconds
            is_too_new = isinstance(error, TooNewError)
            status: Status = "mismatch" if is_stuck or not (error.exhausted or is_too_new) else "unverified"
            verdict = self._concluded(status, f"{self._label} does not run where the other does: {error}")
            return verdict._replace(cut_short=status == "unverified" and error.exhausted)
        if self._setup.acceptance.budget:
            return self._against_budget(candidate, session)
        if objection := self._objection(candidate, suspects):
            return objection
        self._announce(IfLost())
        default.allow_long_runs()
        pair = ModelPair(reference.source, candidate, self._outputs, *reference.known)
        fault = self._edge_fault(pair, session, bool(suspects))
        del session
        fault = fault or self._default_session_fault(default, bool(suspects))
        if fault:
            return self._concluded("mismatch", fault.reason, fault.tensor)
        self._find_placement()
        return self._agreement(bool(suspects))

    def _find_placement(self) -> None:
        """onnxruntime gives the CPU whatever a provider does not take, which may be everything."""
        reference, provider = self._reference, self._provider
        if provider == CPU:
            return
        feeds = {case.taken: case.feed for case in reversed(self._cases)}.values()
        self._provider = f"{provider} or the CPU"
        if _PLACEMENT in self._setup.lost:
            return
        try:
            with reference.risking(IfLost(trying=_PLACEMENT)):
                self._placement = find_placement(reference.runtime, self._path, feeds, LoadOptions())
        except RunError as error:
            self._missed.append(f"it is not known which nodes {provider} ran: {error}")
        if self._placement is not None:
            self._provider = self._placement.ran_on
            self._missed += filter(None, [self._placement.fallback])

    def _edge_fault(self, pair: ModelPair, session: ProbeSession, is_chaotic: bool) -> Fault | None:
        reference, tolerances = self._reference, self._tolerances
        edges = EdgeComparison(reference, pair, tolerances, self._label)
        fault = edges.first_fault(session, is_chaotic)
        self._edges = edges.ran
        self._extras += [f"edge cases: {', '.join(edges.covered)}"] if edges.covered else []
        self._missed += edges.not_covered
        self._missed += [
            f"{kind}, which onnxruntime did not survive" for kind in self._setup.lost if kind != AT_ONCE
        ]
        if fault or reference.search is None or not tolerances.acceptance.extremes:
            return fault
        if self._setup.cautious or long_sums.KIND in self._setup.lost:
            return None
        with reference.risking(IfLost(trying=long_sums.KIND)):
            return long_sums.first_fault(pair, reference.search, replace(tolerances, extreme=True))

    def _default_cases(self, edges: Sequence[EdgeCase]) -> list[tuple[str, Case]]:
        """A model that is not light runs once for each path, on its cheapest case, and on odd sizes."""
        reference = self._reference
        cases = [("", case) for case in self._cases]
        sized = [(edge.kind, edge.case) for edge in edges if edge.case and edge.style is None]
        if reference.search is None or not reference.search.is_light:
            cases += [("", case) for kind, case in sized if kind == LEAST]
            cases.sort(key=lambda item: -item[1].cost)
            cases = list({case.taken: (words, case) for words, case in cases}.values())
            sized = [(kind, case) for kind, case in sized if kind in (EMPTY, SPLIT)]
        return cases + [(f" and {kind}", case) for kind, case in sized]

    def _default_session_fault(self, run: DefaultSession, is_chaotic: bool) -> Fault | None:
        fault = run.first_fault(self._default_cases(self._edges), is_chaotic, self._setup.lost)
        self._extras += [run.kind] * run.ran
        self._missed += run.not_covered
        return fault

    def _acceptance(self, candidate: ModelUnderTest) -> Acceptance:
        """Another tool's policy shows only in the types that it left."""
        if not self._setup.foreign or self._setup.acceptance != EQUAL:
            return self._setup.acceptance
        flows = (self._reference.source.flow, candidate.flow)
        ours, theirs = (max(flow.rounding.get(n, 0.0) for n in self._outputs) for flow in flows)
        before, after = (any("Quantize" in (op or "") for op in flow.steps.values()) for flow in flows)
        narrower = (policy for policy in (FLOAT16, BFLOAT16) if ours < theirs == policy.rounding)
        return next(narrower, QUANTIZED if after and not before else EQUAL)

    def _compare_outputs(self, session: ProbeSession) -> list[Case]:
        """Run the candidate as it is, and return the cases in which outputs differ."""
        self._announce(IfLost(blames_candidate=True))
        seconds, spool = self._reference.run_seconds, Spool()
        results = [spool.keep(session.run(case.feed, self._outputs, seconds)) for case in self._cases]
        self._announce(IfLost())
        for case in self._cases_for_changed_tables():
            session.rewind()
            self._cases.append(case)
            results.append(session.run(case.feed, self._outputs, seconds))
        runs = list(zip(self._cases, results, strict=True))
        budget = self._setup.acceptance.budget
        suspects = [] if budget else [case for case, got in runs if not self._agrees(case, got)]
        is_lossy = self._tolerances.acceptance.name != EQUAL.name
        if budget or is_lossy or (suspects and self._setup.foreign):
            self._accuracy = budgets.accuracy_on(runs, self._outputs, self._setup)
        if self._setup.options.data is None:
            return suspects
        differing = {id(case) for case in suspects}
        return self._worst_first(
            [(case, self._errors(case, got)) for case, got in runs if id(case) in differing]
        )

    def _worst_first(self, runs: Sequence[tuple[Case, dict[str, float]]]) -> list[Case]:
        """Order the user's samples to look inside: all of them, as far as half of the time limit goes.

        Beyond it, and in a brief check, those remain that are an output's worst on a path, or have another
        shape or NaN.
        """
        chosen: list[Case] = []
        worst: dict[tuple[frozenset[Branch], str], float] = {}
        seconds = 0.0 if self._setup.acceptance.brief else self._setup.options.check_timeout / 2
        for case, errors in sorted(runs, key=lambda run: -max(run[1].values())):
            seconds -= _DIAGNOSIS_SECONDS + _DIAGNOSIS_RUNS * case.cost
            records = {(case.taken, n): e for n, e in errors.items() if e > worst.get((case.taken, n), 0)}
            worst |= records
            if seconds > 0 or records or math.inf in errors.values():
                chosen.append(case)
        if rest := len(runs) - len(chosen):
            advice = "" if self._setup.acceptance.brief else "; --check-timeout allows more"
            samples = coverage.counted(rest, "sample")
            self._missed.append(f"inner tensors on {samples} with smaller errors{advice}")
        if len(chosen) > 2:
            self._reference.keep_sessions()
        return chosen

    def _errors(self, case: Case, got: Values) -> dict[str, float]:
        """Return those of the outputs that are beyond their tolerance."""
        errors = {}
        for name in self._outputs:
            tolerance, want = self._tolerances.of(self._reference.source.flow, name), case.outputs[name]
            if not (peak := tolerance.gap(want, got[name]).peak) <= tolerance.limit(want):
                errors[name] = peak
        return errors

    def _against_budget(self, candidate: ModelUnderTest, session: ProbeSession) -> Verdict:
        assert self._accuracy is not None
        if self._tolerances.acceptance.rounding and (overflow := self._overflow(candidate)):
            return self._concluded(
                "mismatch", f"{self._label} loses {overflow[0]!r}: {overflow[1]}", overflow[0]
            )
        if fault := budgets.fault_on_sizes(self._reference, session, self._outputs):
            return self._concluded("mismatch", f"{self._label} {fault}")
        status, reason = budgets.judged(self._accuracy)
        if status == "verified":
            self._find_placement()
        if status == "verified" and self._reference.stubs.operators:
            return self._agreement(outputs_differ=False)
        self._missed += [budgets.NO_DATA] * self._accuracy.generated
        return self._concluded(status, reason)

    def _cases_for_changed_tables(self) -> list[Case]:
        search = self._reference.search
        if search is None or not any(info.role.table_size for info in search.signature.inputs):
            return []
        if not (self._setup.foreign or search.is_light):  # Our rules treat all rows of a table alike.
            return []
        candidate = load_model(self._path, allow_outside_weights=self._setup.options.allow_outside_weights)
        specs = tables.specs_for_changed_rows(
            self._reference.weights, candidate, search.signature, search.base
        )
        cases = []
        for spec in specs:
            self._reference.rewind()
            cases.append(search.attempt(spec))
        return [case for case in cases if case is not None]

    def _agrees(self, case: Case, got: Values) -> bool:
        agrees = True
        for name in self._outputs:
            tolerance = self._tolerances.of(self._reference.source.flow, name)
            gap, limit = tolerance.gap(case.outputs[name], got[name]), tolerance.limit(case.outputs[name])
            self._worst[name] = max(self._worst.get(name, (gap, limit)), (gap, limit))
            agrees = agrees and gap.peak <= limit
        return agrees

    def _objection(self, candidate: ModelUnderTest, suspects: Sequence[Case]) -> Verdict | None:
        """Return a mismatch in the ordinary runs, or why they cannot be judged."""
        if self._tolerances.acceptance.rounding and (overflow := self._overflow(candidate)):
            name, how = overflow
            return self._concluded("mismatch", f"{self._label} loses {name!r}: {how}", name)
        differing = {id(case) for case in suspects}
        if suspects:
            self._announce(IfLost(verdict=self._concluded("mismatch", self._output_difference())))
        blind = [case for case in self._reference.blind if id(case) not in differing]
        for case in [*suspects, *blind]:
            try:
                diagnosis = diagnose(
                    Pairing(self._reference.trace(case), candidate, self._outputs, self._tolerances)
                )
            except RunError as error:
                if id(case) in differing:
                    return self._concluded("mismatch", self._output_difference())
                reason = f"the outputs agree but show little, and inner tensors could not be read: {error}"
                return self._concluded("unverified", reason)
            self._diagnoses.append(diagnosis)
            if diagnosis.status == "mismatch":
                return self._mismatch(diagnosis, id(case) in differing)
            if (
                id(case) in differing
                and diagnosis == Diagnosis("verified", compared=diagnosis.compared)
                and self._is_repeatable(case)
            ):
                return self._concluded("mismatch", self._output_difference())
            if diagnosis.regions:  # The model magnifies rounding, so a difference alone proves nothing.
                self._announce(IfLost())
        if suspects and self._tolerances.is_strict:
            return self._concluded("mismatch", self._output_difference())
        for diagnosis in self._diagnoses:
            if diagnosis.status == "unverified":
                reason = f"the models differ at {diagnosis.tensor!r}, but {diagnosis.detail}"
                return self._concluded("unverified", reason, diagnosis.tensor)
        return None

    def _is_repeatable(self, case: Case) -> bool:
        """Tell whether probes leave a run as it was: they restart draws, and make float16 round."""
        flow = self._reference.source.flow
        rounding = max(
            self._tolerances.of(flow, name).rounding_for(case.outputs[name]) for name in self._outputs
        )
        return not self._reference.source.random_nodes and rounding < FLOAT16.rounding

    def _overflow(self, candidate: ModelUnderTest) -> tuple[str, str] | None:
        found = (first_overflow(candidate, case.feed, self._reference.ranges) for case in self._cases[:2])
        return next(filter(None, found), None)

    def _mismatch(self, diagnosis: Diagnosis, outputs_differ: bool) -> Verdict:
        tensor, detail = diagnosis.tensor, diagnosis.detail
        if not outputs_differ:
            reason = f"the outputs show too little, and the inner tensor {tensor!r} has {detail}"
        elif tensor in self._outputs:
            reason = f"the output {tensor!r} has {detail}"
        else:
            reason = f"{self._output_difference()}; the models part at {tensor!r}, with {detail}"
        return self._concluded("mismatch", reason, tensor)

    def _output_difference(self) -> str:
        name = next(name for name, (gap, tolerance) in self._worst.items() if gap.peak > tolerance)
        return f"the output {name!r} has {self._worst[name][0]}"

    def _agreement(self, outputs_differ: bool) -> Verdict:
        blind = bool(self._reference.blind)
        if operators := self._reference.stubs.operators:
            count = coverage.counted(len(self._outputs), "tensor")
            return self._concluded(
                "unverified", f"onnxruntime lacks {', '.join(operators)}; {count} around it agree"
            )
        if self._compared_nothing():
            return self._concluded("unverified", "nothing was compared: the runs were empty or all NaN")
        if outputs_differ:
            return self._concluded("verified", "the model magnifies rounding, and agrees region by region")
        if blind and self._reference.has_loops:
            self._missed.append("an output shows little, and tensors inside loops were not compared")
        if blind and any(diagnosis.compared for diagnosis in self._diagnoses):
            return self._concluded("verified", "the outputs agree, and so do the inner tensors")
        if blind:
            self._missed.append(
                "an output is discrete, constant or saturated, and the models share no inner tensor"
            )
        return self._concluded("verified", "the outputs agree")

    def _compared_nothing(self) -> bool:
        cases = [*self._cases, *(edge.case for edge in self._edges if edge.case and edge.kind != EMPTY)]
        if self._setup.options.data is not None and all(
            case.feed and all(map(is_void, case.feed.values())) for case in cases
        ):
            return True
        has_inner = any(diagnosis.compared for diagnosis in self._diagnoses)
        return not has_inner and all(is_void(case.outputs[name]) for case in cases for name in self._outputs)

    def _concluded(self, status: Status, reason: str, tensor: str | None = None) -> Verdict:
        reference = self._reference
        if status == "mismatch" and not reference.stubs.are_opaque:
            # A rewrite may rightly change the inputs of a standard operator.
            lacking = ", ".join(reference.stubs.operators)
            status = "unverified"
            reason = f"onnxruntime cannot run {lacking} here, and the graph around it changed"
        covered = list(coverage.covered(reference, self._cases, self._provider))
        covered += self._extras
        if inner := max((diagnosis.compared for diagnosis in self._diagnoses), default=0):
            covered.append(f"{coverage.counted(inner, 'inner tensor')} that both models have")
        if regions := max((diagnosis.regions for diagnosis in self._diagnoses), default=0):
            covered.append(f"{coverage.counted(regions, 'region')}, each from the same inner inputs")
        if self._tolerances.acceptance.rounding and not self._setup.acceptance.budget:
            covered.append("half precision: judged at its tolerance, with inner tensors checked for overflow")
        outputs = tuple(OutputDifference(name, gap.peak, limit) for name, (gap, limit) in self._worst.items())
        if opset := self._opset_ran_as:
            self._missed.append(f"what is new after opset {opset}, the newest that this onnxruntime knows")
        missed = (*coverage.not_covered(reference, self._cases), *self._missed)
        if self._placement is not None:
            where = self._placement.ran_on.removesuffix("ExecutionProvider")
            reason += f" (on {where}{' alone' * (self._placement.ran_on == CPU)})"
        reason = " ".join(reason.split())
        return Verdict(
            status,
            reason,
            outputs,
            tensor,
            tuple(covered),
            missed,
            accuracy=self._accuracy,
            placement=self._placement,
        )
