"""Give a model a dynamic batch, in which each item gets what the source gives it.

Each rule keeps the items apart by construction. So where a Reshape leaves open which axis a batch of 1 is on,
any choice is right, and a later node that cannot work with it has the batch moved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from onnxfold.infer.control import taken_branch
from onnxfold.infer.shapes_indexing import slice_cuts
from onnxfold.ir import Dim, Graph, Node, Shape, Value
from onnxfold.ir.dim import product
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops import traits
from onnxfold.passes.edit.dims import batch_bodies, batch_indexing
from onnxfold.passes.edit.dims.editor import BakedError, Editor, number, shape_of
from onnxfold.passes.edit.dims.lanes import Lane, lanes_of
from onnxfold.passes.edit.dims.places import Place, Places
from onnxfold.rewrite import Context
from onnxfold.rewrite.builder import END

_MIXES = "mixes the items of a batch"


def open_batch(
    context: Context, axes: Mapping[Value, int], old: int, hint: str
) -> dict[int, tuple[int, bool]]:
    """Rewrite a traced model whose inputs have a batch on these axes.

    Return for each output that holds the batch its axis, and whether the batch is alone on it.
    """
    follower = BatchFollower(context, old, hint)
    graph, places = context.model.graph, follower.places
    for value in graph.inputs:
        if value in axes:
            places.put(value, value.shape, Place(axes[value], is_sure=True))
    follower.walk(graph)
    found = {}
    for index, value in enumerate(list(graph.outputs)):
        if value in places:
            with follower.editor.before(graph.sink):
                value = follower.as_output(value)
                graph.sink.set_input(index, value)
            axis = places[value].axis
            found[index] = (axis, value.shape is None or value.shape[axis] == old)
    return found


class BatchFollower:
    """`hint` ends the message about a model that mixes items."""

    def __init__(self, context: Context, old: int, hint: str) -> None:
        self.editor = Editor(context, "the batch")
        self.build, self.places, self._mixes = self.editor.build, Places(self.editor, old), _MIXES + hint
        self._rules: dict[str, Callable[[Node], None]] = {
            **dict.fromkeys(traits.RESHAPES, self._reshape),
            **dict.fromkeys(traits.SHAPE_READERS, self._read_shape),
            **dict.fromkeys(("Gather", "GatherND", "ScatterND"), self._index),
            "Expand": self._expand,
            "MatMul": self._matmul,
            "Resize": self._resize,
            "Slice": self._slice,
            "Tile": self._tile,
        }

    def walk(self, graph: Graph) -> None:
        self._offer(graph.inputs)
        for node in graph:
            if node.subgraphs:
                batch_bodies.follow(
                    node, taken_branch(node) if node.op == "If" else None, self.places, self.walk
                )
            elif self._batched(node) or node.op in traits.RANDOM:
                with self.editor.before(node):
                    self._rules.get(node.op, self._follow)(node)
            self._offer(node.outputs)

    def _offer(self, values: Iterable[Value]) -> None:
        for value in values:
            if value not in self.places and value not in self.editor.successors:
                self.editor.offer_all(value)

    def _batched(self, node: Node) -> dict[int, Place]:
        operands = node.inputs[:1] if node.op == "CastLike" else node.inputs
        return {index: self.places[value] for index, value in enumerate(operands) if value in self.places}

    def as_output(self, value: Value) -> Value:
        """An output has its items one after another, on the first axis unless the source shows another."""
        place, shape = self.places[value], value.shape
        if shape is None or place.is_sure:
            return value
        inputs = self.build.model.graph.inputs
        states = [self.places[given] for given in inputs if given in self.places and given.shape == shape]
        if states and self.places.old == 1:  # Such an output may be fed back.
            return self.places.moved(value, shape, states[0])
        if place[:2] == (0, 1):
            return value
        if self.places.old > 1 and place.outer != 1:
            raise BakedError(f"interleaves the items of a batch in {value.name!r}")
        stays = self.places.old > 1 or shape[place.axis] == 1 != shape[0]
        return value if stays else self.places.moved(value, shape, Place(0))

    def _follow(self, node: Node) -> None:
        if not self._batched(node):
            self._draw_for_each_item(node)
        elif node.op in traits.DATA_SIZED:
            raise BakedError(
                "gives results whose number differs from item to item. --outputs can cut before it"
            )
        elif any(value.container is not None for value in node.outputs) and node.operator.name != "ZipMap":
            raise BakedError("puts the batch into a sequence")
        elif (
            any(node.inputs[i].shape is None for i in self._batched(node))
            or (lanes := lanes_of(node)) is None
        ):
            self._assume_batch_first(node)
        else:
            self._by_lanes(node, lanes)

    def _assume_batch_first(self, node: Node) -> None:
        batched, old = self._batched(node), self.places.old
        shapes = [value.shape for value in (*node.outputs, *[node.inputs[i] for i in batched]) if value.name]
        is_standard = node.operator.schema is not None and not node.operator.domain and None not in shapes
        if (
            is_standard
            or any(place.axis for place in batched.values())
            or any(shape is not None and shape[:1] != (old,) for shape in shapes)
        ):
            raise BakedError("has no rule by which to follow the batch")
        self.editor.guessed(node, "it keeps the items apart, along the first axis")
        for value in node.outputs:
            self.places.put(value, value.shape, Place(0))

    def _draw_for_each_item(self, node: Node) -> None:
        """All items would otherwise get the same random numbers."""
        places, shape = self.places, shape_of(node.output)
        if not shape:
            raise BakedError("draws one number for the whole batch")
        place = next(iter(places.after_reshape(1, shape)), None)
        if place is None:
            return  # The items of the old batch shared the draws too.
        if node.inputs:
            node.set_input(
                0, places.spread(node.inputs[0], shape_of(node.inputs[0]), place, shape[place.axis])
            )
            places.put(node.output, shape, place)
            return
        like = self.editor.expand(self.build.const(0, node.output.dtype), places.sizes(shape, place))
        settings = {name: value for name, value in node.attributes.items() if name != "shape"}
        self._replace(node, places.put(self.build.op(f"{node.op}Like", like, **settings), shape, place))

    def _replace(self, node: Node, new: Value) -> None:
        self.editor.take_over(node.output, new)

    def _by_lanes(self, node: Node, lanes: Sequence[Lane]) -> Place:
        """Bring the operands onto the cheapest lane, and return the place of the first output's batch."""
        places, batched = self.places, self._batched(node)
        usable = [lane for lane in lanes if batched.keys() <= lane.inputs.keys()]
        if places.old > 1:  # The source shows what it does with several items, and that must not change.
            usable = [lane for lane in usable if all(lane.inputs[i] == p.axis for i, p in batched.items())]
        sure = {index: place.axis for index, place in batched.items() if place.is_sure}
        if sure and node.op not in traits.MOVING:
            usable = [lane for lane in usable if sure.items() & lane.inputs.items()]
        if not usable:
            for index in batched.keys() - {0}.union(*[lane.inputs for lane in lanes]):
                raise BakedError(f"needs one {node.inputs[index].name!r} for all items of a batch")
            raise BakedError(self._mixes)
        _, lane, size, outer = min((self._priced(node, lane) for lane in usable), key=lambda offer: offer[0])
        if places.old > 1 and any(place.outer != outer for place in batched.values()):
            raise BakedError(self._mixes)
        for index, axis in lane.inputs.items():
            value, shape = node.inputs[index], _reaching(node.inputs[index], axis)
            if value in places or index not in lane.broadcast or shape[max(axis, 0)] != 1:
                node.set_input(index, places.spread(value, shape, Place(max(axis, 0), outer), size))
        is_sure = bool(sure.items() & lane.inputs.items()) and size == places.old
        for value, axis in zip(node.outputs, lane.outputs, strict=True):
            places.put(value, value.shape, Place(axis, outer, is_sure))
        return Place(lane.outputs[0], outer)

    def _priced(self, node: Node, lane: Lane) -> tuple[int, Lane, Dim, Dim]:
        """Return a lane's cost in copies, the lane, its size, and what of that comes before the batch."""
        shapes = {index: _reaching(node.inputs[index], axis) for index, axis in lane.inputs.items()}
        sizes = {index: shape[max(lane.inputs[index], 0)] for index, shape in shapes.items()}
        size = next((size for size in sizes.values() if size != 1), 1)
        if node.op == "Expand":
            size = shape_of(node.output)[lane.outputs[0]]
        cost, outers = 0, []
        for index, shape in shapes.items():
            value, axis = node.inputs[index], max(lane.inputs[index], 0)
            if (place := self.places.get(value)) is None:
                cost += 2 * (sizes[index] != 1)
            elif sizes[index] == 1 != size:
                cost += 4
            else:
                free = self.places.after_reshape(place.lead(shape_of(value)), shape)
                outer = next((other.outer for other in free if other.axis == axis), None)
                stays = place.axis == lane.inputs[index]
                cost += 0 if stays else 4 if outer is None else 1
                outers += [place.outer] if stays else [] if outer is None else [outer]
        return cost, lane, size, outers[0] if outers else 1

    def _read_shape(self, node: Node) -> None:
        """Sizes that the source computes with stay those of the source, like those that it has baked."""
        shape, build = shape_of(node.inputs[0]), self.build
        if node.output.const is not None:
            self._replace(node, build.const(node.output.const))
            return
        if node.op == "Size":
            sizes = self.editor.scalar(product(shape), node.output.dtype)
        else:
            sizes = build.op("Identity", self.editor.numbers(shape[node.attr("start") : node.attr("end")]))
        sizes.shape, sizes.symbolic = node.output.shape, node.output.symbolic
        self._replace(node, sizes)

    def _reshape(self, node: Node) -> None:
        x, places = node.inputs[0], self.places
        if self._batched(node).keys() != {0}:
            raise BakedError("takes its target from the items of the batch")
        source, shape = places[x], shape_of(node.output)
        had = shape_of(x) if source.axis else x.shape or (places.old,)
        if (kept := _kept_place(node, source, had)) is not None:
            places.put(node.output, shape, kept)
            return
        found = places.after_reshape(source.lead(had), shape)
        if not found and not (places.old == 1 and shape):
            raise BakedError("cuts the batch up" if shape else "drops the batch's axis, and leaves no other")
        alone = [place for place in found if shape[place.axis] == places.old]
        place = next((place for place in alone if place.axis == source.axis), found[0] if found else Place(0))
        place = place._replace(is_sure=source.is_sure and len(alone) == 1 and node.op == "Reshape")
        if node.op == "Reshape" and found:
            node.set_input(1, self._target(node, places.sizes(had, source), place))
            node.set_attribute("allowzero", None)
            places.put(node.output, shape, place)
        else:
            self._replace(node, places.moved(x, shape, place))

    def _target(self, node: Node, had: Shape, place: Place) -> Value:
        """A size that only the Reshape itself works out is left to its -1."""
        shape, given = shape_of(node.output), node.inputs[1].ints or node.inputs[1].symbolic or ()
        sizes = self.places.sizes(shape, place)
        for axis, entry in enumerate(given):
            if entry == -1 and not isinstance(shape[axis], int):
                return self.editor.numbers([*sizes[:axis], -1, *sizes[axis + 1 :]])
        return self.editor.target(had, sizes)

    def _expand(self, node: Node) -> None:
        place = self._by_lanes(node, lanes_of(node) or ())
        target = node.inputs[1]
        index = place.axis - len(shape_of(node.output)) + number(shape_of(target)[0])
        if index >= 0:
            node.set_input(1, self.editor.with_entries(target, {index: 1}))

    def _tile(self, node: Node) -> None:
        if self._batched(node).keys() != {0}:
            raise BakedError("takes its repeats from the items of the batch")
        place, shape = self.places[node.inputs[0]], shape_of(node.output)
        repeats = exact_div(shape[place.axis], shape_of(node.inputs[0])[place.axis])
        if repeats is None or repeats == 1:
            self._follow(node)
        else:
            self.places.put(node.output, shape, Place(place.axis, place.outer * repeats))

    def _slice(self, node: Node) -> None:
        """TensorFlow's exporters also cut the axes that they take whole, from 0 to their size."""
        x, lanes = node.inputs[0], lanes_of(node) or []
        place, cuts = self.places.get(x), slice_cuts(node) if node.inputs[1:] == [] or _is_known(node) else []
        for index, cut in enumerate(cuts):
            is_whole = shape_of(node.output)[cut.axis] == shape_of(x)[cut.axis] and cut.step == 1
            if place is not None and cut.axis == place.axis and is_whole:
                lanes.append(Lane({0: cut.axis}, (cut.axis,)))
                for name, operand, bound in (("starts", 1, 0), ("ends", 2, END)):
                    if node.version < 10:
                        bounds = node.attr(name)
                        node.set_attribute(name, (*bounds[:index], bound, *bounds[index + 1 :]))
                    else:
                        node.set_input(
                            operand, self.editor.with_entries(node.inputs[operand], {index: bound})
                        )
        self._by_lanes(node, lanes)

    def _resize(self, node: Node) -> None:
        place, shape = self._by_lanes(node, lanes_of(node) or ()), shape_of(node.output)
        axes = [axis % len(shape) for axis in node.attr("axes") or range(len(shape))]
        if (sizes := node.input(3)) is not None and sizes.shape != (0,) and place.axis in axes:
            size = self.places.sizes(shape, place)[place.axis]
            node.set_input(3, self.editor.with_entries(sizes, {axes.index(place.axis): size}))

    def _matmul(self, node: Node) -> None:
        """A vector for each item, as after a Squeeze, makes a matrix."""
        x, weights = node.inputs
        if x.rank == 1 and weights.rank == 2 and weights not in self.places and self.places.old == 1:
            rows = self.build.op("MatMul", self.places.in_front(x), weights)
            self._replace(node, batch_indexing.without_front(rows, node.output, self.places))
        else:
            self._follow(node)

    def _index(self, node: Node) -> None:
        batched = self._batched(node)
        for lane in lanes_of(node) or ():
            if all(lane.inputs.get(index) == place.axis for index, place in batched.items()):
                self._by_lanes(node, [lane])
                return
        if (result := batch_indexing.for_each_item(node, self.places, self.editor)) is None:
            raise BakedError(self._mixes)
        self._replace(node, result)


def _kept_place(node: Node, source: Place, had: Shape) -> Place | None:
    """Return where a Flatten, Squeeze or Unsqueeze puts the batch, if it works at any size as it stands."""
    if node.op == "Flatten":
        cut = len(had[: node.attr("axis")])
        axis, start = (0, 0) if source.axis < cut else (1, cut)
        is_alone = had[source.axis] == shape_of(node.output)[axis]
        return Place(axis, product(had[start : source.axis]) * source.outer, source.is_sure and is_alone)
    axes = None if node.op == "Reshape" else node.ints("axes", 1)
    if axes and node.op == "Unsqueeze":
        rank = len(shape_of(node.output))
        return source._replace(axis=sorted(set(range(rank)) - {axis % rank for axis in axes})[source.axis])
    if axes and source.axis not in (gone := {axis % len(had) for axis in axes}):
        return source._replace(axis=source.axis - sum(axis < source.axis for axis in gone))
    return None


def _is_known(node: Node) -> bool:
    return all(
        value.const is not None or value.symbolic is not None for value in node.inputs[1:] if value.name
    )


def _reaching(value: Value, axis: int) -> Shape:
    """Return a shape with the axes of 1 before it that it takes to have this axis."""
    return (*[1] * -axis, *shape_of(value))
