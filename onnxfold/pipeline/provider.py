"""A target that is one of onnxruntime's providers: check there if it starts, and say what became of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from onnxfold.errors import GateError, OptionError, UnverifiedError
from onnxfold.report.schema import ModelReport
from onnxfold.settings.options import Options
from onnxfold.verification import RuntimeVerdict
from onnxfold.worker import Worker, WorkerLostError

if TYPE_CHECKING:
    from onnxfold.ir import Model

_INSTALL = "To install it: pip uninstall -y onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"


class TargetProvider:
    """`options` are those to run with. A provider that the user names comes before the target's."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self._absence: str | None = None
        runs = options.verify or options.tune or options.quantize or options.min_speedup is not None
        if runs and options.provider is None and options.provider_library is None:
            self._absence = why_absent(name, options.check_timeout)
            self.options = (
                replace(options, provider_option={}) if self._absence else replace(options, provider=name)
            )

    def conclude(self, result: Model, report: ModelReport) -> None:
        """Nodes on the CPU cost time and nothing else, so only --strict fails on them."""
        placement = (report["check"] or {}).get("placement") or {}
        ran_there = placement.get("provider", "").lower().startswith(self.name) and placement["nodes"]
        if ran_there and report["status"] == "verified":
            verdict = RuntimeVerdict(self.name, "right", f"it ran {placement['nodes']} nodes of the result")
        else:
            verdict = RuntimeVerdict(self.name, "not-run", self._why_not_run(report))
        report["runtime"] = report["runtime"] or verdict.to_json()
        fallback = placement["fallback"] if ran_there else _lacking_kernels(self.name, result)
        report["warnings"] += filter(None, [fallback])
        if verdict.status == "not-run":
            report["warnings" if self.options.verify else "notes"].append(f"the result was {verdict}")
        if self.options.strict and fallback:
            raise GateError(f"--strict allows no node on the CPU, and {fallback}")
        if self.options.strict and self.options.verify and verdict.status == "not-run":
            raise UnverifiedError(f"--strict asks for a run, and the result was {verdict}")

    def _why_not_run(self, report: ModelReport) -> str:
        if not self.options.verify:
            return "the check was turned off"
        return self._absence or (
            "the check ran elsewhere" if report["status"] == "verified" else report["message"]
        )


def provider_of_target(options: Options) -> TargetProvider | None:
    from onnxfold.target import chosen_target

    name = chosen_target(options.target, ()).provider
    return None if name is None else TargetProvider(name, options)


def why_absent(name: str, seconds: float) -> str | None:
    """Start the provider in a process of its own, since a driver may crash or hang."""
    try:
        with closing(Worker(f"{__name__}:Starter", name, f"the start of {name}")) as worker:
            return cast("str | None", worker.ask("failure", seconds=seconds))
    except WorkerLostError as lost:
        return str(lost)


class Starter:
    """The worker's side."""

    def __init__(self, name: str, _: Callable[[object], None]) -> None:
        self._name = name

    def failure(self) -> str | None:
        from onnxfold.runtimes.ort import OnnxRuntime
        from onnxfold.runtimes.ort_provider import MissingProviderError

        try:
            OnnxRuntime(self._name)
        except MissingProviderError:
            return f"this onnxruntime lacks that provider. {_INSTALL}"
        except OptionError as error:
            return str(error)
        return None


def _lacking_kernels(name: str, model: Model) -> str | None:
    from onnxfold.target.provider import falls_back

    counts = Counter(node.operator.name for node in model.graph.all_nodes() if falls_back(name, node))
    listed = ", ".join(f"{count} {op}" for op, count in counts.most_common())
    return f"{name} has no kernel for these nodes, which the CPU will run: {listed}" if counts else None
