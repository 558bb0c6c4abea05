"""Respellings: the same work in another form, for a runtime that fails on the usual one."""

from onnxfold.passes.respell import arithmetic, attention, layers, layout, residuals

__all__ = ["arithmetic", "attention", "layers", "layout", "residuals"]
