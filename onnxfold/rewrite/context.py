"""The state that rules and steps share during one run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from onnxfold.infer import Inference
from onnxfold.ir import Model, Node
from onnxfold.rewrite.constants import ConstantPool
from onnxfold.rewrite.log import Log
from onnxfold.rewrite.names import NameSupply
from onnxfold.rewrite.plan import Plan
from onnxfold.rewrite.rounding.sensitivity import Sensitivity

T = TypeVar("T")


class Context:
    """A whole-graph step gets this, and edits `model` in place; a rule gets it as `build.context`."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model = model
        self.plan = plan
        self.target = plan.target
        self.log = Log()
        self.names = NameSupply(model.graph)
        self.constants = ConstantPool(model.graph, self.names)
        self.inference = Inference(model, plan.trust_dim_names, plan.trust_value_info)
        self.sensitivity: Sensitivity | None = None  # Built when a patch first needs it.
        self.kept: set[Node] = set()
        self.bars: list[Callable[[Node], object]] = []  # Further objections, which steps raise.
        self.source_names: dict[int, str] = {}
        self._options = {type(selected.options): selected.options for selected in plan.passes}
        self._state: dict[type, Any] = {}
        self.lowered = {
            op for selected in plan.passes if not selected.by_target for op in selected.definition.removes
        }

    def options(self, kind: type[T]) -> T:
        """Return the options of the pass that declares this class; its defaults if it is off."""
        if kind not in self._options:
            self._options[kind] = kind()
        return self._options[kind]  # type: ignore[no-any-return]

    def state(self, kind: type[T]) -> T:
        """Return this run's one instance of a class, for a rule that must remember something."""
        if kind not in self._state:
            self._state[kind] = kind()
        return self._state[kind]  # type: ignore[no-any-return]

    def note(self, text: str) -> None:
        """Tell the user something, once."""
        self.log.notes[text] = None

    def warn(self, text: str) -> None:
        self.log.warnings[text] = None

    def is_unwanted(self, node: Node) -> bool:
        """Tell whether the target lacks this node, or the user asked to have its operator lowered."""
        return (
            node.op in self.lowered
            or bool(self.target.objection(node))
            or any(bar(node) for bar in self.bars)
        )

    def reset_facts(self) -> None:
        """Forget and infer again, as a step must once it has changed types or inputs.

        This also drops each `state` whose class does not set `outlives_facts`.
        """
        for graph in self.model.graph.graphs():
            for value in graph.values():
                if value.const is None:
                    value.dtype, value.shape, value.symbolic, value.container = 0, None, None, None
        self._state = {kind: kept for kind, kept in self._state.items() if hasattr(kind, "outlives_facts")}
        self.sensitivity = None
        self.inference = Inference(self.model, self.plan.trust_dim_names, self.plan.trust_value_info)
        self.inference.infer_all()
