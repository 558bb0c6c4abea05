"""Work out which flag would make a dynamic size static."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence

from onnxfold.ir import Dim, Model, Node, Value
from onnxfold.ir.dim import Atom, Poly, symbols_of

# Advice is not worth a walk over the whole graph for each node.
_MAX_TRACED_NODES = 500


def how_to_fix(model: Model, value: Value, sizes: Sequence[Dim]) -> str:
    """Return the flags that would fix these sizes of the value, as in `--dim frames=N`; "" if none can."""
    wanted = _traced(value, symbols_of(sizes))
    inputs = [given for given in model.graph.inputs if given.static_shape is None]
    flags: dict[str, None] = {}
    for given in inputs:
        declared = given.declared.type.tensor_type.shape.dim if given.declared else ()
        for size, dim in zip(given.shape or (), declared, strict=False):
            if isinstance(size, Poly) and size.symbols & wanted:
                is_named = dim.dim_param.isidentifier()
                flags[f"--dim {dim.dim_param}=N" if is_named else _shape_flag(given)] = None
    # A size that cannot be traced may still follow from those of the inputs.
    return " ".join(flags or map(_shape_flag, inputs))


def _traced(value: Value, symbols: frozenset[Atom]) -> set[Atom]:
    """Add the symbols that these stem from: a node that makes a size up has used up another."""
    wanted = set(symbols)
    seen: set[Node] = set()
    latest_first: list[tuple[int, int, Node]] = []

    def visit(values: Iterable[Value]) -> None:
        for node in (item.producer for item in values):
            if node is not None and node not in seen:
                seen.add(node)
                heapq.heappush(latest_first, (-node.order, len(seen), node))

    visit([value])
    while latest_first and len(seen) <= _MAX_TRACED_NODES:
        node = heapq.heappop(latest_first)[2]
        given, made = _symbols(node.inputs), _symbols(node.outputs)
        if (made - given) & wanted:
            wanted |= (given - made) or given
        visit(node.inputs)
    return wanted


def _symbols(values: Iterable[Value]) -> frozenset[Atom]:
    return symbols_of(dim for value in values for dim in (*(value.shape or ()), *(value.symbolic or ())))


def _shape_flag(value: Value) -> str:
    sizes = [str(size) if isinstance(size, int) else "N" for size in value.shape or ()]
    return f"--input-shape {value.name}:{','.join(sizes) or 'N,...'}"
