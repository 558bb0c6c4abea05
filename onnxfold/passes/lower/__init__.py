"""Lowerings: rewrites of operators that a device lacks into ones that it has."""

from onnxfold.passes.lower.selection import lowerings_for

__all__ = ["lowerings_for"]
