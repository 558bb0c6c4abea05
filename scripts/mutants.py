"""Damage a model in one place. Each mutation changes a proto and returns words for what it did."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from onnxfold.ir import Array
from onnxfold.verification.probes.protos import all_graphs, all_nodes, bodies

Item = TypeVar("Item")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_WEIGHT_TYPES = (*_FLOATS, TensorProto.INT8, TensorProto.UINT8)
_BIAS_POSITIONS = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "LayerNormalization": 2, "GRU": 3, "LSTM": 3}
_ORDERED_OPS = ("Sub", "Div", "Pow", "MatMul", "Concat", "Where", "Greater", "Less")
_OTHER_WORDS = {b"nearest": b"linear", b"linear": b"nearest", b"reflect": b"constant", b"forward": b"reverse"}


class NoSiteError(Exception):
    """The model has no place for this kind of damage."""


@dataclass
class Mutator:
    """`folder` holds the model's external weights, and `shapes` those of inputs on which it runs."""

    model: ModelProto
    folder: Path
    shapes: dict[str, tuple[int, ...]]
    random: np.random.Generator

    def scale_weight(self, graph: GraphProto | None = None) -> str:
        """Scale a run of rows: a half, an eighth or a sixty-fourth of them."""
        weights = [item for item in self._constants(graph).items() if _is_weight(item[1])]
        lists = [(n, a) for n in self._nodes(graph) for a in n.attribute if len(a.floats) > 1]
        chosen = self._pick(range(len(weights) + len(lists)))
        factor = self._pick((0.0, 0.5, 0.9, 1.5, -1.0))
        if chosen >= len(weights):
            node, attribute = lists[chosen - len(weights)]
            attribute.floats[:] = self._scaled(np.array(attribute.floats), factor).tolist()
            return f"part of {attribute.name} in {node.output[0]} times {factor}"
        name, tensor = weights[chosen]
        array = self._scaled(self._read(tensor), factor)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        return f"part of {name} times {factor}"

    def drop_bias(self, graph: GraphProto | None = None) -> str:
        constants = self._constants()
        biases = {
            n
            for n, t in constants.items()
            if t.data_type in _FLOATS and math.prod(t.dims) == max([1, *t.dims])
        }
        node = self._pick(
            [
                node
                for node in self._nodes(graph)
                if any(node.input[_BIAS_POSITIONS.get(node.op_type, 99) :][:1])
                or (node.op_type == "Add" and len(biases.intersection(node.input)) == 1)
            ]
        )
        if node.op_type == "Add":
            node.op_type = "Identity"
            node.input[:] = [name for name in node.input if name not in biases]
        else:
            node.input[_BIAS_POSITIONS[node.op_type]] = ""
        return f"the bias of {node.output[0]}"

    def change_attribute(self, graph: GraphProto | None = None) -> str:
        sites = [
            (n, a)
            for n in self._nodes(graph)
            if n.op_type != "Constant"
            for a in n.attribute
            if _can_change(a)
        ]
        # By kind first, or the many axes of shape arithmetic would crowd out the rest.
        kind = self._pick(sorted({(node.op_type, attribute.name) for node, attribute in sites}))
        node, attribute = self._pick([(n, a) for n, a in sites if (n.op_type, a.name) == kind])
        if attribute.type == AttributeProto.FLOAT:
            attribute.f = attribute.f * (1000 if 0 < attribute.f < 1e-3 else 1.5) or 0.5
        elif attribute.type == AttributeProto.INT:
            attribute.i = 1 - attribute.i if attribute.i in (0, 1) else attribute.i - 1
        elif attribute.type == AttributeProto.STRING:
            attribute.s = _OTHER_WORDS[attribute.s]
        elif attribute.type == AttributeProto.STRINGS:
            attribute.strings[:] = [*attribute.strings[1:], attribute.strings[0]]
        elif attribute.name == "pads":  # Move the padding to one side, which keeps the shape.
            half = len(attribute.ints) // 2
            attribute.ints[0], attribute.ints[half] = attribute.ints[0] + attribute.ints[half], 0
        else:
            attribute.ints[-2], attribute.ints[-1] = attribute.ints[-1], attribute.ints[-2]
        return f"{attribute.name} of {node.op_type} {node.output[0]}"

    def swap_operands(self, graph: GraphProto | None = None) -> str:
        nodes = [n for n in self._nodes(graph) if n.op_type in _ORDERED_OPS and len(set(n.input[-2:])) == 2]
        kind = self._pick(sorted({node.op_type for node in nodes}))
        node = self._pick([node for node in nodes if node.op_type == kind])
        node.input[-2], node.input[-1] = node.input[-1], node.input[-2]
        return f"the operands of {node.op_type} {node.output[0]}"

    def freeze_dim(self) -> str:
        """Fix a dim of an input, or have one Shape node go on giving what it gave on the first feed."""
        if self.random.random() < 0.25 or not (
            nodes := [n for n in self.model.graph.node if n.op_type == "Shape"]
        ):
            inputs = [info for info in self.model.graph.input if info.name in self.shapes]
            dims = [(i.name, axis, d) for i in inputs for axis, d in enumerate(i.type.tensor_type.shape.dim)]
            name, axis, dim = self._pick([entry for entry in dims if entry[2].dim_value <= 0])
            dim.dim_value = self.shapes[name][axis]
            return f"axis {axis} of {name}"
        node = self._pick(nodes)
        shape = numpy_helper.from_array(np.array(self.shapes[node.output[0]], np.int64))
        node.op_type = "Constant"
        del node.input[:], node.attribute[:]
        node.attribute.add(name="value", type=AttributeProto.TENSOR, t=shape)
        return f"the shape in {node.output[0]}"

    def break_branch(self) -> str:
        node = self._pick([node for node in self._nodes(None) if node.op_type == "If"])
        side = self._pick((0, 1))
        damage = self._pick((self.scale_weight, self.drop_bias, self.change_attribute, self.swap_operands))
        return f"{node.attribute[side].name} of {node.output[0]}: {damage(bodies(node)[side])}"

    def _pick(self, items: Sequence[Item]) -> Item:
        if not items:
            raise NoSiteError
        return items[int(self.random.integers(len(items)))]

    def _nodes(self, graph: GraphProto | None) -> list[NodeProto]:
        return all_nodes(graph or self.model.graph)

    def _constants(self, graph: GraphProto | None = None) -> dict[str, TensorProto]:
        stored = {t.name: t for inner in all_graphs(graph or self.model.graph) for t in inner.initializer}
        made = [node for node in self._nodes(graph) if node.op_type == "Constant"]
        return stored | {node.output[0]: node.attribute[0].t for node in made}

    def _read(self, tensor: TensorProto) -> Array:
        return numpy_helper.to_array(tensor, str(self.folder))

    def _scaled(self, array: Array, factor: float) -> Array:
        rows = array.copy().reshape(array.shape[0] if array.shape[0] > 1 else array.size, -1)
        count = max(1, len(rows) // self._pick((2, 8, 64)))
        start = int(self.random.integers(len(rows) - count + 1))
        part = rows[start : start + count] * np.float64(factor)
        if array.dtype.kind in "iu":
            part = part.clip(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
        rows[start : start + count] = part
        return rows.reshape(array.shape)


def _is_weight(tensor: TensorProto) -> bool:
    return tensor.data_type in _WEIGHT_TYPES and math.prod(tensor.dims) >= 8


def _can_change(attribute: AttributeProto) -> bool:
    if attribute.name == "pads":
        return bool(attribute.ints[len(attribute.ints) // 2])
    is_number = attribute.type in (AttributeProto.FLOAT, AttributeProto.INT) and attribute.name != "to"
    is_list = len(set(attribute.ints[-2:])) == 2 or len(set(attribute.strings)) > 1
    return is_number or is_list or attribute.s in _OTHER_WORDS


MUTATIONS: dict[str, Callable[[Mutator], str]] = {
    "weight scaled": Mutator.scale_weight,
    "bias dropped": Mutator.drop_bias,
    "attribute changed": Mutator.change_attribute,
    "operands swapped": Mutator.swap_operands,
    "dim frozen": Mutator.freeze_dim,
    "branch broken": Mutator.break_branch,
}
