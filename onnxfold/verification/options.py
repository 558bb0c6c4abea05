"""What the check is told of the data, and of how an edited model maps to its source."""

from __future__ import annotations

from dataclasses import dataclass

from onnxfold.settings.options import DataSource, Edits

Data = DataSource | tuple[DataSource, ...]


@dataclass(eq=False, repr=False)
class InterfaceEdits(Edits):
    """How an edited result maps to its source. Each pin is an array of its input's type by now."""

    trust_dim_names: bool = False  # The result need only hold where dims of one name are equal.

    @property
    def fixed_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """The sizes that inputs now have, with None for a dim that stays dynamic."""
        return {
            name: tuple(dim if isinstance(dim, int) else None for dim in dims)
            for name, dims in self.input_shape.items()
        }
