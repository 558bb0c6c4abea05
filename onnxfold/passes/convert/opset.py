"""Convert a model to another version of the default operator set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import FunctionProto

from onnxfold.errors import GateError, OptionError
from onnxfold.infer.inference import UNSUITABLE
from onnxfold.ir import Node, Value, dtypes
from onnxfold.ir.operators import DEFAULT_DOMAINS, NEWEST_OPSET, OLDEST_OPSET, Operator
from onnxfold.passes.common.opset_options import OpsetOptions
from onnxfold.passes.common.schema_bodies import schema_body
from onnxfold.passes.convert.adapter import ADAPTERS, EXPANSIONS
from onnxfold.passes.convert.experimental import spell_out_experimental
from onnxfold.passes.convert.ir_version import ir_version_of, lowest_ir_version
from onnxfold.passes.convert.signature import (
    UnconvertibleError,
    carried_attributes,
    check_attribute_types,
    check_class_weights,
    check_signature,
)
from onnxfold.rewrite import Builder, Context, Phase, define_pass
from onnxfold.rewrite.functions import drop_uncalled_functions, expand_call
from onnxfold.rewrite.patch import BrokenRuleError, Patch

_MALFORMED = "its inputs or attributes do not suit its operator"
_NO_KERNEL = "has no kernel for its type there; the option force of convert-opset accepts that"


PASS = define_pass(
    "convert-opset", Phase.OPSET, "Convert to another opset, up or down.", default=False, options=OpsetOptions
)


@PASS.step
def convert_opset(context: Context) -> bool:
    """Every node takes its operator's form at the other opset, or is spelt out where that has none."""
    model, opset = context.model, context.options(OpsetOptions).opset
    if not opset and context.target.provider is not None:
        from onnxfold.target.provider import best_opset

        opset = best_opset(context.target, model)
    if opset in (0, model.opset):
        return False
    known = f"{OLDEST_OPSET} to {NEWEST_OPSET}"
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise OptionError(f"The opset to convert to must be from {known}.")
    if "" in model.opsets and not OLDEST_OPSET <= model.opset <= NEWEST_OPSET:
        raise GateError(f"Cannot convert from opset {model.opset}: only opsets {known} are understood.")
    if (opset := _loadable(context, opset)) == model.opset:
        return False
    if opset > model.opset:
        model.ir_version = max(model.ir_version, ir_version_of(opset))
    context.inference.infer_all()
    _Converter(context, opset).run()
    drop_uncalled_functions(context)
    return True


@PASS.finish
def lower_ir_version(context: Context) -> None:
    model = context.model
    if context.options(OpsetOptions).opset and model.opset <= NEWEST_OPSET:
        model.ir_version = min(model.ir_version, lowest_ir_version(model))


def _loadable(context: Context, opset: int) -> int:
    """A model that ran must still run, so stop below a version that the target has no kernel for."""
    model, target = context.model, context.target
    last = {op: k["until"] for op, k in target.kernels.items() if k.get("until") in range(model.opset, opset)}
    node = min((n for n in model.graph.all_nodes() if n.op in last), key=lambda n: last[n.op], default=None)
    if node is None or context.options(OpsetOptions).force:
        return opset
    end = last[node.op]
    context.warn(
        f"The model is at opset {end}, not {opset}: from opset {end + 1}, {target.runtime} "
        f"cannot run its {node.op} node {node.label!r}. The option force of convert-opset converts it anyway."
    )
    return end


def _computes_in(node: Node, dtype: int) -> bool:
    """Tell whether the node's one result has this type, as its first input does."""
    return bool(node.inputs) and [value.dtype for value in (node.inputs[0], *node.outputs)] == [dtype, dtype]


