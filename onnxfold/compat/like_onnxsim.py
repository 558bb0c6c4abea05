"""`onnxsim.simplify`."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto

from onnxfold.api import optimize
from onnxfold.compat.keywords import FOLDING, cannot_honour, pass_on_warnings, refuse_others, skipping
from onnxfold.errors import MismatchError, OptionError, did_you_mean
from onnxfold.io import ModelSource, export_proto, load_model
from onnxfold.ir.operators import NEWEST_OPSET

Shapes = Mapping[Any, Sequence[int]]  # The key None stands for a model's only input.

_HARMLESS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("certify", "check_gradients", "check_hazards", "range_opt"), (None, False)),
    **dict.fromkeys(("custom_rewriter", "ort_profile", "profile"), (None,)),
    **dict.fromkeys(("extra_optimizers", "function_rewrite_rules"), (None, [], ())),
    "gemm_fusion_backend": ("ort_cpu",),
    "import_custom_schemas": (True,),
    "initializers_as_constants": (True,),
    "input_fill": ("random",),
    "merge_ort_profile": (False,),
    "providers": (None, ["CPUExecutionProvider"], ("CPUExecutionProvider",)),
    "skip_shape_inference": (False,),
}


def simplify(
    model: ModelSource,
    check_n: int = 0,
    perform_optimization: bool = True,
    skip_fuse_bn: bool = False,
    overwrite_input_shapes: Shapes | None = None,
    test_input_shapes: Shapes | None = None,
    skipped_optimizers: Sequence[str] | None = None,
    skip_constant_folding: bool = False,
    skip_shape_inference: bool = False,
    input_data: Mapping[str, Any] | None = None,
    dynamic_input_shape: bool = False,
    custom_lib: str | None = None,
    include_subgraph: bool = True,
    unused_output: Sequence[str] | None = None,
    tensor_size_threshold: str | None = None,
    mutable_initializer: bool = False,
    *,
    input_shapes: Shapes | None = None,
    inline_functions: bool = True,
    target_opset_version: int | str | None = None,
    check_rtol: float | None = None,
    check_atol: float | None = None,
    output_path: str | os.PathLike[str] | None = None,
    **others: Any,
) -> tuple[ModelProto, bool]:
    """Return the optimized model and True; or, if the outputs differ, the model as it was and False.

    The result is always checked. With `check_n` above 0, a check that cannot run gives False too.
    """
    refuse_others({"skip_shape_inference": skip_shape_inference, **others}, _HARMLESS)
    if not include_subgraph and any(node.subgraphs for node in load_model(model).graph):
        raise cannot_honour("include_subgraph=False")
    if input_shapes and dynamic_input_shape:  # The old way to give sizes for the check alone.
        test_input_shapes = {**input_shapes, **(test_input_shapes or {})}
    elif input_shapes:
        overwrite_input_shapes = {**input_shapes, **(overwrite_input_shapes or {})}
    skipped = [
        *(skipped_optimizers or ()),
        *["fold-batchnorm"] * bool(skip_fuse_bn),
        *["constant_folding"] * bool(skip_constant_folding),
        *["inline-functions"] * (not inline_functions),
    ]
    source = _without_outputs(model, unused_output) if unused_output else model
    try:
        result = optimize(
            source,
            output_path,
            **skipping(skipped),
            only=None if perform_optimization else FOLDING,
            passes={"fold-constants": {"max_growth": _binary_size(tensor_size_threshold)}}
            if tensor_size_threshold
            else None,
            input_shape=_by_name(model, overwrite_input_shapes),
            test_shape=_by_name(model, test_input_shapes),
            data=input_data or None,
            custom_ops=custom_lib,
            freeze_initializers=not mutable_initializer,
            opset=NEWEST_OPSET if target_opset_version == "latest" else target_opset_version,
            rtol=check_rtol,
            atol=check_atol,
        )
    except MismatchError as error:
        warnings.warn(f"onnxfold: {error}", RuntimeWarning, stacklevel=2)
        return export_proto(load_model(model)), False
    pass_on_warnings(result)
    return result.model, result.status == "verified" or not check_n


def _binary_size(size: str) -> str:
    """onnxsim's KB has 1024 bytes."""
    return re.sub(r"(?i)([kmg])b$", r"\1iB", str(size).strip())


def _by_name(model: ModelSource, shapes: Shapes | None) -> Shapes | None:
    if not shapes or None not in shapes:
        return shapes
    names = [value.name for value in load_model(model).graph.inputs if value.stored is None]
    if len(names) != 1:
        raise OptionError(f"A shape needs its input's name, as the model has {len(names)} inputs.")
    return {names[0] if name is None else name: shape for name, shape in shapes.items()}


def _without_outputs(model: ModelSource, names: Sequence[str]) -> ModelProto:
    """Unlike a cut, this keeps every input, as the caller goes on feeding them."""
    proto = export_proto(load_model(model))
    outputs = {info.name: info for info in proto.graph.output}
    for name in dict.fromkeys(names):
        if name not in outputs:
            raise OptionError(
                f"unused_output: the model has no output {name!r}.{did_you_mean(name, outputs)}"
            )
        proto.graph.output.remove(outputs[name])
    if not proto.graph.output:
        raise OptionError("unused_output names every output, so that nothing would be left.")
    return proto
