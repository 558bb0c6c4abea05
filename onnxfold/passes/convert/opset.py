"""Convert a model to another version of the default operator set."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxfold.errors import GateError
from onnxfold.ir.operators import operator
from onnxfold.rewrite import Context, Phase, define_pass


@dataclass(frozen=True)
class OpsetOptions:
    opset: int = field(default=0, metadata={"help": "The opset to convert to; 0 keeps the model's."})


PASS = define_pass(
    "convert-opset", Phase.OPSET, "Convert to another opset, up or down.", default=False, options=OpsetOptions
)


@PASS.step
def convert_opset(context: Context) -> bool:
    """Every node takes the form that its operator has in the other opset."""
    model, opset = context.model, context.options(OpsetOptions).opset
    if opset in (0, model.opset):
        return False
    nodes = [node for node in model.graph.all_nodes() if "::" not in node.op]
    for node in nodes:
        if operator("", node.op, opset).version != node.version:
            raise GateError(f"Cannot convert {node.op} {node.label!r} to opset {opset}.")
    model.opsets[""] = opset
    for node in nodes:
        node.set_operator(model.operator(node.op))
    return True
