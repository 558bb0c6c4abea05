"""Recognise Gelu and its tanh approximation, however they are spelt."""

from __future__ import annotations

import math

from onnxfold.ir import Node, Value
from onnxfold.passes.fuse.formula import GATE, Reader, X, is_close, sources, tolerance_of

CUBIC, SLOPE = 0.044715, math.sqrt(2 / math.pi)  # Of the approximation.
GELU = X * (GATE + 1.0) * 0.5
_ARGUMENTS = {"Erf": X * math.sqrt(0.5), "Tanh": (X + X * X * X * CUBIC) * SLOPE}


def gelu_input(gate: Node) -> Value | None:
    """Return the x for which an Erf or a Tanh is the gate of Gelu."""
    argument = gate.inputs[0]
    tolerance = tolerance_of(argument)
    for x in sources(argument):
        formula = Reader(x).read(argument)
        if formula is not None and is_close(formula.ratio(_ARGUMENTS[gate.op], tolerance), 1.0, tolerance):
            return x
    return None
