"""Compare sizes as they are on regular inputs, where the user has accepted that limit."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ir.dim import Atom, Poly, symbol
from onnxfold.ir.dim_math import substitute
from onnxfold.passes.common.opset_options import OpsetOptions
from onnxfold.rewrite import Context

_NO_NAME = ("", "?", "-1", "None", "unk", "unknown")


@dataclass(frozen=True, eq=False, repr=False)
class AttentionOptions:
    regular_inputs: bool = field(
        default=False,
        metadata={"help": "Assume that batch and sequence are not empty, and that dims of one name agree. "
                  "--opset implies it."},
    )  # fmt: skip
    float16: bool = field(
        default=False,
        metadata={
            "help": "Fuse float16 too, which onnxruntime then computes less exactly. --opset implies it."
        },
    )


def assumes_regular_inputs(context: Context) -> bool:
    return context.options(AttentionOptions).regular_inputs or _asks_for_opset(context)


def accepts_float16(context: Context) -> bool:
    return context.options(AttentionOptions).float16 or _asks_for_opset(context)


def _asks_for_opset(context: Context) -> bool:
    """A target's highest opset also converts, but is no request for the operators of that opset."""
    return context.options(OpsetOptions).opset not in (0, context.target and context.target.max_opset)


class Sizes:
    """Shapes as they are proved; with `assume`, as they are once no dim is 0 and equal names agree."""

    def __init__(self, assume: bool) -> None:
        self.assume = assume
        self._symbols: dict[str | Atom, Dim] = {}

    def of(self, value: Value) -> Shape | None:
        return value.shape if value.shape is None or not self.assume else tuple(map(self.dim, value.shape))

    def dim(self, size: Dim) -> Dim:
        if not self.assume or not isinstance(size, Poly):
            return size
        try:
            return substitute(size, {atom: self._regular(atom) for atom in sorted(size.symbols)})
        except ZeroDivisionError:
            return size

    def bind_to_last_operand(self, concat: Node) -> None:
        """What is appended to a cache is not empty on regular inputs, so it decides the other sizes."""
        joined, last = concat.output.shape or (), self.of(concat.inputs[-1]) or ()
        for axis, (size, own) in enumerate(zip(joined, last, strict=False)):
            atom = size.atom if isinstance(size, Poly) and axis != concat.attr("axis") % len(joined) else None
            if atom is not None and not atom.kind and atom.name in _NO_NAME:
                self._symbols[atom] = own

    def _regular(self, atom: Atom) -> Dim:
        key = atom if atom.name in _NO_NAME else atom.name
        if key not in self._symbols:
            self._symbols[key] = symbol(atom.name, atom.low or 1, max(atom.high, 1))
        return self._symbols[key]
