"""Check what a rule staged, and commit it to the graph."""

from __future__ import annotations

from collections.abc import Mapping

from onnxfold.ir import Graph, Node, Tensor, Value, dtypes
from onnxfold.ops.accessors import broadcasts
from onnxfold.rewrite.removal import drop_if_unused, remove_dead
from onnxfold.rewrite.rounding.sensitivity import Sensitivity
from onnxfold.rewrite.stage import Stage
from onnxfold.target.fragile import forms_of
from onnxfold.tuples import NamedTuple


class BrokenRuleError(Exception):
    """A rule staged something that cannot be right."""


class Committed(NamedTuple):
    added: list[Node]
    removed: list[Node]
    redirected: list[Node]  # The readers that now read another value.
    stale: list[Node]  # Those among them that may now be inferred better.
    released: dict[Value, None]  # The values that lost a reader.


class Patch:
    """The staged nodes that the replacements need, and where each will go."""

    def __init__(self, stage: Stage, replacements: Mapping[Value, Value]) -> None:
        self._stage = stage
        self._context = stage.context
        self.replacements = {
            old: new for old, new in replacements.items() if old is not new and _gains(old, new)
        }
        self.nodes = _needed(stage.staged, self.replacements)
        self._anchors: dict[Node, Node] = {}
        self._named: set[Value] = set()

    def is_acceptable(self, lowering: bool) -> bool:
        """Tell whether the patch may be committed. A lowering may pass through what the target lacks."""
        if not self.replacements:
            return False
        for old, new in self.replacements.items():
            _check_same_type(old, new)
            if old.producer in self._context.kept or self._lacks_identity(old, new):
                return False
        if not self.nodes:
            return self._find_places()
        nodes = [inner for node in self.nodes for inner in node.walk() if inner.op]
        copied = {template.operator for template in self._stage.templates}
        for node in nodes:
            if node.operator.schema is None and node.operator not in copied and not node.operator.domain:
                raise BrokenRuleError(f"opset {self._stage.opset} has no {node.operator.name}")
            if node.operator.schema is not None and not _suits_schema(node):
                return False
        if not lowering and (self._adds_unwanted(nodes) or self._needs_missing_kernel(nodes)):
            return False
        return self._find_places()

    def may_round(self) -> bool:
        """Tell whether no reader would magnify a change in the last bit of what is replaced."""
        if self._stage.is_exact:
            return True
        if self._context.sensitivity is None:
            self._context.sensitivity = Sensitivity(self._stage.model.graph)
        return self._context.sensitivity.allows(self.replacements, self.nodes)

    def new_constants(self) -> list[Tensor]:
        read = [value for node in self.nodes for inner in node.walk() for value in inner.inputs]
        return [v.const for v in (*read, *self.replacements.values()) if v.const is not None and not v.uses]

    def old_constants(self) -> set[Tensor]:
        """Return those of the nodes that it copies or replaces."""
        return {v.const for node in self._sources() for v in node.inputs if v.const is not None}

    def _lacks_identity(self, old: Value, new: Value) -> bool:
        """Tell whether an output would need an Identity, which takes sequences and optionals only lately."""
        if old.container is None or all(
            reader.op or _can_return(reader.graph, new) for reader, _ in old.uses
        ):
            return False
        if old.container.sequence_type.elem_type.HasField("tensor_type"):
            return self._stage.opset < 14
        return self._stage.opset < 16 or not old.container.HasField("optional_type")

    def _adds_unwanted(self, nodes: list[Node]) -> bool:
        is_unwanted = self._context.is_unwanted
        unwanted = {node.op for node in nodes if is_unwanted(node)}
        if not unwanted:
            return False
        return not unwanted <= {node.op for node in self._sources() if is_unwanted(node)}

    def adds_fragile_form(self) -> bool:
        """Tell whether some runtime would fail on the patch, and not on what it replaces or reads."""
        nodes = [inner for node in self.nodes for inner in node.walk()]
        quirks = {quirk for node in nodes for quirk in forms_of(node) if self._context.target.avoids(quirk)}
        if not quirks or self._stage.model.function_of(self._stage.root):
            return False
        sources = [inner for node in self._sources() for inner in node.walk()]
        sources += [value.producer for node in sources for value in node.inputs if value.producer]
        return not quirks <= {quirk for node in sources for quirk in forms_of(node)}

    def _needs_missing_kernel(self, nodes: list[Node]) -> bool:
        """Tell whether the target lacks a kernel that the source did not need."""
        needed = self._missing_kernels(nodes)
        if not needed or self._stage.model.function_of(self._stage.root):  # A call had its body's types.
            return False
        return not needed <= self._missing_kernels(self._sources())

    def _missing_kernels(self, nodes: list[Node]) -> set[tuple[str, int]]:
        """A kernel goes by the type of the first output, and by any rare type that the node meets."""
        return {
            (node.op, value.dtype)
            for node in nodes
            for value in node.inputs + node.outputs
            if (value in node.outputs[:1] or dtypes.is_rare(value.dtype))
            and not self._context.target.has_kernel(node.op, value.dtype, self._stage.opset)
        }

    def _sources(self) -> list[Node]:
        producers = [old.producer for old in self.replacements if old.producer is not None]
        return [self._stage.root, *self._stage.templates, *producers]

    def _find_places(self) -> bool:
        """Place nodes before the first value replaced, or else right after their inputs.

        A patch whose result would then come after one of its readers may form a cycle, and is refused.
        """
        anchors = self._anchors
        first: dict[Graph, Node] = {}

        def last_before(value: Value) -> Node | None:
            producer = value.producer
            return None if producer is None else anchors.get(producer) or producer.next

        for node in self.nodes:
            anchor = first.get(node.graph) or first.setdefault(node.graph, self._first_replaced(node.graph))
            for value in node.inputs + node.captures() if node.subgraphs else node.inputs:
                if value.name and anchor.within(value.graph) is None:
                    raise BrokenRuleError(f"{value.name!r} is out of scope")
                if (after := last_before(value)) is None:
                    continue
                if value.graph is node.graph:
                    anchor = after if after.order > anchor.order else anchor
                elif not _reaches(after, anchor):
                    return False
            anchors[node] = anchor
        for old, new in self.replacements.items():
            after = last_before(new)
            if new.graph is old.graph and (after is None or (old.producer and _reaches(after, old.producer))):
                continue
            if not all(_reaches(after or new.graph.sink.next, reader) for reader, _ in old.uses):
                return False
        return True

    def _first_replaced(self, graph: Graph) -> Node:
        places = [old.producer or old.graph.sink.next for old in self.replacements]
        inside = [holder for node in places if (holder := node.within(graph)) is not None]
        return min(inside, key=lambda node: node.order, default=graph.sink)

    def commit(self) -> Committed:
        # Taken first, because a new node may itself read the value that it replaces.
        uses = {old: list(old.uses) for old in self.replacements}
        for node in self.nodes:
            node.graph.insert_before(self._anchors[node], node)
            for inner in node.walk() if node.subgraphs else (node,):
                for value in inner.inputs:
                    self._store_if_new(value)
        done = Committed(list(self.nodes), [], [], [], {})
        for old, new in self.replacements.items():
            self._redirect(old, new, uses[old], done)
        done.removed.extend(remove_dead([v.producer for v in self.replacements if v.producer], done.released))
        for old in self.replacements:
            drop_if_unused(old)
        if (sensitivity := self._context.sensitivity) is not None:
            sensitivity.add_nodes(inner for node in done.added for inner in node.walk())
            sensitivity.add_readers(edge for edges in uses.values() for edge in edges)
        return done

    def _redirect(self, old: Value, new: Value, uses: list[tuple[Node, int]], done: Committed) -> None:
        learned = self._context.inference.inherit(new, old) or new.const is not None
        is_new = new.producer in self._anchors or new in self._context.constants.unnamed
        takes_name = is_new and new not in self._named and old.producer is not None
        self._named.add(new)
        self._store_if_new(new)
        stand_ins: dict[Graph, Value] = {}
        for reader, index in uses:
            value = new
            if not reader.op:
                if reader.graph not in stand_ins:
                    stand_ins[reader.graph] = self._as_output(old, new, reader, done)
                value = stand_ins[reader.graph]
            reader.set_input(index, value)
            done.redirected.append(reader)
            if learned:
                done.stale.append(reader)
        if takes_name:
            new.name, old.name = old.name, new.name

    def _as_output(self, old: Value, new: Value, sink: Node, done: Committed) -> Value:
        if _can_return(sink.graph, new):
            return new
        if _is_identity(old):
            return old
        node = Node(self._stage.model.operator("Identity"), sink.graph, [new])
        node.origin = self._stage.root.origin
        self._context.inference.inherit(node.add_output(self._context.names.fresh("Identity")), old)
        sink.graph.append(node)
        done.added.append(node)
        return node.output

    def _store_if_new(self, value: Value) -> None:
        if value.const is not None and value.producer is None and value not in value.graph.initializers:
            self._context.constants.unnamed.discard(value)
            value.graph.add_initializer(value)


