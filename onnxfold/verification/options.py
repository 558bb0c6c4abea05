"""What the check is told of the data, and of how an edited model maps to its source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfold.settings.options import DataSource, Edits
from onnxfold.settings.ports import Ports
from onnxfold.tuples import NamedTuple

Data = DataSource | tuple[DataSource, ...]


class Part(NamedTuple):
    """A model file as the user gave it."""

    path: Path
    names: Mapping[str, str] = {}  # What its values are called in the whole, where that differs.
    links: Mapping[str, str] = {}  # Its inputs that are fed with another value of the whole.


class Origin(NamedTuple):
    """What the check's source was itself made from: models that run in turn, behind converted ports."""

    parts: Sequence[Part]
    ports: Ports = Ports({}, {})
    pins: Mapping[str, Any] = {}


@dataclass(eq=False, repr=False)
class InterfaceEdits(Edits):
    """How an edited result maps to its source. Each pin is an array of its input's type by now."""

    trust_dim_names: bool = False  # The result need only hold where dims of one name are equal.
    test_sizes: Sequence[Mapping[str, int]] = ()  # Sizes of named dims that must be among the runs.
    origin: Origin | None = None

    @property
    def fixed_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """The sizes that inputs now have, with None for a dim that stays dynamic."""
        return {
            name: tuple(dim if isinstance(dim, int) else None for dim in dims)
            for name, dims in self.input_shape.items()
        }


class OpenedDim(NamedTuple):
    """A dim that is fixed in the source, and dynamic in the edited model."""

    name: str
    old: int
    new: int | None  # The size that it is then fixed at, if any.
    pairs: Sequence[tuple[str, int]]  # The inputs and axes that have it.
    is_batch: bool

    @property
    def axes(self) -> dict[str, int]:
        return dict(self.pairs)

    @property
    def label(self) -> str:
        return f"axis {self.pairs[0][1]} of {self.pairs[0][0]!r}"

    @property
    def test_sizes(self) -> tuple[int, ...]:
        """For a batch: the source's, and two that share no factor with it or with each other."""
        return (self.old, self.old + 1, 4 * self.old + 1) if self.new is None else (self.new,)
