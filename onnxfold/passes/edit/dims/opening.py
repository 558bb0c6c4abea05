"""Open the fixed dims that change: first the lengths, then the batch, each on a model that is whole."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorShapeProto, ValueInfoProto

from onnxfold.ir import Dim, Model, Value
from onnxfold.ir.dim import symbol
from onnxfold.passes.edit.dims.batch import open_batch
from onnxfold.passes.edit.dims.editor import Guesses, describe
from onnxfold.passes.edit.dims.lengths import open_lengths
from onnxfold.passes.edit.dims.lookalikes import Lookalikes
from onnxfold.passes.edit.dims.request import Change
from onnxfold.passes.edit.dims.trace import expose_tensors, traced
from onnxfold.passes.edit.fix_shapes import editable
from onnxfold.rewrite import Context
from onnxfold.rewrite.removal import sweep

_MOST_NAMED = 3


def open_dims(context: Context, changes: dict[str, Change]) -> list[str]:
    """Make these dims dynamic, under these names. Return reasons to doubt the result at new sizes."""
    model = context.model
    expose_tensors(context)
    lengths = {name: change for name, change in changes.items() if not change.is_batch}
    doubts = _open_lengths(context, lengths) if lengths else []
    for name, change in changes.items():
        if change.is_batch:
            _open_batch(context, name, change)
    _forget_inner_sizes(model)
    for what, nodes in context.state(Guesses).items():
        more = f" and {len(nodes) - _MOST_NAMED} more" * (len(nodes) > _MOST_NAMED)
        context.warn(
            f"--input-shape: at {', '.join(list(nodes)[:_MOST_NAMED])}{more}, it is assumed that {what}."
        )
    if lengths:
        context.warn(
            f"--input-shape: the source cannot show what another size of "
            f"{' and '.join(map(_spelt, lengths.values()))} should give. Compare the result with your "
            "framework at one new size."
        )
    return doubts


def _open_lengths(context: Context, changes: dict[str, Change]) -> list[str]:
    sizes: dict[Value, dict[int, Dim]] = {}
    names: dict[Dim, str] = {}
    doubts = []
    for name, change in changes.items():
        names[size := symbol(name, low=1)] = name
        for value, axis in change.axes:
            sizes.setdefault(value, {})[axis] = size
        if change.old == 1:
            doubts.append(f"{_spelt(change)} was 1")
            context.warn(
                f"--input-shape: {_spelt(change)} was 1, so the graph cannot show what the exporter "
                "left out for longer inputs, such as a mask or positions."
            )
    olds = {change.old for change in changes.values()}
    with traced(context):
        graph = context.model.graph
        lookalikes = Lookalikes(graph)
        extents = open_lengths(context, sizes, " and ".join(map(_spelt, changes.values())))
        for node, old in lookalikes.left(sorted(olds), extents):
            context.state(Guesses).add(node, f"its constant has nothing to do with the old size of {old}")
            doubts.append(f"{describe(node)} has a constant that may stand for the old size")
        for index, value in enumerate(graph.outputs):
            info = graph.output_infos[index] = editable(graph.output_infos[index])
            for axis, dim in enumerate(_dims(info)):
                if value.shape is None or value.rank != len(_dims(info)):
                    _set_name(dim, dim.dim_param)
                elif value in extents and extents[value][axis].moves:
                    _set_name(dim, names.get(value.shape[axis], ""))
        for value, axes in extents.items():  # The batch is followed next, and may need these claims.
            if value.producer is not None and value.declared is not None:
                value.declared = editable(value.declared)
                for dim, extent in zip(_dims(value.declared), axes, strict=False):
                    if extent.moves:
                        _set_name(dim, "")
    for name, change in changes.items():
        _declare(change, name)
    sweep(graph)
    _report_repeats_like_sizes(context, olds - {1, 2})
    return doubts


def _report_repeats_like_sizes(context: Context, sizes: set[int]) -> None:
    for node in context.model.graph.all_nodes():
        if node.op in ("ConstantOfShape", "Expand", "Tile"):
            had = () if node.op == "ConstantOfShape" else node.inputs[0].shape or ()
            for size in sizes.intersection(node.output.shape or ()).difference(had):
                context.state(Guesses).add(node, f"its size of {size} has nothing to do with the old size")


def _open_batch(context: Context, name: str, change: Change) -> None:
    graph = context.model.graph
    is_plain = change.old == 1 or "batch" in str(change.new).lower()
    hint = "" if is_plain else ". If that axis is no batch, name it `length`"
    with traced(context):
        found = open_batch(context, dict(change.axes), change.old, hint)
    _declare(change, name)
    sweep(graph)
    for index, info in enumerate(graph.output_infos):
        if index not in found:
            context.note(f"The output {info.name!r} does not depend on the batch, and keeps its shape.")
            continue
        axis, is_alone = found[index]
        info = graph.output_infos[index] = editable(info)
        if axis < len(_dims(info)):
            _set_name(_dims(info)[axis], name if is_alone else "")
        if not is_alone:
            context.note(
                f"The output {info.name!r} has no axis for the batch: the items lie along axis {axis}."
            )
    shared = [v.name for v in graph.inputs if v.uses and v.stored is None and v not in dict(change.axes)]
    if shared:
        context.note(f"All items of a batch share the input {', '.join(map(repr, shared))}.")


def _spelt(change: Change) -> str:
    value, axis = change.axes[0]
    return f"axis {axis} of {value.name!r}"


def _dims(info: ValueInfoProto) -> Sequence[TensorShapeProto.Dimension]:
    return info.type.tensor_type.shape.dim


def _set_name(dim: TensorShapeProto.Dimension, name: str) -> None:
    dim.ClearField("value")
    if name:
        dim.dim_param = name


def _declare(change: Change, name: str) -> None:
    for value, axis in change.axes:
        value.declared = editable(value.declared)
        _set_name(_dims(value.declared)[axis], name)


def _forget_inner_sizes(model: Model) -> None:
    """Bodies and unknown operators declare the old sizes, and runtimes hold them to those."""

    def blank(info: ValueInfoProto) -> ValueInfoProto:
        info = editable(info)
        for dim in _dims(info):
            dim.ClearField("value")
        return info

    for graph in model.graph.graphs():
        for value in (value for node in graph for value in node.outputs):
            value.declared = value.declared and blank(value.declared)
        if graph.owner is not None:
            is_loop = graph.owner.op == "Loop"  # Runtimes give its counter and condition the declared shape.
            graph.output_infos[is_loop:] = map(blank, graph.output_infos[is_loop:])
            for value in graph.inputs[2 * is_loop :]:
                value.declared = value.declared and blank(value.declared)
