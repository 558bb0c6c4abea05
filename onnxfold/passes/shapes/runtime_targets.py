"""Keep a runtime's optimizer from misreading the target of a Reshape or an Expand."""

from __future__ import annotations

from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

# Late, since the fusions and the search for short targets work on the plain Concat.
PASS = define_pass(
    "guard-targets",
    Phase.COMPACT,
    "Respell the targets that the runtime's optimizer gets wrong on empty tensors.",
)


@PASS.rule("Reshape", keeps_bits=True)
def select_lone_size(node: Node, build: Builder) -> Outcome:
    """A target like `[0, 4, n]` comes from a Where, where the runtime would put -1 for `n` in a Concat."""
    x, target = node.inputs
    concat = target.sole_producer("Concat")
    if concat is None or node.attributes.get("allowzero") or not build.target.has_quirk("reshape-lone-size"):
        return None
    sizes: list[int] = []
    computed: dict[int, Value] = {}
    for piece in concat.inputs:
        if (numbers := piece.ints) is not None:
            sizes += numbers
        elif _is_size_of(piece, x, len(sizes)):
            sizes.append(0)
        elif piece.shape == (1,):
            computed[len(sizes)] = piece
            sizes.append(1)
        else:
            return None
    if len(computed) != 1 or -1 in sizes:
        return None
    # A -1 is undecided on a run where a copied size is 0.
    known = x.shape or ()
    if all(size or (axis < len(known) and is_nonzero(known[axis])) for axis, size in enumerate(sizes)):
        return None
    ((place, piece),) = computed.items()
    chosen, sizes[place] = [axis == place for axis in range(len(sizes))], 0
    if build.has("Where"):
        return {target: build.op("Where", build.const(chosen, dtypes.BOOL), piece, sizes)}
    return {target: build.op("Add", build.op("Mul", piece, build.const(chosen)), sizes)}


@PASS.rule("Expand", keeps_bits=True)
def slice_to_nothing(node: Node, build: Builder) -> Outcome:
    """An Expand that only empties axes of size 1 becomes a Slice, where the runtime would drop it."""
    x, result = node.inputs[0], node.output.shape
    if 0 not in (node.inputs[1].ints or ()) or x.shape is None or result is None or x.rank != len(result):
        return None
    axes = [axis for axis, size in enumerate(result) if size != x.shape[axis]]
    if not axes or any(result[axis] != 0 for axis in axes) or not build.target.has_quirk("expand-to-empty"):
        return None
    return build.slice(x, [0] * len(axes), [0] * len(axes), axes)


def _is_size_of(piece: Value, x: Value, axis: int) -> bool:
    """Match the one spelling of `x.shape[axis]` for which the runtime puts 0."""
    unsqueeze = piece.made_by("Unsqueeze")
    gather = unsqueeze and unsqueeze.inputs[0].made_by("Gather")
    shape = gather and gather.inputs[0].made_by("Shape")
    if gather is None or shape is None or shape.inputs[0] is not x:
        return False
    return bool(gather.inputs[1].scalar == axis) and not shape.attr("start")
