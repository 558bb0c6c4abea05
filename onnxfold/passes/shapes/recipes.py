"""Find the fewest nodes that compute given dims from what the graph already has."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

from onnxfold.infer.elements import fits
from onnxfold.ir import Dim, Graph, Node, Shape, Value, dtypes
from onnxfold.ir.dim import Poly, from_atom, from_terms, product
from onnxfold.ir.dim_bounds import at_least
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops.traits import SHAPE_READERS
from onnxfold.rewrite import Builder
from onnxfold.tuples import NamedTuple

MAX_LENGTH = 12
_MAX_DOOMED = 48
_MAX_ARITHMETIC_WEIGHT = 10
# Bounds on each look-up, so that the work stays linear in the nodes.
_MAX_CANDIDATES = 12
_MAX_STEPS_UPSTREAM = 200

Key = tuple[int, Shape | None, Shape | None]


class Numbers(NamedTuple):
    contents: int | tuple[int, ...]


class Step(NamedTuple):
    op: str
    inputs: tuple[Recipe, ...]
    span: tuple[int, int] | None = None  # The axes that a Shape reads, if not all.


Recipe: TypeAlias = Value | Numbers | Step


def doomed_with(nodes: Sequence[Node], released: Sequence[Value] = ()) -> set[Node]:
    """Return these nodes, and those that only they need. Each of `released` loses a reader too."""
    doomed = set(nodes)
    lost: Counter[Value] = Counter()
    waiting = [*released, *[value for node in nodes for value in node.inputs]]
    while waiting and len(doomed) < _MAX_DOOMED:
        value = waiting.pop()
        lost[value] += 1
        producer = value.producer
        if producer is None or producer in doomed:
            continue
        if all(lost[output] == len(output.uses) for output in producer.outputs):
            doomed.add(producer)
            waiting.extend(producer.inputs)
    return doomed


class Planner:
    """Plans int64 scalars and lists to stand before `place`.

    `doomed` are the nodes that go unless a recipe reads them: keeping one costs as much as a new one.
    """

    def __init__(self, build: Builder, place: Node, doomed: set[Node], replaced: Iterable[Value]) -> None:
        self._build = build
        self._catalog = build.context.state(Catalog)
        self._catalog.look_ahead(build.model.graph)
        self._place = place
        self._doomed = doomed
        self._replaced = set(replaced)
        self._known: dict[tuple[Shape, int], Recipe | None] = {}
        self._staged: dict[Step, Value] = {}
        self.chosen: list[Recipe] = []  # Planned already, so free to reuse.

    def parts(self, recipes: Iterable[Recipe]) -> set[Step | Node]:
        """Return the steps to add and the doomed nodes to keep."""
        found: set[Step | Node] = set()
        waiting = list(recipes)
        while waiting:
            recipe = waiting.pop()
            part = recipe.producer if isinstance(recipe, Value) else recipe
            if (
                isinstance(part, Step) or (isinstance(part, Node) and part in self._doomed)
            ) and part not in found:
                found.add(part)
                waiting.extend(part.inputs)
        return found

    def cheapest(self, recipes: Iterable[Recipe | None]) -> Recipe | None:
        found = [recipe for recipe in recipes if recipe is not None]
        if len(found) < 2:
            return found[0] if found else None
        return min(found, key=lambda recipe: len(self.parts([recipe, *self.chosen])))

    def plan(self, dims: Shape, rank: int) -> Recipe | None:
        numbers = tuple(dim for dim in dims if not isinstance(dim, Poly))
        if len(numbers) == len(dims):
            return Numbers(numbers if rank else numbers[0])
        if (dims, rank) not in self._known:
            self._known[dims, rank] = None  # Ends a search that comes back to the same dims.
            self._known[dims, rank] = self.cheapest(self._ways(dims, rank))
        return self._known[dims, rank]

    def ready(self, dims: Shape) -> Recipe | None:
        """Return a list of these dims that takes no node at all, which needs no search."""
        if not any(isinstance(dim, Poly) for dim in dims):
            return self.plan(dims, 1)
        return next((value for value in self._held(dims, 1) if value.producer not in self._doomed), None)

    def _ways(self, dims: Shape, rank: int) -> Iterator[Recipe | None]:
        for value in self._held(dims, rank):
            yield value
            if value.producer not in self._doomed:
                return
        yield from self._picks(dims, rank)
        if len(dims) > 1:
            yield from self._joins(dims)
            yield self._scaled(dims)
            return
        if rank:
            yield from (Step("Unsqueeze", (value,)) for value in self._held(dims, 0))
        if isinstance(dims[0], Poly) and dims[0].weight <= _MAX_ARITHMETIC_WEIGHT:
            for op, left, right in _last_operations(dims[0], self._build):
                yield self._step(op, self.plan((left,), rank), self.plan((right,), rank))

    def _held(self, dims: Shape, rank: int) -> list[Value]:
        found = self._catalog.equal_to((dtypes.INT64, (len(dims),) * rank, dims))
        return [value for value in found if value not in self._replaced and self._place.can_read(value)]

    def _picks(self, dims: Shape, rank: int) -> Iterator[Recipe]:
        """Yield the ways to take all the dims from one list or one tensor's shape."""
        first = next(dim for dim in dims if isinstance(dim, Poly))
        sources: list[tuple[Recipe, Shape]] = []
        for tensor in self._catalog.tensors_with(first, self._place):
            shape = tensor.shape or ()
            if rank and shape == dims:
                yield Step("Shape", (tensor,))
            elif rank and self._build.opset >= 15 and not self._build.target.avoids("shape-of-some-axes"):
                spans = [(start, start + len(dims)) for start in range(len(shape))]
                yield from (Step("Shape", (tensor,), span) for span in spans if shape[slice(*span)] == dims)
            sources.append((Step("Shape", (tensor,)), shape))
        lists = [v for v in self._catalog.lists_with(first, self._place) if v not in self._replaced]
        for source, held in [*[(value, value.symbolic or ()) for value in lists], *sources]:
            if all(dim in held for dim in dims):
                indices = tuple(map(held.index, dims))
                yield Step("Gather", (source, Numbers(indices if rank else indices[0])))

    def _joins(self, dims: Shape) -> Iterator[Recipe]:
        for cut in range(len(dims) - 1, 0, -1):
            head, tail = self.plan(dims[:cut], 1), self.plan(dims[cut:], 1)
            if head is not None and tail is not None:
                yield Step("Concat", (*_pieces(head), *_pieces(tail)))

    def _scaled(self, dims: Shape) -> Recipe | None:
        """Plan a list whose elements all are a multiple of one dim, plus a number."""
        offsets = tuple(dim.terms.get((), 0) if isinstance(dim, Poly) else dim for dim in dims)
        varying = [dim - offset for dim, offset in zip(dims, offsets, strict=True)]
        base = _primitive(next(dim for dim in varying if isinstance(dim, Poly)))
        factors = tuple(f for dim in varying if isinstance(f := exact_div(dim, base), int))
        if len(factors) < len(dims):
            return None
        source = self.cheapest([self.plan((base,), 1), self.plan((base,), 0)])
        scaled = (
            source if set(factors) == {1} and any(offsets) else self._step("Mul", source, Numbers(factors))
        )
        return self._step("Add", scaled, Numbers(offsets)) if any(offsets) else scaled

    @staticmethod
    def _step(op: str, left: Recipe | None, right: Recipe | None) -> Step | None:
        return None if left is None or right is None else Step(op, (left, right))

    def stage(self, recipe: Recipe) -> Value:
        if isinstance(recipe, Value):
            return recipe
        if isinstance(recipe, Numbers):
            return self._build.const(recipe.contents)
        if recipe not in self._staged:
            self._staged[recipe] = self._stage_step(recipe, [self.stage(part) for part in recipe.inputs])
        return self._staged[recipe]

    def _stage_step(self, step: Step, inputs: Sequence[Value]) -> Value:
        if step.op == "Unsqueeze":
            return self._build.unsqueeze(inputs[0], [0])
        if step.op == "Concat":
            return self._build.concat(inputs, 0)
        if step.span is not None:
            return self._build.op("Shape", *inputs, start=step.span[0] or None, end=step.span[1])
        return self._build.op(step.op, *inputs)


