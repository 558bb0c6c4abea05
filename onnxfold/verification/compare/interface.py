"""Compare what two models take and return, before either runs."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import GraphProto, TypeProto

from onnxfold.ir import dtypes
from onnxfold.verification.check import CheckSetup
from onnxfold.verification.inputs.signature import declared_dims, tensor_type_in
from onnxfold.verification.probes.taps import lacks_numpy_type
from onnxfold.verification.reference import Reference


def interface_faults(reference: Reference, candidate: GraphProto) -> Iterator[str]:
    """Yield what a caller of the source could not do with the candidate, as words that follow its name."""
    source, outputs, setup = reference.proto.graph, reference.interface_outputs, reference.setup
    edits, overridable = setup.edits, reference.overridable
    ours = {info.name: info.type for info in source.input}
    theirs = {info.name: info.type for info in candidate.input}
    defaults = [{tensor.name for tensor in graph.initializer} for graph in (source, candidate)]
    for name, declared in theirs.items():
        if name in ours and name not in edits.pin and name not in defaults[0]:
            yield from _narrowing(name, ours[name], declared, setup)
        elif name not in defaults[1] and name not in edits.inputs:
            yield f"needs a new input {name!r}"
    if not (setup.foreign or edits.inputs or edits.outputs):
        kept = [name for name in ours if name not in defaults[0] and name not in edits.pin]
        yield from (f"lacks the input {name!r}" for name in [*kept, *overridable] if name not in theirs)
    returned = [info.name for info in candidate.output]
    yield from (f"lacks the output {name!r}" for name in outputs if name not in returned)
    common = set(outputs)
    promised = {info.name: info.type for info in source.output if info.name in common}
    for info in candidate.output:  # The runs compare other types, and see these only as float32.
        pair = (promised.get(info.name, info.type), info.type)
        before, after = (kind.tensor_type.elem_type for kind in pair)
        if before and after and before != after and any(map(lacks_numpy_type, pair)):
            yield f"returns {info.name!r} as {dtypes.name(after)}, not {dtypes.name(before)}"
    order = list(dict.fromkeys(name for name in returned if name in common))
    if not setup.foreign and order != list(dict.fromkeys(outputs)):
        yield "returns its outputs in another order"


def _narrowing(name: str, ours: TypeProto, theirs: TypeProto, setup: CheckSetup) -> Iterator[str]:
    kinds = [
        (declared.WhichOneof("value"), tensor_type_in(declared).elem_type) for declared in (ours, theirs)
    ]
    if kinds[0] != kinds[1]:
        words = [
            dtypes.name(dtype) if kind == "tensor_type" else f"{kind} of {dtypes.name(dtype)}"
            for kind, dtype in kinds
        ]
        yield f"takes {name!r} as {words[1]}, not {words[0]}"
    before, after = declared_dims(ours), declared_dims(theirs)
    if setup.options.data is not None or setup.options.test_shape or name in setup.edits.fixed_shapes:
        return  # The runs will tell.
    for axis, (old, new) in enumerate(zip(before or (), after or (), strict=False)):
        if isinstance(old, str) and isinstance(new, int) and old not in setup.edits.dim:
            yield f"fixes the dynamic axis {axis} of {name!r} at {new}; --test-shape compares at one size"
