"""What flows where in a main graph: which tensors carry data, and at what precision."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from onnxfold.ir import Graph, Node, Tensor, Value, dtypes
from onnxfold.ops.traits import DECIDING, MOVING, RANDOM, ROUNDING, SHAPE_READERS, named

EXACT = 0.0
_ROUNDING = {
    dtypes.DOUBLE: 2.0**-52,
    dtypes.FLOAT: 2.0**-23,
    dtypes.FLOAT16: 2.0**-10,
    dtypes.BFLOAT16: 2.0**-7,
}

LAYOUT_OPS = MOVING | {"Cast"}
# These round on the scale of 1, however small their results are.
_SQUASHING = frozenset({"Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softmax"})
# Rounding in the input of one of these can move its output by a whole step.
_STEPS = DECIDING | ROUNDING | named("Bernoulli Binarizer MatMulNBits MoE Mod Multinomial QAttention QMoE")
_STEP_FAMILIES = ("Quantize", "DynamicQuantize", "QLinear", "TreeEnsemble")
# Learned layers, which mix many elements by their weights.
_LAYER_WORDS = ("Conv", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention", "MoE")
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm"})
_AFFINE = frozenset({"Add", "Sub", "Mul", "BatchNormalization", "Identity", "Reshape", "Transpose"})
HEAD_DEPTH = 2  # Learned layers after which nothing is left of an input's whole, flat or offset values.
_SUMMING_WORDS = ("ReduceSum", "ReduceMean", "ReduceL", "Normalization", "AveragePool", "LpPool")
# The sizes of their results follow the values of these operands.
_SIZING = {
    "Range": slice(None), "ConstantOfShape": slice(None), "NonZero": slice(None), "Loop": slice(1),
    "Expand": slice(1, None), "Tile": slice(1, None), "NonMaxSuppression": slice(None),
}  # fmt: skip
_CONTAINER_WORDS = ("Sequence", "Optional", "ZipMap")


def rounding_of(dtype: int) -> float:
    """Return the relative spacing of a float type's numbers; EXACT for other types."""
    return _ROUNDING.get(dtype, EXACT)


@cache
def _names_any(op: str, words: tuple[str, ...]) -> bool:
    return any(word in op for word in words)


def is_layer(op: str) -> bool:
    return _names_any(op, _LAYER_WORDS)


