"""What all forms share: the recipe that chooses them, and the interface that writes one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from onnxfold.ir import Array, Value, derive
from onnxfold.passes.precision.quantize.layers import Layer, Read
from onnxfold.rewrite import Builder

T = TypeVar("T")
Range = tuple[float, float]


@dataclass(eq=False, repr=False)
class Recipe:
    """All that the lossy step needs. Names are those of the exact result."""

    forms: Mapping[str, str] = field(default_factory=dict)  # By weight.
    ranges: Mapping[str, Range] = field(default_factory=dict)  # Of activations, from calibration.
    balance: Mapping[str, Array] = field(default_factory=dict)  # By weight: a factor for each input channel.
    held: tuple[str, ...] = ()  # The outputs that have a budget, unless all have.
    lean: bool = False  # A stored weight is expanded in two steps, since a runtime holds the result of each.
    throughout: bool = False  # Every activation passes a Q/DQ pair, in place of `forms`.
    # In a probe, a layer has each of these forms behind an If, which a new input switches on.
    switched: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    scales: dict[tuple[str, str], Any] = field(default_factory=dict)  # Saves reading a weight twice.


class Form(ABC):
    """Writes one layer in one form, a reader at a time. The readers share what it stores."""

    name: ClassVar[str]
    computes: ClassVar[bool] = False  # Else only the file changes, and the runtime expands it at load.

    def __init__(self, layer: Layer, recipe: Recipe, build: Builder) -> None:
        self.layer, self.recipe, self.build = layer, recipe, build
        self.shape = layer.tensor.shape
        self.balance = recipe.balance.get(layer.value.name)  # The stored weight is divided by it.
        self.nbytes = 0  # Of what it has stored so far.

    @abstractmethod
    def fits(self) -> bool:
        """Tell whether the weight and its readers can take this form, whatever the target says."""

    @abstractmethod
    def write(self, read: Read) -> list[Value]:
        """Stage what replaces the reader's outputs."""

    def scales(self, compute: Callable[[Array], T]) -> T:
        key = (self.layer.value.name, self.name)
        if key not in self.recipe.scales:
            self.recipe.scales[key] = compute(self.layer.tensor.numpy())
        return self.recipe.scales[key]  # type: ignore[no-any-return]

    def stored(self, dtype: int, shape: tuple[int, ...], compute: Callable[[Array], Array]) -> Value:
        """Return a function of the weight as a constant, which is computed during export."""
        tensor = derive(dtype, shape, compute, self.layer.tensor)
        self.nbytes += tensor.nbytes
        return self.build.const(tensor, stem=self.layer.value.name)

    def times(self, x: Value, factors: Array | None) -> Value:
        return x if factors is None else self.build.op("Mul", x, self.factor(factors))

    def factor(self, array: Array) -> Value:
        self.nbytes += array.nbytes
        return self.build.const(array, stem="scale")
