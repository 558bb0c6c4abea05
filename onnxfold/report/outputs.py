"""The order in which views list a model's outputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Output = Mapping[str, Any]

# A report knows only names. Exporters write present.0.key, past_key_values.0, new_k_cache and the like.
_CACHE = re.compile(r"(?<![a-z])(presents?|past|pkv|kv|caches?|cached|key_values?)(?![a-z])", re.IGNORECASE)


def main_first(outputs: Sequence[Output], share: Callable[[Output], float], limit: int) -> list[Output]:
    """Return at most `limit` outputs, with the caches last. `share` is the error over what is allowed.

    Those that stay are the first main output, those that fail, the other main ones, and then the worst.
    """
    ordered = sorted(outputs, key=_is_cache)
    if len(ordered) <= limit:
        return ordered
    rest = sorted(ordered[1:], key=lambda output: (share(output) <= 1, _is_cache(output), -share(output)))
    kept = sorted([ordered[0], *rest[: limit - 1]], key=lambda output: -share(output))
    return sorted(kept, key=_is_cache)


def _is_cache(output: Output) -> bool:
    return _CACHE.search(output["name"]) is not None
