"""Checks of models in ONNX text, run in this process so that no test waits for a worker to start."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification import EQUAL, CheckOptions, InterfaceEdits
from onnxfold.verification.check import CheckSetup
from onnxfold.verification.checker import Checker
from onnxfold.verification.reference import Reference

ENDLESS = """(float[2] x) => (float[2] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] w) {
        on = Identity(go)  w = Sin(v) }> }"""


def saved(model, folder, name="a.onnx"):
    path = Path(folder) / name
    onnx.save(model, path)
    return path


def verdict(source, candidate=None, *, edits=None, acceptance=EQUAL, foreign=True, **options):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, np.errstate():
        setup = CheckSetup(
            saved(source, folder), CheckOptions(**options), edits or InterfaceEdits(), acceptance, foreign
        )
        return Checker(setup, lambda _: None).compare(saved(candidate or source, folder, "b.onnx"))


def status(*models, **options):
    return verdict(*models, **options).status


def feeds(model, *, edits=None, **options):
    """Return the feeds that a check of this model uses."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        setup = CheckSetup(
            saved(model, folder), CheckOptions(**options), edits or InterfaceEdits(), EQUAL, True
        )
        return [case.feed for case in Reference(setup, OnnxRuntime()).cases]
