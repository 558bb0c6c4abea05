"""Passes, the rules in them, and the table that finds them by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeAlias

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.tuples import NamedTuple

if TYPE_CHECKING:
    from onnxfold.ir import Node, Value
    from onnxfold.rewrite.builder import Builder
    from onnxfold.rewrite.context import Context
    from onnxfold.rewrite.patch import Patch

ANY_OPERATOR = "*"

# What replaces the node's first output; or old values, of any nodes, and what replaces each;
# or a reason for leaving the node alone that the user should see; or None.
Outcome: TypeAlias = "Value | Mapping[Value, Value] | str | None"
RuleFunction: TypeAlias = "Callable[[Node, Builder], Outcome]"
StepFunction: TypeAlias = "Callable[[Context], bool]"
Guard: TypeAlias = "Callable[[Patch, Context], bool]"
Finisher: TypeAlias = "Callable[[Context], None]"


class Phase(IntEnum):
    """When a pass starts. Its rules then stay active."""

    EDIT = 0  # Changes to the interface.
    SIMPLIFY = 1  # Removes and normalizes, and hides no pattern from the later phases.
    OPSET = 2
    LOWER = 3
    FUSE = 4
    COMPACT = 5  # Saves nodes in ways that would hide a pattern from a fusion.
    TUNE = 6  # Other spellings of the finished graph, which only timing can choose among.
    FIT = 7  # Lowers in ways that would hide a pattern from a fusion.
    PRECISION = 8


class Rule(NamedTuple):
    """A local rewrite. Its function reads the graph, stages nodes and never mutates."""

    name: str
    summary: str
    operators: tuple[str, ...]
    function: RuleFunction
    keeps_bits: bool
    may_round: bool  # Whether the driver must first ask what its results lead to.


@dataclass(eq=False, repr=False)
class Pass:
    """What users select: local rules, a step over the whole graph, or both."""

    name: str
    phase: Phase
    summary: str
    default: bool = True
    # A dataclass with a default for each field: bool, int, float, str or tuple[str, ...].
    # Each field's `metadata["help"]` describes it.
    options: type[Any] | None = None
    # The operators that a lowering takes away. While it is on, no rule may bring them back.
    removes: tuple[str, ...] = ()
    calibrated: bool = False  # It reads `Plan.ranges`, which the pipeline must first measure.
    rules: list[Rule] = field(default_factory=list)
    steps: list[StepFunction] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    finishers: list[Finisher] = field(default_factory=list)

    def rule(
        self, *operators: str, keeps_bits: bool = False, exact: bool = False
    ) -> Callable[[RuleFunction], RuleFunction]:
        """Add a rule that is tried on these operators. Its docstring's first line goes into the docs.

        `exact` says that each result comes from the same arithmetic on the same numbers. Any other rule
        may round differently, and is refused where that could matter. `keeps_bits` says more: no arithmetic
        is even merged or moved. Only such rules are tried on frozen nodes.
        """

        def register(function: RuleFunction) -> RuleFunction:
            name, may_round = name_of(function), not (exact or keeps_bits)
            self.rules.append(Rule(name, summary_of(function), operators, function, keeps_bits, may_round))
            return function

        return register

    def step(self, function: StepFunction) -> StepFunction:
        """Add a function that edits the whole graph as the pass starts, and says whether it did."""
        self.steps.append(function)
        return function

    def guard(self, function: Guard) -> Guard:
        """Add a function that tells, from the first phase on, whether any rule's patch may be committed."""
        self.guards.append(function)
        return function

    def finish(self, function: Finisher) -> Finisher:
        """Add a function to call when all passes are done. It may tidy or report, and changes no node."""
        self.finishers.append(function)
        return function


PASSES: dict[str, Pass] = {}
# By operator: the functions that register more of its rules, each with the first opset that they suit.
DEFERRED: dict[str, list[tuple[Callable[[], None], int]]] = {}


def load_deferred(op: str, opset: int) -> bool:
    """Register the rules that have waited for this operator, and tell whether it has such."""
    loaders = [load for load, since in DEFERRED.get(op, ()) if opset >= since]
    for load in loaders:
        load()
    return bool(loaders)


def define_pass(name: str, phase: Phase, summary: str, **details: Any) -> Pass:
    """Register a pass."""
    if name in PASSES or name == "none":
        raise OptionError(f"The pass name {name!r} is taken.")
    PASSES[name] = Pass(name, phase, summary, **details)
    return PASSES[name]


_USER_PASSES: set[str] = set()


def user_rule(operators: tuple[str, ...], name: str) -> Callable[[RuleFunction], RuleFunction]:
    """Return a decorator that adds a rule to a user's pass, or replaces one of the same name there."""
    if not operators or not all(isinstance(op, str) for op in operators):
        raise OptionError('A rule needs the operators that it is tried on, as in rule("Relu", name=...).')

    def register(function: RuleFunction) -> RuleFunction:
        if name not in _USER_PASSES:
            define_pass(name, Phase.SIMPLIFY, summary_of(function), default=False)
            _USER_PASSES.add(name)
        rules = PASSES[name].rules
        rules[:] = [rule for rule in rules if rule.name != name_of(function)]  # As a notebook does it.
        # Like a lowering, it is the user's own request.
        return PASSES[name].rule(*operators, exact=True)(function)

    return register


def find_pass(name: str) -> Pass:
    if name not in PASSES:
        raise OptionError(f"Unknown pass {name!r}.{did_you_mean(name, PASSES)} `onnxfold passes` lists them.")
    return PASSES[name]


def name_of(function: Callable[..., Any]) -> str:
    return function.__name__.strip("_").replace("_", "-")


def summary_of(function: Callable[..., Any]) -> str:
    return (function.__doc__ or "").strip().partition("\n")[0]
