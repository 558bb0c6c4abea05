"""Change the layout of a whole region of nodes, where that leaves fewer nodes at its borders.

A region grows outwards from a seed. After each node that joins, its borders are priced, and the
cheapest extent wins. Only a strict gain is applied, so no later change can undo it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Container, Sequence
from typing import NamedTuple

from onnxfold.ir import Node, Shape, Value
from onnxfold.passes.layout.neighbours import LAYOUT, MAX_READERS, is_quantized, producer_beside
from onnxfold.passes.layout.routes import Hop, hop_of, shortest_route
from onnxfold.passes.layout.spelling import Route, follow
from onnxfold.rewrite import Builder

_IMPOSSIBLE = 10**6


class Change(ABC):
    """Another layout for tensors, and how operators work on it."""

    max_nodes = 48

    @abstractmethod
    def carried(self, node: Node) -> Sequence[int] | None:
        """Return the inputs that a node would read in the new layout; None if it cannot work there."""

    @abstractmethod
    def rebuild(self, node: Node, inputs: list[Value], build: Builder) -> list[Value]:
        """Stage a node in the new layout. Its carried inputs are converted already."""

    @abstractmethod
    def hops_in(self, shape: Shape) -> list[Hop]:
        """Return the way from a shape in the old layout to the new."""

    @abstractmethod
    def hop_out(self, shape: Shape) -> Hop:
        """Return the way back to a shape in the old layout."""

    def route(self, hops: Sequence[Hop]) -> Route | None:
        return shortest_route(hops)

    def absorbing(self, reader: Node) -> Route | None:
        """Plan the node that gives a reader's result straight from the new layout."""
        return None

    def saving(self, node: Node, members: Container[Node]) -> int:
        """Return how many nodes the new layout saves once this node has joined these others."""
        return 0

    def traffic(self, value: Value) -> float:
        """Return what one conversion of a value costs at run time."""
        return 0

    def overhead(self) -> int:
        """Return the nodes that the routes planned so far need besides their own."""
        return 0


class _Entry(NamedTuple):
    source: Value  # The value itself, or the input of a layout node that makes it.
    route: Route | None


def _weighed(conversions: int) -> int:
    """Fewer nodes may move up to twice the data of those that they replace."""
    return conversions if conversions > 0 else 2 * conversions


