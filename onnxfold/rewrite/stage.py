"""Staging: new nodes and constants that touch nothing until the driver commits them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from onnxfold.ir import Array, ArrayTensor, Graph, Node, Shape, Tensor, Value, derive, dtypes
from onnxfold.ir.attributes import normalize_attribute
from onnxfold.ir.operators import Operator
from onnxfold.rewrite.context import Context

# A list of integers becomes an int64 constant; None skips an optional input.
Operand: TypeAlias = Value | Tensor | Array | Sequence[int] | None


class Stage:
    """Collects the nodes of one rewrite. Each is inferred as it is made, so its shape can be read."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.model = context.model
        self.target = context.target
        self.root = context.model.graph.sink
        self.graph = context.model.graph  # Where new nodes go.
        self.staged: list[Node] = []  # Those for graphs that exist; a new body holds its own.
        self.templates: list[Node] = []
        self.freezing = False
        self.is_exact = False
        self.is_touched = False  # Whether there is anything for `start` to drop.

    def start(self, root: Node) -> None:
        """Begin a rewrite of this node, dropping whatever was staged before."""
        self.root, self.graph, self.freezing = root, root.graph, root.frozen
        if self.is_touched:
            self.staged, self.templates, self.is_exact, self.is_touched = [], [], False, False

    @property
    def opset(self) -> int:
        return self.model.opset

    def has(self, op: str, dtype: int | None = None) -> bool:
        """Tell whether the model's opset has an operator, for this type of first input if given."""
        found = self.model.operator(op)
        return found.key == op and (dtype is None or found.accepts(dtype))

    def can_use(self, op: str, dtype: int | None = None) -> bool:
        """Like `has`, for the target too. The patch checks this anyway: ask to choose another spelling."""
        has_kernel = self.target.has_kernel(op, dtype or dtypes.FLOAT, self.opset)
        return has_kernel and self.has(op, dtype) and self.target.has(op)

    def const(self, contents: Any, dtype: int | None = None, stem: str = "const") -> Value:
        """Return a constant. Python numbers and lists without a `dtype` become int64."""
        if not isinstance(contents, Tensor):
            if dtype is None and not isinstance(contents, np.ndarray | np.generic):
                dtype = dtypes.INT64
            with np.errstate(over="ignore"):
                array = np.asarray(contents)
                contents = ArrayTensor(array if dtype is None else array.astype(dtypes.to_numpy(dtype)))
        return self.context.constants.get(contents, stem)

    def derive(
        self,
        compute: Callable[..., Any],
        *sources: Value,
        shape: Sequence[int] | None = None,
        dtype: int | None = None,
    ) -> Value:
        """Return the constant `compute(*arrays)`, typed and shaped like the first source by default.

        A large one is computed while exporting, so `compute` must depend on nothing that changes.
        """
        tensors = [source.const for source in sources if source.const is not None]
        if len(tensors) != len(sources):
            raise ValueError("derive takes constants only")
        first = tensors[0]
        result = derive(dtype or first.dtype, first.shape if shape is None else shape, compute, *tensors)
        return self.const(result, stem=sources[0].name)

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> Value:
        """Stage a standard operator and return its output. Attributes that are None are left out."""
        return self.ops(op, *inputs, outputs=1, **attributes)[0]

    def ops(self, op: str, *inputs: Operand, outputs: int, **attributes: Any) -> list[Value]:
        """Stage a standard operator that has several outputs."""
        name = self.context.source_names.get(self.root.origin)
        node = self._node(self.model.operator(op), inputs, f"{name}/{op}" if name else "", None, attributes)
        return self._finish(node, [True] * outputs)

    def vendor_ops(
        self, op: Operator, *inputs: Operand, named: Sequence[bool], **attributes: Any
    ) -> list[Value]:
        """Stage an operator of another domain, which the pass must import. No schema checks it."""
        node = self._node(op, inputs, self.root.name, None, attributes)
        return self._finish(node, named)

    def like(self, node: Node, *inputs: Operand, **attributes: Any) -> Value:
        """Stage a copy of a node with other inputs and changed attributes; None removes one."""
        return self.like_all(node, *inputs, **attributes)[0]

    def like_all(
        self, node: Node, *inputs: Operand, outputs: int | None = None, **attributes: Any
    ) -> list[Value]:
        """Like `like`, returning every output. Bodies are not copied: pass each as an attribute."""
        copy = self._node(node.operator, inputs, node.name, node, attributes)
        return self._finish(
            copy, [bool(v.name) for v in node.outputs] if outputs is None else [True] * outputs
        )

    def freeze(self, exact: bool = True) -> None:
        """Mark what this rewrite stages from now on as exact: no later rule reorders or absorbs it."""
        self.freezing, self.is_touched = exact, True

    def declare_exact(self) -> None:
        """Say that this one rewrite rounds nothing differently, though others of its rule may."""
        self.is_exact = self.is_touched = True

    @contextmanager
    def inside(self, graph: Graph) -> Iterator[Graph]:
        """Stage nodes in an enclosing graph, a body of the node, or a new body."""
        outer, self.graph = self.graph, graph
        try:
            yield graph
        finally:
            self.graph = outer

    @contextmanager
    def body(self, like: Graph | None = None) -> Iterator[Graph]:
        """Build a new body: add inputs with `body_input`, end with `set_outputs`, pass it as an attribute."""
        with self.inside(Graph(like.proto if like else None)) as graph:
            yield graph

    def body_input(self, dtype: int, shape: Shape | None) -> Value:
        value = self.graph.add_input(self.context.names.fresh("body_input"))
        value.dtype, value.shape = dtype, shape
        return value

    def copy_input(self, source: Value, keep_name: bool = True) -> Value:
        """Give the new body an input that is declared like one of another body."""
        value = self.graph.add_input(source.name if keep_name else self.context.names.fresh(source.name))
        value.dtype, value.container, value.declared = source.dtype, source.container, source.declared
        return value

    def inline(self, graph: Graph, bindings: Mapping[Value, Value], keep_names: bool = False) -> list[Value]:
        """Stage a copy of a graph's nodes, reading `bindings[v]` for `v`, and return its outputs.

        Keep the names only where the copy replaces the original and computes the same contents.
        """
        values = dict(bindings)
        for source in graph.initializers:
            if source.const is None and source not in values:
                if self.graph.sink.attached:
                    raise ValueError("a body with a sparse initializer cannot be inlined")
                name = source.name if keep_names else self.context.names.fresh(source.name)
                values[source] = Value(name, self.graph)
            if source.const is None and (copy := values[source]).graph is self.graph:
                copy.stored, self.graph.initializers[copy] = source.stored, None

        def read(value: Value) -> Value:
            if value.const is not None and value.graph is not self.model.graph and value not in values:
                values[value] = self.const(value.const)
            return values.get(value, value)

        for node in graph:
            if node.op == "Constant" and node.output.const is not None:
                continue
            bodies = {
                name: self._copy_body(held, values, keep_names)
                if isinstance(held, Graph)
                else tuple(self._copy_body(body, values, keep_names) for body in held)
                for name, held in (node.overrides or {}).items()
                if _bodies_in(held)
            }
            clone = self._node(node.operator, [read(v) for v in node.inputs], node.name, node, bodies)
            clone.frozen |= node.frozen
            if node in self.context.kept:
                self.context.kept.add(clone)
            if keep_names:
                clone.origin = node.origin
            outputs = self._finish(clone, [bool(value.name) for value in node.outputs])
            for old, new in zip(node.outputs, outputs, strict=True):
                values[old] = new
                new.declared = old.declared if new.const is None else None
                if keep_names:
                    new.name = old.name
        return [read(value) for value in graph.outputs]

    def _copy_body(self, graph: Graph, outer: Mapping[Value, Value], keep_names: bool) -> Graph:
        with self.body(like=graph) as copy:
            inputs = {value: self.copy_input(value, keep_names) for value in graph.inputs}
            copy.set_outputs(self.inline(graph, {**outer, **inputs}, keep_names), graph.output_infos)
        return copy

    def _node(
        self,
        op: Operator,
        operands: Sequence[Operand],
        name: str,
        template: Node | None,
        attributes: Mapping[str, Any],
    ) -> Node:
        self.is_touched = True
        if template is not None:
            self.templates.append(template)
        inputs = [
            item if isinstance(item, Value) else Value("", self.graph) if item is None else self.const(item)
            for item in operands
        ]
        while inputs and not inputs[-1].name:
            inputs.pop()
        overrides = dict(template.overrides or {}) if template else {}
        overrides.update((key, normalize_attribute(value)) for key, value in attributes.items())
        node = Node(op, self.graph, inputs, name, template.proto if template else None, overrides or None)
        if bodies := [body for value in overrides.values() for body in _bodies_in(value)]:
            if any(body.owner is not None for body in bodies):
                raise ValueError("a body belongs to one node: copy it with `body` and `inline`")
            node.adopt(bodies)
        node.origin = self.root.origin
        node.frozen = self.freezing
        return node

    def _finish(self, node: Node, named: Sequence[bool]) -> list[Value]:
        for is_named in named:
            node.add_output(self.context.names.fresh(node.operator.name) if is_named else "")
        if self.graph.sink.attached:
            self.staged.append(node)
        else:
            self.graph.append(node)
        self.context.inference.infer(node)
        return node.outputs


def _bodies_in(attribute: Any) -> Sequence[Graph]:
    if isinstance(attribute, tuple) and attribute and isinstance(attribute[0], Graph):
        return attribute
    return (attribute,) if isinstance(attribute, Graph) else ()
