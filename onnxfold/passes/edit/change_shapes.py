"""Give the inputs the shapes that the user asks for. A fixed dim that changes is first made dynamic."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from onnxfold.errors import OptionError
from onnxfold.ir import Model, Value
from onnxfold.passes.edit.dims.request import Change, Wish, declared_sizes, dim_names, find_changes
from onnxfold.passes.edit.fix_shapes import editable, fix_input_shapes
from onnxfold.passes.edit.pin import find_input
from onnxfold.rewrite import Context
from onnxfold.settings.options import Edits

Shapes = Mapping[str, tuple[Wish, ...]]


class ShapeChange:
    """The state of one run. Until the dims are opened, the model keeps the sizes of the source."""

    outlives_facts = True

    def __init__(self) -> None:
        self.wishes: dict[str, Sequence[Wish]] = {}
        self.at_source: dict[str, tuple[Wish, ...]] = {}  # The wishes, with the old size where one changes.
        self.opened: dict[str, Change] = {}  # By the name that each has while it is dynamic.
        self.doubts: list[str] = []  # Why the model may well be wrong at a new length.


def named_shapes(model: Model, edits: Edits) -> Shapes:
    """Give a shape that was typed without a name to the only input."""
    shapes = dict(edits.input_shape)
    if "" in shapes:
        names = list(edits.inputs) or [v.name for v in model.graph.inputs if v.stored is None]
        names = [name for name in names if name not in edits.pin]
        if len(names) != 1:
            listed = ", ".join(map(repr, names[:8]))
            raise OptionError(
                f"--input-shape needs a name before the shape, as the model has the inputs {listed}."
            )
        nameless = shapes.pop("")
        if shapes.setdefault(names[0], nameless) != nameless:
            raise OptionError(f"--input-shape: {names[0]!r} is given twice, with different shapes.")
    return shapes


def may_open_dims(model: Model, edits: Edits) -> bool:
    """Tell, before any edit, whether a fixed dim could change."""
    shapes = named_shapes(model, edits)
    wishes = {value: shapes[value.name] for value in model.graph.inputs if value.name in shapes}
    return len(wishes) < len(shapes) or bool(find_changes(wishes, ()))


def fix_dynamic_dims(context: Context, shapes: Shapes, sizes: Mapping[str, int]) -> None:
    """Fix the dims that are dynamic, and remember the fixed ones that are to change."""
    model, state, edits = context.model, context.state(ShapeChange), context.options(Edits)
    wishes = {find_input(model, name, "--input-shape"): list(dims) for name, dims in shapes.items()}
    for value, wished in wishes.items():
        _warn_of_idle_wishes(context, value, wished)
    later = {
        wish for wished in named_shapes(model, edits).values() for wish in wished if isinstance(wish, str)
    }
    sizes = {name: size for name, size in sizes.items() if name not in later}
    for value in model.graph.inputs:
        declared = declared_sizes(value)
        if any(size in sizes or size in later for size in declared):
            wished = wishes.setdefault(value, [None] * len(declared))
            for axis, size in enumerate(declared[: len(wished)]):
                if wished[axis] is None and isinstance(size, str):
                    wished[axis] = sizes.get(size, size) or (0 if size in sizes else None)
    at_source = {value.name: list(wished) for value, wished in wishes.items()}
    for change in find_changes(wishes, model.graph.inputs):
        for value, axis in change.axes:
            at_source[value.name][axis] = change.old
    fix_input_shapes(model, at_source, sizes)
    state.wishes |= {value.name: wished for value, wished in wishes.items()}
    state.at_source |= {name: tuple(wished) for name, wished in at_source.items()}


def _warn_of_idle_wishes(context: Context, value: Value, wished: Sequence[Wish]) -> None:
    declared = declared_sizes(value)
    idle = [
        a for a, wish in enumerate(wished[: len(declared)]) if wish is None and isinstance(declared[a], int)
    ]
    if idle:
        axis = idle[0]
        named = [*declared[:axis], "length" if axis else "batch", *declared[axis + 1 :]]
        context.warn(
            f"--input-shape: -1 changed nothing, as axis {axis} of {value.name!r} is fixed at "
            f"{declared[axis]}. A name makes it dynamic: "
            f"{value.name}:{','.join(str(size or -1) for size in named)}"
        )


def open_fixed_dims(context: Context) -> bool:
    state, inputs = context.state(ShapeChange), context.model.graph.inputs
    changes = find_changes({v: state.wishes[v.name] for v in inputs if v.name in state.wishes}, inputs)
    if not changes:
        return False
    from onnxfold.passes.edit.dims.opening import open_dims

    for value in (value for change in changes for value, _ in change.axes if value.stored is not None):
        raise OptionError(f"--input-shape: the input {value.name!r} has a default of the old shape.")
    state.opened = dict(zip(dim_names(changes, inputs), changes, strict=True))
    state.doubts = open_dims(context, state.opened)
    return True


def fix_new_dims(context: Context) -> bool:
    """Fix the dims that got their names only now."""
    graph, opened = context.model.graph, context.state(ShapeChange).opened
    sizes = {
        **context.options(Edits).dim,
        **{name: c.new for name, c in opened.items() if isinstance(c.new, int)},
    }
    names: Collection[object] = {size for value in graph.inputs for size in declared_sizes(value)}
    sizes = {name: size for name, size in sizes.items() if name in names}
    fix_input_shapes(context.model, {}, sizes)
    for index, info in enumerate(graph.output_infos if sizes else ()):
        info = graph.output_infos[index] = editable(info)
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in opened.keys() & sizes.keys():
                dim.dim_value = sizes[dim.dim_param]
    return bool(sizes)
