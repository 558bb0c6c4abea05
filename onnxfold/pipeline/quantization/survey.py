"""What the exact model has to offer: its layers, their ranges, and what each form would gain."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from onnxfold.io import load_model, model_files
from onnxfold.ir import Node
from onnxfold.passes.precision.quantize.form import Range, Recipe
from onnxfold.passes.precision.quantize.layers import find_layers
from onnxfold.passes.precision.quantize.static import StaticInt8, activations, clamped
from onnxfold.passes.precision.quantize.storage import is_expanded_whole
from onnxfold.pipeline.quantization import evidence, offers
from onnxfold.pipeline.quantization.balance import balance
from onnxfold.pipeline.quantization.gauge import Gauge
from onnxfold.pipeline.quantization.knapsack import Totals
from onnxfold.pipeline.quantization.layer_timing import LayerTimer
from onnxfold.pipeline.quantization.messages import Job, NothingFitsError
from onnxfold.pipeline.quantization.observation import Channels, Observation, Wanted, observe
from onnxfold.pipeline.quantization.runner import Runner
from onnxfold.rewrite import Builder, Context, Plan, normal_form
from onnxfold.settings.parsing import EVERY_OUTPUT

_LEAN_ABOVE = 100 << 20  # Bytes of float32. A runtime holds up to four copies of them while it loads.


def context_for(path: Path, plan: Plan) -> Context:
    """Load a model as the pass of `--quantize` will see it."""
    context = Context(load_model(path), plan._replace(passes=[]))
    normal_form.enter(context)
    context.reset_facts()
    return context


class Survey:
    def __init__(self, job: Job, runner: Runner) -> None:
        self._job, self._runner = job, runner
        self.context = context_for(job.exact, job.plan)
        self.held = () if EVERY_OUTPUT in job.budget else tuple(job.budget)
        self.layers = find_layers(self.context, self.held)
        self.free = {name: layer for name, layer in self.layers.items() if not layer.kept}
        self.unproven: set[str] = set()  # Known once the offers are.
        self.has_timed = False  # Whether a layer could take int8 arithmetic, and was timed in it.
        self.nbytes = sum(path.stat().st_size for path in model_files(job.exact))

    @cached_property
    def gauge(self) -> Gauge:
        return Gauge(self._job, self._runner)

    @property
    def is_calibrated(self) -> bool:
        """Ranges from noise are far off those of real inputs."""
        return self.gauge.kind == "real" and StaticInt8.name in self._job.settings.forms

    def _observe(self, wanted: Wanted) -> Observation:
        feeds = [sample.feed for sample in self.gauge.search]
        return observe(self._runner.model(self._job.exact), feeds, wanted, self.context.model.opset)

    @cached_property
    def _seen(self) -> Observation:
        products = [read.node for layer in self.free.values() for read in layer.products()]
        shaped = {value.name for node in products for value in (node.inputs[0], node.output)}
        convs = [node for node in products if node.op == "Conv" and self.is_calibrated]
        ranged = {value.name for node in convs for value in (node.inputs[0], clamped(node.output))}
        # Noise says nothing of which channels are loud.
        channels = {} if self.gauge.kind == "noise" else _channels_of(products)
        main = self.context.model.graph
        watched, conditions = (
            {v.name for v in find(main)} for find in (evidence.watched, evidence.conditions)
        )
        seen = self._observe(Wanted(shaped, ranged, channels, watched, conditions))
        for node in convs:
            if span := seen.ranges.get(clamped(node.output).name):
                seen.ranges[node.output.name] = span
        return seen

    @cached_property
    def recipe(self) -> Recipe:
        """Without forms. Those made from it share its scales."""
        expanded = sum(4 * layer.tensor.size for layer in self.free.values() if is_expanded_whole(layer))
        factors = balance(self.free, self._seen.powers)
        return Recipe(ranges=self._seen.ranges, balance=factors, held=self.held, lean=expanded > _LEAN_ABOVE)

    def all_ranges(self) -> dict[str, Range]:
        sources = set(activations(self.context, self.held).values())
        ranges = self._observe(Wanted((), {value.name for value in sources}, {})).ranges
        for value in self.context.model.graph.inputs:
            if value in sources and ranges.get(value.name) == (0, 0):
                raise NothingFitsError(f"the samples have only zeros for {value.name!r}, and so no range")
        return ranges

    @cached_property
    def totals(self) -> Totals:
        if self._job.settings.timing:
            return Totals(self.nbytes, self.gauge.seconds)
        return Totals(self.nbytes, offers.estimated_seconds(self.free.values(), self._seen.shapes) or 1.0)

    def make_offers(self, forms: Sequence[str]) -> offers.Offers:
        job, shapes = self._job, self._seen.shapes
        clock = LayerTimer(self._runner, self.context.model, job.plan, shapes)
        timer = clock.seconds_saved if job.settings.timing else partial(offers.estimate, shapes)
        self.unproven = evidence.unproven(self.context.model.graph, self.free, self._seen, self.gauge)
        layers = {name: layer for name, layer in self.free.items() if name not in self.unproven}
        found = offers.make_offers(layers, forms, Builder(self.context), self.recipe, shapes, timer)
        self.has_timed = clock.has_timed
        return found


def _channels_of(products: Sequence[Node]) -> dict[str, Channels]:
    found = {}
    for node in products:
        if (rank := node.inputs[0].rank or 0) > 1:
            axis = 1 if node.op == "Conv" else 0 if node.attr("transA") else rank - 1
            found[node.inputs[0].name] = Channels(axis, rank)
    return found
