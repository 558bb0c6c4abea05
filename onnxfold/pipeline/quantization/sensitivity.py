"""Share out the error among the layers, by switching some of them to a form and running the model.

Loads are squared errors, in units of the budget.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

_NEGLIGIBLE = 0.01  # A group with a smaller load is not looked into.
_HOPELESS = 1e6


def attribute(
    layers: Mapping[str, Hashable],
    total: float,
    prior: Mapping[str, float],
    load_of: Callable[[Sequence[str]], float],
    trials: int,
) -> dict[str, float]:
    """Return each layer's load. `layers` gives their kinds in order, and all together have the load `total`.

    With fewer trials than layers, neighbours of a kind are measured together, and the worst groups halved.
    Within a group, loads follow the `prior`.
    """
    groups = [(min(total, _HOPELESS), list(layers))]
    if total > 0 and len(layers) > 1 and trials > 1:
        parts = [[name] for name in layers] if len(layers) <= trials else _parts(layers, trials // 2)
        groups = [(min(load_of(part), _HOPELESS), part) for part in parts]
        for _ in range((trials - len(parts)) // 2):
            worst = max(groups, key=lambda group: group[0] * (len(group[1]) > 1))
            if worst[0] <= _NEGLIGIBLE or len(worst[1]) == 1:
                break
            groups.remove(worst)
            middle = len(worst[1]) // 2
            groups += [
                (min(load_of(half), _HOPELESS), half) for half in (worst[1][:middle], worst[1][middle:])
            ]
    known = [prior[name] for name in layers if name in prior]
    usual = sum(known) / len(known) if known else 1.0
    loads: dict[str, float] = {}
    for load, part in groups:
        weights = [prior.get(name, usual) + 1e-12 for name in part]
        loads |= {name: load * weight / sum(weights) for name, weight in zip(part, weights, strict=True)}
    return loads


def _parts(layers: Mapping[str, Hashable], count: int) -> list[list[str]]:
    kinds: dict[Hashable, list[str]] = {}
    for name, kind in layers.items():
        kinds.setdefault(kind, []).append(name)
    runs = list(kinds.values()) if len(kinds) <= count else [list(layers)]
    pieces = [1] * len(runs)
    for _ in range(count - len(runs)):
        pieces[max(range(len(runs)), key=lambda at: len(runs[at]) / pieces[at])] += 1
    return [
        run[start : start + size]
        for run, number in zip(runs, pieces, strict=True)
        for size in [math.ceil(len(run) / number)]
        for start in range(0, len(run), size)
    ]
