"""Choose the feeds for a check, by trying them on the source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxfold.ir import Model, Node, dtypes
from onnxfold.runtimes import RunError, Values
from onnxfold.verification.inputs.conditions import Conditions, variations_for
from onnxfold.verification.inputs.feeds import FeedMaker, FeedSpec, settings_of
from onnxfold.verification.inputs.repair import repairs
from onnxfold.verification.probes.branches import Branch
from onnxfold.verification.probes.flow import HEAD_DEPTH, is_layer
from onnxfold.verification.tolerance import is_float

_FIRST_ATTEMPTS = 400  # Most failed runs end at an early node.
_LATER_ATTEMPTS = 24
_MOST_ELEMENTS = 1 << 24  # In a feed, unless the model's fixed dims ask for more.
_MOST_CASES = 24
_MOST_FLAGS = 4
_LIGHT_ELEMENTS = 100_000
_LIGHT_SECONDS = 0.1  # Few weights and small inputs can still mean much work.
_QUICK_SECONDS = 0.03
_FEW_ELEMENTS = 25_000_000
_CHEAP_SECONDS = 0.002
_COSTLY_SECONDS = 0.15  # For a run at the tiny sizes.


class MisfitError(RunError):
    """A run gave an inner value that does not fit the input made of it. `fitted` dims were right."""

    def __init__(self, name: str, size: int, wanted: int, fitted: int) -> None:
        cause = f"a dim of size {size} that must be {wanted}, in the new input {name!r}"
        super().__init__(cause, sizes=(size, wanted))
        self.fitted = fitted


@dataclass
class Case:
    """One run of the source."""

    feed: Values
    outputs: Values
    taken: frozenset[Branch]
    cost: float  # Estimated seconds, by which runs are chosen.
    seconds: float  # Of processor time, which only sets limits.
    elements: float  # Estimated, of all tensors outside loops.
    spec: FeedSpec | None = None

    @property
    def is_small(self) -> bool:
        """Whether all tensors fit in memory. The estimate misses broadcasts, but the clock shows them."""
        is_as_foreseen = self.seconds < _QUICK_SECONDS + 3 * self.cost
        return self.seconds < _QUICK_SECONDS or (is_as_foreseen and self.elements < _FEW_ELEMENTS)


class Search:
    """Finds feeds on which the source runs. A light model, cheap to run, gets more of them.

    Another that `predicts_sizes` starts on tiny ones, since only a run tells what it costs.
    """

    def __init__(
        self,
        model: Model,
        maker: FeedMaker,
        run: Callable[[Values], Case],
        is_light: bool,
        predicts_sizes: bool = False,
    ) -> None:
        self.maker, self.signature, self._run = maker, maker.signature, run
        self._nodes: dict[str, tuple[int, Node]] = {}
        for top in model.graph:
            for node in top.walk():
                self._nodes[node.name] = (len(self._nodes), node)
        self._flags = [s.name for s in self.signature.inputs if s.dtype == dtypes.BOOL and settings_of(s)]
        self._starts_tiny = predicts_sizes and not is_light and bool(self.signature.open)
        self._start = self.signature.preferred(0, self._starts_tiny)
        self._tried: set[str] = set()
        self._failed: dict[str, RunError] = {}
        self.too_large: dict[str, int] = {}  # Sizes that failed where a smaller one ran.
        self._most_elements = max(_MOST_ELEMENTS, 4 * maker.elements(FeedSpec(self._start)))
        self.is_light, self.is_costly, self.tried_wide = is_light, False, False
        self.cases: list[Case] = []

    def find_basics(self, test_sizes: Sequence[Mapping[str, int]] = ()) -> None:
        """Find two feeds that differ in every size that can, and one with each of these sizes.

        Raises RunError if none runs.
        """
        free = self.signature.free
        wanted = [{key: size for key, size in sizes.items() if key in free} for sizes in test_sizes]
        if wanted:
            self._start |= wanted[0]
            largest = max(self.maker.elements(FeedSpec(self._start | sizes)) for sizes in wanted)
            self._most_elements = max(self._most_elements, largest)
        start = FeedSpec(self._start, floats="quiet" if self._starts_tiny else "normal")
        first = self._without_nan(self.repaired(start, _FIRST_ATTEMPTS, self._most_elements))
        self.cases.append(first)
        self.is_light = self.is_light and self.maker.elements(self.base) <= _LIGHT_ELEMENTS
        self.is_light = self.is_light and first.cost <= _LIGHT_SECONDS
        self.is_costly = self._starts_tiny and first.cost > _COSTLY_SECONDS
        has_mask = any(info.role.is_mask for info in self.signature.inputs)
        if self.signature.free or (self.signature.inputs and (self.is_light or has_mask)):
            self._keep(self._second())
        for sizes in wanted[1:]:
            if not any(case.spec and sizes.items() <= case.spec.sizes.items() for case in self.cases):
                self._keep(self.attempt(replace(self.base, sizes=self.base.sizes | sizes, draw=2)))
        for info in self.signature.inputs:
            for setting in () if info.name in self.maker.pins else settings_of(info):
                if not any(np.all(case.feed[info.name] == setting) for case in self.cases):
                    self._keep(self._mended(replace(self.base, choices={info.name: setting})))

    def find_extremes(self, wide_values: bool) -> None:
        """Add odd and least sizes, and values that reach clipping. Other models get them as edge cases."""
        if not self.is_light or not self.signature.inputs:
            return
        if self.signature.free:
            paths = {case.taken: case for case in reversed(self.cases) if case.spec}
            for case in reversed(paths.values()):
                assert case.spec is not None
                self._find_odd(case.spec, case.cost)
                self._keep(next(filter(None, map(self.attempt, self.least(case.spec))), None))
        elif self.signature.is_tabular:  # One row a run reaches few of a tree's leaves.
            for draw in range(5, _MOST_CASES):
                self._keep(self.attempt(replace(self.base, draw=draw)))
        if wide_values and self.base.floats == "normal":
            self.tried_wide = True
            wide = self.attempt(replace(self.base, floats="wide", draw=3))
            self._keep(wide if wide and _nan_share(wide, infinite=True) == 0 else None)
        flags = self._flags
        for name in flags[:_MOST_FLAGS] if len(flags) > 1 else ():  # So far they were all off or all on.
            self._keep(self.attempt(replace(self.base, choices={flag: flag == name for flag in flags})))

    def _find_odd(self, spec: FeedSpec, seconds: float) -> None:
        """Add larger sizes that leave remainders. If that is costly or fails, the batch grows by itself."""
        sizes = self.signature.sizes
        odd = {
            key: size + (sizes[key].kind == "spatial" and sizes[key].given is None)
            for key, size in self.signature.preferred(2).items()
        }
        odd |= {key: spec.sizes[key] for key, size in self.too_large.items() if odd[key] >= size}
        growth = self.maker.elements(replace(spec, sizes=odd)) / max(self.maker.elements(spec), 1)
        batch = {key: n for key, n in odd.items() if sizes[key].kind == "batch" and n != spec.sizes[key]}
        if seconds * growth > _LIGHT_SECONDS:
            odd |= {key: spec.sizes[key] for key in batch}
        found = self.attempt(replace(spec, sizes=odd, draw=2)) if odd != spec.sizes or not batch else None
        self._keep(found)
        if batch and not (found and batch.items() <= odd.items()):
            batches = (replace(each, sizes=each.sizes | batch, draw=2) for each in (*self.least(spec), spec))
            self._keep(next(filter(None, map(self.attempt, batches)), None))

    def find_branches(self, branches: list[Branch]) -> None:
        """Add feeds for the branches not yet taken. A new feed may open the way to inner branches."""
        attempts = 60 if self.is_light else 8
        conditions = Conditions([info.value for info in self.signature.inputs])
        for case in self.cases:
            reached = {branch.node for branch in case.taken}
            for branch in branches:
                if case.spec is None or branch.node not in reached or self._has_taken(branch):
                    continue
                causes = conditions.causes_of(self._nodes[branch.node][1].inputs[0])
                for spec in variations_for(causes, self.maker, case.spec):
                    if repr(spec) in self._tried:
                        continue
                    if (attempts := attempts - 1) < 0:
                        return
                    found = self._mended(spec) if spec.sizes == case.spec.sizes else self.attempt(spec)
                    if found and not all(map(self._has_taken, found.taken)):
                        self._keep(found)
                    if self._has_taken(branch):
                        break

    @property
    def base(self) -> FeedSpec:
        assert self.cases[0].spec is not None
        return self.cases[0].spec

    def unvaried(self) -> list[tuple[str, int]]:
        """Return the label and the value of each size that had only one."""
        signature, specs = self.signature, [case.spec for case in self.cases if case.spec]
        tried = [signature.with_sums(spec.sizes) if spec.sums else spec.sizes for spec in specs]
        fixed = [key for key in signature.open if len({sizes[key] for sizes in tried}) == 1]
        return [(signature.sizes[key].label, tried[0][key]) for key in fixed]

    def attempt(self, spec: FeedSpec) -> Case | None:
        try:
            return self._case(spec) if self.maker.elements(spec) <= self._most_elements else None
        except RunError:
            return None

    def repaired(self, spec: FeedSpec, attempts: int, most_elements: int, frugal: bool = False) -> Case:
        """Change a spec until it runs, always going on from the run that got furthest.

        `frugal`: after a failure behind the first learned layers, a much larger run is too costly a guess.
        """
        leads: dict[int, tuple[RunError, Iterator[FeedSpec]]] = {}
        current: FeedSpec | None = spec
        seen = {repr(spec)}
        while current is not None and attempts:
            attempts -= 1
            try:
                return self._case(current)
            except RunError as error:
                if error.exhausted and len(seen) == 1:
                    raise
                depth, node = self._nodes.get(error.node or "", (-1, None))
                depth = len(self._nodes) + error.fitted if isinstance(error, MisfitError) else depth
                leads.setdefault(depth, (error, repairs(self.signature, current, error, node)))
                if frugal and self._layers_before(depth) > HEAD_DEPTH:
                    most_elements = min(most_elements, 3 * self.maker.elements(spec) // 2 + 4096)
                attempts //= 4 if error.exhausted else 1
            changes = (change for depth in sorted(leads, reverse=True) for change in leads[depth][1])
            fitting = (change for change in changes if self.maker.elements(change) <= most_elements)
            current = next((change for change in fitting if repr(change) not in seen), None)
            seen.add(repr(current))
        raise leads[max(leads)][0]

    def _layers_before(self, depth: int) -> int:
        return sum(is_layer(node.op) for place, node in self._nodes.values() if place < depth)

    def _mended(self, spec: FeedSpec, attempts: int = _LATER_ATTEMPTS, frugal: bool = False) -> Case | None:
        try:
            return self.repaired(spec, attempts, 4 * self.maker.elements(spec) + 4096, frugal)
        except RunError:
            return None

    def _case(self, spec: FeedSpec) -> Case:
        self._tried.add(key := repr(spec))
        if key not in self._failed:
            try:
                return replace(self._run(self.maker.make(spec)), spec=spec)
            except RunError as error:
                self._failed[key] = error.with_traceback(None)
        raise self._failed[key]

    def _keep(self, case: Case | None) -> None:
        if case is not None and len(self.cases) < _MOST_CASES:
            self.cases.append(case)

    def _has_taken(self, branch: Branch) -> bool:
        return any(branch in case.taken for case in self.cases)

    def _without_nan(self, case: Case) -> Case:
        """Look for values within the domains of the model's logarithms, roots and exponentials."""
        for style in ("positive", "above one", "small"):
            if _nan_share(case) and case.spec and case.feed:
                other = self.attempt(replace(case.spec, floats=style))
                case = other if other and _nan_share(other) < _nan_share(case) else case
        return case

    def _second(self) -> Case | None:
        start, wanted = self._start, self.signature.preferred(1, self.is_costly)
        flags = dict.fromkeys(self._flags, True)
        # Flags go with the sizes, as a decoder's does with its cache. Sizes that had to be mended stay.
        sizes = {key: wanted[key] if size == start[key] else size for key, size in self.base.sizes.items()}
        spec = replace(self.base, draw=1)
        if spec.floats == "quiet" and not self.is_costly:
            spec = replace(spec, floats="normal")
        best = self.attempt(replace(spec, sizes=sizes, choices=flags)) if flags else None
        best = best or self._mended(replace(spec, sizes=sizes), 5, frugal=self.cases[0].cost > _CHEAP_SECONDS)
        spec = best.spec if best and best.spec else spec
        # Sizes that are equal may have to be, so they move together first.
        groups: dict[int, list[str]] = defaultdict(list)
        for key in self.signature.open:
            if not (spec.sums and self.signature.sizes[key].terms):
                groups[self.base.sizes[key]].append(key)
        alone = [[key] for keys in groups.values() if len(keys) > 1 for key in keys]
        for keys in [*groups.values(), *alone][:16]:
            old = self.base.sizes[keys[0]]
            if all(spec.sizes[key] != old for key in keys):
                continue
            unit, failed = self.signature.sizes[keys[0]].unit, []
            for new in dict.fromkeys((wanted[keys[0]], old + unit, 2 * old, old // 2 or 3)):
                changed = replace(spec, sizes=spec.sizes | dict.fromkeys(keys, new))
                if new != old and (found := self.attempt(changed)):
                    best, spec = found, changed
                    break
                if new > old and len(keys) == 1:
                    failed.append(new)
            if failed and spec.sizes[keys[0]] <= old:
                self.too_large[keys[0]] = min(failed)
        return best or self.attempt(spec)

    def least(self, spec: FeedSpec) -> Iterator[FeedSpec]:
        """Yield small sizes, the least first. Edges weigh most in a small input, and 1 broadcasts."""
        sizes = self.signature.sizes
        open_keys = [key for key in self.signature.open if spec.sizes[key] > 1]
        unmended = [key for key in open_keys if not self.was_mended(key)]
        for keys in filter(None, dict.fromkeys(map(tuple, (open_keys, unmended)))):
            # Two thirds of the stride leaves a remainder at every halving, so windows reach into padding.
            for thirds, floor in ((2, 1), (3, 2), (6, 3)):
                least = {key: max(sizes[key].unit * thirds // 3, floor) for key in keys}
                yield replace(spec, sizes=spec.sizes | least, draw=4)

    def was_mended(self, key: str) -> bool:
        """Tell whether the first choice of a size failed, so that it probably cannot vary."""
        return self.base.sizes[key] != self._start[key]


def _nan_share(case: Case, infinite: bool = False) -> float:
    floats = [value for value in case.outputs.values() if is_float(value) and value.size]
    return sum(float(np.mean(~np.isfinite(value) if infinite else np.isnan(value))) for value in floats)
