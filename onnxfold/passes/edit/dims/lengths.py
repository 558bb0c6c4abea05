"""Make fixed lengths dynamic, such as an image's sides or a sequence's.

No run of the source shows what another length should give. So the model is read as its exporter most likely
meant it: a number that equals a size which now moves follows that size, and each choice is reported.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from onnxfold.infer import known_elements
from onnxfold.infer.control import taken_branch
from onnxfold.ir import Dim, Graph, Node, Shape, Tensor, Value
from onnxfold.ir.dim import Atom, Poly, symbols_of
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops import traits
from onnxfold.ops.accessors import reduced_axes
from onnxfold.ops.traits import named
from onnxfold.passes.edit.dims.editor import BakedError, Editor, shape_of
from onnxfold.passes.edit.dims.extents import Extent, Extents, fixed, joined, merged, new_sizes, regrouped
from onnxfold.passes.edit.dims.lanes import Lane, lanes_of
from onnxfold.passes.edit.dims.length_cuts import Cuts, Known
from onnxfold.passes.edit.dims.regrow import Regrower
from onnxfold.rewrite import Context
from onnxfold.tuples import NamedTuple

_PER_CHANNEL = named(
    """BatchNormalization Conv ConvInteger ConvTranspose DeformConv GroupNormalization InstanceNormalization
    QLinearConv"""
)


def open_lengths(context: Context, sizes: Mapping[Value, Mapping[int, Dim]], subject: str) -> Extents:
    """Rewrite a traced model whose inputs get these sizes, by axis. Return the values that move."""
    follower = _LengthFollower(context, subject)
    for value in context.model.graph.inputs:
        follower.editor.offer_all(value)
    for value, axes in sizes.items():
        follower.move(
            value, [Extent(size, axes.get(axis, size)) for axis, size in enumerate(shape_of(value))]
        )
    lengths = {extent for value in sizes for extent in follower.extents[value] if extent.moves}
    follower.walk(context.model.graph)
    follower.regrow_outputs(context.model.graph, lengths)
    return follower.extents


class _Before(NamedTuple):
    """What is known of a value in the source."""

    shape: Shape | None
    symbolic: Shape | None
    const: Tensor | None


class _LengthFollower:
    """Facts become those of the edited model as the walk passes."""

    def __init__(self, context: Context, subject: str) -> None:
        self.editor, self.extents = Editor(context, subject), Extents()
        self._build, self._inference = self.editor.build, context.inference
        self._regrower = Regrower(self.editor, self.extents)
        cuts = Cuts(self.editor, self.extents, self._regrower)
        self._moving: set[Atom] = set()  # The symbols of sizes that are fixed in the source.
        self._changed: set[Value] = set()  # In shape, or in contents that follow from shapes.
        self._seen: dict[tuple[int, int, Dim], Extent] = {}  # The latest, by rank, axis and old size.
        self._rules: dict[str, Callable[[Node], Known | None]] = {
            **dict.fromkeys(traits.RESHAPES, self._reshape),
            **dict.fromkeys(traits.POOLS, self._pool),
            **dict.fromkeys(traits.RECURRENT, self._recurrent),
            **dict.fromkeys(named("Gather GatherND ScatterND"), cuts.index),
            **dict.fromkeys(named("GatherElements Scatter ScatterElements"), cuts.elements),
            "ReduceSum": self._sum,
            "Concat": self._concat,
            "Expand": self._expand,
            "Resize": self._resize,
            "ReverseSequence": self._reverse,
            "Slice": cuts.slice,
            "Split": cuts.split,
            "TopK": self._top_k,
        }

    def move(self, value: Value, extents: Sequence[Extent]) -> None:
        value.shape, value.symbolic, value.const = new_sizes(extents), None, None
        if any(extent.moves for extent in extents):
            self.extents[value] = tuple(extents)
            self._changed.add(value)
            self._moving |= symbols_of(extent.new for extent in extents if isinstance(extent.old, int))
            self._seen.update({(len(extents), a, e.old): e for a, e in enumerate(extents) if e.moves})
        self.editor.offer_all(value)

    def walk(self, graph: Graph) -> None:
        for node in graph:
            if not self._changed.isdisjoint((*node.inputs, *(node.captures() if node.subgraphs else ()))):
                self._visit(node)
            for value in node.outputs:
                self.editor.offer_all(value)

    def regrow_outputs(self, graph: Graph, lengths: Collection[Extent]) -> None:
        """An output that is repeated or resized to an input's size has no reader to ask for the new one."""
        for index, value in enumerate(list(graph.outputs)):
            for axis, size in enumerate(value.shape or ()):
                alike = [extent for extent in lengths if extent.old == size != 1]
                seen = self._seen.get((value.rank or 0, axis, size))
                if value.producer is None or not alike or (len(alike) > 1 and seen not in alike):
                    continue
                with self.editor.before(graph.sink), suppress(BakedError):
                    wanted = {axis: seen if seen in alike and seen else alike[0]}
                    graph.sink.set_input(index, self._regrower.regrown(graph.outputs[index], wanted))
                    self.editor.guessed(
                        value.producer, "an output that had the size of an input still has it"
                    )

    def _visit(self, node: Node) -> None:
        before = [_Before(value.shape, value.symbolic, value.const) for value in node.outputs]
        known: Known = {}
        lanes: Sequence[Lane] = ()
        if node.subgraphs:
            self._enter_bodies(node)
        elif any(value in self.extents for value in node.inputs):
            with self.editor.before(node):
                if all(value.shape is not None for value in (*node.inputs, *node.outputs) if value.name):
                    lanes = lanes_of(node) or ()
                    self._match_operands(node, lanes)
                    self._refuse_fixed_axes(node)
                known = self._rules.get(node.op, lambda _: None)(node) or {}
        elif node.op == "Reshape" and node.inputs[0].shape is None and node.inputs[1].const is not None:
            with self.editor.before(node):
                shape_of(node.inputs[0])  # Its -1 might swallow the change.
        for value in node.outputs:
            value.shape = value.symbolic = value.const = None
        outputs = [self.editor.successors.pop(value, value) for value in node.outputs]
        if outputs == node.outputs:
            self._infer(node)
        for index, (value, old) in enumerate(zip(outputs, before, strict=True)):
            inherited = {lane.outputs[index]: self._extent_on(node, lane) for lane in lanes}
            hints = {axis: extent for (output, axis), extent in known.items() if output == index}
            self._settle(node, value, old, {a: e for a, e in inherited.items() if e is not None} | hints)

    def _infer(self, node: Node) -> None:
        """Inference solves for a size that a node can take only one of, which shows that it is baked."""
        self._inference.infer(node)
        with self.editor.before(node):
            for value in node.inputs:
                for extent, size in zip(self.extents.get(value, ()), value.shape or (), strict=False):
                    if extent.moves and size == extent.old:
                        raise BakedError(f"takes {value.name!r} only with an axis of {size}")

    def _settle(self, node: Node, value: Value, old: _Before, known: Mapping[int, Extent]) -> None:
        if old.shape is None or value.rank not in (None, len(old.shape)):
            self._changed.add(value)
            return
        if value.shape is None:  # An operator that only its declaration describes.
            value.shape = self._supposed(node, old.shape)
        symbolic, extents = value.symbolic, []
        sources = [extent for operand in node.inputs for extent in self.extents.get(operand, ())]
        for axis, (was, size) in enumerate(zip(old.shape, shape_of(value), strict=True)):
            like = known.get(axis) or next((e for e in sources if e[:2] == (was, size)), None)
            if like is not None and like.old == was:
                extents.append(like)
            elif not isinstance(size, Poly):
                extents.append(fixed(size))
            else:  # A size that was dynamic anyway has a new symbol, and moves only with another.
                is_same = isinstance(was, Poly) and size.symbols.isdisjoint(self._moving)
                extents.append(fixed(was) if is_same else Extent(was, size))
        self.move(value, extents)
        value.symbolic = symbolic
        if value in self.extents:
            return
        contents = old.symbolic if old.const is None else _elements(old.const)
        if symbolic is not None and symbolic == contents:
            value.const = old.const
        elif old.const is not None or old.symbolic is not None:
            self._changed.add(value)
            if old.const is not None:
                self._regrower.contents[value] = old.const

    def _supposed(self, node: Node, shape: Shape) -> Shape:
        moving = {e.old: e.new for value in node.inputs for e in self.extents.get(value, ()) if e.moves}
        first = self.extents.get(node.inputs[0], ()) if node.inputs else ()
        if tuple(extent.old for extent in first[:-1]) == shape[:-1] and len(first) == len(shape):
            return (*new_sizes(first[:-1]), first[-1].new if first[-1].old == shape[-1] else shape[-1])
        self.editor.guessed(node, "its results' sizes follow those of its inputs that they equal")
        return tuple(moving.get(size, size) for size in shape)

    def _extent_on(self, node: Node, lane: Lane) -> Extent | None:
        found = [
            self.extents[value][axis]
            for index, axis in lane.inputs.items()
            if axis >= 0 and (value := node.inputs[index]) in self.extents and self.extents[value][axis].moves
        ]
        return max(found, key=lambda e: (e.old != 1, len(e.factors) + len(e.pieces)), default=None)

    def _match_operands(self, node: Node, lanes: Sequence[Lane]) -> None:
        """Regrow the operands that have the old size on an axis where another one moves."""
        ties, is_settled = [*lanes, *_summed_axes(node)], False
        while not is_settled:
            is_settled = True
            extents = [self._extent_on(node, tie) for tie in ties]
            for index, value in enumerate(node.inputs):
                wanted = {
                    axis: extent
                    for tie, extent in zip(ties, extents, strict=True)
                    if extent is not None
                    and (axis := tie.inputs.get(index, -1)) >= 0
                    and self.extents.of(value)[axis] == fixed(extent.old)
                    and not (index in tie.broadcast and extent.old == 1)
                }
                if wanted:
                    is_weight = (
                        node.op in traits.FLOAT_PRODUCTS - {"Attention"} and index < 2 and _is_constant(value)
                    )
                    regrown = self._mask_not_weights if is_weight else self._regrower.regrown
                    node.set_input(index, regrown(value, wanted))
                    is_settled = False

    def _mask_not_weights(self, value: Value, wanted: Mapping[int, Extent]) -> Value:
        """Of the constants in a product, only a triangle of ones is made for any size."""
        size = next(iter(wanted.values())).old
        if shape_of(value)[-2:] == (size, size):
            with suppress(BakedError):
                mask = self._regrower.regrown(value, wanted)
                if all(extent.moves for extent in self.extents[mask][-2:]):
                    return mask
        raise BakedError(f"has weights for exactly {size} features, as after a Flatten")

    def _refuse_fixed_axes(self, node: Node) -> None:
        extents = self.extents.get(node.inputs[0], ())
        axes: Iterable[int] = ()
        if node.op in _PER_CHANNEL:
            axes = range(len(extents) if node.attr("output_shape") else 2)[1:]
        elif node.op in traits.RECURRENT:
            axes = [2]
        elif node.op in traits.LAYER_NORMS and extents:
            scale = shape_of(node.inputs[1])
            axes = [len(extents) - len(scale) + axis for axis, size in enumerate(scale) if size != 1]
        for axis in axes if extents else ():
            if extents[axis].moves:
                raise BakedError(f"is made for exactly {extents[axis].old} along axis {axis}")

    def _reshape(self, node: Node) -> Known | None:
        x, target = node.inputs[0], node.input(1) if node.op == "Reshape" else None
        entries = known_elements(target) if target else ()
        if x not in self.extents or entries is None:
            return None
        open_axes = [axis for axis, size in enumerate(entries) if size == -1 or isinstance(size, Poly)]
        after, is_guess = regrouped(self.extents[x], shape_of(node.output), open_axes)
        if is_guess:
            self.editor.guessed(node, "of the two parts that an axis is cut into, the outer one grows")
        had, wanted = new_sizes(self.extents[x]), new_sizes(after)
        if node.op == "Squeeze":
            self.editor.take_over(node.output, self._build.reshape(x, self.editor.target(had, wanted)))
        elif target and any(
            extent.moves and isinstance(entry, int) and entry > 0
            for extent, entry in zip(after, entries, strict=True)
        ):
            node.set_input(1, self.editor.target(had, wanted))
            node.set_attribute("allowzero", None)
        elif target and is_guess:
            return None
        return {(0, axis): extent for axis, extent in enumerate(after)}

    def _concat(self, node: Node) -> Known:
        axis = node.attr("axis") % len(shape_of(node.output))
        return {(0, axis): joined([self.extents.of(value)[axis] for value in node.inputs])}

    def _expand(self, node: Node) -> None:
        x, target = node.inputs
        pairs = zip(enumerate(reversed(known_elements(target) or ())), self.extents.of(x)[::-1], strict=False)
        count = len(known_elements(target) or ())
        baked = {count - 1 - back: 1 for (back, size), extent in pairs if extent.moves and size == extent.old}
        if baked:
            node.set_input(1, self.editor.with_entries(target, baked))

    def _resize(self, node: Node) -> Known | None:
        sizes, extents = node.input(3), self.extents.of(node.inputs[0])
        axes = [axis % len(extents) for axis in node.attr("axes") or range(len(extents))]
        found = {
            axis: self._resized(node, extents[axis], size, (len(extents), axis, size))
            for axis, size in zip(axes, (sizes and known_elements(sizes)) or (), strict=False)
            if extents[axis].moves and isinstance(size, int)
        }
        if sizes is not None and found:
            entries = {axes.index(axis): extent.new for axis, extent in found.items()}
            node.set_input(3, self.editor.with_entries(sizes, entries))
        pairs = enumerate(zip(extents, shape_of(node.output), strict=True))
        kept = {axis: extent for axis, (extent, size) in pairs if extent == fixed(size)}
        return {(0, axis): extent for axis, extent in (kept | found).items()}

    def _resized(self, node: Node, extent: Extent, size: int, key: tuple[int, int, Dim]) -> Extent:
        if size == extent.old:
            return extent
        if key in self._seen:
            self.editor.guessed(node, "it resizes to an earlier tensor of that size, as in a skip connection")
            return self._seen[key]
        if (ratio := exact_div(size, extent.old)) is not None:
            self.editor.guessed(node, "it enlarges by the same whole factor")
            return Extent(size, extent.new * ratio)
        self.editor.guessed(node, "it resizes to the same fixed size")
        return fixed(size)

    def _pool(self, node: Node) -> None:
        """An exporter spells an adaptive pool to 1 as a window that covers the whole of those axes."""
        x, kernel = node.inputs[0], node.attr("kernel_shape")
        spatial, sizes = self.extents.of(x)[2:], shape_of(node.output)[2:]
        whole = [a for a, extent in enumerate(spatial) if extent.old == kernel[a] and sizes[a] == 1]
        if any(node.attr("pads", ())) or not any(spatial[a].moves and kernel[a] != 1 for a in whole):
            return
        kept = [a for a, extent in enumerate(spatial) if kernel[a] == 1 and extent.old == sizes[a] != 1]
        if node.outputs[1:] or len(whole + kept) < len(kernel) or (kept and node.op == "LpPool"):
            self.editor.guessed(node, "its window has nothing to do with the old size, which it equals")
            return
        self.editor.guessed(node, "a window that covered a whole axis still does")
        if kept:
            op = "ReduceMax" if node.op == "MaxPool" else "ReduceMean"
            pooled = self._build.reduce(op, x, [axis + 2 for axis in whole], keepdims=True)
        else:
            pooled = self._build.op(f"Global{node.op}", x, p=node.attributes.get("p"))
        self.editor.take_over(node.output, pooled)

    def _reverse(self, node: Node) -> None:
        steps, lengths = self.extents.of(node.inputs[0])[node.attr("time_axis")], node.inputs[1]
        if steps.moves and lengths.const is not None:
            if lengths.const.uniform != steps.old:
                raise BakedError("has constant lengths for its sequences")
            self.editor.guessed(node, "it reverses the whole axis")
            node.set_input(1, self.editor.expand(self.editor.size(steps.new), shape_of(lengths)))

    def _recurrent(self, node: Node) -> None:
        steps, lengths = self.extents.of(node.inputs[0])[node.attr("layout", 0)], node.input(4)
        if steps.moves and lengths and lengths.const is not None:
            if lengths.const.uniform != steps.old:
                raise BakedError("has constant lengths for its sequences")
            node.set_input(4, Value("", node.graph))

    def _sum(self, node: Node) -> None:
        """A mean that is spelt as a sum over a count."""
        extents = self.extents.of(node.inputs[0])
        count = merged([extents[axis] for axis in reduced_axes(node) or ()])
        for reader, index in list(node.output.uses) if count.moves and count.old != 1 else ():
            if (reader.op, index) == ("Div", 0) and reader.inputs[1].scalar == count.old:
                self.editor.guessed(reader, "it divides a sum by the number of its terms")
                divisor = reader.inputs[1]
                size = self.editor.scalar(count.new, divisor.dtype)
                reader.set_input(1, self._build.unsqueeze(size, range(divisor.rank or 0)))

    def _top_k(self, node: Node) -> None:
        extent = self.extents.of(node.inputs[0])[node.attr("axis")]
        if extent.moves and node.input(1) and node.inputs[1].scalar == extent.old:
            self.editor.guessed(node, "it sorts the whole axis")
            node.set_input(1, self.editor.numbers([extent.new]))

    def _enter_bodies(self, node: Node) -> None:
        bodies = node.subgraphs
        with self.editor.before(node):
            if node.op == "If":
                bodies = [taken] if (taken := taken_branch(node)) else bodies
            elif node.op == "Loop":
                self._enter_loop(node)
            elif node.op == "Scan" and node.version >= 9:
                self._enter_scan(node)
            else:
                raise BakedError("has no rule by which to follow a size")
        for body in bodies:
            self.walk(body)
        if len(bodies) == 2:
            self._match_branches(*bodies)
            self._match_branches(*bodies[::-1])

    def _match_branches(self, branch: Graph, other: Graph) -> None:
        """Regrow the results that have the old size where those of the other branch move."""
        for index, (value, like) in enumerate(zip(list(branch.outputs), other.outputs, strict=True)):
            if like in self.extents and value.shape is not None and value.rank == like.rank:
                wanted = {a: e for a, e in enumerate(self.extents[like]) if e.old == value.shape[a] != 1}
                with self.editor.before(branch.sink):
                    branch.sink.set_input(index, self._regrower.regrown(value, wanted))

    def _enter_loop(self, node: Node) -> None:
        self._carry(node.inputs[2:], node.subgraphs[0].inputs[2:])
        trips = node.inputs[0]
        read = [
            extent for value in (*node.inputs, *node.captures()) for extent in self.extents.get(value, ())
        ]
        steps = next((extent for extent in read if extent.moves and extent.old == trips.scalar), None)
        if steps is not None:
            self.editor.guessed(node, "it makes one trip for each position")
            node.set_input(0, self.editor.scalar(steps.new, trips.dtype))
        if steps is not None or trips in self._changed:
            node.subgraphs[0].inputs[0].symbolic = None

    def _enter_scan(self, node: Node) -> None:
        inner, states = node.subgraphs[0].inputs, len(node.inputs) - node.attr("num_scan_inputs")
        self._carry(node.inputs[:states], inner[:states])
        axes = node.attr("scan_input_axes") or [0] * len(node.inputs)
        for value, step, axis in zip(node.inputs[states:], inner[states:], axes, strict=False):
            if value in self.extents:
                extents = list(self.extents[value])
                del extents[axis]
                self.move(step, extents)

    def _carry(self, starts: Sequence[Value], inner: Sequence[Value]) -> None:
        for start, value in zip(starts, inner, strict=True):
            if start in self.extents and value.shape is not None:
                pairs = zip(self.extents[start], value.shape, strict=True)
                self.move(value, [extent if extent.old == size else fixed(size) for extent, size in pairs])


def _is_constant(value: Value) -> bool:
    return value.const is not None or value.made_by(*traits.DEQUANTIZE) is not None


def _elements(tensor: Tensor) -> tuple[Dim, ...] | None:
    return tuple(tensor.numpy().reshape(-1).tolist()) if tensor.size <= 64 else None


def _summed_axes(node: Node) -> list[Lane]:
    """Return the axes that a product sums over, which must agree like those of a lane."""
    if node.op == "Gemm":
        return [Lane({0: 1 - node.attr("transA"), 1: node.attr("transB")}, ())]
    if node.op in ("MatMul", "MatMulInteger"):
        left, right = (len(shape_of(value)) for value in node.inputs[:2])
        return [Lane({0: left - 1, 1: max(right - 2, 0)}, ())]
    return []
