"""Race an exact form of some Convs, which `--quantize` could not speed up, against their int8 form."""

from __future__ import annotations

from pathlib import Path

from onnxfold.io import load_model
from onnxfold.passes.precision.quantize.form import Recipe
from onnxfold.passes.precision.quantize.layers import find_layers
from onnxfold.passes.precision.quantize.product import Int8Product
from onnxfold.passes.precision.quantize.writing import bytes_in_form, quantized
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.quantization.messages import DEFAULT_BUDGET
from onnxfold.pipeline.quantization.survey import context_for
from onnxfold.pipeline.selection import lossy_step
from onnxfold.rewrite import Builder, Plan
from onnxfold.settings.options import Options
from onnxfold.verification.speed import Speedometer, UntimedError

_SAFE_SHARE = 0.5  # Of the budget. The search leaves a margin for worse samples than these few.


def is_beaten_by_int8(respelt: Path, plain: Path, plan: Plan, options: Options, meter: Speedometer) -> bool:
    """Tell whether `plain` with int8 Convs is the faster model, and looks as if it fits the budget."""
    if options.data is None or Int8Product.name not in lossy_step(options).options.forms:
        return False
    if not (recipe := _int8_convs(plain, plan)).forms:
        return False
    with temporary_file(quantized(load_model(plain), plan, recipe)) as rival:
        try:
            speed = meter.compare(respelt, rival, options.check_timeout, lambda so_far: so_far.may_yet_win)
        except UntimedError:
            return False
    budget = min((options.max_error or DEFAULT_BUDGET).values())
    return speed.wins and speed.races[0].drifts[1] < _SAFE_SHARE * budget


def _int8_convs(path: Path, plan: Plan) -> Recipe:
    """Only those over one axis: on images, this form seldom pays."""
    context, unchosen = context_for(path, plan), Recipe()
    forms = {
        name: Int8Product.name
        for name, layer in find_layers(context).items()
        if not layer.kept and all(read.node.op == "Conv" for read in layer.reads())
        if sum(size > 1 for size in layer.tensor.shape[2:]) == 1
        if bytes_in_form(Int8Product(layer, unchosen, Builder(context))) is not None
    }
    return Recipe(forms, scales=unchosen.scales)
