"""Learn what the source computes at its own sizes, without changing what it would compute at others."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from onnxfold.infer.facts import refine_shape
from onnxfold.infer.types import adopt_type
from onnxfold.ir import ArrayTensor, Graph, Node, Tensor, Value, dtypes
from onnxfold.ops.accessors import is_pure
from onnxfold.ops.traits import SEQUENCE_MOVES
from onnxfold.passes.cleanup.fold_cost import is_quantization
from onnxfold.passes.cleanup.fold_values import Folder
from onnxfold.passes.cleanup.inline import FUNCTIONS, import_function_domains
from onnxfold.passes.control_flow.definitions import SEQUENCES
from onnxfold.rewrite import ANY_OPERATOR, Builder, Context
from onnxfold.rewrite.patch import Patch
from onnxfold.rewrite.registry import Rule, load_deferred

_MOST_ELEMENTS = 1 << 20  # Masks and grids are worked out; layers of weights are not.


def expose_tensors(context: Context) -> None:
    """Inline functions and resolve sequences, in which no dim could be followed."""
    model, build = context.model, Builder(context)
    import_function_domains(context)
    while nodes := [n for n in model.graph.all_nodes() if n.op in SEQUENCE_MOVES or model.function_of(n)]:
        context.reset_facts()
        for op in {node.op for node in nodes}:
            load_deferred(op, model.opset)
        if not sum(
            _apply(rule, node, build) for node in nodes for rule in (*FUNCTIONS.rules, *SEQUENCES.rules)
        ):
            return


def _apply(rule: Rule, node: Node, build: Builder) -> bool:
    if not node.attached or not {node.op, ANY_OPERATOR} & set(rule.operators):
        return False
    build.start(node)
    outcome = rule.function(node, build)
    if outcome is None or isinstance(outcome, str):
        return False
    patch = Patch(build, {node.output: outcome} if isinstance(outcome, Value) else outcome)
    return patch.is_acceptable(lowering=True) and bool(patch.commit())


@contextmanager
def traced(context: Context) -> Iterator[None]:
    """Within the block, each small value that is the same on every run has a `const` beside its producer."""
    context.reset_facts()
    _trace(context.model.graph, context, Folder())
    yield
    for node in context.model.graph.all_nodes():
        for value in node.outputs:
            value.const = None


def _trace(graph: Graph, context: Context, folder: Folder) -> None:
    for node in graph:
        context.inference.infer(node)
        for body in node.subgraphs:
            _trace(body, context, folder)
        if node.subgraphs:
            context.inference.infer(node)
        elif node.operator.schema is None:
            for value in node.outputs:
                _believe_declaration(value)
        else:
            for value, tensor in _contents(node, context, folder).items():
                value.set_const(tensor)


def _believe_declaration(value: Value) -> None:
    """Nothing else tells an unknown operator's shapes, and the check tests what is built on them."""
    if value.shape is None and value.declared is not None:
        refine_shape(value, adopt_type(value, value.declared.type))


def _contents(node: Node, context: Context, folder: Folder) -> dict[Value, Tensor]:
    if len(node.outputs) == 1 and (shape := node.output.static_shape) is not None:
        elements = node.output.symbolic
        if elements is not None and all(isinstance(element, int) for element in elements):
            array = np.array(elements, dtypes.to_numpy(node.output.dtype)).reshape(shape)
            return {node.output: ArrayTensor(array)}
    given = [value for value in node.inputs if value.name]
    if not given or any(value.const is None for value in given) or not is_pure(node) or is_quantization(node):
        return {}
    shapes = [value.static_shape for value in (*given, *node.outputs) if value.name]
    if any(shape is None or math.prod(shape) > _MOST_ELEMENTS for shape in shapes):
        # Only the length of a Range of floats takes its contents to know.
        return (folder.outputs_of(node, context.model) or {}) if _is_short_range(node) else {}
    return folder.outputs_of(node, context.model) or {}


def _is_short_range(node: Node) -> bool:
    if node.op != "Range":
        return False
    start, limit, step = (value.scalar for value in node.inputs)
    return bool(step) and abs((limit - start) / step) <= _MOST_ELEMENTS
