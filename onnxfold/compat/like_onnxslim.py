"""`onnxslim.slim`."""

from __future__ import annotations

import csv
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from onnx import ModelProto, TensorProto

from onnxfold.analysis.inspection import inspect_model
from onnxfold.analysis.ports import interface
from onnxfold.api import optimize
from onnxfold.compat.keywords import cannot_honour, listed, pass_on_warnings, refuse_unknown
from onnxfold.compat.pass_names import skipping
from onnxfold.compat.precision import widen
from onnxfold.errors import OptionError
from onnxfold.infer import Inference
from onnxfold.io import ModelSource, export_proto, load_model
from onnxfold.ir import Model
from onnxfold.passes.edit.cut import cut_at_names, expand_globs
from onnxfold.pipeline.checking import as_file
from onnxfold.report.formats.terminal import render
from onnxfold.report.inspection import inspection_blocks
from onnxfold.settings.layers import options_from

_MACHINERY = ("inspect", "no_shape_infer", "verbose")  # They steer onnxslim, and not what a model computes.
_TYPES = {"fp16": "float16", "fp32": "float32", "int32": "int32", "bool": "bool"}
_HALF, _SINGLE = ("fp16", "float16"), ("fp32", "float32")


def slim(
    model: ModelSource | list[ModelSource],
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
    dump_to_disk: bool = False,
    no_constant_folding: bool = False,
    **others: Any,
) -> ModelProto | None:
    """Return the optimized model; or write it to `output_model` and, like onnxslim, return None.

    The result is always checked, and a mismatch raises. With `model_check`, so does a check that cannot run.
    A list of models is only described.
    """
    refuse_unknown(others, _MACHINERY)
    if isinstance(model, list):
        for each in model:
            _describe(each, dump_to_disk)
        return None
    if dtype and dtype not in (*_HALF, *_SINGLE):
        raise cannot_honour(f"dtype={dtype!r}", "It converts only between float32 and float16.")
    starts, ends = _typed(inputs), _typed(outputs)
    if dtype in _SINGLE and _has_float16(model):
        widen(model := export_proto(load_model(model)))
    skipped = [*listed(skip_optimizations), *listed(skip_fusion_patterns)]
    result = optimize(
        model,
        output_model or None,
        weights="external" if save_as_external_data and output_model else None,
        **skipping(skipped + ["constant_folding"] * bool(no_constant_folding)),
        **_check_inputs(listed(model_check_inputs)),
        inputs=list(starts),
        outputs=list(ends),
        **_interface_types(model, starts, ends, half=dtype in _HALF),
        passes={"fold-constants": {"max_growth": int(size_threshold)}} if size_threshold else None,
        input_shape=_shapes(model, input_shapes) if input_shapes else None,
        freeze_initializers=True,
        fp16=dtype in _HALF,
        strict=bool(model_check),
    )
    pass_on_warnings(result)
    return None if output_model else result.model


def _describe(source: ModelSource, dump_to_disk: bool) -> None:
    name = Path(source).name if isinstance(source, str | os.PathLike) else "OnnxModel"
    with as_file(source) as path:
        description: dict[str, Any] = inspect_model(path, options_from(), ["*"] * dump_to_disk) | {
            "source": name
        }
    nodes = description.pop("matching_nodes", ())
    click.echo(render(inspection_blocks(description)) + "\n")
    if dump_to_disk:  # In onnxslim's file and columns. It appends too.
        with open(f"{name}_model_info.csv", "a", newline="", encoding="utf-8") as file:
            rows = [
                [*(("", "") if index else (node["name"], node["operator"])), value["type"], value["shape"]]
                for node in nodes
                for index, value in enumerate(node["outputs"])
            ]
            header = [] if file.tell() else [["NodeName", "OpType", "OutputDtype", "OutputShape"]]
            csv.writer(file).writerows(header + rows)


def _shapes(source: ModelSource, given: Any) -> dict[str, list[Any]]:
    """onnxslim's -1 makes a fixed dim dynamic, for which ours needs a name."""
    shapes = {name: list(dims) for name, dims in options_from({"input_shape": given}).input_shape.items()}
    if any(None in dims for dims in shapes.values()):
        for port in interface(load_model(source))["inputs"]:
            dims = shapes.get(port["name"], [])
            for axis, size in enumerate((port["shape"] or ())[: len(dims)]):
                if dims[axis] is None and isinstance(size, int):
                    dims[axis] = f"dim_{axis}" if axis else "batch"
    return shapes


def _inferred(source: ModelSource) -> Model:
    model = load_model(source)
    Inference(model).infer_all()
    return model


def _has_float16(source: ModelSource) -> bool:
    graphs = _inferred(source).graph.graphs()
    return any(value.dtype == TensorProto.FLOAT16 for graph in graphs for value in graph.values())


def _typed(specs: Sequence[str] | None) -> dict[str, str | None]:
    """Read `NAME` or `NAME:fp32`."""
    parts = ((spec, *spec.rpartition(":")[::2]) for spec in listed(specs))
    return dict(
        (name, _TYPES[kind]) if name and kind in _TYPES else (spec, None) for spec, name, kind in parts
    )


def _interface_types(
    source: ModelSource, starts: Mapping[str, str | None], ends: Mapping[str, str | None], half: bool
) -> dict[str, Any]:
    """With `half`, callers feed and read float16 in place of float32."""
    types = {"inputs": dict(starts), "outputs": dict(ends)}
    if half:
        model = _inferred(source)
        if starts or ends:
            cut_at_names(model, *expand_globs(model.graph, list(starts), list(ends)))
        ports = interface(model)
        for side, kinds in types.items():
            for port in ports[side]:
                if (kinds.get(port["name"]) or port["type"]) in ("float", "float32"):
                    kinds[port["name"]] = "float16"
    inputs, outputs = ({name: kind for name, kind in side.items() if kind} for side in types.values())
    return {"input_type": inputs, "output_type": outputs}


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