class _Region:
    def __init__(self, change: Change) -> None:
        self.change = change
        self.members: dict[Node, Sequence[int]] = {}
        self.nodes_added = 0
        self.traffic_added = 0.0
        self._reads: Counter[Value] = Counter()
        self._prices: dict[Value, int] = {}
        self._entries: dict[Value, _Entry] = {}
        self._exits: dict[Value, Route | None] = {}
        self._shortcuts: dict[Node, Route | None] = {}

    def add(self, node: Node, carried: Sequence[int]) -> list[Value]:
        """Let a node join, and return the values through which the region may grow."""
        self.nodes_added -= self.change.saving(node, self.members)
        self.members[node] = carried
        values = [node.inputs[index] for index in carried if node.inputs[index].const is None]
        self._reads.update(values)
        values += [value for value in node.outputs if value.uses]
        for value in values:
            price = self._exit_price(value) if value.producer in self.members else self._entry_price(value)
            before, self._prices[value] = self._prices.get(value, 0), price
            self.nodes_added += price - before
            self.traffic_added += (_weighed(price) - _weighed(before)) * self.change.traffic(value)
        return values

    def _entry_price(self, value: Value) -> int:
        source, route = self._entry(value)
        if route is None:
            return _IMPOSSIBLE
        return len(route) - (source is not value and self._reads[value] == len(value.uses))

    def _exit_price(self, value: Value) -> int:
        shortcuts, is_needed = self._outside_readers(value)
        price = sum(len(route) - 1 for route in shortcuts.values())
        if is_needed:
            route = self._exit(value)
            price += _IMPOSSIBLE if route is None else len(route)
        return price

    def _entry(self, value: Value) -> _Entry:
        if value not in self._entries:
            hops = self.change.hops_in(value.shape or ())
            maker = producer_beside(value, next(iter(self.members)), *LAYOUT)
            hop = None if maker is None or is_quantized(maker) else hop_of(maker)
            route = None if hop is None else self.change.route([hop, *hops])
            if maker is not None and route is not None and len(route) <= 1:
                self._entries[value] = _Entry(maker.inputs[0], route)
            else:
                self._entries[value] = _Entry(value, self.change.route(hops))
        return self._entries[value]

    def _exit(self, value: Value) -> Route | None:
        if value not in self._exits:
            self._exits[value] = self.change.route([self.change.hop_out(value.shape or ())])
        return self._exits[value]

    def _outside_readers(self, value: Value) -> tuple[dict[Node, Route], bool]:
        """Return the readers that can read the new layout, and whether others need the old."""
        shortcuts, is_needed = {}, False
        for reader, index in value.uses:
            if index in self.members.get(reader, ()):
                continue
            usable = index == 0 and reader.graph is value.graph and not reader.frozen
            route = self._shortcut(reader) if usable and reader not in self.members else None
            if route is None:
                is_needed = True
            else:
                shortcuts[reader] = route
        return shortcuts, is_needed

    def _shortcut(self, reader: Node) -> Route | None:
        if reader not in self._shortcuts:
            route = None
            if reader.op in LAYOUT and (hop := hop_of(reader)) is not None:
                route = self.change.route([self.change.hop_out(reader.inputs[0].shape or ()), hop])
            if route is None or len(route) > 1:
                route = self.change.absorbing(reader)
            self._shortcuts[reader] = None if route is None or is_quantized(reader) else route
        return self._shortcuts[reader]

    def stage(self, build: Builder) -> dict[Value, Value] | None:
        converted: dict[Value, Value] = {}
        replacements: dict[Value, Value] = {}
        for node in sorted(self.members, key=lambda member: member.order):
            inputs = list(node.inputs)
            for index in self.members[node]:
                value = inputs[index]
                if value.const is None and value not in converted:
                    source, route = self._entry(value)
                    converted[value] = follow(route or [], source, build)
                inputs[index] = converted.get(value, value)
            for old, new in zip(node.outputs, self.change.rebuild(node, inputs, build), strict=True):
                converted[old] = new
                shortcuts, is_needed = self._outside_readers(old)
                for reader in sorted(shortcuts, key=lambda reader: reader.order):
                    replacements[reader.output] = follow(shortcuts[reader], new, build)
                if is_needed:
                    replacements[old] = follow(self._exit(old) or [], new, build)
        # Reading a value that is to go would keep the old region alive beside the new.
        read = [value for node in build.staged for value in node.inputs] + list(replacements.values())
        if any(value in replacements or value.producer in self.members for value in read):
            return None
        return replacements


def convert_region(seeds: Sequence[Node], change: Change, build: Builder) -> dict[Value, Value] | None:
    """Stage the best region around the seeds in the new layout, if that saves nodes and no time is lost."""
    region = _Region(change)
    waiting, seen = deque(seeds), set(seeds)
    best_size = best_price = 0
    while waiting and len(region.members) < change.max_nodes:
        node = waiting.popleft()
        if node.frozen or node.graph is not build.graph or (carried := change.carried(node)) is None:
            continue
        if any(len(value.uses) > MAX_READERS for value in node.outputs) or is_quantized(node):
            continue
        for value in region.add(node, carried):
            around = [reader for reader, _ in value.uses] if len(value.uses) <= MAX_READERS else []
            around += [value.producer] if value.producer is not None else []
            for neighbour in sorted(around, key=lambda other: other.order):
                if neighbour not in seen:
                    seen.add(neighbour)
                    waiting.append(neighbour)
        price = region.nodes_added + change.overhead()
        if price < best_price and region.traffic_added <= 0:
            best_size, best_price = len(region.members), price
    if not best_size:
        return None
    region.members = dict(list(region.members.items())[:best_size])
    return region.stage(build)
