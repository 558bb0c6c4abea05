"""Infer the facts of values, one node at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxfold.infer import shapes_layout, shapes_nn, shapes_vendor  # noqa: F401  (They register functions.)
from onnxfold.infer.constraints import Solver
from onnxfold.infer.control import infer_control, taken_branch
from onnxfold.infer.elements import RANGES, element_count, fits, known_elements
from onnxfold.infer.facts import copy_type, refine_elements, refine_shape
from onnxfold.infer.registry import (
    ALL_SHAPES,
    ELEMENTS,
    FIRST_SHAPE,
    CannotRunError,
    Constraints,
    Partial,
    UnknownError,
)
from onnxfold.infer.speculate import fails_after
from onnxfold.infer.types import adopt_type, ask_onnx, assign_types, needs_onnx_shapes
from onnxfold.infer.values import split_elements
from onnxfold.ir import Dim, Graph, Model, Node, Value, dtypes
from onnxfold.ir.dim import Poly, symbol

# A node whose inputs or attributes do not suit its operator fails in one of these ways. That is no
# error in the model where the node sits in a branch that is never taken.
UNSUITABLE = (UnknownError, IndexError, ValueError, TypeError, ArithmeticError, AttributeError)
NO_NAME = ("", "?", "-1", "None", "unk", "unknown")
_MAX_SOLVING_ROUNDS = 8
_MAX_SPECULATIONS = 1000  # That find nothing.
_ARITHMETIC = frozenset({
    "Abs", "Add", "Cast", "CastLike", "Div", "Mod", "Mul", "Neg", "Pow", "Range", "ReduceProd", "ReduceSum",
    "Size", "Sub",
})  # fmt: skip


class Inference:
    """Sets `dtype`, `shape`, `symbolic` and `container` on values. Making one types the main inputs."""

    def __init__(self, model: Model, trust_dim_names: bool = False, trust_value_info: bool = False) -> None:
        self._model = model
        self._solver = Solver(model.graph)
        self._sizes: set[Dim] = set()  # Read from a tensor's shape, so within the limit on sizes.
        self._failing: set[Node] = set()
        self._speculating = False
        self._speculations_left = _MAX_SPECULATIONS
        named: dict[str, Dim] = {}
        for value in model.graph.inputs:
            if value.const is None and value.declared is not None:
                _type_input(value, named if trust_dim_names else None)
        self._stated_dims = _dims_by_name(model.graph) if trust_value_info else None

    def infer(self, node: Node) -> bool:
        """Refine the facts of a node's outputs, and of its bodies; tell whether an output's changed.

        The node may be staged (`not node.attached`), and may be inferred many times.
        """
        if node.subgraphs:
            return infer_control(node, self._infer_graph)
        outputs = node.outputs
        if not outputs or (outputs[0].const is not None and len(outputs) == 1):
            return False
        changed = False
        if len(outputs) > 1 or needs_onnx_shapes(node):
            changed = self._infer_types(node)
        elif not outputs[0].dtype:  # A container had its type before.
            changed = outputs[0].container is None if assign_types(node) else self._infer_types(node)
        for value, shape in zip(outputs, self._shapes(node), strict=False):
            changed |= refine_shape(value, shape)
        if self._stated_dims is not None and node.operator.schema is None:
            for value in outputs:
                changed |= value.shape is None and refine_shape(
                    value, _stated_shape(value, self._stated_dims)
                )
        if outputs[0].dtype in RANGES and element_count(outputs[0]) is not None:
            for value, found in zip(outputs, self._elements(node), strict=False):
                changed |= refine_elements(value, found)
        return changed

    def inherit(self, new: Value, old: Value) -> bool:
        """Let a replacement keep what was known of the old value; tell whether its readers learn more."""
        before = (new.shape, new.symbolic)
        copy_type(new, old)
        # What holds inside a body need not hold for an outer value, which exists on other runs too.
        if new.graph is old.graph and new.container is None:
            refine_shape(new, old.shape)
            refine_elements(new, old.symbolic)
            if before != (new.shape, new.symbolic) and new.uses:
                self._solver.revised[new] = None
        return (new.dtype, new.shape, known_elements(new)) != (old.dtype, old.shape, known_elements(old))

    def take_revised(self) -> Sequence[Value]:
        """Return, once, the values whose facts changed other than through `infer` on their producer."""
        revised = self._solver.revised
        if not revised:
            return ()
        self._solver.revised = {}
        return list(revised)

    def infer_all(self) -> None:
        """Infer the whole model, and again if a later node taught something about earlier ones."""
        self._infer_graph(self._model.graph)
        if self.take_revised():
            self._infer_graph(self._model.graph)

    def cannot_run(self, body: Graph) -> bool:
        """Tell whether a body has a node that fails whenever it is reached."""
        return bool(self._failing) and any(map(self._fails, body))

    def dooms_the_run(self, node: Node, branch: Graph) -> bool:
        """Tell whether a run fails if this If takes this branch: there, or soon after by its shapes."""
        if self.cannot_run(branch):
            return True
        return self._speculate(node, branch, self._fails)

    def ranks_after(self, node: Node, branch: Graph) -> dict[Value, int | None]:
        """Return the ranks that an If's outputs, and the values soon after, have if it takes this branch."""
        ranks = {value: result.rank for value, result in zip(node.outputs, branch.outputs, strict=False)}

        def note(reader: Node) -> bool:
            ranks.update((value, value.rank) for value in reader.outputs)
            return False

        self._speculate(node, branch, note)
        return ranks

    def _speculate(self, node: Node, branch: Graph, fails: Callable[[Node], bool]) -> bool:
        ranks = [
            result.rank
            for value, result in zip(node.outputs, branch.outputs, strict=False)
            if value.rank is None
        ]
        if all(rank is None for rank in ranks) or self._speculations_left <= 0:
            return False
        self._speculations_left -= 1
        failing, self._failing, self._speculating = self._failing, set(), True
        try:
            has_failed = fails_after(node, branch, self.infer, fails)
        finally:
            self._failing, self._speculating = failing, False
        if has_failed:  # The If will go, so the look at each of its branches was not in vain.
            self._speculations_left += len(node.subgraphs)
        return has_failed

    def _fails(self, node: Node) -> bool:
        if node.op == "If" and (taken := taken_branch(node)) is not None:
            return any(map(self._fails, taken))
        return node in self._failing and not self._solver.is_idle(node)

    def _infer_graph(self, graph: Graph) -> None:
        for node in graph:
            self.infer(node)

    def _infer_types(self, node: Node) -> bool:
        untyped = [value for value in node.outputs if not value.dtype and value.container is None]
        changed = False
        if not assign_types(node) or needs_onnx_shapes(node):
            for value, shape in ask_onnx(node, self._model.opsets):
                changed |= refine_shape(value, shape)
        return changed or any(value.dtype or value.container is not None for value in untyped)

    def _shapes(self, node: Node) -> Sequence[Partial]:
        first = FIRST_SHAPE.get(node.op)
        shapes: Sequence[Partial] = ()
        if first is None and node.op not in ALL_SHAPES:
            return ()
        self._failing.discard(node)
        for _ in range(_MAX_SOLVING_ROUNDS):
            constraints = Constraints()
            try:
                shapes = (first(node, constraints),) if first else ALL_SHAPES[node.op](node, constraints)
            except CannotRunError:
                self._failing.add(node)
                return ()
            except UNSUITABLE:
                return ()
            if not constraints or self._speculating or not self._solver.apply(node, constraints):
                break
        return shapes

    def _elements(self, node: Node) -> Sequence[Partial]:
        try:
            if node.op == "Split":
                return split_elements(node)
            found = ELEMENTS[node.op](node) if node.op in ELEMENTS else None
        except UNSUITABLE:
            return ()
        if found is not None and node.op == "Shape":
            if (
                node.graph is self._model.graph and not self._speculating
            ):  # Else it is a size on some runs only.
                self._sizes.update(dim for dim in found if isinstance(dim, Poly))
        elif found is not None and node.op in _ARITHMETIC:
            found = [dim if dim is not None and self._fits(dim, node.output.dtype) else None for dim in found]
        return (found,)

    def _fits(self, dim: Dim, dtype: int) -> bool:
        return fits(dim, dtype) or (dim in self._sizes and dtypes.bits(dtype) >= 32)


