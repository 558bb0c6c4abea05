"""Tell the user what each layer became, and what stood in the way of more."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from onnxfold.passes.precision.quantize.layers import DISCRETE
from onnxfold.passes.precision.quantize.static import StaticInt8
from onnxfold.passes.precision.quantize.writing import FORMS
from onnxfold.pipeline.quantization.knapsack import Choice, Loads, choose
from onnxfold.pipeline.quantization.offers import Offer, Offers
from onnxfold.pipeline.quantization.samples import ENOUGH
from onnxfold.pipeline.quantization.survey import Survey
from onnxfold.report import text
from onnxfold.report.schema import LayerReport

_UNPROVEN = "no sample shows its error"
_NOTEWORTHY = 0.05  # A share of the file.


def layer_reports(
    survey: Survey, offers: Offers, choice: Choice, loads: Loads, unit: float
) -> list[LayerReport]:
    """`unit` is the error of a load of 1."""
    reports = []
    for name, layer in survey.layers.items():
        form, node = choice.get(name, "float"), layer.reads()[0].node
        offer, load = offers.get(name, {}).get(form, Offer(0)), loads.get((name, form))
        reason = "the budget has no room for it" if name in offers else "no other form gains anything"
        reports.append(
            LayerReport(
                weight=name,
                node=node.label,
                operator=node.operator.name,
                shape=list(layer.tensor.shape),
                form=form,
                error=0.0 if form == "float" else None if load is None else unit * math.sqrt(load),
                bytes_before=layer.tensor.nbytes,
                bytes_after=layer.tensor.nbytes - offer.nbytes,
                seconds_saved=offer.seconds,
                reason="" if name in choice else _hindrance(survey, name) or reason,
            )
        )
    return reports


def static_offers(survey: Survey) -> Offers:
    """In a model that is quantized throughout, each weight takes a byte an element."""
    return {
        name: {StaticInt8.name: Offer(layer.tensor.nbytes - layer.tensor.size)}
        for name, layer in survey.free.items()
        if all(read.node.graph.owner is None for read in layer.reads())
    }


def _hindrance(survey: Survey, name: str) -> str:
    return survey.layers[name].kept or (_UNPROVEN if name in survey.unproven else "")


def notes_on_layers(survey: Survey) -> Iterator[str]:
    kept: Counter[str] = Counter()
    for name, layer in survey.layers.items():
        kept[_hindrance(survey, name)] += layer.tensor.nbytes
    for reason, nbytes in kept.items():
        if reason and nbytes > _NOTEWORTHY * survey.nbytes:
            has_choice = (
                reason == DISCRETE and len(survey.context.model.graph.outputs) > 1 and not survey.held
            )
            advice = " With --max-error NAME:2%, only the steps before that output count." * has_choice
            yield f"--quantize leaves {text.size(nbytes)} of weights alone, each because {reason}.{advice}"


def notes_on_data(survey: Survey, offers: Offers) -> Iterator[str]:
    """`offers` are those that real data would allow."""
    gauge, wish = survey.gauge, f"--data with {ENOUGH} or more real samples"
    lack = "With one sample" if gauge.given else "Without --data"
    if gauge.kind == "tokens":
        yield f"{lack}, --quantize searched on random tokens and left a margin. {wish} would free that."
    elif gauge.kind == "noise":
        free = {(layer, form): 0.0 for layer, forms in offers.items() for form in forms}
        exact = survey.totals
        best = exact.after(offers, choose(offers, free, exact, 1.0))
        speed = exact.seconds / best.seconds
        gains = f"{exact.nbytes / best.nbytes:.1f}x smaller" + f" and {speed:.1f}x faster" * (speed >= 1.1)
        yield f"{lack}, --quantize can vouch only for float16 storage. {wish} allows int8: at best {gains}."
    elif len(gauge.search) + len(gauge.held_out) < ENOUGH and gauge.given < ENOUGH:
        yield f"--quantize had few samples, so its errors are rough. {wish} makes them surer."


def notes_on_speed(survey: Survey, forms: list[str], offers: Offers) -> Iterator[str]:
    model, target = survey.context.model, survey.context.target
    if any(FORMS[form].computes for found in offers.values() for form in found):
        return
    if not any(FORMS[form].computes for form in forms) or not target.has("QuantizeLinear"):
        return
    if model.opset < 10:
        yield f"Opset {model.opset} has no int8 arithmetic, so only the file shrinks. Try --opset 13."
    elif survey.gauge.kind == "noise" or not offers:
        return
    elif not survey.has_timed:
        yield "No layer has a form with int8 arithmetic here, so only the file shrinks."
    else:
        yield (
            "int8 arithmetic was no faster than float here, so only the file shrinks. For a machine "
            "on which it is, run there, or set timing = false under [passes.quantize]."
        )
