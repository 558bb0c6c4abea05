"""Describe a model without changing it or reading its weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx import SparseTensorProto

from onnxfold.analysis.flops import Flops, count_flops
from onnxfold.analysis.nodes import matching_nodes
from onnxfold.analysis.ports import header, interface
from onnxfold.errors import OptionError
from onnxfold.infer import Inference
from onnxfold.io import load_model
from onnxfold.ir import Model, Tensor, dtypes
from onnxfold.passes.edit.change_shapes import may_open_dims, named_shapes
from onnxfold.passes.edit.fix_shapes import editable, fix_input_shapes
from onnxfold.report.schema import SCHEMA
from onnxfold.settings.options import Edits, Options
from onnxfold.target import chosen_target
from onnxfold.version import __version__


def inspect_model(path: Path, options: Options, nodes: Sequence[str] = ()) -> dict[str, Any]:
    """Return plain data. `input_shape` and `dim` give the sizes for the target, the nodes and the FLOPs."""
    target = chosen_target(options.target, options.deny) if options.target or options.deny else None
    model = load_model(path, allow_outside_weights=options.allow_outside_weights)
    counts = model.operator_counts()
    description: dict[str, Any] = {
        "schema": SCHEMA,
        "version": __version__,
        "source": str(path),
        **header(model),
        **interface(model),
        "nodes": counts.total(),
        "operators": dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))),
        "bytes": sum(file.stat().st_size for file in (path, *model.weight_files)),
        "weight_files": list(map(str, model.weight_files)),
        **_weights(model),
        "target": None,
    }
    try:
        _give_shapes(model, options)
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None
    if is_inferred := target is not None or bool(nodes):
        Inference(model).infer_all()
    if nodes:
        description["matching_nodes"] = matching_nodes(model.graph, nodes)
    if target is not None:
        violations = [violation._asdict() for violation in target.violations(model)]
        description["target"] = {"name": target.name, "violations": violations}
    assumed = _assume_size_one(model)
    if is_inferred and assumed:  # Facts about the dynamic model are in the way.
        model = load_model(path, allow_outside_weights=options.allow_outside_weights)
        _give_shapes(model, options)
        _assume_size_one(model)
    flops = _flops(model)
    return description | {
        "flops": flops.by_operator.total(),
        "flops_by_operator": dict(flops.by_operator.most_common()),
        "flops_uncounted": dict(flops.uncounted.most_common()),
        "flops_at_size_one": assumed,
    }


def _give_shapes(model: Model, options: Options) -> None:
    edits = Edits(options.input_shape, options.dim)
    if may_open_dims(model, edits):
        from onnxfold.passes.edit.interface import PASS
        from onnxfold.rewrite import Plan, Selected, rewrite

        rewrite(model, Plan([Selected(PASS, edits)]))
    else:
        fix_input_shapes(model, named_shapes(model, edits), edits.dim)


def _flops(model: Model) -> Flops:
    if not model.functions:
        Inference(model).infer_all()
    else:
        from onnxfold.pipeline.selection import make_plan
        from onnxfold.rewrite import rewrite

        rewrite(model, make_plan(Options(only=("inline-functions",))))
    return count_flops(model.graph)


def _weights(model: Model) -> dict[str, Any]:
    graphs = model.graph.graphs()
    stored = [value.stored for graph in graphs for value in graph.initializers]
    stored += [node.attr("value") for graph in graphs for node in graph if node.op == "Constant"]
    elements = 0
    sizes: Counter[str] = Counter()
    for item in stored:
        if isinstance(item, Tensor | SparseTensorProto):
            dtype, shape = (
                (item.dtype, item.shape)
                if isinstance(item, Tensor)
                else (item.values.data_type, item.values.dims)
            )
            elements += math.prod(shape)
            if dtypes.is_known(dtype) and dtype != dtypes.STRING:
                sizes[dtypes.name(dtype)] += dtypes.byte_count(dtype, math.prod(shape))
    return {"parameters": elements, "weight_bytes": dict(sizes.most_common())}


def _assume_size_one(model: Model) -> list[str]:
    """Give the inputs' open dims the size 1, and return their names."""
    names: dict[str, None] = {}
    for value in model.graph.inputs:
        value.declared = editable(value.declared)
        for axis, dim in enumerate(value.declared.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                names[dim.dim_param if dim.dim_param not in ("", "?") else f"{value.name}[{axis}]"] = None
                dim.dim_value = 1
    return list(names)
