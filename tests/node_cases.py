"""The ONNX project's node tests, read from the installed package one module at a time: all take a minute."""

import pkgutil
import warnings
from functools import cache
from importlib import import_module

from onnx.backend.test.case import node

# Releases of onnx spell the modules' names in different ways.
_MODULES = {info.name.replace("_", ""): info.name for info in pkgutil.iter_modules(node.__path__)}
_MODULES.setdefault("batchnormalization", "batchnorm")
_MODULES.setdefault("range", "rangeop")


@cache
def _cases_of(name):
    # Importing a module appends its cases to one list, so every test must import through here.
    before = len(node._NodeTestCases)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_module(f"{node.__name__}.{_MODULES[name]}")
    return node._NodeTestCases[before:]


def node_cases(*modules):
    """Return the cases of these modules, such as `gru` or `layernormalization`, expanded forms too."""
    return [case for module in modules for case in _cases_of(module.replace("_", ""))]
