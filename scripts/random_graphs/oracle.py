"""Judge a result against its source, and tell a fault from a source that is ill conditioned."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, helper

from scripts.random_graphs.feeds import Feed
from scripts.random_graphs.jitter import all_nodes, jittered

TOLERANCE = 1e-4
JITTERED_RUNS = 24

Marker = Callable[[], AbstractContextManager[object]]


def session(model: ModelProto, default_options: bool = False) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not default_options:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def errors(expected: list[Any], actual: list[Any]) -> Any:
    """Return each output's largest error, as a share of its largest value or of 1."""
    return np.array([_error(*pair) for pair in zip(expected, actual, strict=True)])


def _error(want: Any, got: Any) -> float:
    if np.array_equal(want, got):
        return 0
    finite = np.isfinite(want)
    if want.shape != got.shape or not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return np.inf
    error = np.abs(want[finite].astype(float) - got[finite]).max(initial=0)
    return np.inf if np.isnan(error) else float(error / np.abs(want[finite]).max(initial=1))


class Oracle:
    """Holds the source's outputs for the feeds that it takes.

    `keeps_exact` is false for lowerings, which are requests and may round differently before a step.
    `on_source` encloses all work on the source, so that a crash there can be told from one on the result.
    """

    def __init__(
        self,
        model: ModelProto,
        feeds: dict[str, Feed],
        keeps_exact: bool = True,
        on_source: Marker = nullcontext,
    ) -> None:
        self._model, self._keeps_exact, self._on_source = model, keeps_exact, on_source
        self._is_quantized = any(node.op_type == "QuantizeLinear" for node in all_nodes(model.graph))
        self._jittered: dict[bool, Any] = {}
        self.runs: dict[str, tuple[Feed, list[Any]]] = {}
        with on_source():
            source = session(model)
            for name, feed in feeds.items():
                if not isinstance(outputs := _run(source, feed), str):  # A window may not fit this size.
                    self.runs[name] = feed, outputs

    def fault_of(self, result: ModelProto) -> str | None:
        return self._fault(result, default_options=False) or self._fault(result, default_options=True)

    def _fault(self, result: ModelProto, default_options: bool) -> str | None:
        loaded, spares_steps = _load(result, default_options), self._keeps_exact and not default_options
        for name, (feed, expected) in self.runs.items():
            actual = _run(loaded, feed)
            if not isinstance(actual, str) and errors(expected, actual).max() <= TOLERANCE:
                continue
            with self._on_source():
                if default_options and self._is_spoilt_by_default_options(feed, expected):
                    continue
                if isinstance(actual, str):
                    fault = actual
                elif default_options and self._is_quantized and errors(expected, actual).max() < np.inf:
                    continue  # By design onnxruntime merges Q/DQ pairs and quantizes weights between them.
                elif error := self._beyond_rounding(feed, expected, actual, spares_steps):
                    fault = f"off by {error:.2g}"
                else:
                    continue
                if not _is_undefined(self._model, feed):
                    return f"on {name}{' with default options' * default_options}: {fault}"
        return None

    def _beyond_rounding(
        self, feed: Feed, expected: list[Any], actual: list[Any], spares_steps: bool
    ) -> float:
        """Return the largest error that is over thrice what other roundings do to that output, or 0."""
        if spares_steps not in self._jittered:
            self._jittered[spares_steps] = session(jittered(self._model, spares_steps))
        left = errors(expected, actual)
        left[left <= TOLERANCE] = 0
        for _ in range(JITTERED_RUNS):
            if not isinstance(moved := _run(self._jittered[spares_steps], feed), str):
                left[3 * errors(expected, moved) >= left] = 0
            if not left.any():
                break
        return float(left.max())

    @cached_property
    def _with_default_options(self) -> Any:
        return _load(self._model, default_options=True)

    def _is_spoilt_by_default_options(self, feed: Feed, expected: list[Any]) -> bool:
        outputs = _run(self._with_default_options, feed)
        return isinstance(outputs, str) or errors(expected, outputs).max() > TOLERANCE


def _is_undefined(model: ModelProto, feed: Feed) -> bool:
    """Tell whether onnxruntime lets pass a run that the specification forbids."""
    nodes = [node for node in model.graph.node if node.op_type in ("AveragePool", "Reshape")]
    probed = ModelProto.FromString(model.SerializeToString())
    names = list({name for node in nodes for name in (node.input[-1], node.output[0])} - feed.keys())
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    values = feed | dict(zip(names, session(probed).run(names, feed), strict=True)) if nodes else {}
    for node in nodes:
        given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        last = values[node.input[-1]]
        if given.get("allowzero") and {0, -1} <= set(last):
            return True
        if node.op_type == "AveragePool" and values[node.output[0]].size:
            padded = last.shape[2:] + np.reshape(given["pads"], (2, -1)).sum(0)
            if (padded < given["kernel_shape"]).any():  # It makes a pixel of a window that does not fit.
                return True
    return False


def _load(model: ModelProto, default_options: bool) -> Any:
    """Return a session, or why there is none."""
    try:
        return session(model, default_options)
    except Exception as error:  # onnxruntime's errors share no narrower class.
        return describe(error)


def _run(loaded: Any, feed: Feed) -> list[Any] | str:
    """Return the outputs, or why there are none."""
    try:
        return loaded if isinstance(loaded, str) else list(loaded.run(None, feed))
    except Exception as error:
        return describe(error)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
