"""`onnxsim.simplify`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import ModelProto

from onnxfold.api import Result, optimize, verify
from onnxfold.compat import pass_names
from onnxfold.compat.holding import Held, remove_named
from onnxfold.compat.keywords import cannot_honour, listed, pass_on_warnings, refuse_unknown, warn
from onnxfold.compat.precision import widen
from onnxfold.errors import MismatchError, OptionError, UnverifiedError, did_you_mean
from onnxfold.io import ModelSource, export_proto, load_model
from onnxfold.ir.model import walk_protos
from onnxfold.ir.operators import NEWEST_OPSET

Shapes = Mapping[Any, Sequence[int]]  # The key None stands for a model's only input.
Rewriter = Callable[[ModelProto], ModelProto | bool | None]

# They steer onnxsim, and not what a model computes.
_MACHINERY = (
    "gemm_fusion_backend", "gradient_precision", "import_custom_schemas", "input_fill", "providers",
    "range_opt",
)  # fmt: skip
# They ask for a report that only onnxsim makes.
_REPORTS = ("certify", "check_gradients", "check_hazards", "merge_ort_profile", "ort_profile", "profile")
_THEIR_TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}
_MAX_ROUNDS = 10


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
    initializers_as_constants: bool = True,
    input_shapes: Shapes | None = None,
    inline_functions: bool = True,
    target_opset_version: int | str | None = None,
    extra_optimizers: Sequence[str] | None = None,
    custom_rewriter: Rewriter | None = None,
    function_rewrite_rules: Sequence[Any] | None = None,
    check_rtol: float | None = None,
    check_atol: float | None = None,
    output_path: str | os.PathLike[str] | None = None,
    external_data_threshold: str | None = None,
    **others: Any,
) -> tuple[ModelProto, bool]:
    """Return the optimized model and True; or, if the outputs differ, the model as it was and False.

    The result is always checked. With `check_n` above 0, a check that cannot run gives False too.
    """
    refuse_unknown(others, _MACHINERY + _REPORTS)
    if function_rewrite_rules:
        raise cannot_honour("function_rewrite_rules", "Pass a custom_rewriter, or write an `onnxfold.rule`.")
    for name in _REPORTS:
        if others.get(name) not in (None, False):
            warn(f"{name} asks for a report of onnxsim's own, which is not made.")
    if input_shapes and dynamic_input_shape:  # The old way to give sizes for the check alone.
        test_input_shapes = {**input_shapes, **(test_input_shapes or {})}
    elif input_shapes:
        overwrite_input_shapes = {**input_shapes, **(overwrite_input_shapes or {})}
    skipped = [
        *listed(skipped_optimizers),
        *["fuse_bn_into_conv"] * bool(skip_fuse_bn),
        *["constant_folding"] * bool(skip_constant_folding),
        *["inline-functions"] * (not inline_functions),
    ]
    extras = listed(extra_optimizers) if perform_optimization else []
    tolerances = {"rtol": check_rtol, "atol": check_atol}
    checking: dict[str, Any] = {
        # Without `check_n`, onnxsim's own defaults ask for nothing, and would be too strict for float16.
        **{name: value for name, value in tolerances.items() if check_n or value != _THEIR_TOLERANCES[name]},
        "test_shape": _by_name(model, test_input_shapes),
        "data": input_data or None,
        "custom_ops": custom_lib,
    }
    growth = {"max_growth": _bytes(tensor_size_threshold)} if tensor_size_threshold else {}
    largest_inline = _bytes(external_data_threshold) if external_data_threshold and output_path else None
    options: dict[str, Any] = {
        **pass_names.skipping(skipped),
        **pass_names.adding(extras),
        **checking,
        "only": None if perform_optimization else pass_names.FOLDING,
        "passes": {"fold-constants": growth},
        "input_shape": _with_open_dims(_by_name(model, overwrite_input_shapes)),
        "freeze_initializers": not mutable_initializer,
        "opset": NEWEST_OPSET if target_opset_version == "latest" else target_opset_version,
    }
    holds = {
        "dead_ends": pass_names.DEAD_ENDS in skipped,
        "unused_weights": pass_names.UNUSED_WEIGHTS in skipped,
        "weights": not initializers_as_constants,
    }
    source, held = model, None
    if unused_output or pass_names.WIDENING in extras or any(holds.values()):
        source = export_proto(load_model(model))
        _drop_outputs(source, listed(unused_output))
        if pass_names.WIDENING in extras:
            widen(source)
        if any(holds.values()):
            if options.pop("freeze_initializers"):  # It would let go of what is held.
                remove_named(source.graph.input, {tensor.name for tensor in source.graph.initializer})
                source.ir_version = max(source.ir_version, 4)
            held = Held(source, **holds)
    saves_later = bool(held or custom_rewriter or pass_names.NAMING in extras) or largest_inline is not None
    try:
        results = [optimize(source, None if saves_later else output_path, **options)]
        if custom_rewriter is not None:
            results += _rewritten(results[0].model, custom_rewriter, options)
            if check_n and len(results) > 1:  # Each round was checked only against the rewriter's result.
                verify(results[0].model, results[-1].model, **checking)
    except (MismatchError, UnverifiedError) as error:
        warn(str(error))
        return export_proto(load_model(model)), False
    pass_on_warnings(results[-1])
    simplified = results[-1].model
    if held is not None:
        held.release(simplified)
    if pass_names.NAMING in extras:
        _name_nodes(simplified)
    if saves_later and output_path is not None:
        is_large = largest_inline is not None and _size_of(results[-1]) > largest_inline
        optimize(simplified, output_path, only="none", verify=False, weights="external" if is_large else None)
    return simplified, results[-1].status == "verified" or not check_n


def _rewritten(model: ModelProto, rewriter: Rewriter, options: Mapping[str, Any]) -> list[Result]:
    """The caller's rewriter and the passes take turns. It returns a model, changes ours, or returns False."""
    results: list[Result] = []
    for _ in range(_MAX_ROUNDS):
        given = ModelProto()
        given.CopyFrom(model)
        returned = rewriter(given)
        changed = returned if isinstance(returned, ModelProto) else given
        if returned is False or changed == model:
            break
        # What the rewriter brings in is wanted, though a pass of ours would take it back.
        new = {node.op_type for node in walk_protos(changed.graph.node)}
        new -= {"Constant", "Identity", *(node.op_type for node in walk_protos(model.graph.node))}
        options = {**options, "keep_ops": [*options["keep_ops"], *sorted(new)]}
        results.append(optimize(changed, **options))
        if results[-1].model == model:
            break
        model = results[-1].model
    return results


