"""The pass that gives each layer the form that a recipe names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from onnx import helper

from onnxfold.ir import Model, Node, Value, derive, dtypes
from onnxfold.passes.precision.quantize import static
from onnxfold.passes.precision.quantize.form import Form, Recipe
from onnxfold.passes.precision.quantize.layers import Layer, Read, find_layers
from onnxfold.passes.precision.quantize.product import Int8Product
from onnxfold.passes.precision.quantize.static import StaticInt8
from onnxfold.passes.precision.quantize.storage import Float16Storage, Int8Storage
from onnxfold.rewrite import Builder, Context, Phase, Plan, Selected, define_pass, rewrite
from onnxfold.rewrite.patch import Patch

FORMS: dict[str, type[Form]] = {
    form.name: form for form in (Float16Storage, Int8Storage, Int8Product, StaticInt8)
}
_NODE_BYTES = 120  # About what a node takes, with its names and the type of its result.


@dataclass(frozen=True)
class QuantizeOptions:
    forms: tuple[str, ...] = field(
        default=tuple(FORMS), metadata={"help": "The forms that a layer may take."}
    )
    timing: bool = field(
        default=True,
        metadata={
            "help": "Time the forms here. Else take int8 arithmetic to be twice as fast, as with VNNI."
        },
    )
    search_seconds: float = field(
        default=15.0, metadata={"help": "Processor time for measuring the errors of single layers."}
    )
    recipe: Recipe = field(default_factory=Recipe)


PASS = define_pass(
    "quantize",
    Phase.PRECISION,
    "Store and multiply weights in fewer bits, within an error budget.",
    default=False,
    options=QuantizeOptions,
)


@PASS.step
def quantize_layers(context: Context) -> bool:
    """Each layer takes the form that the search chose for it."""
    recipe = context.options(QuantizeOptions).recipe
    context.reset_facts()
    build = Builder(context)
    if recipe.throughout:
        _quantize_throughout(build, recipe)
        return True
    for name, layer in find_layers(context, recipe.held).items():
        if name in recipe.switched:
            _write_switched([FORMS[form](layer, recipe, build) for form in recipe.switched[name]])
        elif name in recipe.forms:
            _write(FORMS[recipe.forms[name]](layer, recipe, build))
    return True


def quantized(model: Model, plan: Plan, recipe: Recipe) -> Model:
    rewrite(model, plan._replace(passes=[Selected(PASS, QuantizeOptions(recipe=recipe))]))
    return model


def switch_name(layer: str, form: str) -> str:
    return f"{layer} (as {form})"


def bytes_in_form(form: Form) -> int | None:
    """Return what the layer would take in the file, or None if it or the target lacks the form."""
    if not form.fits():
        return None
    build, added = form.build, 0
    for read in form.layer.reads():
        build.start(read.node)
        nodes = Patch(build, dict(zip(read.node.outputs, form.write(read), strict=False))).nodes
        if any(map(build.context.is_unwanted, nodes)) or not all(map(partial(_has_kernel, build), nodes)):
            return None
        added += len(nodes) - 1
    return form.nbytes + _NODE_BYTES * added


def _has_kernel(build: Builder, node: Node) -> bool:
    return build.target.has_kernel(node.op, node.output.dtype or dtypes.FLOAT, build.opset)


def _write(form: Form) -> None:
    for read in form.layer.reads() if form.fits() else ():
        form.build.start(read.node)
        _commit(form.build, dict(zip(read.node.outputs, form.write(read), strict=False)))


def _commit(build: Builder, replacements: Mapping[Value, Value]) -> None:
    patch = Patch(build, replacements)
    if patch.is_acceptable(lowering=True):  # The target has had its say on each form, and is a judge too.
        patch.commit()


def _write_switched(forms: list[Form]) -> None:
    """Put each reader in a chain of Ifs: a branch for each form, and the reader itself in the last."""
    build, layer = forms[0].build, forms[0].layer
    switches = []
    for form in forms:
        switch = build.model.graph.add_input(switch_name(layer.value.name, form.name))
        switch.declared = helper.make_tensor_value_info(switch.name, dtypes.BOOL, [])
        switch.dtype, switch.shape = dtypes.BOOL, ()
        switches += [(form, switch)] * form.fits()
    # The probe runs unoptimized, and would widen a 16-bit weight on every run.
    wide = (
        layer.value
        if layer.value.const
        else build.const(derive(dtypes.FLOAT, layer.tensor.shape, np.asarray, layer.tensor))
    )
    for read in layer.reads():
        build.start(read.node)
        used = [value for value in read.node.outputs if value.uses]
        _commit(build, dict(zip(used, _branches(build, read, wide, switches), strict=True)))


def _branches(build: Builder, read: Read, wide: Value, switches: list[tuple[Form, Value]]) -> list[Value]:
    def used(results: list[Value]) -> list[Value]:
        return [new for old, new in zip(read.node.outputs, results, strict=False) if old.uses]

    if not switches:
        inputs = [
            wide if at == read.position and not read.transposed else v
            for at, v in enumerate(read.node.inputs)
        ]
        return used(build.like_all(read.node, *inputs))
    (form, switch), *others = switches
    with build.body() as chosen:
        chosen.set_outputs(used(form.write(read)))
    with build.body() as rest:
        rest.set_outputs(_branches(build, read, wide, others))
    return build.ops("If", switch, outputs=len(rest.outputs), then_branch=chosen, else_branch=rest)


def _quantize_throughout(build: Builder, recipe: Recipe) -> None:
    context, main = build.context, build.model.graph
    layers: list[Layer] = list(find_layers(context, recipe.held, fewest=1).values())
    spans = {
        value: recipe.ranges.get(source.name)
        for value, source in static.activations(context, recipe.held).items()
    }
    for value, span in spans.items():
        if span is not None:
            build.start(value.producer or main.sink.next)
            build.freeze(False)  # Its readers must see the pair, though the user keeps the node before it.
            _commit(build, {value: static.through_pair(build, value, span)})
    for layer in layers:
        if not layer.kept and layer.value.uses:
            _write(StaticInt8(layer, recipe, build))
    constants: dict[Value, Value] = {}
    for node in list(main):
        if _gives_quantized(node) and node not in context.kept and (positions := static.data_constants(node)):
            build.start(node)
            inputs = list(node.inputs)
            for at in positions:
                value = inputs[at]
                inputs[at] = constants[value] = constants.get(value) or static.dequantized_constant(
                    build, value
                )
            _commit(build, dict(zip(node.outputs, build.like_all(node, *inputs), strict=True)))


def _gives_quantized(node: Node) -> bool:
    return any(static.clamped(value).sole_user("QuantizeLinear") for value in node.outputs)
