"""What int8 arithmetic saves in one layer, timed in a model of that layer alone."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
from onnx import NodeProto, helper

from onnxfold.io import load_model
from onnxfold.ir import Model, Node, derive, dtypes
from onnxfold.ir.to_proto import GraphWriter
from onnxfold.passes.precision.quantize.form import Recipe
from onnxfold.passes.precision.quantize.layers import Layer, Read, is_of_constants
from onnxfold.passes.precision.quantize.writing import quantized
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.quantization.runner import Runner
from onnxfold.rewrite import Plan
from onnxfold.runtimes import RunError

Shapes = Mapping[str, tuple[int, ...]]
_SECONDS = 0.06  # For one shape of layer.
_FEWEST_ROUNDS = 5
_CLEAR_WIN = 1.08
_WEIGHT = "weight"
_SPAN = (-6.0, 6.0)


def products_in(layer: Layer, read: Read, shapes: Shapes) -> int:
    """Count a reader's multiplications in one run; 0 if it has none, or was not seen."""
    x, shape = read.node.inputs[0], shapes.get(read.node.output.name)
    if shape is None or x.name not in shapes or not read.is_product:
        return 0
    if is_of_constants(x):  # A runtime multiplies two weights as it loads.
        return 0
    size = layer.tensor.shape
    return math.prod(shape) * (math.prod(size[1:]) if read.inner_axis is None else size[read.inner_axis])


class LayerTimer:
    """Layers of one shape are timed once."""

    def __init__(self, runner: Runner, model: Model, plan: Plan, shapes: Shapes) -> None:
        self._runner, self._model, self._plan, self._shapes = runner, model, plan, shapes
        self._known: dict[Hashable, dict[str, float]] = {}

    @property
    def has_timed(self) -> bool:
        return bool(self._known)

    def seconds_saved(self, layer: Layer, forms: Sequence[str]) -> dict[str, float]:
        """Return the forms that are clearly faster in each of the layer's products."""
        saved = dict.fromkeys(forms, 0.0)
        for read in layer.reads():
            if saved and products_in(layer, read, self._shapes):
                node = read.node
                shape = self._shapes[node.inputs[0].name]
                key = (node.op, node.attribute_key(), shape, layer.tensor.shape, read.transposed, *forms)
                if key not in self._known:
                    self._known[key] = self._time(layer, read, forms)
                saved = {form: saved[form] + gain for form, gain in self._known[key].items() if form in saved}
        return {form: gain for form, gain in saved.items() if gain > 0}

    def _time(self, layer: Layer, read: Read, forms: Sequence[str]) -> dict[str, float]:
        shape = self._shapes[read.node.inputs[0].name]
        feed = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        ranges = dict.fromkeys(("x", "y", "before", "after"), _SPAN)
        models = [
            quantized(
                self._alone(layer, read, shape), self._plan, Recipe({_WEIGHT: form} if form else {}, ranges)
            )
            for form in ("", *forms)
        ]
        with ExitStack() as files:
            try:
                sessions = [
                    self._runner.load(files.enter_context(temporary_file(m)), timed=True) for m in models
                ]
                races = self._runner.race(sessions, [feed], _SECONDS, _FEWEST_ROUNDS)
            except RunError:
                return {}
            sessions.clear()
        return {
            f: race.seconds_saved for f, race in zip(forms, races, strict=True) if race.assured > _CLEAR_WIN
        }

    def _alone(self, layer: Layer, read: Read, shape: tuple[int, ...]) -> Model:
        nodes = _with_neighbours(read.node, len(shape))
        x, y = (
            helper.make_tensor_value_info(n, dtypes.FLOAT, dims) for n, dims in (("x", shape), ("y", None))
        )
        graph = helper.make_graph(nodes, "layer", [x, helper.make_empty_tensor_value_info(_WEIGHT)], [y])
        opsets = [helper.make_opsetid("", self._model.opset)]
        model = load_model(
            helper.make_model(graph, opset_imports=opsets, ir_version=max(self._model.ir_version, 4))
        )
        weight, tensor = model.graph.inputs.pop(), layer.tensor
        dims = tensor.shape[::-1] if read.transposed else tensor.shape
        weight.set_const(derive(dtypes.FLOAT, dims, np.transpose if read.transposed else np.asarray, tensor))
        weight.declared = None
        model.graph.add_initializer(weight)
        return model


def _with_neighbours(node: Node, rank: int) -> list[NodeProto]:
    """Images pass from Conv to Conv in a blocked layout. Pools keep it, so that leaving it is paid for."""
    proto = NodeProto()
    GraphWriter().node(node, proto)
    if node.op != "Conv" or rank != 4:
        proto.input[:], proto.output[:] = ["x", _WEIGHT], ["y"]
        if node.op == "Gemm" and node.operator.opset < 11:
            proto.input.append("zero")
            zero = helper.make_tensor("zero", dtypes.FLOAT, [1], [0])
            return [helper.make_node("Constant", [], ["zero"], value=zero), proto]
        return [proto]
    proto.input[:], proto.output[:] = ["before", _WEIGHT], ["after"]
    first, last = (
        helper.make_node("AveragePool", [source], [result], kernel_shape=[1, 1])
        for source, result in (("x", "before"), ("after", "y"))
    )
    return [first, proto, last]
