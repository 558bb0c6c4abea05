"""Compute nodes whose inputs are all constant, as long as the model does not grow by it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from onnxfold.ir import Node, Tensor, Value
from onnxfold.ops.accessors import is_pure
from onnxfold.ops.traits import SCATTERS
from onnxfold.passes.cleanup.fold_chains import Chain, Unfolded
from onnxfold.passes.cleanup.fold_cost import bytes_of, is_bounded, is_quantization, output_bytes, work_of
from onnxfold.passes.cleanup.fold_values import Folder
from onnxfold.rewrite import ANY_OPERATOR, Builder, Outcome, Phase, define_pass

# A weight with more readers than this is not examined for folding them all at once.
MAX_GROUP = 256
# So many chains may add `max_growth` each, however small the model is.
_SMALL_CHAINS = 4
_MAX_BYTES_OF_CHAINS = 2**30
_CAP_REACHED = "Folding reached its cap on total growth or work; see [passes.fold-constants]."


@dataclass(eq=False, repr=False)
class FoldOptions:
    max_growth: int = field(default=16 * 1024, metadata={"help": "Bytes that one fold may add to the model."})
    max_table_share: float = field(
        default=0.08,
        metadata={"help": "Share of the weights' bytes that masks, grids and other computed tables may add."},
    )
    max_total_growth: int = field(default=128 * 2**20, metadata={"help": "Bytes that all folds may add."})
    max_work: int = field(default=2**34, metadata={"help": "Elementary operations that all folds may take."})


PASS = define_pass(
    "fold-constants", Phase.SIMPLIFY, "Compute what depends on constants alone.", options=FoldOptions
)


class _Spent:
    outlives_facts = True
    growth: int = 0
    work: int = 0
    chain_growth: int = 0
    chain_bytes: int = 0
    model_bytes: int | None = None


@PASS.rule(ANY_OPERATOR, keeps_bits=True)
def fold_constant_node(node: Node, build: Builder) -> Outcome:
    """A node on constants becomes a constant, unless it is random, dequantizes or would grow the model."""
    if not _is_foldable(node):
        return None
    options, spent = build.context.options(FoldOptions), build.context.state(_Spent)
    allowance = max(options.max_growth, 0)
    group = [node]
    if _growth(group) > allowance and build.context.is_unwanted(node):
        allowance = max(options.max_total_growth, allowance)  # Large and running beats small and refused.
    if (expected := _growth(group)) > allowance:
        group = _all_readers(node, build)
        if (expected := _growth(group)) > allowance:
            return None
    work = sum(map(work_of, group))
    total_allowance = max(options.max_total_growth, allowance)
    if spent.work + work > options.max_work or spent.growth + expected > total_allowance:
        build.context.note(_CAP_REACHED)
        return None
    spent.work += work
    results: dict[Value, Tensor] = {}
    for member in group:
        if (tensors := build.context.state(Folder).outputs_of(member, build.model)) is None:
            return None
        results.update(tensors)
    growth = sum(tensor.nbytes for tensor in results.values()) - _freed(group)
    if growth > allowance:
        return None
    spent.growth += growth
    return {value: build.const(tensor) for value, tensor in results.items()}


@PASS.rule(ANY_OPERATOR, keeps_bits=True)
def fold_constant_chain(node: Node, build: Builder) -> Outcome:
    """Nodes on constants that are too large to fold one by one are judged by what they give in the end."""
    unfolded, small = build.context.state(Unfolded), build.context.options(FoldOptions).max_growth
    if unfolded.admits(node, small):
        if build.context.is_unwanted(node):
            chains = (unfolded.chain_to(value, whole=True) for value in node.outputs if value.uses)
            return next(filter(None, (_fold_chain(chain, build, needed=True) for chain in chains)), None)
        # What is still large may yet shrink, so it waits for the reader that ends its chain.
        ends = [v for v in node.outputs if v.uses and (v.is_output or bytes_of(v) <= small)]
    elif not unfolded:
        return None
    else:
        # A scatter's grid of indices may go altogether.
        ends = [
            v for i, v in enumerate(node.inputs) if v in unfolded and not (node.op in SCATTERS and i == 1)
        ]
    return next(filter(None, (_fold_chain(unfolded.chain_to(end), build) for end in ends)), None)


def _fold_chain(chain: Chain | None, build: Builder, needed: bool = False) -> dict[Value, Value] | None:
    options, spent = build.context.options(FoldOptions), build.context.state(_Spent)
    if chain is None or not build.context.kept.isdisjoint(chain.nodes):
        return None
    if spent.model_bytes is None:
        spent.model_bytes = sum(v.const.nbytes for v in build.model.graph.initializers if v.const is not None)
    small, share = max(options.max_growth, 0), int(spent.model_bytes * max(options.max_table_share, 0))
    growth, work = chain.growth, sum(map(work_of, chain.nodes))
    if not needed and growth > (max(small, share) if chain.is_table(small) else small):
        return None
    if not needed and spent.chain_growth + growth > _SMALL_CHAINS * small + share:
        return None
    if (
        spent.work + work > options.max_work
        or spent.growth + growth > max(options.max_total_growth, small)
        or spent.chain_bytes + chain.nbytes > _MAX_BYTES_OF_CHAINS
    ):
        build.context.note(_CAP_REACHED)
        return None
    spent.work += work
    spent.chain_bytes += chain.nbytes
    if (tensor := build.context.state(Folder).result_of(chain.nodes, chain.end, build.model)) is None:
        return None
    spent.growth += growth
    spent.chain_growth += 0 if needed else growth
    return {chain.end: build.const(tensor)}


def _is_foldable(node: Node) -> bool:
    for value in node.inputs:
        if value.const is None and value.name:
            return False
    if not node.inputs or any(value.container is not None for value in node.outputs):
        return False
    if node.subgraphs and not all(value.const is not None for value in node.captures()):
        return False
    return is_pure(node) and not is_quantization(node) and is_bounded(node)


def _all_readers(node: Node, build: Builder) -> list[Node]:
    """Return every reader of the node's largest input, if all fold: together they free it."""
    weight = max(node.inputs, key=lambda value: value.const.nbytes if value.const else -1)
    if len(weight.uses) > MAX_GROUP:
        return [node]
    readers = weight.users
    foldable = all(_is_foldable(reader) and reader not in build.context.kept for reader in readers)
    return readers if foldable else [node]


def _growth(group: list[Node]) -> int:
    return sum(map(output_bytes, group)) - _freed(group)


def _freed(group: list[Node]) -> int:
    reads = Counter(value for node in group for value in node.inputs)
    return sum(bytes_of(value) for value, count in reads.items() if count == len(value.uses))
