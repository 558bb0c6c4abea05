"""A region of nodes that could work in another layout, and what its borders would cost."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterable, Sequence

from onnxfold.ir import Node, Shape, Value
from onnxfold.ops.traits import REORDERING
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.layout.neighbours import producer_beside
from onnxfold.passes.layout.routes import Hop, KnownRoutes, hop_of
from onnxfold.passes.layout.spelling import Route, Step, follow
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

IMPOSSIBLE = 10**6
_LONGEST_BYPASS = 3


class Bypass(NamedTuple):
    """A route that takes the place of `replaced` nodes at a border, and the value at their far end."""

    route: Route
    end: Value
    replaced: int


class Change(ABC):
    """Another layout for tensors, and how operators work on it."""

    patience = 32  # The search ends once this many nodes have joined without a new low in the price.

    def __init__(self, key: Hashable, build: Builder) -> None:
        self.key = key  # Equal for changes that do the same.
        self.build = build
        self._routes = build.context.state(KnownRoutes)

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
        return self._routes.shortest(hops)

    def absorbing(self, reader: Node) -> Bypass | None:
        """Plan how a reader that is no layout node gets its result straight from the new layout."""
        return None

    def saving(self, node: Node, members: Container[Node]) -> int:
        """Return how many nodes the new layout saves once this node has joined these others."""
        return 0

    def traffic(self, value: Value) -> float:
        """Return what one conversion of a value costs at run time."""
        return 0

    def overhead(self, steps: Iterable[Step]) -> int:
        """Return the nodes that these distinct steps need besides their own."""
        return 0


def _weighed(conversions: int) -> int:
    """Fewer nodes may move up to twice the data of those that they replace."""
    return conversions if conversions > 0 else 2 * conversions


def _best(options: Sequence[Bypass]) -> Bypass | None:
    if len(options) < 2:
        return options[0] if options else None
    return min(options, key=lambda option: len(option.route) - option.replaced)


class Borders:
    """The ways into and out of a new layout. They are the same for every region that is tried."""

    def __init__(self, change: Change) -> None:
        self.change = change
        self._ways_in: dict[Shape, Route | None] = {}
        self._ways_out: dict[Shape, Route | None] = {}
        self._entries: dict[Value, Bypass | None] = {}
        self._shortcuts: dict[Node, Bypass | None] = {}

    def entry(self, value: Value, reader: Node) -> Bypass | None:
        """Plan the way in: from the value, or from before the layout nodes that make it."""
        if value not in self._entries:
            shape = value.shape or ()
            if shape not in self._ways_in:
                self._ways_in[shape] = self.change.route(self.change.hops_in(shape))
            route, end = self._ways_in[shape], value
            options = [] if route is None else [Bypass(route, value, 0)]
            hops: list[Hop] = []
            while len(hops) < _LONGEST_BYPASS and (end is value or len(end.uses) == 1):
                maker = producer_beside(end, reader, *REORDERING)
                if maker is None or is_quantized(maker) or (hop := hop_of(maker)) is None:
                    break
                hops, end = [hop, *hops], maker.inputs[0]
                route = self.change.route(hops + self.change.hops_in(shape))
                if route is not None and len(route) <= 1:
                    options.append(Bypass(route, end, len(hops)))
            self._entries[value] = _best(options)
        return self._entries[value]

    def exit(self, value: Value) -> Route | None:
        shape = value.shape or ()
        if shape not in self._ways_out:
            self._ways_out[shape] = self.change.route([self.change.hop_out(shape)])
        return self._ways_out[shape]

    def shortcut(self, reader: Node) -> Bypass | None:
        if reader not in self._shortcuts:
            absorbed = self.change.absorbing(reader)
            options = [] if absorbed is None or is_quantized(reader) else [absorbed]
            link = reader if reader.op in REORDERING else None
            hops = [] if link is None else [self.change.hop_out(reader.inputs[0].shape or ())]
            while link is not None and len(hops) <= _LONGEST_BYPASS and not is_quantized(link):
                # A link that nothing reads is about to go, and replacing it would save nothing.
                if not link.output.uses or (hop := hop_of(link)) is None:
                    break
                hops.append(hop)
                if (route := self.change.route(hops)) is not None and len(route) < len(hops):
                    options.append(Bypass(route, link.output, len(hops) - 1))
                following = link.output.sole_user(*REORDERING)
                link = following if following is not None and following.inputs[0] is link.output else None
            self._shortcuts[reader] = _best(options)
        return self._shortcuts[reader]


class Region:
    def __init__(self, borders: Borders) -> None:
        self.change = borders.change
        self._borders = borders
        self.members: dict[Node, Sequence[int]] = {}
        self.nodes_added = 0
        self.traffic_added = 0.0
        self._reads: dict[Value, int] = {}
        self._prices: dict[Value, int] = {}
        self._steps_out: dict[Value, list[Step]] = {}
        self._step_counts: dict[Step, int] = {}

    def add(self, node: Node, carried: Sequence[int]) -> list[Value]:
        """Let a node join, and return the values through which the region may grow."""
        self.nodes_added -= self.change.saving(node, self.members)
        self.members[node] = carried
        values = [node.inputs[index] for index in carried if node.inputs[index].const is None]
        for value in values:
            self._reads[value] = self._reads.get(value, 0) + 1
        values += [value for value in node.outputs if value.uses]
        for value in values:
            is_made = value.producer in self.members
            price = self._exit_price(value) if is_made else self._entry_price(value, node)
            before, self._prices[value] = self._prices.get(value, 0), price
            if price != before:
                self.nodes_added += price - before
                self.traffic_added += (_weighed(price) - _weighed(before)) * self.change.traffic(value)
        return values

    def _entry_price(self, value: Value, reader: Node) -> int:
        entry = self._borders.entry(value, reader)
        if entry is None:
            return IMPOSSIBLE
        return len(entry.route) - entry.replaced * (self._reads[value] == len(value.uses))

    def _exit_price(self, value: Value) -> int:
        shortcuts, is_needed = self._outside_readers(value)
        steps: list[Step] = []
        replaced = 0
        for shortcut in shortcuts:
            steps += shortcut.route
            replaced += shortcut.replaced
        if is_needed:
            if (route := self._borders.exit(value)) is None:
                return IMPOSSIBLE
            steps += route
        counts = self._step_counts
        for step in steps:
            counts[step] = counts.get(step, 0) + 1
        for step in self._steps_out.get(value, ()):
            counts[step] -= 1
        self._steps_out[value] = steps
        return len(steps) - replaced

    def _outside_readers(self, value: Value) -> tuple[list[Bypass], bool]:
        """Return the ways to the readers that can use the new layout, and whether others need the old."""
        shortcuts, is_needed = [], False
        uses = value.uses
        for reader, index in sorted(uses, key=lambda use: use[0].order) if len(uses) > 1 else uses:
            if index in self.members.get(reader, ()):
                continue
            usable = index == 0 and reader.graph is value.graph and not reader.frozen
            shortcut = self._borders.shortcut(reader) if usable and reader not in self.members else None
            if shortcut is None:
                is_needed = True
            else:
                shortcuts.append(shortcut)
        return shortcuts, is_needed

    def price(self) -> int:
        return self.nodes_added + self.change.overhead(
            step for step, uses in self._step_counts.items() if uses
        )

    def stage(self, build: Builder) -> dict[Value, Value] | None:
        converted: dict[Value, Value] = {}
        replacements: dict[Value, Value] = {}
        for node in sorted(self.members, key=lambda member: member.order):
            inputs = list(node.inputs)
            for index in self.members[node]:
                value = inputs[index]
                if value.const is None and value not in converted:
                    entry = self._borders.entry(value, node)
                    assert entry is not None
                    converted[value] = follow(entry.route, entry.end, build)
                inputs[index] = converted.get(value, value)
            for old, new in zip(node.outputs, self.change.rebuild(node, inputs, build), strict=True):
                converted[old] = new
                shortcuts, is_needed = self._outside_readers(old)
                for shortcut in shortcuts:
                    replacements[shortcut.end] = follow(shortcut.route, new, build)
                if is_needed:
                    replacements[old] = follow(self._borders.exit(old) or [], new, build)
        # Reading a value that is to go would keep the old region alive beside the new.
        read = [value for node in build.staged for value in node.inputs] + list(replacements.values())
        if any(value in replacements or self._comes_from_members(value) for value in read):
            return None
        return replacements

    def _comes_from_members(self, value: Value) -> bool:
        """Tell whether a member makes the value, perhaps through layout nodes that a shortcut replaces."""
        maker = value.producer
        for _ in range(_LONGEST_BYPASS):
            if (
                maker is None
                or maker in self.members
                or maker.op not in REORDERING
                or len(maker.output.uses) > 1
            ):
                break
            maker = maker.inputs[0].producer
        return maker in self.members
