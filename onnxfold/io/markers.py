"""Short stand-ins that take the place of payloads, as `raw_data`, while protobuf handles the rest."""

from __future__ import annotations

import os
from typing import Generic, TypeVar

T = TypeVar("T")

_PREFIX_BYTES = 16
MARKER_BYTES = _PREFIX_BYTES + 8


class Markers(Generic[T]):
    """Gives each item a marker. The prefix is random, so that no model can hold one by itself."""

    def __init__(self) -> None:
        self.prefix = os.urandom(_PREFIX_BYTES)
        self.items: list[T] = []

    def add(self, item: T) -> bytes:
        self.items.append(item)
        return self.prefix + (len(self.items) - 1).to_bytes(8, "little")

    def get(self, raw_data: bytes) -> T | None:
        if not raw_data.startswith(self.prefix):
            return None
        return self.items[int.from_bytes(raw_data[_PREFIX_BYTES:], "little")]
