"""Read what lies between attention's two MatMuls, and tell where a NaN among the scores goes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ops.traits import COPYING, LAYER_NORMS, REORDERING, RESHAPES, named
from onnxfold.passes.fuse.formula import scalar_beside
from onnxfold.passes.fuse.sizes import Sizes
from onnxfold.passes.fuse.views import scaled_operand
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

_BEFORE_SOFTMAX = ("MatMul", "Mul", "Div", "Add", "Where", "Tanh", "Cast", "Expand", *RESHAPES)
_MAX_STEPS = 10
_MAX_VISITED = 200
# A NaN in a float operand shows in the result.
_SPREADING = REORDERING | named("Add Cast Concat Expand Gather Mul Slice Split Sub Tile")
# Finite operands give finite results, short of an overflow.
_FINITE = (
    _SPREADING
    | COPYING
    | LAYER_NORMS
    | named("ConstantOfShape Cos Gemm MatMul Neg Range RotaryEmbedding Sin Trilu Where")
)


class Masking(NamedTuple):
    """A step that hides or biases scores: an Add, a Where, or a factor on what came before."""

    node: Node
    scores: Value  # The operand that holds the scores.
    factor: float = 1.0


@dataclass(eq=False, repr=False)
class Scores:
    """`softcap(scale * product)`, and then the masking steps."""

    product: Node
    scale: float = 1.0
    softcap: float = 0.0
    gain: float = 1.0  # The factor after the cap's Tanh.
    masking: list[Masking] = field(default_factory=list)
    reshaped: list[Value] = field(default_factory=list)  # These may show how the batch splits into heads.

    @property
    def biases(self) -> list[Value]:
        """What the masking steps add to the scores."""
        added = (step for step in self.masking if step.node.op == "Add")
        return [value for step in added for value in step.node.inputs if value is not step.scores]


class Weighted(NamedTuple):
    product: Node
    zeroes_nan: bool


def _keeps_rows(node: Node, sizes: Sizes) -> bool:
    """Tell whether a reshape only merges or splits batch and heads."""
    before, after = sizes.of(node.inputs[0]), sizes.of(node.output)
    return before is not None and after is not None and len(after) in (3, 4) and before[-2:] == after[-2:]


def read_scores(softmax: Node, sizes: Sizes) -> Scores | None:
    scores = _read(softmax.inputs[0], sizes, _MAX_STEPS)
    if scores is None or not scores.softcap:
        return scores
    if scores.masking:
        return None  # Releases of onnx and onnxruntime disagree on whether the cap or the mask comes first.
    # The operator computes `cap * tanh(scale * product / cap)`.
    scores.softcap, scores.scale = scores.gain, scores.scale * scores.gain
    return scores if scores.softcap > 0 else None


def _read(value: Value, sizes: Sizes, steps: int) -> Scores | None:
    node = value.sole_producer(*_BEFORE_SOFTMAX)
    if node is None or not steps or value.dtype not in dtypes.FLOATS:
        return None
    if node.op == "MatMul":
        return Scores(node)
    if node.op in ("Add", "Where"):
        for operand in node.inputs[-2:]:
            if operand.rank == value.rank and (scores := _read(operand, sizes, steps - 1)):
                scores.masking.append(Masking(node, operand))
                return scores
        return None
    operand, factor = node.inputs[0], 1.0
    if node.op in ("Mul", "Div"):
        if (scaled := scaled_operand(node)) is None:
            return None
        operand, factor = scaled
    scores = _read(operand, sizes, steps - 1) if factor > 0 else None
    if scores is None or (node.op in RESHAPES and not _keeps_rows(node, sizes)):
        return None
    if node.op == "Expand":
        return scores if sizes.of(value) == sizes.of(operand) else None
    if node.op in RESHAPES:
        scores.reshaped.append(value)
    elif node.op == "Tanh":
        if scores.masking or scores.softcap:
            return None
        scores.softcap = 1.0
    elif node.op == "Cast":
        return scores if value.dtype == dtypes.FLOAT else None
    elif scores.softcap:
        scores.gain *= factor
    else:
        scores.scale *= factor
    if scores.masking and factor != 1:
        scores.masking.append(Masking(node, operand, factor))
    return scores


def read_weighted(softmax: Node, sizes: Sizes) -> Weighted | None:
    """Find the MatMul that the probabilities weight, if nothing else reads them."""
    value, zeroes_nan = softmax.output, False
    for _ in range(_MAX_STEPS):
        if guard := _nan_guard(value):
            value, zeroes_nan = guard, True
        node = value.sole_user("MatMul", "Cast", *RESHAPES)
        if node is None or node.inputs[0] is not value or node.output.dtype not in dtypes.FLOATS:
            return None
        if node.op == "MatMul":
            return Weighted(node, zeroes_nan)
        if node.op != "Cast" and not _keeps_rows(node, sizes):
            return None
        if node.op == "Cast" and node.output.dtype != dtypes.FLOAT16:
            return None  # The only Cast that the operator makes is the one back to float16 values.
        value = node.output
    return None


def _nan_guard(value: Value) -> Value | None:
    """Return `Where(IsNaN(value), 0, value)`, with which PyTorch zeroes a row that is masked throughout."""
    for test in value.users if len(value.uses) == 2 else ():
        where = test.output.sole_user("Where") if test.op == "IsNaN" and not test.frozen else None
        if where and where.graph is value.graph and where.inputs[2] is value:
            return where.output if scalar_beside(where.inputs[1], value) == 0 else None
    return None


def nan_reaches_values(scored: Iterable[Value], values: Value) -> bool:
    """Tell whether a NaN in the scores' operands is in the values too, where even a weight of 0 keeps it."""
    seen, pending = _shared_sources(values), list(scored)
    for count, value in enumerate(pending):
        if value in seen or value.const is not None or (value.dtype and value.dtype not in dtypes.FLOATS):
            continue
        node = value.made_by(*_FINITE, "Div")
        if node is None or count > _MAX_VISITED or (node.op == "Div" and not node.inputs[1].scalar):
            return False
        seen.add(value)
        pending.extend(operand for operand in node.inputs if operand.name)
    return True


def _shared_sources(values: Value) -> set[Value]:
    """Return what every column of the values is computed from: a projection's input, or a single number."""
    found: set[Value] = set()
    pending = [values]
    for count, value in enumerate(pending):
        if value.dtype not in dtypes.FLOATS or count > _MAX_VISITED:
            continue
        if value.shape == ():
            found.add(value)
        elif product := value.made_by("MatMul", "Gemm"):
            found.add(source := product.inputs[0])
            while reshape := source.made_by(*REORDERING):
                found.add(source := reshape.inputs[0])
        elif node := value.made_by(*_SPREADING):
            pending.extend(node.inputs)
    return found


def zeroing_nan_rows(build: Builder, result: Value, values: Value) -> Value:
    """Stage the result that weights of 0 give in each row with a NaN score: 0, unless a value is NaN too."""
    total = build.reduce("ReduceSum", values, [], keepdims=False)
    return build.op("Where", build.op("IsNaN", result), build.op("Sub", total, total), result)
