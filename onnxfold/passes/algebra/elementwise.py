"""Apply an elementwise node to constants ahead of time."""

from __future__ import annotations

from collections.abc import Mapping

from onnxfold.evaluate import NodeEvaluator, numpy_kernel
from onnxfold.ir import Node, Value
from onnxfold.rewrite import Builder


def precomputed(node: Node, stand_ins: Mapping[Value, Value], build: Builder) -> Value | None:
    """Return the constant that the node gives when these constants replace its variable inputs."""
    result = build.like(node, *[stand_ins.get(value, value) for value in node.inputs])
    copy = result.producer
    assert copy is not None
    if result.dtype and (kernel := numpy_kernel(copy)) is not None:
        sources = [value for value in copy.inputs if value.const is not None]
        return build.derive(kernel, *sources, shape=result.static_shape, dtype=result.dtype)
    arrays = build.context.state(NodeEvaluator).run(copy, build.model)
    return None if arrays is None else build.const(arrays[0])
