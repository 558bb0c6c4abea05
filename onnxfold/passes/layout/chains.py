"""Chains of Transpose, Reshape, Squeeze, Unsqueeze and Flatten."""

from __future__ import annotations

from onnxfold.ir import Node, Value
from onnxfold.ops.accessors import permutation
from onnxfold.ops.traits import REORDERING, RESHAPES
from onnxfold.passes.layout.definitions import MERGE, MOVE
from onnxfold.passes.layout.neighbours import holds_sizes, producer_beside, siblings
from onnxfold.passes.layout.routes import Hop, KnownRoutes, hop_of
from onnxfold.passes.layout.spelling import Route, extra_ones, follow, measured_route, reshape_route
from onnxfold.rewrite import Builder, Outcome

MAX_CHAIN = 6


@MERGE.rule("Transpose", keeps_bits=True)
def merge_transposes(node: Node, build: Builder) -> Outcome:
    """Two Transposes in a row become one, or none."""
    first = node.inputs[0].made_by("Transpose")
    if first is None:
        return None
    inner, outer = permutation(first), permutation(node)
    if inner is None or outer is None or len(inner) != len(outer):
        return first.inputs[0] if not (first.attributes or node.attributes) else None
    perm = [inner[axis] for axis in outer]
    # While the first stays, the second may be the cheaper one: a MatMul reads a swapped operand for free.
    if perm != sorted(perm) and len(siblings(node, "Transpose")) < len(first.output.uses):
        return None
    return build.transpose(first.inputs[0], perm)


@MERGE.rule(*sorted(RESHAPES), keeps_bits=True)
def merge_reshapes(node: Node, build: Builder) -> Outcome:
    """Reshape, Squeeze, Unsqueeze and Flatten in a row become one node, or none."""
    first = node.inputs[0].made_by(*RESHAPES)
    if first is None:
        return None
    x = first.inputs[0]
    route = reshape_route(x.shape, node.output.shape, node)
    if route is None and node.op == "Squeeze" and len(node.inputs) == 1 and not node.attributes:
        # A Squeeze without axes drops every axis of size 1, wherever it came from.
        return build.like(node, x) if first.op in ("Squeeze", "Unsqueeze") else None
    if route is None:
        return _merge_by_axes(first, node, build)
    if route and holds_sizes(node.output) and len(first.output.uses) > 1:
        return None
    return follow(route, x, build)


@MERGE.rule("Reshape", keeps_bits=True)
def reshape_by_axes(node: Node, build: Builder) -> Outcome:
    """A Reshape to a computed target that only adds or drops axes of size 1 is an Unsqueeze or a Squeeze."""
    (x, target), wanted = node.inputs, node.output.shape
    if target.const is not None or x.shape is None or wanted is None or holds_sizes(node.output):
        return None
    if added := extra_ones(wanted, x.shape):
        return build.unsqueeze(x, added)
    return build.squeeze(x, dropped) if (dropped := extra_ones(x.shape, wanted)) else None


@MOVE.rule(*sorted(RESHAPES), keeps_bits=True)
def merge_computed_reshapes(node: Node, build: Builder) -> Outcome:
    """Changes of shape in a row that no constant target can do become one Reshape to a computed one."""
    first = node.inputs[0].sole_producer(*RESHAPES)
    if first is None or holds_sizes(node.output):
        return None
    x, wanted = first.inputs[0], node.output.shape
    route = None if x.shape is None or wanted is None else measured_route(x.shape, wanted, first, 1, build)
    return None if route is None else follow(route, x, build)


def _merge_by_axes(first: Node, second: Node, build: Builder) -> Value | None:
    """Merge Squeezes and Unsqueezes of a tensor whose rank is not known."""
    x, ops = first.inputs[0], {first.op, second.op}
    if not ops <= {"Squeeze", "Unsqueeze"}:
        return None
    inner, outer = first.ints("axes", 1), second.ints("axes", 1)
    if not inner or not outer:
        return None
    if len(ops) == 2:
        return x if sorted(inner) == sorted(outer) else None
    if min(inner + outer) < 0:
        return None
    kept, moved = (outer, inner) if first.op == "Unsqueeze" else (inner, outer)
    for axis in sorted(kept):
        moved = [other + (other >= axis) for other in moved]
    return (build.unsqueeze if first.op == "Unsqueeze" else build.squeeze)(x, sorted(kept + moved))


@MERGE.rule(*sorted(REORDERING), keeps_bits=True)
def collapse_layout_chain(node: Node, build: Builder) -> Outcome:
    """Transposes and Reshapes that together do the work of one node become that node."""
    return _shorten(node, build, longest=1)


@MOVE.rule(*sorted(REORDERING), keeps_bits=True)
def shorten_layout_chain(node: Node, build: Builder) -> Outcome:
    """Any chain of Transposes and Reshapes needs one Transpose at most, with a Reshape on either side."""
    if node.output.sole_user("Expand", "Tile"):
        return None  # The new axis belongs to a repeat, which has a shorter form.
    return _shorten(node, build, longest=3)


def _shorten(node: Node, build: Builder, longest: int) -> Value | None:
    chain = [node]
    while len(chain) < MAX_CHAIN and (maker := producer_beside(chain[-1].inputs[0], node, *REORDERING)):
        chain.append(maker)
    if len({link.op == "Transpose" for link in chain}) < 2:
        return None
    if (
        len(chain) == 2
        and not any(1 in (link.inputs[0].shape or ()) for link in chain)
        and 1 not in (node.output.shape or ())
    ):
        return (
            None  # One Transpose and one Reshape need each other, unless axes of size 1 are all that moves.
        )
    routes = build.context.state(KnownRoutes)
    hops: list[Hop] = []
    best: tuple[Route, Value] | None = None
    dying = best_gain = 0
    for link in chain:
        if (hop := hop_of(link)) is None:
            break
        dying += dying == len(hops) and (link is node or len(link.output.uses) == 1)
        hops.insert(0, hop)
        route = routes.shortest(hops) if len(hops) > 1 else None
        if route is not None and len(route) <= longest and dying - len(route) > best_gain:
            best, best_gain = (route, link.inputs[0]), dying - len(route)
    return None if best is None else follow(*best, build)
