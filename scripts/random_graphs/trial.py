"""Make one random model, optimize it, and judge the result with onnxruntime."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, TensorProto, helper

import onnxfold
from scripts.random_graphs.maker import Dim, Maker

Feed = dict[str, Any]

SHAPES: list[tuple[Dim, ...]] = [
    ("N", 4), ("N", "T", 6), ("N", "T", 8), (2, 4, 6), ("N", 4, "T"), ("N", 4, 6, 6), ("N", 2, "T", "S"),
    (1, 4, 4, 4), ("N", 2, "T", 4), ("N", 1, 6), (3, 4), ("N", "T"),
]  # fmt: skip
SIZES = [
    {"N": 2, "T": 5, "S": 7},
    {"N": 1, "T": 3, "S": 1},
    {"N": 3, "T": 1, "S": 4},
    {"N": 0, "T": 4, "S": 3},
]
TOLERANCE = 2e-4
# onnxruntime 1.23 ends the process on some empty tensors, and lacks some kernels of opset 23.
IS_OLD_RUNTIME = onnxruntime.__version__.startswith("1.23.")

for _module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if _module.name.startswith("motifs_"):
        import_module(f"{__package__}.{_module.name}")


@dataclass
class Outcome:
    """`ran` is false where onnxruntime refuses the source, which then shows nothing."""

    ran: bool = False
    fault: str | None = None
    rules: dict[str, int] = field(default_factory=dict)


def random_model(seed: int) -> tuple[ModelProto, list[Feed]]:
    make = Maker(seed)
    shape = make.pick(SHAPES)
    inputs = [make.track(name, shape) for name in ("x", "y")[: make.pick([1, 1, 2])]]
    x = inputs[0]
    for _ in range(make.pick(range(2, 10))):
        x = make.grow(make.pick(make.tensors) if make.chance(0.08) else x)
    outputs = dict.fromkeys(
        [x, *make.random.sample(make.tensors, min(make.pick([0, 0, 0, 1, 2]), len(make.tensors)))]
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
    feeds = []
    for index, sizes in enumerate(SIZES if make.allows_empty else SIZES[:-1]):
        dims = [sizes[dim] if isinstance(dim, str) else dim for dim in shape]
        arrays = {tensor.name: make.numbers.standard_normal(dims).astype(np.float32) for tensor in inputs}
        feeds.append({**arrays, "flag": np.array(index % 2 == 0)})
    opsets = [helper.make_opsetid("", make.opset), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets, functions=make.functions), feeds


def _session(model: ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_reuse = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _error(expected: list[Any], actual: list[Any]) -> float:
    worst = 0.0
    for want, got in zip(expected, actual, strict=True):
        finite = np.isfinite(want)
        if want.shape != got.shape or not np.array_equal(want[~finite], got[~finite], equal_nan=True):
            return np.inf
        scale = np.abs(want[finite]).max(initial=1)
        worst = max(
            worst, float(np.nan_to_num(np.abs(want[finite] - got[finite]).max(initial=0) / scale, nan=np.inf))
        )
    return worst


def _is_ill_conditioned(source: Any, feed: Feed, expected: list[Any], error: float) -> bool:
    """Tell whether rounding-sized changes of the input move the source's outputs as far."""
    numbers = np.random.default_rng(0)
    for _ in range(12):
        nudged = {
            name: x if name == "flag" else (x * (1 + 2e-6 * numbers.standard_normal(x.shape))).astype(x.dtype)
            for name, x in feed.items()
        }
        if _error(expected, source.run(None, nudged)) >= error / 3:
            return True
    return False


def _is_undefined(model: ModelProto, feed: Feed) -> bool:
    """Tell whether a Reshape with `allowzero` gets a 0 beside a -1, which onnxruntime lets pass."""
    reshapes = [node for node in model.graph.node if any(a.name == "allowzero" for a in node.attribute)]
    targets = list({node.input[1] for node in reshapes})
    probed = ModelProto.FromString(model.SerializeToString())
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, targets))
    return bool(targets) and any({0, -1} <= set(sizes) for sizes in _session(probed).run(targets, feed))


def try_seed(seed: int, source_only: bool = False, **options: Any) -> Outcome:
    model, feeds = random_model(seed)
    if IS_OLD_RUNTIME or options.get("opset", 0) >= 23:  # Attention refuses empty inputs.
        feeds = [feed for feed in feeds if feed["x"].size]
    try:
        onnx.checker.check_model(model, full_check=True)
        source = _session(model)
    except Exception:
        return Outcome()
    runs = []
    for feed in feeds:
        try:
            runs.append((feed, source.run(None, feed)))
        except Exception:  # Such as a window that this size cannot hold.
            continue
    outcome = Outcome(ran=bool(runs))
    try:
        outcome.fault = _judge(model, source, runs, options, outcome) if runs and not source_only else None
    except Exception as error:
        outcome.fault = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    return outcome


def _judge(
    model: ModelProto,
    source: Any,
    runs: list[tuple[Feed, list[Any]]],
    options: dict[str, Any],
    outcome: Outcome,
) -> str | None:
    result = onnxfold.optimize(model, verify=False, debug=True, **options)
    outcome.rules = result.report["models"][0]["rules"]
    onnx.checker.check_model(result.model, full_check=True)
    optimized = _session(result.model)
    for feed, expected in runs:
        error = _error(expected, optimized.run(None, feed))
        if error <= TOLERANCE or _is_undefined(model, feed):
            continue
        if not _is_ill_conditioned(source, feed, expected, error):
            return f"off by {error:.2g} at the shape {feed['x'].shape}"
    if not options:
        again = onnxfold.optimize(result.model, verify=False, debug=True)
        if again.model != result.model:
            return f"a second run changed it: {again.report['models'][0]['rules']}"
    return None