class Flow:
    """Facts on the tensors that depend on the values of the inputs, not only on their shapes."""

    def __init__(self, graph: Graph) -> None:
        self.parents: dict[str, list[str]] = {}  # Computed data tensors in order, each with those it reads.
        self.children: dict[str, list[str]] = defaultdict(list)
        self.rounding: dict[str, float] = {}  # The coarsest on the way to each tensor, constants included.
        self.squashed: set[str] = set()
        self.steps: dict[str, str | None] = {}  # With the operator, unless it is somewhere in a body.
        self.containers: set[str] = set()  # All that may be other than a tensor.
        self.layers: set[str] = set()  # The outputs of learned layers.
        self.unbounded: set[str] = set()  # Products with weights, perhaps scaled, shifted or reshaped since.
        self.producers: dict[str, Node] = {}
        self.depth: dict[str, int] = {}  # The most learned layers on the way to each computed tensor.
        self.predicted: set[str] = set()  # Learned layers decide their sizes, as durations do in speech.
        self.early_sums: Counter[str] = Counter()  # The operators that sum before any learned layer.
        self._data = {value.name for value in graph.inputs if value.const is None}
        for value in (*graph.inputs, *graph.initializers):
            self.rounding[value.name] = rounding_of(_stated_type(value))
            if value.declared is not None and not value.declared.type.HasField("tensor_type"):
                self.containers.add(value.name)
        for node in graph:
            self._add(node)

    def _add(self, node: Node) -> None:
        if node.op == "Constant" and node.outputs:  # Half of the nodes of some exporters.
            self.rounding[node.output.name] = _own_rounding(node)
            return
        read = [value.name for value in (*node.inputs, *node.captures())] if node.subgraphs else None
        read = read or [value.name for value in node.inputs]
        inside = list(node.walk()) if node.subgraphs else [node]
        ops = [inner.operator.name for inner in inside]
        data = [] if ops[0] in SHAPE_READERS else [name for name in read if name in self._data]
        inherited = max((self.rounding.get(name, EXACT) for name in read), default=EXACT)
        own = max(map(_own_rounding, inside))
        # A constant is as exact as its last type: float16 weights that are cast up compute in float32.
        rounding = own if ops[0] in SHAPE_READERS or (own and not data) else max(own, inherited)
        is_container = any(_names_any(op, _CONTAINER_WORDS) for op in ops)
        is_container = is_container or not self.containers.isdisjoint(read)
        is_data = bool(data) or not RANDOM.isdisjoint(ops)
        is_step = is_data and inherited and any(map(_is_step, inside))
        layers = sum(map(is_layer, ops))
        depth = layers + max((self.depth.get(name, 0) for name in data), default=0)
        is_predicted = not self.predicted.isdisjoint(read) or (
            node.op in _SIZING and any(self.depth.get(value.name) for value in node.inputs[_SIZING[node.op]])
        )
        if is_data and not depth:
            self.early_sums.update(op for op in ops if _names_any(op, _SUMMING_WORDS))
        for value in node.outputs:
            name = value.name
            self.rounding[name] = rounding
            if is_predicted and name:
                self.predicted.add(name)
            if is_container and ops[0] not in ("SequenceAt", "ConcatFromSequence"):
                self.containers.add(name)
            if not name or not is_data:
                continue
            self._data.add(name)
            self.parents[name], self.depth[name], self.producers[name] = data, depth, node
            if layers:
                self.layers.add(name)
            is_affine = node.op in _AFFINE and not self.unbounded.isdisjoint(data)
            if (is_affine or node.op in _PRODUCTS) and (len(data) == 1 or node.op == "Add"):
                self.unbounded.add(name)
            for parent in data:
                self.children[parent].append(name)
            if ops[0] in _SQUASHING or (ops[0] in LAYOUT_OPS and not self.squashed.isdisjoint(data)):
                self.squashed.add(name)
            if is_step:
                self.steps[name] = None if node.subgraphs else node.op

    def above(self, names: Iterable[str], stop_at: Collection[str] = ()) -> set[str]:
        """Return what these tensors are computed from, going no further than `stop_at`."""
        return _reach(self.parents, names, stop_at)

    def below(self, names: Iterable[str], stop_at: Collection[str] = ()) -> set[str]:
        """Return what is computed from these tensors, going no further than `stop_at`."""
        return _reach(self.children, names, stop_at)


def _reach(edges: Mapping[str, list[str]], names: Iterable[str], stop_at: Collection[str]) -> set[str]:
    found: set[str] = set()
    pending = list(names)
    while pending:
        for name in edges.get(pending.pop(), ()):
            if name not in found:
                found.add(name)
                if name not in stop_at:
                    pending.append(name)
    return found


def _stated_type(value: Value) -> int:
    if isinstance(value.stored, Tensor):
        return value.stored.dtype
    return value.declared.type.tensor_type.elem_type if value.declared is not None else dtypes.UNKNOWN


def _own_rounding(node: Node) -> float:
    if node.op == "Cast":
        return rounding_of(node.attr("to"))
    if node.op == "Constant" and node.output.const is not None:
        return rounding_of(node.output.const.dtype)
    return rounding_of(dtypes.FLOAT) if node.op.startswith("ai.onnx.ml") else EXACT


def _is_step(node: Node) -> bool:
    if node.op == "Cast":
        return node.attr("to") not in (dtypes.FLOAT, dtypes.DOUBLE, dtypes.FLOAT16)
    return node.operator.name in _STEPS or node.operator.name.startswith(_STEP_FAMILIES)
