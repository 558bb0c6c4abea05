"""The pass that gives each layer the form that a recipe names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx import helper

from onnxfold.ir import Node, Value, dtypes
from onnxfold.passes.precision.quantize import static
from onnxfold.passes.precision.quantize.discrete import precise_values
from onnxfold.passes.precision.quantize.form import Form, Recipe
from onnxfold.passes.precision.quantize.layers import Layer, Read, find_layers
from onnxfold.passes.precision.quantize.product import Int8Product
from onnxfold.passes.precision.quantize.static import StaticInt8
from onnxfold.passes.precision.quantize.storage import Float16Storage, Int8Storage
from onnxfold.rewrite import Builder, Context, Phase, define_pass
from onnxfold.rewrite.patch import Patch

FORMS: dict[str, type[Form]] = {
    form.name: form for form in (Float16Storage, Int8Storage, Int8Product, StaticInt8)
}
_NODE_BYTES = 120  # About what a node takes, with its names and the type of its result.


@dataclass(frozen=True)
class QuantizeOptions:
    forms: tuple[str, ...] = field(default=tuple(FORMS), metadata={"help": "The forms that a layer may take."})
    timing: bool = field(
        default=True,
        metadata={"help": "Time the forms here. Else take int8 arithmetic to be twice as fast, as with VNNI."},
    )
    search_seconds: float = field(
        default=20.0, metadata={"help": "Processor time for measuring the errors of single layers."}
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


def switch_name(layer: str, form: str) -> str:
    return f"{layer} (as {form})"


def bytes_in_form(form: Form) -> int | None:
    """Return what the layer would take in the file, or None if it or the target lacks the form."""
    if not form.fits():
        return None
    build, nodes = form.build, {}
    for read in form.layer.reads():
        build.start(read.node)
        patch = Patch(build, dict(zip(read.node.outputs, form.write(read), strict=False)))
        if any(build.context.is_unwanted(node) and node.op != read.node.op for node in patch.nodes):
            return None
        nodes |= {node: None for node in patch.nodes if node.op != read.node.op or node.op == "Gather"}
    constants = {v for node in nodes for v in node.inputs if v.const is not None and not v.uses}
    own = [tensor.nbytes for v in constants if (tensor := v.const) and not v.name.startswith("hadamard")]
    return sum(own) + _NODE_BYTES * len(nodes)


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
    for read in layer.reads():
        build.start(read.node)
        used = [value for value in read.node.outputs if value.uses]
        _commit(build, dict(zip(used, _branches(build, read, switches), strict=True)))


def _branches(build: Builder, read: Read, switches: list[tuple[Form, Value]]) -> list[Value]:
    def used(results: list[Value]) -> list[Value]:
        return [new for old, new in zip(read.node.outputs, results, strict=False) if old.uses]

    if not switches:
        return used(build.like_all(read.node, *read.node.inputs))
    (form, switch), *others = switches
    with build.body() as chosen:
        chosen.set_outputs(used(form.write(read)))
    with build.body() as rest:
        rest.set_outputs(_branches(build, read, others))
    return build.ops("If", switch, outputs=len(rest.outputs), then_branch=chosen, else_branch=rest)


def activations(context: Context, held: tuple[str, ...]) -> dict[Value, Value]:
    """Return the values that get a Q/DQ pair in a model quantized throughout, each with its range's source."""
    main = context.model.graph
    precise = precise_values(main, held)
    return {
        value: static.range_source(value)
        for value in main.values()
        if value.dtype == dtypes.FLOAT and value.container is None and value.uses
        if value.const is None and value.stored is None and value not in precise
        if not _is_of_constants(value) and value.producer not in context.kept
        if not (value.producer and static.clamped(value) is not value)
        if not value.made_by("DequantizeLinear") and not value.sole_user("QuantizeLinear")
        if value.producer or not value.is_output
    }


def _is_of_constants(value: Value) -> bool:
    while node := value.made_by("Cast", "Transpose"):
        value = node.inputs[0]
    return value.const is not None


def _quantize_throughout(build: Builder, recipe: Recipe) -> None:
    context, main = build.context, build.model.graph
    layers: list[Layer] = list(find_layers(context, recipe.held, fewest=1).values())
    spans = {value: recipe.ranges.get(source.name) for value, source in activations(context, recipe.held).items()}
    for value, span in spans.items():
        if span is not None:
            build.start(value.producer or main.sink.next)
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
                inputs[at] = constants[value] = constants.get(value) or static.dequantized_constant(build, value)
            _commit(build, dict(zip(node.outputs, build.like_all(node, *inputs), strict=True)))


def _gives_quantized(node: Node) -> bool:
    return any(static.clamped(value).sole_user("QuantizeLinear") for value in node.outputs)
