"""What one run of the driver is asked to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxfold.rewrite.registry import Pass, Phase
from onnxfold.target import DEFAULT_TARGET, Target
from onnxfold.tuples import NamedTuple

Ban = tuple[str, int]  # A rule's or a step's name, and the origin of the node that it must leave alone.
EVERYWHERE = -1


class Selected(NamedTuple):
    """A pass with its options. One chosen `by_target` lowers only what the target lacks."""

    definition: Pass
    options: Any = None
    by_target: bool = False

    @property
    def requested(self) -> bool:
        """Whether the user asked for its effect, which a rollback must then not take away."""
        return self.definition.phase in (Phase.EDIT, Phase.OPSET, Phase.PRECISION) or self.lowers

    @property
    def lowers(self) -> bool:
        return self.definition.phase in (Phase.LOWER, Phase.FIT)


class Plan(NamedTuple):
    """Rewriting is deterministic, so `stop_after` and `bans` can replay part of an earlier run."""

    passes: Sequence[Selected]
    target: Target = DEFAULT_TARGET
    trust_dim_names: bool = False
    keep_nodes: frozenset[str] = frozenset()
    keep_operators: frozenset[str] = frozenset()
    stop_after: int | None = None
    bans: frozenset[Ban] = frozenset()
    debug: bool = False  # Raise a rule's own failure, where a normal run warns and goes on.
    strict: bool = False  # Fail the run on it.
    ranges: Mapping[str, float] = {}  # From calibration: the largest magnitude of each tensor, by name.
    trace: Callable[[str], None] | None = None  # Gets a line for each rewrite, as it is committed.
    then: Sequence[Selected] = ()  # For a second run on the finished result, which no other pass joins.
    trust_value_info: bool = False
    # By origin: the lowering that is banned there, and why.
    excuses: Mapping[int, tuple[str, str]] = {}

    def banning(self, rule: str, origin: int) -> Plan:
        return self._replace(bans=self.bans | {(rule, origin)})

    def forbids(self, rule: str, origin: int = EVERYWHERE) -> bool:
        return (rule, origin) in self.bans or (rule, EVERYWHERE) in self.bans
