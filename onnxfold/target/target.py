"""A device's limits, the check of a model against them, and what rules assume of its runtime."""

from __future__ import annotations

import json
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from onnx import NodeProto

from onnxfold.ir import Model, Node, Value, dtypes
from onnxfold.ir.model import FunctionKey, canonical_domain
from onnxfold.target.fragile import FORMS
from onnxfold.tuples import NamedTuple

if TYPE_CHECKING:
    from onnxfold.target.conditions import OperatorLimits, TensorLimits

BUILTIN = Path(__file__).with_name("builtin")
# Each fact, with its reason. It is JSON since every run reads it, and a TOML parser is slow to import.
_DEFAULTS = json.loads((BUILTIN / "default.json").read_bytes())
Form = tuple[object, ...]
_Limits = TypeVar("_Limits", "OperatorLimits", "TensorLimits")
# The quirk activation-bodies: at which opsets, and for which types.
_RUN_AS_BODIES: dict[str, tuple[Container[int], Container[int]]] = {
    **dict.fromkeys(
        ("Elu", "HardSigmoid", "HardSwish", "Mish", "Selu", "Softplus", "Softsign", "ThresholdedRelu"),
        ((18,), (dtypes.DOUBLE,)),
    ),
    "LeakyRelu": ((16, 17, 18), (dtypes.DOUBLE,)),
    "PRelu": ((16, 17, 18), (dtypes.DOUBLE, dtypes.INT32, dtypes.INT64)),
    "Relu": ((18,), (dtypes.INT64,)),
}


class Violation(NamedTuple):
    """Something that the device cannot run. `node` and `operator` are empty where it is the whole model's."""

    node: str
    operator: str
    reason: str


def qualified_name(domain: str, name: str) -> str:
    """Return an operator's name as target files spell it: `Conv`, or `com.microsoft::Gelu`."""
    return f"{domain}::{name}" if canonical_domain(domain) else name


def form_of(node: Node) -> Form:
    """Return what a runtime is likely to go by. Nodes that differ only in weights and sizes share it."""
    inputs = [
        (
            value.dtype,
            value.rank,
            value.const is not None and (value.dtype != dtypes.INT64 or value.const.shape),
        )
        for value in node.inputs
    ]
    return node.op, () if node.subgraphs else node.attribute_key(), *inputs


