"""Stage changes of shape, and the sizes that they need, without reading a tensor of too high a rank."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce

from onnxfold.infer import known_elements
from onnxfold.ir import Dim, Node, Value, dtypes
from onnxfold.ir.dim import Poly, from_atom, product
from onnxfold.ir.dim_bounds import at_least
from onnxfold.ir.dim_math import exact_div
from onnxfold.ops.traits import RESHAPES
from onnxfold.passes.layout.spelling import computed_target, follow, reshape_route, reshaped_constant
from onnxfold.passes.primitives.sizes import axis_size
from onnxfold.passes.primitives.speller import NoSpellingError
from onnxfold.rewrite import Builder

_MAX_SEARCHED = 64  # Values before a node, in which its sizes are looked for.


def origin_of(x: Value) -> Value:
    """Return the tensor of the lowest rank among those that `x` is a change of shape of."""
    lowest = x
    while x.producer is not None and x.producer.op in RESHAPES and x.producer.inputs[0].rank is not None:
        x = x.producer.inputs[0]
        lowest = min(x, lowest, key=lambda value: value.rank or 0)
    return lowest


class Views:
    def __init__(self, build: Builder) -> None:
        self.build = build

    def of(self, x: Value, shape: Sequence[Dim]) -> Value:
        source, shape = origin_of(x), tuple(shape)
        numbers = [size for size in shape if isinstance(size, int)]
        if source.const is not None and len(numbers) == len(shape):
            return reshaped_constant(source, numbers, self.build)
        if self._is_too_high(source):
            raise NoSpellingError("its input cannot be had at a lower rank")
        if (route := reshape_route(source.shape, shape)) is not None:
            return follow(route, source, self.build)
        if (target := computed_target(source.shape or (), shape, self.build.opset)) is None:
            raise NoSpellingError("several of its sizes may be 0, which needs --opset 14, or fixed sizes")
        return self.build.op("Reshape", source, self.sizes(target[0]), allowzero=target[1])

    def grouped(self, x: Value, *groups: Sequence[Dim]) -> Value:
        return self.of(x, [product(group) for group in groups])

    def sizes(self, dims: Sequence[Dim]) -> Value:
        if all(isinstance(dim, int) for dim in dims):
            return self.build.const(list(dims))
        return self.build.concat([self._size(dim) for dim in dims], 0)

    def _is_too_high(self, x: Value) -> bool:
        limit = self.build.target.max_rank
        return limit is not None and x.const is None and (x.rank or 0) > limit

    def _size(self, dim: Dim) -> Value:
        build = self.build
        if not isinstance(dim, Poly):
            return build.const([dim])
        if (found := self._measured(dim) or self._requested(dim)) is not None:
            return found
        if dim.atom is not None:
            raise NoSpellingError(
                "its dynamic sizes cannot be computed; fix them with --dim or --input-shape"
            )
        terms = [
            reduce(self._times, [self._size(from_atom(atom)) for atom in monomial], build.const([factor]))
            for monomial, factor in dim.terms.items()
        ]
        return reduce(lambda a, b: build.op("Add", a, b), terms)

    def _times(self, a: Value, b: Value) -> Value:
        return b if a.scalar == 1 else self.build.op("Mul", a, b)

    def _measured(self, dim: Poly) -> Value | None:
        """Read a size, or else a multiple of it, from a list of sizes or a tensor's shape."""
        multiples = [
            (times, x, is_list, place)
            for x in self._upstream
            if not self._is_too_high(x)
            for is_list, sizes in ((True, x.symbolic if _is_list(x) else None), (False, x.shape))
            for place, size in enumerate(sizes or ())
            if isinstance(size, Poly) and isinstance(times := exact_div(size, dim), int) and times > 0
        ]
        if not multiples:
            return None
        times, x, is_list, place = min(multiples, key=lambda found: found[0])
        size = self.build.op("Gather", x if is_list else self.build.op("Shape", x), [place])
        return size if times == 1 else self.build.op("Div", size, [times])

    def _requested(self, dim: Poly) -> Value | None:
        """Work out a size that only a Reshape's result has, as that does from a 0 or a -1 in its target."""
        for x in self._upstream:
            reshape, shape = x.producer, x.shape or ()
            if reshape is None or reshape.op != "Reshape" or dim not in shape:
                continue
            source, target = reshape.inputs[0], known_elements(reshape.inputs[1])
            if target is None or self._is_too_high(source) or source.rank is None:
                continue
            if not all(size == -1 or at_least(size, 0) for size in target):
                continue
            if target[axis := shape.index(dim)] != -1:
                return self._asked_of(reshape, axis)
            others = [self._asked_of(reshape, other) for other in range(len(shape)) if other != axis]
            total = self.build.unsqueeze(self.build.op("Size", source), [0])
            return self.build.op("Div", total, reduce(self._times, others, self.build.const([1])))
        return None

    def _asked_of(self, reshape: Node, axis: int) -> Value:
        build, (source, target) = self.build, reshape.inputs
        size = build.op("Gather", target, [axis])
        if reshape.attr("allowzero") or axis >= (source.rank or 0):
            return size
        is_zero = build.cast(build.op("Equal", size, [0]), dtypes.INT64)
        return build.op("Add", size, build.op("Mul", is_zero, axis_size(build, source, axis)))

    @cached_property
    def _upstream(self) -> list[Value]:
        found = list(dict.fromkeys(self.build.root.inputs))
        for value in found:
            if value.producer is not None and len(found) < _MAX_SEARCHED:
                found += [x for x in dict.fromkeys(value.producer.inputs[:_MAX_SEARCHED]) if x not in found]
        return found


def _is_list(x: Value) -> bool:
    return x.rank == 1 and x.dtype == dtypes.INT64
