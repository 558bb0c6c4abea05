"""Operators, identified by domain, name and opset, with what their schemas say."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from onnx import defs

from onnxfold.ir import dtypes
from onnxfold.ir.attributes import decode_attribute

OLDEST_OPSET = 7
NEWEST_OPSET: int = defs.onnx_opset_version()
DEFAULT_DOMAINS = ("", "ai.onnx")


class Operator:
    """One operator as a model imports it. Get it from `operator`, which shares instances.

    `key` is what rules match on: `Conv` for a standard operator that we understand, and else a
    name with its domain, such as `com.microsoft::Gelu` or `::Conv`, which no plain name can match.
    """

    __slots__ = ("_defaults", "domain", "key", "name", "opset", "schema", "version")

    def __init__(self, domain: str, name: str, opset: int, opaque: bool) -> None:
        self.domain = domain
        self.name = name
        self.opset = opset
        standard = domain in DEFAULT_DOMAINS
        opaque = opaque or (standard and not OLDEST_OPSET <= opset <= NEWEST_OPSET)
        self.schema = None if opaque else _schema(name, opset, "" if standard else domain)
        self.version: int = self.schema.since_version if self.schema else opset
        if opaque or (standard and self.schema is None):
            self.key = f"{domain}::{name}" if standard else f"{domain}::{name}()"
        else:
            self.key = name if standard else f"{domain}::{name}"
        self._defaults: dict[str, Any] | None = None

    @property
    def defaults(self) -> Mapping[str, Any]:
        if self._defaults is None:
            specs = self.schema.attributes.items() if self.schema else ()
            protos = {name: spec.default_value for name, spec in specs}
            self._defaults = {name: decode_attribute(proto) for name, proto in protos.items() if proto.type}
        return self._defaults

    def accepts(self, dtype: int, index: int = 0) -> bool:
        """Tell whether the schema allows this element type for the input at `index`."""
        return f"tensor({dtypes.name(dtype)})" in _input_types(self, index)

    def gives(self, dtype: int) -> bool:
        """Tell whether the schema allows this element type for any output."""
        formals = self.schema.outputs if self.schema else []
        return any(f"tensor({dtypes.name(dtype)})" in formal.types for formal in formals)

    def suits(self, inputs: int, attributes: Callable[[], Collection[str]]) -> bool:
        """Tell whether the schema allows so many inputs, and finds the attributes that it requires."""
        least, most, required = _signature(self)
        return least <= inputs <= most and (not required or required.issubset(attributes()))

    def __repr__(self) -> str:
        return f"{self.key}-{self.version}"


@cache
def operator(domain: str, name: str, opset: int, opaque: bool = False) -> Operator:
    """Return an operator. An opaque one, such as a local function's call, gets no schema."""
    return Operator(domain, name, opset, opaque)


def _schema(name: str, opset: int, domain: str) -> defs.OpSchema | None:
    try:
        schema = defs.get_schema(name, opset, domain)
    except (defs.SchemaError, TypeError):  # TypeError: a version or a name that C++ cannot hold.
        return None
    # onnx keeps the ai.onnx.ml operators that it deprecated, and models go on using them.
    return None if schema.deprecated and not domain and name != "GroupNormalization" else schema


@cache
def _input_types(op: Operator, index: int) -> frozenset[str]:
    formals = op.schema.inputs if op.schema else []
    return frozenset(formals[min(index, len(formals) - 1)].types) if formals else frozenset()


@cache
def _signature(op: Operator) -> tuple[int, float, frozenset[str]]:
    if op.schema is None:
        return 0, math.inf, frozenset()
    required = frozenset(name for name, spec in op.schema.attributes.items() if spec.required)
    return op.schema.min_input, op.schema.max_input, required
