"""Remove the nodes and constants that nothing reads."""

from __future__ import annotations

from collections.abc import Iterable

from onnxfold.ir import Graph, Node, Tensor, Value


def is_dead(node: Node) -> bool:
    """A node without outputs is there for an effect that we cannot see, and stays."""
    for value in node.outputs:
        if value.uses:
            return False
    return bool(node.outputs)


def remove_dead(candidates: Iterable[Node], released: dict[Value, None]) -> list[Node]:
    """Remove the dead among the candidates, and all that dies with them; return what went.

    `released` gains the values that lost a reader and may live on.
    """
    removed = []
    stack = list(candidates)
    while stack:
        node = stack.pop()
        if not node.attached or not is_dead(node):
            continue
        inputs = [value for inner in node.walk() for value in inner.inputs] if node.subgraphs else node.inputs
        node.graph.remove(node)
        removed.append(node)
        for value in inputs:
            released[value] = None
            if not value.uses:
                if value.producer is not None:
                    stack.append(value.producer)
                else:
                    drop_if_unused(value)
    return removed


def let_go_of_weights(removed: Iterable[Node]) -> None:
    """Removed nodes stay in memory, as cycles. Those that were folded must not keep each step's result."""
    for node in removed:
        if all(value.const is not None for value in node.inputs):
            node.inputs = [Value("", node.graph)] * len(node.inputs)


def drop_if_unused(value: Value) -> None:
    if not value.uses and value.const is not None:
        value.graph.initializers.pop(value, None)


def sweep(graph: Graph) -> int:
    """Remove all that is dead, in bodies too; return the number of nodes, leaving out Constant."""
    removed = remove_dead(graph.all_nodes(), {})
    for inner in graph.graphs():
        inputs = set(inner.inputs)
        for value in list(inner.initializers):
            pinned = value in inputs or (value.const is None and isinstance(value.stored, Tensor))
            if not pinned and not value.uses:
                del inner.initializers[value]
    return sum(node.op != "Constant" for node in removed)
