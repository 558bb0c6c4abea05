"""Respellings: the same work in another form, for a runtime that fails on the usual one."""

from onnxfold.passes.respell import arithmetic, layers, layout

__all__ = ["arithmetic", "layers", "layout"]
