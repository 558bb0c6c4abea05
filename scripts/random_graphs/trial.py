"""Make one random model, optimize it, and judge the result with onnxruntime."""

from __future__ import annotations

import pkgutil
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, TensorProto, helper

import onnxfold
from scripts.random_graphs import tuning
from scripts.random_graphs.feeds import Feed, make_feeds
from scripts.random_graphs.maker import MOTIFS, Dim, Maker
from scripts.random_graphs.motifs_steps import rounding_before_a_step
from scripts.random_graphs.oracle import Marker, Oracle, describe
from scripts.runtime_version import IS_OLD_RUNTIME

SHAPES: list[tuple[Dim, ...]] = [
    ("N", 4), ("N", "T", 6), ("N", "T", 8), (2, 4, 6), ("N", 4, "T"), ("N", 4, 6, 6), ("N", 2, "T", "S"),
    (1, 4, 4, 4), ("N", 2, "T", 4), ("N", 1, 6), (3, 4), ("N", "T"),
]  # fmt: skip
STARTS_WITH_STEP = 0.3  # Inputs are exact, so most hazards of rounding lie near them.
SECOND_RUN_EVERY = 4  # A second run costs nearly as much as the first.

for _module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if _module.name.startswith("motifs_"):
        import_module(f"{__package__}.{_module.name}")


@dataclass
class Outcome:
    """`ran` is false where onnxruntime refuses the source, which then shows nothing."""

    ran: bool = False
    fault: str | None = None
    source_crashed: bool = False
    rules: dict[str, int] = field(default_factory=dict)


def random_model(seed: int, for_tuning: bool = False) -> tuple[ModelProto, dict[str, Feed]]:
    make = Maker(seed)
    shape = make.pick(SHAPES)
    inputs = [make.track(name, shape) for name in ("x", "y")[: make.pick([1, 1, 2])]]
    x = inputs[0]
    # The rest of the graph may hide a step that flips, so it is an output too.
    steps = [make.grow(x, motifs=[rounding_before_a_step])] if make.chance(STARTS_WITH_STEP) else []
    x = make.pick([x, *steps])
    for _ in range(make.pick(range(2, 6 if steps or for_tuning else 10))):
        motifs = tuning.MOTIFS if for_tuning and make.chance(0.6) else MOTIFS
        x = make.grow(make.pick(make.tensors) if make.chance(0.08) else x, motifs=motifs)
    outputs = dict.fromkeys(
        [x, *steps, *make.random.sample(make.tensors, min(make.pick([0, 0, 0, 1, 2]), len(make.tensors)))]
    )
    graph = helper.make_graph(
        make.nodes,
        f"seed_{seed}",
        [helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, shape) for tensor in inputs],
        [
            helper.make_tensor_value_info(t.name, TensorProto.FLOAT, [None] * t.rank)
            for t in outputs
            if t not in inputs
        ],
        make.weights,
    )
    graph.input.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, []))
    opsets = [helper.make_opsetid("", make.opset), helper.make_opsetid("local", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets, functions=make.functions)
    return model, make_feeds(make, inputs, graph)


def try_seed(seed: int, on_source: Marker = nullcontext, for_tuning: bool = False, **options: Any) -> Outcome:
    model, feeds = random_model(seed, for_tuning)
    if IS_OLD_RUNTIME or options.get("opset", 0) >= 23:  # Attention refuses empty inputs.
        feeds = {name: feed for name, feed in feeds.items() if feed["x"].size}
    try:
        onnx.checker.check_model(model, full_check=True)
        oracle = Oracle(model, feeds, keeps_exact="enable" not in options, on_source=on_source)
    except Exception:
        return Outcome()
    outcome = Outcome(ran=bool(oracle.runs))
    if not outcome.ran:
        return outcome
    options = with_tuning(seed, for_tuning, **options)
    try:
        result = onnxfold.optimize(model, verify=False, debug=True, **options)
        outcome.rules = result.report["models"][0]["rules"]
        onnx.checker.check_model(result.model, full_check=True)
        outcome.fault = oracle.fault_of(result.model)
        if not outcome.fault and not options and seed % SECOND_RUN_EVERY == 0:
            outcome.fault = _second_run(result.model)
    except Exception as error:
        outcome.fault = describe(error)
    return outcome


def with_tuning(seed: int, for_tuning: bool = False, **options: Any) -> dict[str, Any]:
    return options | tuning.random_options(seed) if for_tuning else options


def _second_run(model: ModelProto) -> str | None:
    again = onnxfold.optimize(model, verify=False, debug=True)
    return None if again.model == model else f"a second run changed it: {again.report['models'][0]['rules']}"
