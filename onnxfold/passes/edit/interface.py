"""The pass that changes a model's inputs and outputs, before any other runs."""

from __future__ import annotations

from dataclasses import replace

from onnxfold.ir import ArrayTensor, Model, Tensor
from onnxfold.passes.edit.change_shapes import (
    ShapeChange,
    fix_dynamic_dims,
    fix_new_dims,
    named_shapes,
    open_fixed_dims,
)
from onnxfold.passes.edit.contradictions import refuse_contradictions
from onnxfold.passes.edit.convert_ports import convert_ports
from onnxfold.passes.edit.cut import cut_at_names
from onnxfold.passes.edit.find_ports import find_ports
from onnxfold.passes.edit.fix_shapes import declare_known_output_dims, forget_wrong_body_shapes
from onnxfold.passes.edit.pin import make_constant, pinned_arrays
from onnxfold.rewrite import Context, Phase, Plan, Selected, define_pass, rewrite
from onnxfold.settings.options import Edits
from onnxfold.settings.ports import Ports

PASS = define_pass(
    "edit-interface",
    Phase.EDIT,
    "Change shapes, pin inputs, cut the graph, or convert and rename inputs and outputs, as the flags ask.",
    default=False,
    options=Edits,
)


@PASS.step
def fix_shapes(context: Context) -> bool:
    """`--input-shape` and `--dim`: dynamic dims get sizes, unless the graph cannot take them."""
    edits = context.options(Edits)
    if not (edits.input_shape or edits.dim):
        return False
    made_by_cut = set(edits.inputs).difference(value.name for value in context.model.graph.inputs)
    shapes = named_shapes(context.model, edits)
    fix_dynamic_dims(context, {n: dims for n, dims in shapes.items() if n not in made_by_cut}, edits.dim)
    context.reset_facts()
    return True


@PASS.step
def pin_inputs(context: Context) -> bool:
    """`--pin` and `--freeze-initializers`: inputs become constants."""
    edits, graph = context.options(Edits), context.model.graph
    arrays = pinned_arrays(context.model, edits.pin)
    tensors = {value: ArrayTensor(arrays[value.name]) for value in graph.inputs if value.name in arrays}
    defaults = {value: value.stored for value in graph.inputs if isinstance(value.stored, Tensor)}
    constants = {**defaults, **tensors} if edits.freeze_initializers else tensors
    make_constant(graph, constants)
    if constants:
        context.reset_facts()
    return bool(constants)


@PASS.step
def cut_graph(context: Context) -> bool:
    """`--inputs` and `--outputs`: only what lies between them stays."""
    edits = context.options(Edits)
    if not (edits.inputs or edits.outputs):
        return False
    context.reset_facts()
    shapes, done = named_shapes(context.model, edits), context.state(ShapeChange).wishes
    cut_at_names(context.model, edits.inputs, edits.outputs)
    fix_dynamic_dims(
        context, {n: dims for n, dims in shapes.items() if n in edits.inputs and n not in done}, {}
    )
    context.reset_facts()
    return True


@PASS.step
def open_dims(context: Context) -> bool:
    """`--input-shape`: a fixed dim that changes becomes dynamic, with every size that was baked from it."""
    if not open_fixed_dims(context):
        return False
    context.reset_facts()
    return True


def open_only(model: Model, plan: Plan, edits: Edits) -> ShapeChange:
    """Make the edits up to `open_dims`, and no other change. The check needs this model between the two."""
    states: list[ShapeChange] = []
    first = replace(
        PASS,
        steps=PASS.steps[: PASS.steps.index(open_dims) + 1],
        finishers=[lambda context: states.append(context.state(ShapeChange))],
    )
    rewrite(model, Plan([Selected(first, edits)], plan.target))
    return states[0]


@PASS.step
def fix_opened_dims(context: Context) -> bool:
    """`--input-shape` and `--dim`: such a dim then gets its new size, if one is given."""
    if not fix_new_dims(context):
        return False
    context.reset_facts()
    return True


@PASS.step
def check_shapes(context: Context) -> bool:
    """Sizes and pins on which a node must fail are refused, before a rule can remove that node."""
    if context.options(Edits).changes_shapes:
        refuse_contradictions(context.model)
    return False


class _Converted:
    outlives_facts = True

    def __init__(self) -> None:
        self.ports = Ports({}, {})


@PASS.step
def convert_interface(context: Context) -> bool:
    """`--rename` and the flags for types, layouts, channels and the last token: the caller's side changes."""
    edits = context.options(Edits)
    if not edits.converts:
        return False
    context.reset_facts()
    ports = context.state(_Converted).ports = find_ports(context.model.graph, edits)
    convert_ports(context, ports)
    context.reset_facts()
    return any(ports)


def edit_only(model: Model, plan: Plan, edits: Edits) -> Ports:
    """Make the edits and no other change. Return the inputs and outputs that were converted or renamed."""
    found: list[Ports] = []
    alone = replace(PASS, finishers=[*PASS.finishers, lambda c: found.append(c.state(_Converted).ports)])
    rewrite(model, Plan([Selected(alone, edits)], plan.target, plan.trust_dim_names))
    return found[0]


@PASS.finish
def settle_shapes(context: Context) -> None:
    # Again, now that folding has revealed the most shapes and branches not taken are gone.
    edits, graph = context.options(Edits), context.model.graph
    if edits.changes_shapes:
        refuse_contradictions(context.model)
        forget_wrong_body_shapes(context.model)
    if edits.changes_shapes or edits.outputs:
        declare_known_output_dims(context.model)
    cuts = {edits.rename.get(name, name) for name in (*edits.inputs, *edits.outputs)}
    for info in [*[value.declared for value in graph.inputs], *graph.output_infos]:
        is_new = info is not None and info.name in cuts
        if (
            info
            and is_new
            and info.type.HasField("tensor_type")
            and not info.type.tensor_type.HasField("shape")
        ):
            context.warn(
                f"The rank of {info.name!r} is not known, which onnx.checker does not accept at a model's "
                "interface. --input-shape may settle it."
            )
