"""`onnxslim.slim`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxfold.api import optimize
from onnxfold.compat.keywords import cannot_honour, pass_on_warnings, refuse_others, skipping
from onnxfold.errors import OptionError
from onnxfold.infer import Inference
from onnxfold.io import ModelSource, load_model
from onnxfold.ir import Model, dtypes
from onnxfold.ir.model import walk_protos

_HARMLESS = dict.fromkeys(("dump_to_disk", "inspect", "no_shape_infer", "verbose"), (None, False))
_TYPES = {
    "fp16": TensorProto.FLOAT16,
    "fp32": TensorProto.FLOAT,
    "int32": TensorProto.INT32,
    "bool": dtypes.BOOL,
}
_HALF, _SINGLE = ("fp16", "float16"), ("fp32", "float32")


def slim(
    model: ModelSource,
    output_model: str | os.PathLike[str] | None = None,
    *,
    input_shapes: Sequence[str] | Mapping[str, Sequence[int]] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    dtype: str | None = None,
    model_check: bool = False,
    model_check_inputs: Sequence[str] | None = None,
    skip_optimizations: Sequence[str] | None = None,
    skip_fusion_patterns: Sequence[str] | None = None,
    size_threshold: int | None = None,
    save_as_external_data: bool = False,
    **others: Any,
) -> ModelProto | None:
    """Return the optimized model; or write it to `output_model` and, like onnxslim, return None.

    The result is always checked, and a mismatch raises. With `model_check`, so does a check that cannot run.
    """
    refuse_others(others, _HARMLESS)
    if isinstance(model, list):
        raise cannot_honour("a list of models", "`onnxfold inspect` describes one.")
    if dtype not in (None, *_HALF, *_SINGLE) or (dtype in _SINGLE and _has_float16(model)):
        raise cannot_honour(f"dtype={dtype!r}", "It converts only from float32 to float16.")
    if save_as_external_data and not output_model:
        raise cannot_honour("save_as_external_data without output_model")
    saving: dict[str, Any] = {
        "output": output_model or None,
        "weights": "external" if save_as_external_data else None,
    }
    result = optimize(
        model,
        **({} if dtype in _HALF else saving),
        **skipping([*(skip_optimizations or ()), *(skip_fusion_patterns or ())]),
        **_check_inputs(model_check_inputs or ()),
        passes={"fold-constants": {"max_growth": int(size_threshold)}} if size_threshold else None,
        input_shape=input_shapes,
        inputs=_without_types(model, inputs),
        outputs=_without_types(model, outputs),
        freeze_initializers=True,
        fp16=dtype in _HALF,
        strict=bool(model_check),
    )
    pass_on_warnings(result)
    if dtype in _HALF:  # All that this run does is to drop Casts that undo each other.
        result = optimize(
            _with_half_interface(result.model),
            **saving,
            only=["simplify-casts", "remove-no-ops"],
            verify=False,
        )
    return None if output_model else result.model


def _inferred(source: ModelSource) -> Model:
    model = load_model(source)
    Inference(model).infer_all()
    return model


def _has_float16(source: ModelSource) -> bool:
    graphs = _inferred(source).graph.graphs()
    return any(value.dtype == TensorProto.FLOAT16 for graph in graphs for value in graph.values())


def _without_types(source: ModelSource, specs: Sequence[str] | None) -> list[str]:
    """Read `NAME` or `NAME:fp32`. The type must be the one that the value has."""
    names = []
    for spec in [specs] if isinstance(specs, str) else specs or ():
        name, _, suffix = spec.rpartition(":")
        if name and suffix in _TYPES:
            found = {value.dtype for value in _inferred(source).graph.values() if value.name == name}
            if found - {_TYPES[suffix]}:
                raise cannot_honour(f"{spec!r}, as the value has another type", "Leave the type out.")
        names.append(name if name and suffix in _TYPES else spec)
    return names


def _check_inputs(specs: Sequence[str]) -> dict[str, Any]:
    """Read `NAME:1,3,8,8` or `NAME:data.npy`."""
    data = {}
    for spec in specs:
        if spec.endswith(".npy"):
            # Names hold colons, and so do paths on Windows.
            splits = [(spec[:at], spec[at + 1 :]) for at, letter in enumerate(spec) if letter == ":"]
            name, path = next(((name, path) for name, path in splits if os.path.isfile(path)), ("", ""))
            if not name:
                raise OptionError(f"model_check_inputs: {spec!r} names no file, as NAME:data.npy does.")
            data[name] = np.load(path, allow_pickle=False)
    return {"data": data or None, "test_shape": [spec for spec in specs if not spec.endswith(".npy")]}


def _with_half_interface(model: ModelProto) -> ModelProto:
    """onnxslim's callers feed and read float16, where --fp16 keeps the interface in float32."""
    graph = model.graph
    nodes = list(walk_protos(graph.node))
    taken = {name for node in nodes for name in (*node.input, *node.output)}
    inner: dict[str, str] = {}
    casts: tuple[list[NodeProto], list[NodeProto]] = ([], [])
    for is_output, infos in enumerate((graph.input, graph.output)):
        for info in infos:
            if info.type.tensor_type.elem_type != TensorProto.FLOAT:
                continue
            info.type.tensor_type.elem_type = TensorProto.FLOAT16
            if info.name not in inner:
                name = f"{info.name}_float32"
                while name in taken:
                    name += "_"
                taken.add(inner.setdefault(info.name, name))
                ends = ([name], [info.name]) if is_output else ([info.name], [name])
                to = TensorProto.FLOAT16 if is_output else TensorProto.FLOAT
                casts[is_output].append(helper.make_node("Cast", *ends, to=to))
    for node in nodes:
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for body in [
        graph,
        *(attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")),
    ]:
        ports = [] if body is graph else [*body.input, *body.output]
        for item in (*ports, *body.value_info, *body.initializer):
            item.name = inner.get(item.name, item.name)  # type: ignore[attr-defined]
    graph.node.extend(casts[0] + casts[1])  # Loading sorts them.
    return model
