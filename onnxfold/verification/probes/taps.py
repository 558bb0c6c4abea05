"""Read, replace and disturb the tensors of a main graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import GraphProto, ModelProto, TensorProto, TypeProto, helper

from onnxfold.ir import dtypes
from onnxfold.verification.probes.protos import add_node, copy_of, prune, rename_results, set_outputs

# What a node computes, where its readers get something else under the plain name.
OWN = " (own)"
SIZE = " (size)"
STEP = " (step)"
FED = " (fed)"  # An input named `x` plus this suffix is fed with the value of `x`.
_NUMPY_TYPES = (dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL, dtypes.STRING}) - {dtypes.BFLOAT16}


def exposing(proto: ModelProto, names: Iterable[str]) -> ModelProto:
    """Return a copy whose outputs are these tensors."""
    probe = copy_of(proto)
    set_outputs(probe.graph, names)
    return probe


def measuring(proto: ModelProto, names: Iterable[str]) -> ModelProto:
    """Return a copy that gives the element count of each tensor, under its name plus SIZE."""
    probe = copy_of(proto)
    set_outputs(probe.graph, [add_size(probe.graph, name) for name in names])
    return probe


def add_size(graph: GraphProto, name: str) -> str:
    return add_node(graph, "Size", [name], name + SIZE)


def cut_at(proto: ModelProto, types: Mapping[str, int], outputs: Iterable[str]) -> ModelProto:
    """Return a copy in which these tensors are inputs. What their nodes compute gets the suffix OWN."""
    probe = exposing(proto, outputs)
    rename_results(probe.graph, {name: name + OWN for name in types})
    probe.graph.input.extend(helper.make_tensor_value_info(name, kind, None) for name, kind in types.items())
    prune(probe.graph)
    return probe


def perturbed_at(proto: ModelProto, types: Mapping[str, int], outputs: Iterable[str]) -> ModelProto:
    """Return a copy that adds a new input, with the suffix STEP, to each of these tensors."""
    probe = exposing(proto, outputs)
    rename_results(probe.graph, {name: name + OWN for name in types})
    for name, kind in types.items():
        probe.graph.input.append(helper.make_tensor_value_info(name + STEP, kind, None))
        add_node(probe.graph, "Add", [name + OWN, name + STEP], name)
    prune(probe.graph)
    return probe


def in_double(proto: ModelProto) -> ModelProto:
    """Return a copy whose main graph computes in float64 what it did in float32. It takes the same feeds."""
    probe = copy_of(proto)
    graph = probe.graph
    del graph.value_info[:]
    singles = [info.name for info in graph.input if info.type.tensor_type.elem_type == dtypes.FLOAT]
    singles += [tensor.name for tensor in graph.initializer if tensor.data_type == dtypes.FLOAT]
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", dtypes.FLOAT):
                attribute.i = dtypes.DOUBLE
            is_single = attribute.t.data_type == dtypes.FLOAT or attribute.name.startswith("value_float")
            singles += node.output if is_single and node.op_type.startswith("Constant") else ()
    doubles = {name: f"{name} (double)" for name in singles}
    for node in graph.node:
        node.input[:] = [doubles.get(name, name) for name in node.input]
    for name, double in doubles.items():
        add_node(graph, "Cast", [name], double, to=dtypes.DOUBLE)
    return probe


def lacks_numpy_type(declared: TypeProto) -> bool:
    kind = declared.tensor_type.elem_type
    return kind != TensorProto.UNDEFINED and kind not in _NUMPY_TYPES


def pass_rare_types_as_floats(graph: GraphProto) -> None:
    """Feed and fetch bfloat16, float8 and the like as float32, which onnxruntime can hand to numpy."""
    stored = {tensor.name for tensor in graph.initializer}
    for info in graph.input:
        if lacks_numpy_type(info.type) and info.name not in stored:
            add_node(graph, "Cast", [info.name + FED], info.name, to=info.type.tensor_type.elem_type)
            info.name += FED
            info.type.tensor_type.elem_type = dtypes.FLOAT
    for info in graph.output:
        if lacks_numpy_type(info.type):
            info.name = add_node(graph, "Cast", [info.name], as_float(info.name), to=dtypes.FLOAT)
            info.type.tensor_type.elem_type = dtypes.FLOAT


def as_float(name: str) -> str:
    return f"{name} (as float)"
