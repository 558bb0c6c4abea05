"""Compare sizes as they are on inputs that are not empty, where the user has accepted that limit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxfold.infer.inference import NO_NAME
from onnxfold.ir import Dim, Node, Shape, Value
from onnxfold.ir.dim import Atom, Poly, symbol
from onnxfold.ir.dim_math import substitute
from onnxfold.passes.common.opset_options import OpsetOptions
from onnxfold.passes.fuse.guarding import will_be_guarded
from onnxfold.rewrite import Context


@dataclass(eq=False, repr=False)
class AttentionOptions:
    regular_inputs: bool = field(
        default=False,
        metadata={"help": "Promise that batch and sequence are not empty, that dims of one name agree, and "
                  "that scores are never NaN. This saves the nodes that guard against such inputs."},
    )  # fmt: skip
    float16: bool = field(
        default=False,
        metadata={"help": "Fuse float16 too, where the target computes it less exactly. --opset implies it."},
    )


def accepted_sizes(context: Context) -> Sizes:
    """Return sizes under what the user has accepted."""
    regular = context.options(AttentionOptions).regular_inputs
    return Sizes(regular or _asks_for_opset(context) or will_be_guarded(context), regular)


def accepts_float16(context: Context) -> bool:
    is_exact = not context.target.has_quirk("attention-float16")
    return is_exact or context.options(AttentionOptions).float16 or _asks_for_opset(context)


def _asks_for_opset(context: Context) -> bool:
    """A target's highest opset also converts, but is no request for the operators of that opset."""
    return context.options(OpsetOptions).opset not in (0, context.target.max_opset)


def appends_to(node: Node) -> Value | None:
    """Return the past that a Concat appends keys or values to."""
    is_append = node.op == "Concat" and len(node.inputs) == 2 and node.attr("axis") in (2, -2)
    return node.inputs[0] if is_append else None


def _is_cache(value: Value) -> bool:
    return any(appends_to(user) is value or (user.op == "Attention" and at >= 4) for user, at in value.uses)


class Sizes:
    """Shapes as they are proved; with `assume`, once no dim is 0; with `regular`, once names agree too."""

    def __init__(self, assume: bool, regular: bool = False) -> None:
        self.assume, self.regular = assume, regular
        self._caches: dict[Value, Value] = {}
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

    def align_caches(self, inputs: Sequence[Value]) -> None:
        """Key-value caches may be empty, and are equally long where their lengths have one name."""
        firsts: dict[str | Atom, tuple[Value, Dim]] = {}
        for value in inputs:
            length = value.shape[2] if value.shape and len(value.shape) == 4 else None
            atom = length.atom if isinstance(length, Poly) else None
            if atom is not None and not atom.kind and _is_cache(value):
                first = (value, symbol(atom.name, atom.low, atom.high))
                key = atom if atom.name in NO_NAME else atom.name
                self._caches[value], self._symbols[self._key(atom)] = firsts.setdefault(key, first)

    def first_cache(self, past: Value) -> Value:
        """Return the first cache that is as long as this one, so that all layers measure the same."""
        return self._caches.get(past, past)

    def bind_to_last_operand(self, concat: Node) -> None:
        """What is appended to a cache is not empty on regular inputs, so it decides the other sizes."""
        joined, last = concat.output.shape or (), self.of(concat.inputs[-1]) or ()
        for axis, (size, own) in enumerate(zip(joined, last, strict=False)):
            atom = size.atom if isinstance(size, Poly) and axis != concat.attr("axis") % len(joined) else None
            if atom is not None and not atom.kind and self._key(atom) is atom:
                self._symbols[atom] = own

    def _key(self, atom: Atom) -> str | Atom:
        return atom.name if self.regular and atom.name not in NO_NAME else atom

    def _regular(self, atom: Atom) -> Dim:
        key = self._key(atom)
        if key not in self._symbols:
            self._symbols[key] = symbol(atom.name, atom.low or 1, max(atom.high, 1))
        return self._symbols[key]