class _Converter:
    """Each node keeps its own operator version until its turn, whichever opset the model is at."""

    def __init__(self, context: Context, opset: int) -> None:
        self._context = context
        self._model = context.model
        self._old_opset, self._opset = context.model.opset, opset
        self._build = Builder(context)
        self._is_forced = context.options(OpsetOptions).force
        self._has_new_facts = False  # Nothing was known about what follows an experimental operator.

    def run(self) -> None:
        self._model.opsets[""] = self._opset
        pending = [(node, node) for node in reversed(self._model.graph.all_nodes())]
        while pending:
            node, source = pending.pop()
            try:
                added = self._convert(node) if node.attached else []
            except (UnconvertibleError, *UNSUITABLE) as error:
                part = "" if node is source else f"it is defined through {node.operator.name}, and "
                reason = error if isinstance(error, UnconvertibleError) else _MALFORMED
                raise GateError(
                    f"Cannot convert the {source.operator.name} node {source.label!r} "
                    f"to opset {self._opset}: {part}{reason}."
                ) from error
            pending.extend((inner, source) for inner in reversed(added))

    def _convert(self, node: Node) -> list[Node]:
        """Convert a node, and return those that took its place and still have to be converted."""
        function = self._model.function_of(node) if node.operator.schema is None else None
        if function is not None:
            return self._inline(node, function)
        if node.operator.domain not in DEFAULT_DOMAINS:
            return []
        target = self._model.operator(node.operator.name)
        self._build.start(node)
        if self._has_new_facts:
            self._context.inference.infer(node)
        if (spelt := self._spelt_if_experimental(node)) is not None:
            self._replace(node, spelt)
            return []
        check_class_weights(node)
        if self._build.target.fails_in_float16(node.op, self._opset) and _computes_in(node, dtypes.FLOAT16):
            return self._widen(node, dtypes.FLOAT16)
        if self._build.target.loses_body(node, self._old_opset, self._opset) and (body := schema_body(node)):
            return self._inline(node, body)
        is_adopted = node.operator.schema is None and target.schema is not None
        if node.operator.schema is None or (target.schema and target.version == node.version):
            node.set_operator(target)
            if is_adopted:
                self._has_new_facts |= self._context.inference.infer(node)
            return []
        check_attribute_types(node)
        if target.schema is None and _computes_in(node, dtypes.BFLOAT16):
            return self._widen(node, dtypes.BFLOAT16)  # Runtimes have next to no bfloat16 arithmetic.
        adapter = (ADAPTERS if target.schema else EXPANSIONS).get(node.op)
        try:
            staged = adapter(node, self._build) if adapter else None
            if staged is None:
                if not self._is_forced and self._build.target.loses_kernel(node, self._opset):
                    raise UnconvertibleError(f"{self._build.target.runtime} {_NO_KERNEL}")
                self._relabel(node, target)
            else:
                self._replace(node, staged)
        except UnconvertibleError as error:
            return self._spell_out(node, str(error))
        return []

    def _spell_out(self, node: Node, reason: str) -> list[Node]:
        """Write a node that has no form at the new opset in simpler operators, or as its function body."""
        from onnxfold.passes.primitives import SPELLINGS, spell_out

        if node.op in ("Loop", "Scan"):
            return self._unroll(node, reason)
        if node.op in SPELLINGS:
            self._build.start(node)
            if isinstance(spelt := spell_out(node, self._build), Value):
                self._replace(node, spelt)
                return []
            reason += f", and {spelt}"
        if (body := schema_body(node)) is None:
            raise UnconvertibleError(reason)
        return self._inline(node, body)

    def _unroll(self, node: Node, reason: str) -> list[Node]:
        from onnxfold.passes.primitives.unrolling import unrolled

        self._model.opsets[""] = node.operator.opset
        self._build.start(node)
        if isinstance(outputs := unrolled(node, self._build), str):
            raise UnconvertibleError(f"{reason}, and it cannot be unrolled: {outputs}")
        return self._commit_unconverted(node, outputs)

    def _spelt_if_experimental(self, node: Node) -> Value | list[Value] | None:
        """Stage a node that no schema objects to, but that would stop loading."""
        spelt = spell_out_experimental(node, self._build) if node.operator.schema is None else None
        self._has_new_facts |= spelt is not None
        return spelt

    def _widen(self, node: Node, dtype: int) -> list[Node]:
        """Compute a node of 16-bit floats in float32, and return what then has to be converted."""
        self._model.opsets[""] = node.operator.opset
        build = self._build
        build.start(node)
        inputs = [build.cast(value, dtypes.FLOAT) if value.dtype == dtype else value for value in node.inputs]
        return self._commit_unconverted(node, {node.output: build.cast(build.like(node, *inputs), dtype)})

    def _relabel(self, node: Node, target: Operator) -> None:
        attributes = carried_attributes(node, target, {})
        check_signature(node, target)
        for name in [*node.attributes, *attributes]:
            if attributes.get(name) is not node.attributes.get(name):
                node.set_attribute(name, attributes.get(name))
        node.set_operator(target)

    def _inline(self, node: Node, function: FunctionProto) -> list[Node]:
        versions = [entry.version for entry in function.opset_import if entry.domain in DEFAULT_DOMAINS]
        self._model.opsets[""] = versions[0] if versions else node.operator.opset
        self._build.start(node)
        outputs = expand_call(node, function, self._build)
        if isinstance(outputs, str):
            raise UnconvertibleError(outputs)
        return self._commit_unconverted(node, outputs)

    def _replace(self, node: Node, staged: Value | Sequence[Value]) -> None:
        outputs = [staged] if isinstance(staged, Value) else staged
        self._commit(node, dict(zip(node.outputs, outputs, strict=False)))

    def _commit_unconverted(self, node: Node, outputs: Mapping[Value, Value]) -> list[Node]:
        added = self._commit(node, outputs)
        self._model.opsets[""] = self._opset
        return [inner for outer in added for inner in outer.walk() if inner.op]

    def _commit(self, node: Node, outputs: Mapping[Value, Value]) -> list[Node]:
        patch = Patch(self._build, outputs)
        if not self._build.templates:  # The nodes of a function's body are checked in their own turn.
            for staged in patch.nodes:
                check_signature(staged, staged.operator)
        kept = self._context.kept
        if node in kept:
            kept.remove(node)
            kept.update(patch.nodes)
        try:
            is_acceptable = not patch.replacements or patch.is_acceptable(lowering=True)
        except BrokenRuleError:  # As in a branch that could never run on these inputs.
            raise UnconvertibleError("its shapes do not suit the operators that would replace it") from None
        if not is_acceptable:
            raise UnconvertibleError("its types do not suit the operators that would replace it")
        added = patch.commit().added
        if node.attached:  # Nothing read it.
            node.graph.remove(node)
        return added
