"""Choose a form for each layer: the most speed and size for an allowance of error."""

from __future__ import annotations

import heapq
from collections.abc import Mapping

from onnxfold.pipeline.quantization.offers import Offer, Offers
from onnxfold.tuples import NamedTuple

Choice = dict[str, str]  # A form by layer. The others stay float.
Loads = Mapping[tuple[str, str], float]  # By layer and form.
_SIZE_WEIGHT = 0.25  # Half the size is worth as much as a sixth less time.


class Totals(NamedTuple):
    nbytes: float
    seconds: float

    def after(self, offers: Offers, choice: Choice) -> Totals:
        """Timings of single layers may add up to more than the whole, so a tenth always remains."""
        chosen = [offers[layer][form] for layer, form in choice.items()]
        seconds = max(self.seconds - sum(offer.seconds for offer in chosen), self.seconds / 10)
        return Totals(max(self.nbytes - sum(offer.nbytes for offer in chosen), 1), seconds)

    @property
    def cost(self) -> float:
        return float(self.seconds * self.nbytes**_SIZE_WEIGHT)

    def worth(self, offer: Offer) -> float:
        """The share of `cost` that a small offer saves."""
        return offer.seconds / self.seconds + _SIZE_WEIGHT * offer.nbytes / self.nbytes


def choose(offers: Offers, loads: Loads, exact: Totals, allowance: float) -> Choice:
    """What a byte and a second are worth depends on how many remain, so the first choice only tells that."""
    first = _greedy(offers, loads, exact, allowance)
    return _greedy(offers, loads, exact.after(offers, first), allowance)


def _greedy(offers: Offers, loads: Loads, totals: Totals, allowance: float) -> Choice:
    """Always take the step that gains most for its load, among those that still fit."""
    choice: Choice = {}
    steps: list[tuple[float, str, str, str, float]] = []

    def offer_steps(layer: str, now: str) -> None:
        worth, load = (totals.worth(offers[layer][now]), loads[layer, now]) if now else (0.0, 0.0)
        for form, offer in offers[layer].items():
            gain, extra = totals.worth(offer) - worth, loads[layer, form] - load
            if gain > 0:
                heapq.heappush(steps, (-gain / max(extra, 1e-12), layer, now, form, extra))

    for layer in offers:
        offer_steps(layer, "")
    while steps:
        _, layer, start, form, extra = heapq.heappop(steps)
        if choice.get(layer, "") == start and extra <= allowance:
            choice[layer], allowance = form, allowance - extra
            offer_steps(layer, form)
    return choice
