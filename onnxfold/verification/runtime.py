"""onnxruntime sessions, with the same options for every model and, unless asked for, no optimizations."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.installation import broken_mix
from onnxfold.runtimes.ort import onnxruntime as ort
from onnxfold.verification.options import CheckOptions

Values = dict[str, Any]  # Arrays, lists of arrays, maps and None, by name.

CPU = "CPUExecutionProvider"
# An input named `x` plus this suffix is fed with the value of `x`.
FED = " (fed)"
# A key of a session's config. Size nodes then run at once, and do not keep their inputs alive.
SIZES_FIRST = "onnxfold.sizes_first"
# Another key. The session then optimizes the graph and plans its memory as a plain InferenceSession does.
DEFAULT_OPTIONS = "onnxfold.default_options"
_NUMPY_TYPES = re.compile(r"bool|string|double|float(16)?|u?int(8|16|32|64)")
_FAILED_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message:"
)
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ :"
    r"|\S+\.(?:cc|h|cpp|cu):\d+ (?:[^()]*::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\] )?)?"
)


class RunError(Exception):
    """A model does not load or run.

    `node` and `operator` name the innermost node that failed, if any. `exhausted`: time or memory ran out.
    """

    def __init__(self, raw: str, exhausted: bool = False) -> None:
        failed = _FAILED_NODE.findall(raw)
        self.raw, self.exhausted = raw, exhausted
        self.node: str | None = failed[-1][1] if failed else None
        self.operator: str | None = failed[-1][0] if failed else None
        self.cause = " ".join(_NOISE.sub(" ", _FAILED_NODE.sub(" ", raw)).split())[:300]
        super().__init__(f"{failed[-1][0]} node {self.node!r}: {self.cause}" if failed else self.cause)


class MisfitError(RunError):
    """A run gave an inner value that does not fit the input made of it. `fitted` dims were right."""

    def __init__(self, name: str, size: int, wanted: int, fitted: int) -> None:
        super().__init__(f"a dim of size {size} that must be {wanted}, in the new input {name!r}")
        self.fitted = fitted


class Runtime:
    """Makes sessions on the provider that the user chose."""

    def __init__(self, options: CheckOptions) -> None:
        ort.set_default_logger_severity(4)
        self.provider = provider_named(options.provider or CPU)
        self._libraries = [Path(library).absolute() for library in options.custom_ops]
        self.opset_ran_as: int | None = None  # Set once a model has needed it.
        self._session_options({})  # Refuses a bad library now.

    def load(self, proto: ModelProto, config: Mapping[str, str]) -> Any:
        """onnx is often ahead of onnxruntime, so a model that is too new runs under older numbers."""
        while True:
            try:
                return self._load(proto.SerializeToString(), config)
            except RunError as error:
                older = _relabelled(proto, error.raw)
                if older is None:
                    raise
                if older.opset_import != proto.opset_import:
                    self.opset_ran_as = max(entry.version for entry in older.opset_import)
                proto = older

    def _load(self, model: bytes, config: Mapping[str, str]) -> Any:
        options = self._session_options(config)
        if SIZES_FIRST in config:
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        try:
            session = ort.InferenceSession(model, options, providers=[self.provider], enable_fallback=0)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise RunError(str(error), exhausted=_is_out_of_memory(error)) from None
        session.disable_fallback()
        if self.provider not in session.get_providers():
            raise OptionError(f"{self.provider} is installed but did not start; check its drivers")
        return session

    def _session_options(self, config: Mapping[str, str]) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        if DEFAULT_OPTIONS not in config:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.use_deterministic_compute = True
            # Each shape is run about once, and an arena would hold the peak of every session.
            options.enable_mem_pattern = options.enable_cpu_mem_arena = False
        ours = {
            "session.disable_prepacking": "1",  # Packing would copy every weight.
            "session.intra_op.allow_spinning": "0",  # The optimizer needs the cores too.
        }
        for key, value in (ours | dict(config)).items():
            options.add_session_config_entry(key, value)
        for library in self._libraries:
            try:
                options.register_custom_ops_library(str(library))
            except Exception as error:
                cause = RunError(str(error))
                raise OptionError(f"{library}: not a custom operator library that loads: {cause}") from None
        return options


def _relabelled(proto: ModelProto, message: str) -> ModelProto | None:
    """Return a copy with the newest IR version or opset that a refusal names, if that changes it."""
    older = ModelProto()
    older.CopyFrom(proto)
    if match := re.search(r"max supported IR version: (\d+)", message):
        older.ir_version = int(match[1])
    if match := re.search(r"support for domain (\S+) is till opset (\d+)", message):
        for entry in [
            *older.opset_import,
            *(e for function in older.functions for e in function.opset_import),
        ]:
            if (entry.domain or "ai.onnx") == match[1]:
                entry.version = min(entry.version, int(match[2]))
    return None if older == proto else older


def provider_named(name: str) -> str:
    available: list[str] = ort.get_available_providers()
    for provider in available:
        if provider.lower() in (name.lower(), f"{name}ExecutionProvider".lower()):
            return provider
    hint = did_you_mean(name.upper(), [known.removesuffix("ExecutionProvider") for known in available])
    hint = f" {mix}" if (mix := broken_mix()) else hint
    raise OptionError(f"this onnxruntime has no provider {name!r}, only {', '.join(available)}.{hint}")


class Session:
    """A loaded model. Random operators go on from run to run until `rewind`."""

    def __init__(self, runtime: Runtime, proto: ModelProto, config: Mapping[str, str], random: bool) -> None:
        self._reload = (lambda: runtime.load(proto, config)) if random else None
        self._session = runtime.load(proto, config)
        self._used = False
        self._overridable = {spec.name for spec in self._session.get_overridable_initializers()}
        self._required = {spec.name for spec in self._session.get_inputs()}
        self.output_types: dict[str, str] = {spec.name: spec.type for spec in self._session.get_outputs()}

    def can_fetch(self, name: str) -> bool:
        """Tell whether numpy has a type for this output."""
        kind = self.output_types.get(name, "tensor()")
        return not kind.startswith("tensor(") or bool(_NUMPY_TYPES.fullmatch(kind[len("tensor(") : -1]))

    def rewind(self) -> None:
        if self._used and self._reload:
            self._session, self._used = self._reload(), False

    def run(self, feed: Mapping[str, Any], names: Sequence[str], seconds: float | None = None) -> Values:
        """Run on the part of `feed` that the model takes, and give up after `seconds`."""
        keys = {name: name.removesuffix(FED) for name in self._required | self._overridable}
        given = {name: feed[key] for name, key in keys.items() if feed.get(key) is not None}
        options = ort.RunOptions()
        options.log_severity_level = 4
        alarm = threading.Timer(seconds or 0, setattr, (options, "terminate", True))
        if seconds:
            alarm.start()
        self._used = True
        try:
            results = self._session.run(list(names), given, options) if names else []
        except Exception as error:
            if options.terminate:
                raise RunError(
                    f"one run did not finish in {seconds:.3g} s; --check-timeout allows more", exhausted=True
                ) from None
            if _is_out_of_memory(error):
                raise RunError("onnxruntime ran out of memory", exhausted=True) from None
            raise RunError(str(error)) from None
        finally:
            alarm.cancel()
        return dict(zip(names, map(_plain, results), strict=True))


def _is_out_of_memory(error: Exception) -> bool:
    return "bad_alloc" in str(error) or "Failed to allocate" in str(error)


def _plain(value: Any) -> Any:
    return value.values() if type(value).__name__ == "SparseTensor" else value
