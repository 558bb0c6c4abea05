"""Make models of a probe's case, with the results that onnxruntime gives."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, ValueInfoProto, defs, helper, numpy_helper

from onnxfold.ir import Array, dtypes
from onnxfold.ir.operators import NEWEST_OPSET
from onnxfold.probing.cases import Case, Fed, weights
from onnxfold.runtimes import LoadOptions, RunError, Runtime, Values
from onnxfold.tuples import NamedTuple


class Sample(NamedTuple):
    model: ModelProto
    feed: Values
    outputs: Values


def plain_sample(case: Case, reference: Runtime) -> Sample | None:
    """Return the node alone. None if the installed onnx or onnxruntime lacks it."""
    opset = next((v for v in range(case.opset, NEWEST_OPSET + 1) if _exists(case.op, v)), None)
    if opset is None:
        return None
    names = ["" if operand is None else f"in{index}" for index, operand in enumerate(case.operands)]
    operands = {name: operand for name, operand in zip(names, case.operands, strict=True) if name}
    feed = {name: operand.array for name, operand in operands.items() if isinstance(operand, Fed)}
    stored = [
        numpy_helper.from_array(np.asarray(x), name) for name, x in operands.items() if name not in feed
    ]
    results = [f"out{index}" for index in range(case.outputs)]
    read = names[1:] if case.op == "If" else names  # Its branches read the first.
    while not read[-1]:
        read.pop()
    written = [*results, *(f"unread{index}" for index in range(case.unread))]
    node = helper.make_node(case.op, read, written, "node", **case.attributes)
    inputs = [_declared(*item) for item in feed.items()]
    graph = helper.make_graph([node], "case", inputs, [ValueInfoProto(name=name) for name in results], stored)
    imports = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        graph, opset_imports=imports, ir_version=helper.find_min_ir_version_for(imports)
    )
    try:
        outputs = reference.load(model, LoadOptions("none", threads=1, any_opset=True)).run(feed, None)
    except RunError:
        return None
    for info in model.graph.output:
        info.CopyFrom(_declared(info.name, outputs[info.name]))
    return Sample(model, feed, outputs)


def among_floats(sample: Sample) -> Sample | None:
    """Put the node inside a model that takes and gives float32, as some runtimes take nothing else.

    Each result is added to an input, so that none is a constant. None if that would change too little.
    """
    is_sized = sample.model.graph.node[0].op_type == "EyeLike" or not sample.feed
    if not is_sized and all(x.dtype == np.float32 for x in (*sample.feed.values(), *sample.outputs.values())):
        return None
    model = ModelProto()
    model.CopyFrom(sample.model)
    graph, feed, outputs = model.graph, {}, {}
    for name, array in sample.feed.items():
        if array.dtype != np.float32:
            graph.node.insert(
                0, helper.make_node("Cast", [f"{name}f"], [name], to=dtypes.from_numpy(array.dtype))
            )
        feed[name if array.dtype == np.float32 else f"{name}f"] = array.astype(np.float32)
    for name, array in sample.outputs.items():
        term = feed[f"{name}t"] = weights(*array.shape or (1,))
        graph.node.append(helper.make_node("Cast", [name], [f"{name}f"], to=dtypes.FLOAT))
        graph.node.append(helper.make_node("Add", [f"{name}t", f"{name}f"], [f"{name}s"]))
        outputs[f"{name}s"] = term + array.astype(np.float32)
    for infos, values in ((graph.input, feed), (graph.output, outputs)):
        del infos[:]
        infos.extend(_declared(*item) for item in values.items())
    return Sample(model, feed, outputs)


def _exists(op: str, opset: int) -> bool:
    try:
        return not defs.get_schema(op, opset).deprecated
    except defs.SchemaError:
        return False


def _declared(name: str, array: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtypes.from_numpy(array.dtype), array.shape)