def _reaches(anchor: Node, reader: Node) -> bool:
    """Tell whether the reader could read a value that is computed just before the anchor."""
    holder = reader.within(anchor.graph)
    return holder is not None and anchor.order <= holder.order


def _can_return(graph: Graph, value: Value) -> bool:
    """An output needs a name of its own, so an input, an outer value or a repeat needs an Identity."""
    if value.const is not None:
        return True
    return value.producer is not None and value.graph is graph and value not in graph.returned


def _is_identity(value: Value) -> bool:
    return value.producer is not None and value.producer.op == "Identity"


def _gains(old: Value, new: Value) -> bool:
    """Tell whether replacing changes anything: an Identity that names an output has to stay."""
    if _is_identity(old):
        return any(reader.op or _can_return(reader.graph, new) for reader, _ in old.uses)
    return bool(old.uses)


def _needed(staged: list[Node], replacements: Mapping[Value, Value]) -> list[Node]:
    wanted = {value.producer for value in replacements.values()}
    for node in reversed(staged):
        if node in wanted:
            wanted.update(value.producer for inner in node.walk() for value in inner.inputs)
    return [node for node in staged if node in wanted]


def _check_same_type(old: Value, new: Value) -> None:
    same = not (old.dtype and new.dtype) or old.dtype == new.dtype
    if same and old.shape is not None and new.shape is not None and old.shape != new.shape:
        same = len(old.shape) == len(new.shape) and not any(
            type(a) is int and type(b) is int and a != b for a, b in zip(old.shape, new.shape, strict=True)
        )
    if not same:
        raise BrokenRuleError(f"it would replace {old} with {new}")


def _suits_schema(node: Node) -> bool:
    if not broadcasts(node):
        shapes = {value.shape for value in node.inputs}
        if len(shapes) > 1 or None in shapes:
            return False
    # Other outputs have the types that their inputs imply.
    if node.subgraphs and not all(
        not value.dtype or value.container or node.operator.gives(value.dtype) for value in node.outputs
    ):
        return False
    accepts = node.operator.accepts
    return all(not v.dtype or v.container or accepts(v.dtype, index) for index, v in enumerate(node.inputs))
