"""onnxruntime. This is its one import, with telemetry off, and the one reader of its messages."""

from __future__ import annotations

import math
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import ModelProto, TensorProto, helper

from onnxfold.errors import OptionError, UnverifiedError
from onnxfold.installation import repair_advice
from onnxfold.runtimes import (
    CPU,
    BadValueError,
    Capabilities,
    ExhaustedError,
    Level,
    LoadOptions,
    MissingOperatorError,
    NodeTime,
    RunError,
    RunTimeoutError,
    TooNewError,
    Values,
)
from onnxfold.runtimes.ort_provider import Provider

if TYPE_CHECKING:
    from onnxfold.settings.options import CheckOptions

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read as the library starts, before any call could reach it.
try:
    import onnxruntime as ort

    ort.disable_telemetry_events()
except (ImportError, AttributeError) as error:  # Uninstalling one build of two leaves an empty package.
    raise UnverifiedError(f"onnxruntime cannot be imported ({error}). {repair_advice()}") from error

_LEVELS: dict[Level, str] = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_FATAL = 4  # The only severity that is logged.
_FETCHABLE = re.compile(r"(?!tensor\().*|tensor\((bool|string|double|float(16)?|u?int(8|16|32|64))\)")
_FAILED_NODE = r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message:"
_NOISE = (
    r"\[ONNXRuntimeError\] : \d+ : \w+ :"
    r"|\S+\.(?:cc|h|cpp|cu):\d+ (?:[^()]*::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\] )?)?"
)
_MISSING = (
    r"No Op registered for (\S+) with|Fatal error: \S*?:?([^\s:]+)\(-?\d+\) is not a registered"
    r"|(?:Could not find an implementation|Failed to find kernel) for (\S+?)\(\d+\)"
)
_BAD_VALUE = r"(?i)\bind(ex|ices)|bounds|out of range|seq(uence)?_?len|zero"


class OnnxRuntime:
    """Raises OptionError for a provider that does not start, or a library that does not load."""

    name = "onnxruntime"
    capabilities = Capabilities(protos=True, levels=tuple(_LEVELS))

    def __init__(
        self,
        provider: str | None = None,
        custom_ops: Sequence[Path] = (),
        provider_options: Mapping[str, str] | None = None,
        provider_library: Path | None = None,
    ) -> None:
        self.version: str = ort.__version__
        self._provider = Provider(ort, provider, provider_options or {}, provider_library)
        self.provider = self._provider.name
        self.device_failures = 0  # Runs that failed under another provider than the CPU.
        self._libraries = [Path(library).absolute() for library in custom_ops]
        if custom_ops:
            self._settings(LoadOptions())
        if self.provider != CPU:
            self._start_provider()

    @classmethod
    def chosen_by(cls, options: CheckOptions) -> OnnxRuntime:
        return cls(options.provider, options.custom_ops, options.provider_option, options.provider_library)

    def _start_provider(self) -> None:
        """Else a bad option or a missing driver would pass for a fault of the model."""
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "start", [x], [y])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        try:
            self.load(model, LoadOptions(threads=1, timed=True))
        except RunError as error:
            raise OptionError(f"{self.provider} is installed but did not start: {error}") from None

    def load(self, model: Path | ModelProto, options: LoadOptions, trace: Path | None = None) -> _Session:
        opset = None
        while True:
            try:
                source = str(model) if isinstance(model, Path) else model.SerializeToString()
                session = self._provider.session(source, self._settings(options, trace), options.timed)
                break
            except Exception as error:  # onnxruntime's errors share no base class.
                if isinstance(model, Path) or not options.any_opset:
                    raise _typed(error) from error
                if (older := _relabelled(model, str(error))) == model:
                    raise _typed(error, is_too_new=opset is not None) from error
                if older.opset_import != model.opset_import:
                    opset = max(entry.version for entry in older.opset_import)
                model = older
        if self.provider not in session.get_providers():
            raise OptionError(f"{self.provider} is installed but did not start; check its drivers")
        session.disable_fallback()
        return _Session(session, opset, self._count_failure)

    def _count_failure(self) -> None:
        self.device_failures += self.provider != CPU

    def profile(
        self, model: Path, options: LoadOptions, feeds: Iterable[Mapping[str, Any]]
    ) -> list[list[NodeTime]]:
        from tempfile import TemporaryDirectory

        from onnxfold.runtimes.ort_trace import read_trace

        with TemporaryDirectory(prefix="onnxfold-") as folder:
            session = self.load(model, options, trace=Path(folder, "trace"))
            try:
                for feed in feeds:
                    session.run(
                        {name: feed[name] for name in session.inputs if feed.get(name) is not None}, None
                    )
            finally:
                trace = session.end_trace()
            return read_trace(trace)

    def _settings(self, options: LoadOptions, trace: Path | None = None) -> Any:
        settings = ort.SessionOptions()
        if trace is not None:
            settings.enable_profiling, settings.profile_file_prefix = True, str(trace)
        settings.log_severity_level = _FATAL
        settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[options.level])
        settings.intra_op_num_threads = options.threads
        if options.sizes_first or options.late_weights:
            settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        add = settings.add_session_config_entry
        if options.late_weights:
            add("optimization.constant_folding_max_output_size_in_bytes", str(1 << 20))
            add("optimization.disable_specified_optimizers", "FuseFp16InitializerToFp32NodeTransformer")
        if options.weights is not None:
            add("session.model_external_initializers_file_folder_path", options.weights)
        if options.timed:  # Else idle threads would spin on the cores that another session is timed on.
            add("session.force_spinning_stop", "1")
        else:
            add("session.disable_prepacking", "0" if options.packed else "1")
            add("session.intra_op.allow_spinning", "0")
            settings.enable_mem_pattern = False  # From the second run on, it takes a block of its own.
        if options.takes_turns:
            _register_shared_arena()
            add("session.use_env_allocators", "1")
        if options.level == "none" and not options.timed:
            settings.use_deterministic_compute = True
            settings.enable_cpu_mem_arena = options.pooled  # It would hold the peak of every session.
        for library in self._libraries:
            try:
                settings.register_custom_ops_library(str(library))
            except Exception as error:
                cause = _typed(error)
                raise OptionError(f"{library}: not a custom operator library that loads: {cause}") from None
        return settings