def _size_of(result: Result) -> int:
    size: int | None = result.report["models"][0]["bytes_after"]
    return result.model.ByteSize() if size is None else size


def _bytes(size: str) -> int:
    """onnxsim's KB has 1024 bytes."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([KMGT]?)B?", str(size).strip().upper())
    if match is None:
        raise OptionError(f"Expected a size such as 100MB, not {size!r}.")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def _by_name(model: ModelSource, shapes: Shapes | None) -> Shapes | None:
    if not shapes or None not in shapes:
        return shapes
    names = [value.name for value in load_model(model).graph.inputs if value.stored is None]
    if len(names) != 1:
        raise OptionError(f"A shape needs its input's name, as the model has {len(names)} inputs.")
    return {names[0] if name is None else name: shape for name, shape in shapes.items()}


def _with_open_dims(shapes: Shapes | None) -> Shapes | None:
    """In onnxsim a size of 0 leaves a dim as it is, like -1."""
    return shapes and {name: [-1 if dim == 0 else dim for dim in dims] for name, dims in shapes.items()}


def _drop_outputs(model: ModelProto, names: Sequence[str]) -> None:
    """Unlike a cut, this keeps every input, as the caller goes on feeding them."""
    outputs = [info.name for info in model.graph.output]
    for name in names:
        if name not in outputs:
            raise OptionError(
                f"unused_output: the model has no output {name!r}.{did_you_mean(name, outputs)}"
            )
    remove_named(model.graph.output, names)
    if names and not model.graph.output:
        raise OptionError("unused_output names every output, so that nothing would be left.")


def _name_nodes(model: ModelProto) -> None:
    nodes = list(walk_protos(model.graph.node))
    given, seen = {node.name for node in nodes}, {""}
    for number, node in enumerate(nodes):
        if node.name in seen:
            node.name = f"{node.op_type}_{number}"
            while node.name in given:
                node.name += "_"
        seen.add(node.name)