@dataclass(repr=False)  # Nothing changes one, but freezing it would add 2 ms to every start.
class Target:
    """`allowed` is None where every operator is allowed that is not denied."""

    name: str
    denied: frozenset[str] = frozenset()
    allowed: frozenset[str] | None = None
    limits: Mapping[str, OperatorLimits] = field(default_factory=dict)
    types: frozenset[int] | None = None
    max_rank: int | None = None
    max_opset: int | None = None
    static_shapes: bool = False
    int64: bool = True  # Whether it is allowed where ONNX also allows int32.
    prefer: tuple[str, ...] = ()
    description: str = ""
    run_in: str | None = None  # The runtime in which a result is run.
    provider: str | None = None  # Of onnxruntime. The CPU runs what it has no kernel for.
    inline_weights: bool = False
    probed: frozenset[str] = frozenset()  # What a probe found: "allow", and names among `limits`.
    refused: frozenset[Form] = frozenset()  # What failed in the runtime with this model. It is no violation.
    passes: tuple[str, ...] | None = None  # Those that are on by default, if not the usual ones.
    portable: bool = True  # Whether rules also keep clear of the quirks that only other runtimes have.
    is_gate: bool = True  # Whether the run lowers what this lacks, and fails on what remains.
    runtime: str = _DEFAULTS["runtime"]
    kernels: Mapping[str, Mapping[str, int]] = field(default_factory=_DEFAULTS["kernels"].copy)
    fusions: Mapping[str, str | bool] = field(default_factory=_DEFAULTS["fusions"].copy)
    costs: Mapping[str, str | bool] = field(default_factory=_DEFAULTS["costs"].copy)
    quirks: Mapping[str, str | bool] = field(default_factory=_DEFAULTS["quirks"].copy)

    def fuses(self, pattern: str) -> bool:
        return bool(self.fusions[pattern])

    def is_slow_at(self, form: str) -> bool:
        return bool(self.costs[form])

    def has_quirk(self, quirk: str) -> bool:
        return bool(self.quirks[quirk])

    def avoids(self, quirk: str) -> bool:
        """Tell whether no rule should make a form that some runtime fails on."""
        return self.has_quirk(quirk) or (self.portable and (quirk not in FORMS or FORMS[quirk].is_avoided))

    def has_kernel(self, op: str, dtype: int, opset: int) -> bool:
        """Unless stated, there is one for every type but the rare ones, such as int4."""
        kernel = self.kernels.get(op, {})
        since = kernel.get(dtypes.name(dtype), kernel.get("others", not dtypes.is_rare(dtype)))
        return 0 < since <= opset <= kernel.get("until", opset)

    def loses_kernel(self, node: Node, opset: int) -> bool:
        """Tell whether a node that loads would stop loading at another opset."""
        op, dtype = node.op, node.output.dtype
        return self.has_kernel(op, dtype, node.version) and not self.has_kernel(op, dtype, opset)

    def loses_body(self, node: Node, old: int, new: int) -> bool:
        """Tell whether a node that runs only as its function body would not do so at another opset."""
        if node.op not in _RUN_AS_BODIES or not self.has_quirk("activation-bodies"):
            return False
        opsets, types = _RUN_AS_BODIES[node.op]
        return node.output.dtype in types and old in opsets and new not in opsets

    def fails_in_float16(self, op: str, opset: int) -> bool:
        if op == "MeanVarianceNormalization":
            return opset in (9, 10, 13, 18) and self.has_quirk("variance-float16")
        return op == "Softplus" and opset == 18 and self.has_quirk("softplus-float16")

    def has(self, operator: str) -> bool:
        """Tell whether the device runs the operator in at least some form."""
        if operator in self.denied:
            return False
        # A Constant is stored data, like an initializer.
        if self.allowed is None or operator in self.allowed or operator == "Constant":
            return True
        return f"{operator.rpartition('::')[0]}::*" in self.allowed

    def without_probed(self) -> Target:
        """A probe tries single nodes, so a run of the whole model in the runtime knows better."""
        limits = {name: item for name, item in self.limits.items() if name not in self.probed}
        return replace(self, allowed=None if "allow" in self.probed else self.allowed, limits=limits)

    @property
    def prefers_int32(self) -> bool:
        types = self.types
        return not self.int64 or (types is not None and dtypes.INT32 in types and dtypes.INT64 not in types)

    def rank_limit(self, node: Node) -> int | None:
        """Return the highest rank at which a node could run, if that is below its own or holds for all."""
        limits = self.limits.get(node.op)
        choice, rank = limits and limits.rank, node.inputs[0].rank
        if choice is None or rank is None or choice.admits(rank):
            return self.max_rank
        lower = range(rank if self.max_rank is None else min(rank, self.max_rank + 1))
        return max(filter(choice.admits, lower), default=None)

    def needs_constant(self, node: Node, index: int) -> bool:
        """Tell whether this input must be stored, and not computed."""
        return node.op in self.limits and self.limits[node.op].needs_constant(node, index)

    def objection(self, node: Node) -> str | None:
        """Say why rewriting should avoid or lower this node, which may be staged; None if it need not."""
        return self._while_rewriting._objection(node) or self._refusal(node)

    def objects_to_operator(self, node: Node) -> bool:
        """Tell whether the objection is to this operator, and not to a type or rank that all others share."""
        return bool(self._while_rewriting._operator_objection(node) or self._refusal(node))

    def _refusal(self, node: Node) -> str | None:
        if self.provider is not None:
            from onnxfold.target.provider import is_worth_lowering

            if is_worth_lowering(self.provider, node):
                return f"{self.provider} has no kernel for such a {node.operator.name}"
        return (
            f"such a {node.operator.name} failed when run"
            if self.refused and form_of(node) in self.refused
            else None
        )

    @cached_property
    def _while_rewriting(self) -> Target:
        """For a device without float32, that stands for float16: the conversion comes last."""
        if self.types is None or dtypes.FLOAT in self.types or dtypes.FLOAT16 not in self.types:
            return self
        limits = {
            name: _widened(item)._replace(inputs={key: _widened(one) for key, one in item.inputs.items()})
            for name, item in self.limits.items()
        }
        return replace(self, types=self.types | {dtypes.FLOAT}, limits=limits)

    def _operator_objection(self, node: Node) -> str | None:
        name = qualified_name(node.operator.domain, node.operator.name)
        if name and not self.has(name):
            return f"{self.name} lacks {name}"
        found = self.limits[name].complaint(node) if name in self.limits else None
        return found and f"{self.name} lacks {name} {found}"

    def _objection(self, node: Node) -> str | None:
        found = self._operator_objection(node)
        if found or (self.types is None and self.max_rank is None) or node.op in ("", "Constant"):
            return found
        from onnxfold.target.conditions import Choice, TensorLimits, data_complaint

        name = qualified_name(node.operator.domain, node.operator.name)
        types = self.types if name not in self.limits or self.limits[name].types is None else None
        found = data_complaint(
            node, TensorLimits(types, None if self.max_rank is None else Choice(high=self.max_rank))
        )
        return found and f"{self.name} lacks {name} {found}"

    def violations(self, model: Model) -> list[Violation]:
        """List all that keeps the device from running the model, whose shapes must have been inferred."""
        found = []
        if self.max_opset is not None and model.opset > self.max_opset:
            reason = f"the model has opset {model.opset}, and {self.name} takes at most {self.max_opset}"
            found.append(Violation("", "", reason))
        dynamic = [v for v in model.graph.inputs if self.static_shapes and v.static_shape is None]
        found += [Violation("", "", self._dynamic_input(value)) for value in dynamic]
        inside: dict[FunctionKey, list[str]] = {}
        for node in model.graph.all_nodes():
            objection = self._objection(node)
            if objection is not None and self.objection(node) is None:
                objection += "; --fp16 converts all but the interface and the fragile operators"
            objection = objection or self._inner_objection(node, model, inside) or self._int64_objection(node)
            if objection is None and self.static_shapes and not dynamic and _starts_dynamic_shape(node):
                objection = f"{self.name} needs static shapes, and that of this result is not known"
            if objection is not None:
                name = qualified_name(node.operator.domain, node.operator.name)
                found.append(Violation(node.label, name, objection))
        return found

    def _int64_objection(self, node: Node) -> str | None:
        """Rules work in int64 until `lower-int64` has run, so this is no part of `objection`."""
        from onnxfold.target.conditions import int64_complaint

        found = None if self.int64 else int64_complaint(node)
        return found and f"{self.name} lacks {node.operator.name} {found}"

    def _dynamic_input(self, value: Value) -> str:
        return (
            f"{self.name} needs static shapes, and the input {value.name!r} has none: "
            "give it one with --input-shape or --dim"
        )

    def _inner_objection(self, call: Node, model: Model, inside: dict[FunctionKey, list[str]]) -> str | None:
        """Look into a local function, where nothing is inferred and so only names can be checked."""
        function = model.function_of(call) if model.functions else None
        if function is None:
            return None
        key = (canonical_domain(function.domain), function.name, function.overload)
        if key not in inside:
            inside[key] = sorted({name for name in _operators_inside(key, model) if not self.has(name)})
        return f"{self.name} lacks {', '.join(inside[key])}, in the function's body" if inside[key] else None


DEFAULT_TARGET = Target("default", is_gate=False)


def _widened(limits: _Limits) -> _Limits:
    if limits.types is None or dtypes.FLOAT16 not in limits.types:
        return limits
    return limits._replace(types=limits.types | {dtypes.FLOAT})


def _operators_inside(start: FunctionKey, model: Model) -> Iterator[str]:
    seen = {start}
    pending: list[NodeProto] = list(model.functions[start].node)
    while pending:
        node = pending.pop()
        key = (canonical_domain(node.domain), node.op_type, node.overload)
        pending.extend(inner for attribute in node.attribute for inner in attribute.g.node)
        if key not in model.functions:
            yield qualified_name(node.domain, node.op_type)
        elif key not in seen:
            seen.add(key)
            pending.extend(model.functions[key].node)


def _starts_dynamic_shape(node: Node) -> bool:
    """Tell whether a result's shape is open though the inputs' are not. Its readers are not to blame."""
    inputs_are_static = all(value.static_shape is not None for value in node.inputs if value.name)
    return inputs_are_static and any(value.static_shape is None for value in node.outputs if value.uses)
