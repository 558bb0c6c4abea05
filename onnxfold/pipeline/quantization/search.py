"""The worker's side of `--quantize`: it proposes recipes, and puts each finished file to the proof."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxfold.io import StagedOutput, load_model
from onnxfold.ir import Model
from onnxfold.passes.precision.quantize.form import Recipe
from onnxfold.passes.precision.quantize.static import StaticInt8
from onnxfold.passes.precision.quantize.storage import Float16Storage, Int8Storage
from onnxfold.passes.precision.quantize.writing import FORMS, quantized
from onnxfold.pipeline.quantization import account
from onnxfold.pipeline.quantization.knapsack import Choice, Loads
from onnxfold.pipeline.quantization.messages import Failure, Job, NothingFitsError, Proof, Proposal
from onnxfold.pipeline.quantization.offers import Offers
from onnxfold.pipeline.quantization.probe import Probe
from onnxfold.pipeline.quantization.runner import Pace, Runner
from onnxfold.pipeline.quantization.survey import Survey
from onnxfold.report import text
from onnxfold.runtimes import RunError
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.tuples import NamedTuple
from onnxfold.verification.accuracy import Distances, accuracy_of

_FIRST_AIM = 0.93  # Of the budget, on the search's own samples.
_MOST_MISSES = 3  # Each lets the search learn a little from the samples that judge it.
_FLOAT16_NEEDS = 0.01  # The budget that float16 storage is taken to meet, where only noise can test it.
_PROMISING = 0.05  # Where single static Convs save this share of the time, Q/DQ throughout is tried.
_MOST_RUNS = 3000
_RACE_SECONDS, _RACE_ROUNDS = 1.0, 5
_BYTES_PER_SECOND = 5e7  # Quantized, written and loaded.


class Trial(NamedTuple):
    """A recipe, with all that the search knows of it."""

    recipe: Recipe
    choice: Choice
    offers: Offers
    loads: Loads
    errors: list[Distances]  # On the search's samples.

    @property
    def computes(self) -> bool:
        return any(FORMS[form].computes for form in self.choice.values())


Trials = Generator[Trial, Failure, str]  # It is sent why each failed, and returns why there is no other.


class Search:
    def __init__(self, job: Job, show: Callable[[str], None]) -> None:
        np.seterr(all="ignore")
        self._job, self._pace = job, Pace(show)
        self._runner = Runner(OnnxRuntime.chosen_by(job.check), job.check, self._pace)
        self._survey = Survey(job, self._runner)
        self._notes: list[str] = []
        self._trials = self._static_trials() if self._job.is_static else self._mixed_trials()
        self._trial: Trial | None = None

    def propose(self, failure: Failure | None) -> Proposal:
        """Return the first recipe, or the one after a recipe that failed."""
        try:
            self._trial = next(self._trials) if failure is None else self._trials.send(failure)
        except StopIteration as end:
            reason = end.value
        except NothingFitsError as error:
            reason = str(error)
        except RunError as error:
            reason = f"onnxruntime failed on a probe ({error})"
        else:
            return Proposal(self._trial.recipe, [*self._notes, *account.notes_on_layers(self._survey)])
        return Proposal(None, [*self._notes, *account.notes_on_layers(self._survey)], reason)

    def prove(self, path: Path) -> Proof | Failure:
        """Run the finished file as its users will, on the samples that the search did not use."""
        trial, gauge = self._trial, self._survey.gauge
        assert trial is not None
        self._pace.begin("checking on unused samples", self._work_for(0))
        try:
            found = gauge.measure(self._runner.load(path), gauge.held_out)
        except RunError as error:
            return Failure(f"onnxruntime cannot run the quantized model ({error})")
        accuracy = accuracy_of(found, self._job.budget, gauge.generated)
        if (tightest := accuracy.tightest) is None:
            return Failure("the unused samples show no error")
        excess = gauge.bound(trial.errors, found)
        if excess > 1:
            mean, worst = text.percent(tightest.error), text.percent(tightest.worst)
            cost = f"{mean} on {tightest.name!r}, and {worst} at worst,"
            return Failure(f"on unused samples, an error of {cost} left too little margin", excess)
        unit = gauge.limits[tightest.name]
        layers = account.layer_reports(self._survey, trial.offers, trial.choice, trial.loads, unit)
        return Proof(accuracy, layers, trial.computes)

    def _work_for(self, runs: int) -> float:
        """Estimate the seconds of these runs, of writing the model, and of its proof."""
        gauge = self._survey.gauge
        race = max(_RACE_SECONDS, 2 * (_RACE_ROUNDS + 1) * gauge.seconds) * self._job.is_timed
        return (runs + len(gauge.held_out)) * gauge.seconds + race + self._survey.nbytes / _BYTES_PER_SECOND

    def _quantized(self, recipe: Recipe) -> Model:
        return quantized(load_model(self._job.exact), self._job.plan, recipe)

    def _written(self, model: Model, name: str) -> Path:
        """The file lies beside the exact one, in a folder that the judge removes."""
        path = self._job.exact.with_name(name)
        with StagedOutput(model, path) as staged:
            staged.commit()
        return path

    def _static_trials(self) -> Trials:
        survey = self._survey
        if not survey.free:
            return _why_no_layer(survey)
        if not survey.is_calibrated:
            return (
                f"{self._job.plan.target.name} needs static ranges, and those need real samples from --data"
            )
        trial, _ = self._throughout()
        if survey.gauge.bound(trial.errors) > 1:
            worst = accuracy_of(trial.errors, self._job.budget, False).tightest
            cost = f"{text.percent(worst.error)} on {worst.name!r}" if worst else "too much"
            return f"Q/DQ throughout costs {cost}, which leaves the budget no margin"
        return (yield trial).reason

    def _throughout(self) -> tuple[Trial, Path]:
        survey, gauge = self._survey, self._survey.gauge
        self._pace.begin("calibrating")
        recipe = Recipe(ranges=survey.all_ranges(), held=survey.held, throughout=True)
        model = self._quantized(recipe)
        if faults := self._job.plan.target.violations(model):
            raise NothingFitsError(f"with Q/DQ throughout, {faults[0].reason}")
        path, offers = self._written(model, "throughout.onnx"), account.static_offers(survey)
        errors = gauge.measure(self._runner.load(path), gauge.search)
        return Trial(recipe, dict.fromkeys(offers, StaticInt8.name), offers, {}, errors), path

    def _mixed_trials(self) -> Trials:
        survey, settings = self._survey, self._job.settings
        if not survey.free:
            return _why_no_layer(survey)
        self._pace.begin("running the exact model")
        gauge = survey.gauge
        runs = int(min(max(settings.search_seconds, 0) / gauge.seconds, _MOST_RUNS))
        runs = min(runs, 4 * len(survey.free) * min(len(gauge.search), 2))
        self._pace.begin("timing layers", self._work_for(runs + 4 * len(gauge.search)))
        offers = self._offers()
        switched = {layer: tuple(forms) for layer, forms in offers.items()}
        self._pace.begin("measuring layers")
        path = self._written(self._quantized(replace(survey.recipe, switched=switched)), "probe.onnx")
        probe = Probe(path, offers, self._runner, gauge)
        probe.find_loads(offers, survey.layers, runs, settings.search_seconds)
        aim, misses, reason = _FIRST_AIM, 0, "no layer's error fits the budget"
        is_first = True
        while misses <= _MOST_MISSES:
            self._pace.begin("choosing forms", self._work_for(2 * len(gauge.search)))
            choice = probe.fill(offers, survey.totals, aim, settings.search_seconds / 2)
            errors = probe.errors(choice) if choice else []
            probe.release()
            if is_first and (rival := self._faster_throughout(offers, choice)):
                yield rival
            is_first = False
            if not choice:
                break
            trial = Trial(replace(survey.recipe, forms=choice), choice, offers, probe.loads, errors)
            reason, excess = yield trial
            if excess is not None:
                aim, misses = min(aim, gauge.bound(errors)) * max(0.95 / excess, 0.3), misses + 1
                if misses == _MOST_MISSES:  # The last try is far on the safe side.
                    offers = _only(offers, lambda _, form: form == Float16Storage.name)
            else:
                offers = _with_plainer_forms(survey, offers, choice)
        return reason

    def _offers(self) -> Offers:
        survey, forms = self._survey, [form for form in FORMS if form in self._job.settings.forms]
        offers = survey.make_offers(forms)
        self._notes += [
            *account.notes_on_data(survey, offers),
            *account.notes_on_speed(survey, forms, offers),
        ]
        if survey.gauge.kind == "noise":
            if min(self._job.budget.values()) < _FLOAT16_NEEDS:
                raise NothingFitsError(f"a budget below {_FLOAT16_NEEDS:.0%} needs real samples from --data")
            offers = _only(offers, lambda _, form: form == Float16Storage.name)
        if not offers:
            raise NothingFitsError("no layer gains from a form that is allowed here")
        return offers

    def _faster_throughout(self, offers: Offers, choice: Choice) -> Trial | None:
        """Static Convs gain most when no float lies between them, which single layers cannot show."""
        survey = self._survey
        saved = sum(forms[StaticInt8.name].seconds for forms in offers.values() if StaticInt8.name in forms)
        if not self._job.is_timed or saved < _PROMISING * survey.totals.seconds:
            return None
        try:
            trial, path = self._throughout()
            if survey.gauge.bound(trial.errors) > _FIRST_AIM:
                return None
            sessions = [self._runner.load(each, timed=True) for each in (self._job.exact, path)]
            feeds = [survey.gauge.search[0].feed]
            ((speedup, *_),) = self._runner.race(sessions, feeds, _RACE_SECONDS, _RACE_ROUNDS)
        except (NothingFitsError, RunError):
            return None
        exact = survey.totals
        ours = exact.after(trial.offers, trial.choice)._replace(seconds=exact.seconds / speedup)
        return trial if speedup > 1 and ours.cost < exact.after(offers, choice).cost else None


def _why_no_layer(survey: Survey) -> str:
    return "each weight must stay as it is" if survey.layers else "it has no float32 weights of any size"


def _only(offers: Offers, is_kept: Callable[[str, str], bool]) -> Offers:
    kept = {
        name: {f: offer for f, offer in forms.items() if is_kept(name, f)} for name, forms in offers.items()
    }
    return {name: forms for name, forms in kept.items() if forms}


def _with_plainer_forms(survey: Survey, offers: Offers, choice: Choice) -> Offers:
    """The model was slow or did not run. Convs go first: they lose most by leaving their neighbours."""
    computing = {name for name, form in choice.items() if FORMS[form].computes}
    convs = {name for name in offers if len(survey.layers[name].tensor.shape) > 2}
    if computing:
        suspects = convs if computing & convs else offers.keys()
        return _only(offers, lambda name, form: not (FORMS[form].computes and name in suspects))
    has_int8 = Int8Storage.name in choice.values()
    return _only(offers, lambda _, form: has_int8 and form == Float16Storage.name)
