"""Operators spelt in simpler ones. It holds no rules: lowerings and `--opset` both draw on it."""

from __future__ import annotations

from collections.abc import Callable

from onnxfold.ir import Node, Value
from onnxfold.ops.traits import SCATTERS
from onnxfold.passes.primitives.einsum import spell_einsum
from onnxfold.passes.primitives.erf import spell_erf
from onnxfold.passes.primitives.extremes import spell_extreme
from onnxfold.passes.primitives.modulo import spell_mod
from onnxfold.passes.primitives.powers import spell_pow
from onnxfold.passes.primitives.progressions import spell_range
from onnxfold.passes.primitives.scatters import spell_scatter, spell_tensor_scatter
from onnxfold.passes.primitives.speller import NoSpellingError, Speller
from onnxfold.rewrite import Builder

SPELLINGS: dict[str, Callable[[Node, Speller], Value]] = {
    "Einsum": spell_einsum,
    "Erf": spell_erf,
    "Mod": spell_mod,
    "Pow": spell_pow,
    "Range": spell_range,
    "ReduceMax": spell_extreme,
    "ReduceMin": spell_extreme,
    "TensorScatter": spell_tensor_scatter,
    **dict.fromkeys(SCATTERS, spell_scatter),
}


def spell_out(node: Node, build: Builder) -> Value | str:
    """Stage a node of `SPELLINGS` in operators that the opset and the target have, or say why not."""
    if not all(value.dtype for value in node.inputs if value.name):
        return "the types of its inputs are not known"
    speller = Speller(build)
    try:
        return speller.first(lambda: SPELLINGS[node.op](node, speller))
    except NoSpellingError as error:
        return str(error)
