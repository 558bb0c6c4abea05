"""What the caller gives or gets in place of one input or output. The edit and the check each act on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from onnxfold.tuples import NamedTuple

T = TypeVar("T")

_PAIRS = {"nhwc": "nchw", "hwc": "chw", "nwc": "ncw", "ndhwc": "ncdhw"}
# For each layout that a caller may ask for, the one that the source then has.
OTHER_LAYOUT = _PAIRS | {first: last for last, first in _PAIRS.items()}

# As numpy calls them.
ELEMENT_TYPES = (
    "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "bool",
)  # fmt: skip


class Port(NamedTuple):
    """Axes are the source's. An empty field changes nothing."""

    name: str
    new_name: str
    dtype: str = ""
    new_dtype: str = ""
    layout: str = ""  # The caller's.
    channel_axis: int = 0
    channels: tuple[int, ...] = ()  # For each of the source's channels, the caller's that it is.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    token_axis: int | None = None  # Only its last position is kept.

    @property
    def is_converted(self) -> bool:
        """Whether more than the name changes."""
        changes = (self.dtype != self.new_dtype, self.layout, self.channels, self.mean, self.std)
        return any(changes) or self.token_axis is not None

    @property
    def working_dtype(self) -> str:
        """The type in which the mean and the deviation are applied."""
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def channel_count(self) -> int:
        """0 where any number will do."""
        return max((len(each) for each in (self.channels, self.mean, self.std) if len(each) > 1), default=0)

    def for_caller(self, items: Sequence[T]) -> tuple[T, ...]:
        """Put one item for each of the source's axes in the order of the caller's."""
        if not self.layout or len(items) != len(self.layout):
            return tuple(items)
        return tuple(items[axis] for axis in reordering(OTHER_LAYOUT[self.layout], self.layout))


class Ports(NamedTuple):
    """Those that change, by their names in the source."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]


def reordering(layout: str, wanted: str) -> list[int]:
    """Return the axes of one layout in the order of another."""
    return [layout.index(letter) for letter in wanted]
