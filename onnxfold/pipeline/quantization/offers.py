"""What each form would gain in each layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from onnxfold.passes.precision.quantize.form import Recipe
from onnxfold.passes.precision.quantize.layers import Layer
from onnxfold.passes.precision.quantize.product import Int8Product
from onnxfold.passes.precision.quantize.static import StaticInt8
from onnxfold.passes.precision.quantize.writing import FORMS, bytes_in_form
from onnxfold.pipeline.quantization.layer_timing import Shapes, products_in
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

_LEAST_WORK = 0.002  # A smaller share of the multiplications is not worth timing.
_LEAST_BYTES = 1e-4  # Nor is a smaller share of the file worth measuring.
_PRODUCTS_PER_SECOND = 5e10


class Offer(NamedTuple):
    nbytes: int  # Both are savings.
    seconds: float = 0.0


Offers = dict[str, dict[str, Offer]]  # By layer, then by form.
Timer = Callable[[Layer, Sequence[str]], Mapping[str, float]]


def work_of(layer: Layer, shapes: Shapes) -> int:
    return sum(products_in(layer, read, shapes) for read in layer.reads())


def estimated_seconds(layers: Collection[Layer], shapes: Shapes) -> float:
    return sum(work_of(layer, shapes) for layer in layers) / _PRODUCTS_PER_SECOND


def estimate(shapes: Shapes, layer: Layer, forms: Sequence[str]) -> dict[str, float]:
    """Stand in for timing. Static ranges suit images, and rows suit the rest."""
    is_image = sum(size > 1 for size in layer.tensor.shape[2:]) > 1 or layer.tensor.shape[2:] == (1, 1)
    best = StaticInt8.name if is_image else Int8Product.name
    return {form: estimated_seconds([layer], shapes) / (2 if form == best else 4) for form in forms}


def make_offers(
    layers: Mapping[str, Layer],
    forms: Sequence[str],
    build: Builder,
    recipe: Recipe,
    shapes: Shapes,
    timer: Timer,
) -> Offers:
    """Int8 arithmetic is on offer only where it saves time, since storage alone saves as many bytes."""
    work = sum(work_of(layer, shapes) for layer in layers.values())
    least = _LEAST_BYTES * sum(layer.tensor.nbytes for layer in layers.values())
    offers: Offers = {}
    for name, layer in layers.items():
        fitting = [form for form in forms if FORMS[form](layer, recipe, build).fits()]
        is_heavy = work_of(layer, shapes) > _LEAST_WORK * work and not _is_grouped(layer)
        saved = timer(layer, [form for form in fitting if FORMS[form].computes and is_heavy])
        found = {}
        for form in fitting:
            if form in saved or not FORMS[form].computes:
                nbytes = bytes_in_form(FORMS[form](layer, recipe, build))
                gain = -math.inf if nbytes is None else layer.tensor.nbytes - nbytes
                if gain > least or (form in saved and nbytes is not None):
                    found[form] = Offer(int(gain), saved.get(form, 0.0))
        if found:
            offers[name] = found
    return offers


def _is_grouped(layer: Layer) -> bool:
    """Alone between float layers, a depthwise Conv never earns back its Q/DQ pairs."""
    return any(read.node.op == "Conv" and read.node.attr("group") > 1 for read in layer.reads())
