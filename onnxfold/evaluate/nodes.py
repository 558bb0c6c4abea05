"""Evaluate single nodes in onnxruntime, which is imported only when one needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from onnx import ModelProto, helper

from onnxfold.errors import UnverifiedError
from onnxfold.evaluate.kernels import divides_safely
from onnxfold.ir import Array, Model, Node, dtypes
from onnxfold.ir.to_proto import GraphWriter

if TYPE_CHECKING:
    from onnxfold.runtimes import Session

# What onnxruntime exchanges with numpy.
_EXCHANGED = dtypes.INTEGERS | {dtypes.FLOAT, dtypes.DOUBLE, dtypes.FLOAT16, dtypes.BOOL, dtypes.STRING}
_IR_VERSION = 10
_MAX_SESSIONS = 64


class NodeEvaluator:
    """Keeps a session for each form of node, so that a thousand alike cost one load."""

    def __init__(self) -> None:
        self._sessions: dict[bytes, Session] = {}

    def run(self, node: Node, model: Model) -> list[Array | None] | None:
        """Return the outputs, None for those not named; or None if onnxruntime cannot compute them."""
        given = [value for value in node.inputs if value.name] + node.captures()
        if not all(value.dtype in _EXCHANGED for value in given):
            return None
        if not all(not value.dtype or value.dtype in _EXCHANGED for value in node.outputs):
            return None
        if any(inner.op in ("Div", "Mod") and not _is_defined(inner) for inner in node.walk()):
            return None
        proto, feeds = _single_node_model(node, model)
        from onnxfold.runtimes import RunError

        try:
            results = iter(self._session(proto).run(feeds, None).values())
        except (RunError, UnverifiedError) as error:  # The node stays, to fail when run.
            if isinstance(error.__cause__, MemoryError):
                raise MemoryError from error
            return None
        arrays = [next(results) if value.name else None for value in node.outputs]
        return arrays if all(a is None or isinstance(a, np.ndarray) for a in arrays) else None

    def _session(self, proto: ModelProto) -> Session:
        if (key := proto.SerializeToString()) not in self._sessions:
            from onnxfold.runtimes import LoadOptions
            from onnxfold.runtimes.ort import OnnxRuntime

            if len(self._sessions) >= _MAX_SESSIONS:
                self._sessions.clear()
            # On one thread, sums round alike on every machine.
            self._sessions[key] = OnnxRuntime().load(proto, LoadOptions("none", threads=1))
        return self._sessions[key]


def _is_defined(division: Node) -> bool:
    if division.inputs[1].dtype in dtypes.FLOATS:
        return True
    return all(value.const is not None for value in division.inputs) and divides_safely(division)


def _single_node_model(node: Node, model: Model) -> tuple[ModelProto, dict[str, Array | None]]:
    proto = ModelProto(ir_version=_IR_VERSION)
    graph = proto.graph
    graph.name = "fold"
    call = graph.node.add()
    GraphWriter(rewritten=True).node(node, call)
    call.ClearField("name")
    call.ClearField("doc_string")
    call.ClearField("metadata_props")
    if node.subgraphs:
        opsets = model.opsets
        values = {value.name: value for value in node.inputs + node.captures() if value.name}
    else:
        # The operator's own version loads even where onnxruntime does not know the model's opset.
        opsets = {node.operator.domain: max(node.version, 1 if node.operator.domain else 7)}
        call.input[:] = [f"in{i}" if value.name else "" for i, value in enumerate(node.inputs)]
        call.output[:] = [f"out{i}" if value.name else "" for i, value in enumerate(node.outputs)]
        values = {name: value for name, value in zip(call.input, node.inputs, strict=True) if name}
        opsets.setdefault("", min(model.opset, 21))
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    graph.input.extend(
        helper.make_tensor_value_info(name, v.dtype, v.static_shape) for name, v in values.items()
    )
    graph.output.extend(helper.make_empty_tensor_value_info(name) for name in call.output if name)
    return proto, {name: value.array for name, value in values.items()}
