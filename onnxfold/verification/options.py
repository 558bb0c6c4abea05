"""What steers a check, and how an edited model maps to its source."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from onnxfold.errors import OptionError

DataSource = Path | Mapping[str, Any]
Data = DataSource | tuple[DataSource, ...]


@dataclass(frozen=True)
class CheckOptions:
    """The user's choices. With the defaults, everything is worked out from the model."""

    data: Data | None = None
    test_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    rtol: float | None = None
    atol: float | None = None
    seed: int = 0
    provider: str | None = None  # None is the CPU. "cuda" and "CUDAExecutionProvider" both work.
    custom_ops: Sequence[Path] = ()
    timeout: float = 300.0  # Seconds for one comparison.
    memory_limit: int | None = None  # Bytes, besides mapped weights. None is half of the machine's.
    allow_outside_weights: bool = False

    def __post_init__(self) -> None:
        for name, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            if tolerance is not None and not 0 <= tolerance < math.inf:
                raise OptionError(f"{name} must be a finite number, 0 or more, not {tolerance}")
        for name, limit in (("time", self.timeout), ("memory", self.memory_limit)):
            if limit is not None and not limit > 0:
                raise OptionError(f"the check's {name} limit must be above 0, not {limit}")
        if self.seed < 0:
            raise OptionError(f"the seed must be 0 or more, not {self.seed}")


class InterfaceEdits(NamedTuple):
    """How the inputs and outputs of an edited result map to those of its source."""

    input_shapes: Mapping[str, tuple[int | None, ...]] = {}  # Dims now fixed.
    pins: Mapping[str, Any] = {}  # Inputs that became constants.
    inputs: tuple[str, ...] = ()  # Inner values that became inputs.
    outputs: tuple[str, ...] = ()  # The values that are now the outputs; empty if they are unchanged.
    frozen: bool = False  # Overridable initializers are no longer inputs.
    dim_sizes: Mapping[str, int] = {}  # Named dims now fixed.
    trust_dim_names: bool = False  # The result need only hold where dims of one name are equal.