@cache
def _register_shared_arena() -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, None)


class _Session:
    def __init__(self, session: Any, opset_ran_as: int | None, on_failure: Callable[[], None]) -> None:
        self._session, self.opset_ran_as, self._on_failure = session, opset_ran_as, on_failure
        taken = (*session.get_inputs(), *session.get_overridable_initializers())
        self.inputs: Collection[str] = {info.name for info in taken}
        self._all = [info.name for info in session.get_outputs()]
        self.outputs: Collection[str] = dict.fromkeys(
            info.name for info in session.get_outputs() if _FETCHABLE.fullmatch(info.type)
        )

    def run(
        self, feed: Mapping[str, Any], names: Sequence[str] | None, seconds: float | None = None
    ) -> Values:
        names = self._all if names is None else list(names)
        options = alarm = None  # A timed run must not pay for these.
        if seconds:
            options = ort.RunOptions()
            alarm = threading.Timer(seconds, setattr, (options, "terminate", True))
            alarm.start()
        try:
            return dict(zip(names, self._session.run(names, feed, options) if names else (), strict=True))
        except Exception as error:
            if options and options.terminate:
                words = f"one run did not finish in {seconds:.3g} s; --check-timeout allows more"
                raise RunTimeoutError(words) from None
            self._on_failure()
            raise _typed(error) from error
        finally:
            if alarm:
                alarm.cancel()

    def end_trace(self) -> Path:
        return Path(self._session.end_profiling())


def _typed(error: Exception, is_too_new: bool = False) -> RunError:
    message = str(error)
    if "bad_alloc" in message or "Failed to allocate" in message:
        return ExhaustedError("onnxruntime ran out of memory")
    operator, node = [(None, None), *re.findall(_FAILED_NODE, message)][-1]
    cause = " ".join(re.sub(_NOISE, " ", re.sub(_FAILED_NODE, " ", message)).split())[:300]
    if missing := re.search(_MISSING, message):
        operator = next(filter(None, missing.groups()))
    if missing or is_too_new:
        return (TooNewError if is_too_new else MissingOperatorError)(cause, operator=operator)
    sizes = [int(digits) for digits in re.findall(r"(?<![\w.-])\d{1,9}(?!\w)", cause)]
    shapes = re.findall(r"\{(\d{1,9}(?:,\d{1,9})+)\}", cause)
    sizes += [math.prod(map(int, shape.split(","))) for shape in shapes[-1:]]
    return (BadValueError if re.search(_BAD_VALUE, cause) else RunError)(cause, node, operator, sizes)


def _relabelled(proto: ModelProto, message: str) -> ModelProto:
    """onnx is often ahead of onnxruntime. Return a copy with the IR version or opset that a refusal names."""
    older = ModelProto()
    older.CopyFrom(proto)
    if match := re.search(r"max supported IR version: (\d+)", message):
        older.ir_version = int(match[1])
    if match := re.search(r"support for domain (\S+) is till opset (\d+)", message):
        for imports in (older.opset_import, *(function.opset_import for function in older.functions)):
            for entry in imports:
                if (entry.domain or "ai.onnx") == match[1]:
                    entry.version = min(entry.version, int(match[2]))
    return older