def _type_input(value: Value, named: dict[str, Dim] | None) -> None:
    """Runtimes enforce an input's declared rank and fixed sizes, but not that equal names agree."""
    assert value.declared is not None
    declared = adopt_type(value, value.declared.type)
    if declared is None:
        return
    sizes = list(declared)
    known = value.shape if value.rank == len(sizes) else None
    for axis, dim in enumerate(value.declared.type.tensor_type.shape.dim):
        if sizes[axis] is None:
            size = known[axis] if known else symbol(dim.dim_param)
            trusted = named is not None and dim.dim_param not in NO_NAME
            sizes[axis] = named.setdefault(dim.dim_param, size) if named is not None and trusted else size
    refine_shape(value, sizes)


def _dims_by_name(graph: Graph) -> dict[str, Dim]:
    """Return the size that each name of an input's dim stands for, unless it may stand for several."""
    found: dict[str, set[Dim]] = {}
    for value in graph.inputs:
        dims = value.declared.type.tensor_type.shape.dim if value.declared else ()
        for dim, size in zip(dims, value.shape or (), strict=False):
            found.setdefault(dim.dim_param, set()).add(size)
    return {name: sizes.pop() for name, sizes in found.items() if name not in NO_NAME and len(sizes) == 1}


def _stated_shape(value: Value, named: dict[str, Dim]) -> Partial:
    if value.declared is None or (sizes := adopt_type(value, value.declared.type)) is None:
        return None
    pairs = zip(sizes, value.declared.type.tensor_type.shape.dim, strict=True)
    return [named.get(dim.dim_param) if size is None else size for size, dim in pairs]
