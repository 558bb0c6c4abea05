"""Find the node at which a candidate fails in another runtime, by running ever smaller parts of it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

from onnx import NodeProto

from onnxfold.runtimes.isolated import Refusal
from onnxfold.verification.elsewhere.distance import PLAIN_ROUNDING, WRONG
from onnxfold.verification.elsewhere.pieces import Outcome, Pieces
from onnxfold.verification.probes.protos import all_nodes, names_read

_MOST_SUSPECTS = 6
_MOST_UNDECIDED = 4

Test = Callable[[Outcome], bool | None]  # Whether a part shows the fault; None if it cannot tell.


def blame_refusal(pieces: Pieces, refusal: Refusal) -> list[str]:
    """Return a result of each node that may be to blame, the likeliest first."""
    graph = pieces.model.proto.graph
    for node in all_nodes(graph) if refusal.node else ():
        if refusal.node == node.name or refusal.node in node.output:
            return [_result(node)]
    search, outputs = _Bisection(pieces), [info.name for info in graph.output]
    # A part may be refused for another cause, even for ending where a converter expects more.
    alike = search.narrow(outputs, lambda part: bool(part.refusal) and _gist(part.refusal) == _gist(refusal))
    return alike or search.narrow(outputs, lambda part: bool(part.refusal)) or search.last(outputs)


def blame_difference(pieces: Pieces, tensor: str) -> list[str]:
    """A step, such as Floor, makes much of a small error, so where that arises is the likelier place."""
    search = _Bisection(pieces)
    found = search.narrow([tensor], partial(_is_off, WRONG)) or search.last([tensor])
    flow = pieces.model.flow
    if found and found[0] in flow.below(flow.steps).union(flow.steps):
        found = search.narrow(found[:1], partial(_is_off, PLAIN_ROUNDING)) + found
    return list(dict.fromkeys(found))


def _is_off(limit: float, part: Outcome) -> bool | None:
    return None if part.refusal else any(gap.peak > limit for gap in part.gaps.values())


class _Bisection:
    """A set of nodes is an integer, with a bit for each position in the graph."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._nodes = pieces, list(pieces.model.proto.graph.node)
        self._above: dict[str, int] = {}  # The nodes that a tensor needs.
        for position, node in enumerate(self._nodes):
            needed = self._union(names_read(node)) | 1 << position
            self._above.update(dict.fromkeys(filter(None, node.output), needed))
        read = {name for node in self._nodes for name in names_read(node)}
        read.update(info.name for info in pieces.model.proto.graph.output)
        self._cuts = [name for name in self._above if name in read]

    def narrow(self, tensors: Sequence[str], shows_fault: Test) -> list[str]:
        """Return the suspects among what these tensors need; none if no part shows the fault."""
        suspects, flow, has_shown = self._union(tensors), self._pieces.model.flow, False
        # Sizes and indices come last: converters fold them into their readers, and refuse them alone.
        data = [name for name in self._cuts if name in flow.parents and flow.rounding[name]]
        for cuts in (data, list(self._cuts)):
            undecided = 0
            while undecided < _MOST_UNDECIDED and (cut := self._halving(cuts, suspects)):
                cuts.remove(cut)
                part = self._pieces.up_to(cut)
                verdict = None if part is None else shows_fault(part)
                if verdict is None:
                    undecided += 1
                else:
                    suspects &= self._above[cut] if verdict else ~self._above[cut]
                    has_shown = has_shown or verdict
        return self._listed(suspects) if has_shown else []

    def last(self, tensors: Sequence[str]) -> list[str]:
        """With no fault in any part, it lies in the nodes that end the model."""
        ends = [self._above[name].bit_length() - 1 for name in tensors if name in self._above]
        return self._listed(sum(1 << position for position in set(ends)))

    def _halving(self, cuts: Sequence[str], suspects: int) -> str | None:
        total = suspects.bit_count()
        shares = {name: (self._above[name] & suspects).bit_count() for name in cuts}
        telling = [name for name, share in shares.items() if 0 < share < total]
        return min(telling, key=lambda name: abs(2 * shares[name] - total), default=None)

    def _union(self, tensors: Sequence[str]) -> int:
        nodes = 0
        for name in tensors:
            nodes |= self._above.get(name, 0)
        return nodes

    def _listed(self, suspects: int) -> list[str]:
        nodes = [node for position, node in enumerate(self._nodes) if suspects >> position & 1]
        return [_result(node) for node in reversed(nodes[-_MOST_SUSPECTS:])]


def _result(node: NodeProto) -> str:
    return next(filter(None, node.output), "")


def _gist(refusal: Refusal | None) -> str:
    """The start of a message, without the numbers that runtimes give to nodes."""
    return re.sub(r"\d+", "", refusal.reason)[:60] if refusal else ""
