"""Infer the facts of values, one node at a time."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto, TensorProto, TypeProto, checker, helper, shape_inference

from onnxfold.ir import Model, Node, Value
from onnxfold.ir.dim import symbol
from onnxfold.ir.to_proto import GraphWriter, write_inline
from onnxfold.ir.value_types import inferred_type


class Inference:
    """Sets `dtype`, `shape`, `symbolic` and `container` on values. Making one types the main inputs."""

    def __init__(self, model: Model, trust_dim_names: bool = False) -> None:
        self._model = model
        for value in model.graph.inputs:
            if value.const is None and value.declared is not None:
                _refine(value, value.declared.type)

    def infer(self, node: Node) -> bool:
        """Refine the facts of a node's outputs, and of its bodies; tell whether an output's changed.

        The node may be staged (`not node.attached`), and may be inferred many times.
        """
        for body in node.subgraphs:
            for inner in body:
                self.infer(inner)
        schema = node.operator.schema
        given = [value for value in node.inputs if value.name]
        types = {v.name: known for v in given if (known := inferred_type(v)) is not None}
        if schema is None or node.subgraphs or any(v.name not in types for v in given):
            return False
        data = {}
        for value in given:
            if value.const is not None and value.const.size <= 64:
                data[value.name] = TensorProto()
                write_inline(value.const, data[value.name])
        proto = NodeProto()
        GraphWriter().node(node, proto)
        opsets = [helper.make_opsetid(*entry) for entry in self._model.opsets.items()]
        try:
            found = shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
        except (shape_inference.InferenceError, checker.ValidationError):
            return False
        return sum(_refine(v, found[v.name]) for v in node.outputs if v.name in found) > 0

    def inherit(self, new: Value, old: Value) -> bool:
        """Let a replacement keep what was known of the old value; tell whether its readers learn more."""
        if new.const is None and new.container is None:
            new.dtype = new.dtype or old.dtype
            new.shape = old.shape if new.shape is None else new.shape
        return new.shape != old.shape

    def take_revised(self) -> Sequence[Value]:
        """Return, once, the values whose facts changed other than through `infer` on their producer."""
        return ()

    def infer_all(self) -> None:
        for node in self._model.graph:
            self.infer(node)


def _refine(value: Value, proto: TypeProto) -> bool:
    before = (value.dtype, value.shape)
    if not proto.HasField("tensor_type"):
        value.container = proto if proto.WhichOneof("value") else None
        return False
    tensor = proto.tensor_type
    value.dtype = tensor.elem_type or value.dtype
    if tensor.HasField("shape") and value.const is None:
        known = value.shape if value.rank == len(tensor.shape.dim) else None
        value.shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else known[i]
            if known
            else symbol()
            for i, dim in enumerate(tensor.shape.dim)
        )
    return before != (value.dtype, value.shape)
