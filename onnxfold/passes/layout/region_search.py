"""Change the layout of a whole region of nodes, where that leaves fewer nodes at its borders.

A region grows outwards from a seed. After each node that joins, its borders are priced, and the
cheapest extent wins. Only a strict gain is applied, so no later change can undo it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter

from onnxfold.ir import Node, Value
from onnxfold.ops.accessors import broadcasts
from onnxfold.ops.traits import REORDERING
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.neighbours import MAX_READERS
from onnxfold.passes.layout.regions import IMPOSSIBLE, Borders, Change, Region
from onnxfold.rewrite import Builder

_FEW_READERS = 6
_BY_ORDER = attrgetter("order")


def _trimmed(borders: Borders, members: Mapping[Node, Sequence[int]], price: int) -> Region:
    """Drop the last nodes and then the first, as far as that costs nothing.

    The search stops anywhere, and runtimes cannot fuse a spelt-out norm or Gelu with a border inside it.
    """
    nodes = sorted(members, key=_BY_ORDER)
    for _ in range(2):
        region = Region(borders)
        for node in nodes:
            region.add(node, members[node])
            if region.nodes_added <= price and region.traffic_added <= 0 and region.price() <= price:
                break
        nodes = list(region.members)[::-1]
    return region


class _Hopeless(set[tuple[Node, Hashable]]):
    """Nodes deep inside a region that gained nothing. Searching again from each would be quadratic."""


def convert_region(seeds: Sequence[Node], change: Change, build: Builder) -> dict[Value, Value] | None:
    """Stage the best region around the seeds in the new layout, if that saves nodes and no time is lost."""
    hopeless = build.context.state(_Hopeless)
    if all((seed, change.key) in hopeless for seed in seeds):
        return None
    borders = Borders(change)
    region = Region(borders)
    waiting, seen = deque(seeds), set(seeds)
    best_size = best_price = 0
    lowest, limit = IMPOSSIBLE, change.patience
    while waiting and len(region.members) < limit:
        node = waiting.popleft()
        if node.frozen or node.graph is not build.graph or not broadcasts(node):
            continue
        if (carried := change.carried(node)) is None:
            continue
        if any(len(value.uses) > MAX_READERS for value in node.outputs) or is_quantized(node):
            continue
        for value in region.add(node, carried):
            # A table or mask that every layer reads leads to all of them, and to no gain.
            most = MAX_READERS if value.producer is node or value.made_by(*REORDERING) else _FEW_READERS
            if len(value.uses) > most:
                continue
            around = [reader for reader, _ in value.uses if reader not in seen]
            if value.producer is not None and value.producer not in seen:
                around.append(value.producer)
            waiting.extend(sorted(dict.fromkeys(around), key=_BY_ORDER) if len(around) > 1 else around)
            seen.update(around)
        if region.nodes_added < lowest:
            lowest, limit = region.nodes_added, len(region.members) + change.patience
        if region.nodes_added >= best_price or region.traffic_added > 0:
            continue
        if (price := region.price()) < best_price:
            best_size, best_price = len(region.members), price
    joined = list(region.members.items())
    replacements = _trimmed(borders, dict(joined[:best_size]), best_price).stage(build) if best_size else None
    if replacements is None and waiting:
        hopeless.update((node, change.key) for node, _ in joined[: len(joined) - change.patience // 2])
    return replacements
