"""The pass that changes a model's inputs and outputs, before any other runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxfold.ir import ArrayTensor, Tensor
from onnxfold.passes.edit.cut import cut_at_names
from onnxfold.passes.edit.fix_shapes import declare_known_output_dims, fix_input_shapes, refuse_contradictions
from onnxfold.passes.edit.pin import make_constant, pinned_arrays
from onnxfold.rewrite import Context, Phase, define_pass


@dataclass(frozen=True)
class Edits:
    input_shapes: Mapping[str, tuple[int | str | None, ...]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    pins: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    freeze_initializers: bool = False


PASS = define_pass(
    "edit-interface",
    Phase.EDIT,
    "Fix shapes, pin inputs, freeze initializers or cut the graph, as the flags ask.",
    default=False,
    options=Edits,
)


@PASS.step
def pin_inputs(context: Context) -> bool:
    """`--pin` and `--freeze-initializers`: inputs become constants."""
    edits, graph = context.options(Edits), context.model.graph
    arrays = pinned_arrays(context.model, edits.pins)
    tensors = {value: ArrayTensor(arrays[value.name]) for value in graph.inputs if value.name in arrays}
    defaults = {value: value.stored for value in graph.inputs if isinstance(value.stored, Tensor)}
    constants = {**defaults, **tensors} if edits.freeze_initializers else tensors
    make_constant(graph, constants)
    if constants:
        context.reset_facts()
    return bool(constants)


@PASS.step
def fix_shapes(context: Context) -> bool:
    """`--input-shape` and `--dim`: dynamic dims get sizes, unless the graph cannot take them."""
    edits = context.options(Edits)
    if not (edits.input_shapes or edits.dims):
        return False
    fix_input_shapes(context.model, edits.input_shapes, edits.dims)
    context.reset_facts()
    return True


@PASS.step
def cut_graph(context: Context) -> bool:
    """`--inputs` and `--outputs`: only what lies between them stays."""
    edits = context.options(Edits)
    if not (edits.inputs or edits.outputs):
        return False
    context.reset_facts()
    cut_at_names(context.model, edits.inputs, edits.outputs)
    context.reset_facts()
    return True


@PASS.finish
def settle_shapes(context: Context) -> None:
    # Last, when folding has revealed the most shapes and branches not taken are gone.
    edits = context.options(Edits)
    if edits.input_shapes or edits.dims:
        refuse_contradictions(context.model)
        declare_known_output_dims(context.model)