def stage_dims(build: Builder, dims: Shape, place: Node) -> Value | None:
    """Return an int64 list of these dims that `place` can read; None if they cannot be had."""
    planner = Planner(build, place, set(), ())
    recipe = planner.plan(dims, 1) if len(dims) <= MAX_LENGTH else None
    return None if recipe is None else planner.stage(recipe)


def _pieces(recipe: Recipe) -> tuple[Recipe, ...]:
    return recipe.inputs if isinstance(recipe, Step) and recipe.op == "Concat" else (recipe,)


def _primitive(dim: Poly) -> Dim:
    """Divide out the factor that all terms share."""
    factors = list(dim.terms.values())
    common = math.gcd(*factors) * (-1 if max(factors) < 0 else 1)
    return from_terms({monomial: factor // common for monomial, factor in dim.terms.items()})


def _last_operations(dim: Poly, build: Builder) -> Iterator[tuple[str, Dim, Dim]]:
    """Yield operations that give the dim. Sums and products may wrap on the way, and still come out right."""
    if dim.atom is not None:
        operands = dim.atom.operands
        if len(operands) == 2 and all(fits(operand, dtypes.INT64) for operand in operands):
            if dim.atom.kind == "div" and at_least(operands[0], 0) and at_least(operands[1], 1):
                yield "Div", operands[0], operands[1]
            elif dim.atom.kind in ("min", "max") and build.has("Max", dtypes.INT64):
                yield dim.atom.kind.title(), operands[0], operands[1]
        return
    base = _primitive(dim)
    if base != dim:
        yield "Mul", base, exact_div(dim, base) or 0
    if len(dim.terms) == 1:
        (monomial,) = dim.terms
        if base == dim:
            yield "Mul", product(map(from_atom, monomial[:-1])), from_atom(monomial[-1])
        return
    for monomial, factor in dim.terms.items():
        term = from_terms({monomial: factor})
        if factor < 0 and monomial:
            yield "Sub", dim - term, -term
        else:
            yield "Add", dim - term, term


def is_guard(target: Value, build: Builder) -> bool:
    """Tell whether this is the spelling of guard-targets at old opsets, which must stay."""
    return target.made_by("Add") is not None and not build.has("Where") and 0 in (target.symbolic or ())


def key_of(value: Value) -> Key:
    return value.dtype, value.shape, value.symbolic


def _exists(value: Value) -> bool:
    return value.producer is None or value.producer.attached


class _Index:
    def __init__(self) -> None:
        self._entries: dict[Hashable, dict[Value, None]] = {}

    def add(self, key: Hashable, value: Value) -> None:
        self._entries.setdefault(key, {})[value] = None

    def get(self, key: Hashable) -> list[Value]:
        entries = self._entries.get(key)
        while entries:
            found = list(islice(entries, _MAX_CANDIDATES))
            gone = [value for value in found if not _exists(value)]
            if not gone:
                return found
            for value in gone:
                del entries[value]
        return []


class Catalog:
    """Filled as nodes are visited. Facts may have moved on since, so each look-up checks them again."""

    def __init__(self) -> None:
        self._equal = _Index()
        self._lists = _Index()
        self._tensors = _Index()
        self._traced: set[tuple[Dim, Value]] = set()
        self._has_looked_ahead = False

    def add(self, value: Value) -> None:
        self._equal.add(key_of(value), value)
        if value.rank == 1 and value.dtype == dtypes.INT64:
            for dim in value.symbolic or ():
                if isinstance(dim, Poly):
                    self._lists.add(dim, value)

    def add_measured(self, tensor: Value) -> None:
        """Note a tensor that a Shape reads, and the earliest one upstream that could stand in for it."""
        for dim in tensor.shape or ():
            if isinstance(dim, Poly) and (dim, tensor) not in self._traced:
                self._traced.add((dim, tensor))
                if not any(_is_free_to_measure(other) for other in self._tensors.get(dim)):
                    self._tensors.add(dim, _upstream(tensor, dim))
                self._tensors.add(dim, tensor)

    def look_ahead(self, graph: Graph) -> None:
        """Note, once, what later nodes measure. A second run would know it from its earlier phases."""
        if not self._has_looked_ahead:
            self._has_looked_ahead = True
            for node in graph.all_nodes():
                if node.op == "Shape" and node.inputs:
                    self.add_measured(node.inputs[0])

    def equal_to(self, key: Key) -> Iterator[Value]:
        return (value for value in self._equal.get(key) if key_of(value) == key)

    def lists_with(self, dim: Dim, reader: Node) -> list[Value]:
        """Return the int64 lists that hold the dim, and that the node can read."""
        return [v for v in self._lists.get(dim) if dim in (v.symbolic or ()) and reader.can_read(v)]

    def tensors_with(self, dim: Dim, reader: Node) -> list[Value]:
        """Return the tensors that have the dim, and that the node can read."""
        return [v for v in self._tensors.get(dim) if dim in (v.shape or ()) and reader.can_read(v)]


def data_readers(tensor: Value) -> int:
    """Count the readers that need more than the shape, up to a few."""
    return sum(reader.op not in SHAPE_READERS for reader, _ in islice(tensor.uses, _MAX_CANDIDATES))


def _is_free_to_measure(tensor: Value) -> bool:
    """Tell whether one more reader keeps no operators from merging, here or in a runtime."""
    return tensor.producer is None or data_readers(tensor) > 1


def _upstream(tensor: Value, dim: Dim) -> Value:
    best = current = tensor
    for _ in range(_MAX_STEPS_UPSTREAM):
        inputs = current.producer.inputs[:_MAX_CANDIDATES] if current.producer else []
        source = next((value for value in inputs if dim in (value.shape or ())), None)
        if source is None:
            break
        # A tensor that is made only to be measured need not be made at all.
        if _is_free_to_measure(source) or not data_readers(best) or (best is current and len(best.uses) == 1):
            best = source
        current = source
    return best
