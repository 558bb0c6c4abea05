"""Carry a merged layer on through what each of its parts does next, and only then split it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ops.traits import UNARY
from onnxfold.passes.algebra.identities import keeps_shape
from onnxfold.passes.common.matching import operand_orders, with_constant
from onnxfold.passes.layers.dense import as_row
from onnxfold.rewrite import Builder


class Lanes:
    """Values that lie side by side in `merged`, along a negative axis."""

    def __init__(
        self, merged: Value, layers: Sequence[Node], widths: Sequence[int], axis: int, build: Builder
    ) -> None:
        self._merged = merged
        self._values = [layer.output for layer in layers]
        self._widths = list(widths)
        self._axis = axis
        self._build = build
        self._saved = len(layers) - 2  # One layer and the Split are new.

    def split(self) -> dict[Value, Value] | None:
        """Return the replacement of each lane, if the graph gets smaller."""
        if self._merged.rank is None and self._build.opset < 11:
            return None
        while (
            self._take_unary() or self._take_shared_scale() or any(map(self._take_constants, ("Mul", "Add")))
        ):
            pass
        if self._saved < 1 and not self._all_split_into_heads():
            return None
        return dict(zip(self._values, self._build.split(self._merged, self._widths, self._axis), strict=True))

    def _readers(self, *ops: str) -> list[Node]:
        """Return each lane's only reader, or nothing unless all lanes have one of the same operator."""
        found = [reader for value in self._values if (reader := value.sole_user(*ops)) is not None]
        alike = len(set(found)) == len(self._values) and len({reader.op for reader in found}) == 1
        return found if alike else []

    def _advance(self, merged: Value, readers: Sequence[Node | None]) -> bool:
        self._merged = merged
        self._values = [v if r is None else r.output for v, r in zip(self._values, readers, strict=True)]
        self._saved += sum(reader is not None for reader in readers) - 1
        return True

    def _take_unary(self) -> bool:
        readers = self._readers(*UNARY)
        if len({(reader.attribute_key(), *reader.inputs[1:]) for reader in readers}) != 1:
            return False
        if not all(value.const is not None or not value.name for value in readers[0].inputs[1:]):
            return False
        return self._advance(self._build.like(readers[0], self._merged, *readers[0].inputs[1:]), readers)

    def _take_constants(self, op: str) -> bool:
        """Lanes without such a node get a neutral operand."""
        if self._axis != -1 or self._values[0].dtype not in dtypes.FLOATS:
            return False
        readers: list[Node | None] = []
        rows: list[Array] = []
        for value, width in zip(self._values, self._widths, strict=True):
            reader = value.sole_user(op)
            operands = None if reader is None else with_constant(reader)
            row = (
                as_row(operands[1], width)
                if operands is not None and keeps_shape(operands[1], value)
                else None
            )
            readers.append(None if row is None else reader)
            rows.append(np.full(width, 1.0 if op == "Mul" else -0.0) if row is None else row)
        # A lone factor is better off in the weights, where it can still go after the merge.
        if sum(reader is not None for reader in readers) < (len(readers) if op == "Mul" else 1):
            return False
        operand = self._build.const(np.concatenate(rows), self._values[0].dtype, stem=op.lower())
        return self._advance(self._build.op(op, self._merged, operand), readers)

    def _take_shared_scale(self) -> bool:
        """Dynamic quantization multiplies each lane by `input scale * constant`."""
        readers = self._readers("Mul") if self._axis == -1 else []
        shared, rows = set(), []
        for reader, value, width in zip(readers, self._values, self._widths, strict=False):
            factor = next(other for own, other in operand_orders(reader) if own is value)
            product = factor.made_by("Mul")
            operands = None if product is None else with_constant(product)
            if operands is None or operands[0].shape != () or (row := as_row(operands[1], width)) is None:
                return False
            if not keeps_shape(factor, value):
                return False
            shared.add(operands[0])
            rows.append(row)
        if len(shared) != 1:
            return False
        build = self._build
        scale = build.op("Mul", shared.pop(), build.const(np.concatenate(rows), stem="scale"))
        return self._advance(build.op("Mul", self._merged, scale), readers)

    def _all_split_into_heads(self) -> bool:
        """Equal Reshapes after a Split are merged later, which pays for the Split."""
        readers = self._readers("Reshape")
        if self._saved < 0 or len({reader.inputs[1] for reader in readers}) != 1:
            return False
        heads = (readers[0].output.shape or ())[-2:]
        return len(heads) == 2 and all(heads[0] * heads[1] == width for width in self._widths)
