"""Run one model through the pipeline, and report how it went, whatever goes wrong."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxfold.collector import collector_paused
from onnxfold.errors import (
    GateError,
    MismatchError,
    ModelError,
    OnnxfoldError,
    OptionError,
    OutputError,
    UnverifiedError,
)
from onnxfold.installation import broken_mix
from onnxfold.pipeline.checking import LazyCheck, as_file
from onnxfold.report.schema import ModelReport, Status, document, new_report
from onnxfold.settings.globs import has_wildcards
from onnxfold.settings.options import CheckOptions, Options
from onnxfold.settings.output_names import single_output
from onnxfold.verification import EQUAL

if TYPE_CHECKING:
    from onnxfold.io import ModelSource
    from onnxfold.io.stamps import Stamps
    from onnxfold.ir import Model
    from onnxfold.pipeline.merging import Joined

Progress = Callable[[str], None]

_STATUS: dict[type, Status] = {
    MismatchError: "mismatch",
    GateError: "gate-failed",
    UnverifiedError: "unverified",
}


@dataclass(eq=False, repr=False)
class CompletedRun:
    """`error` says why the run failed; `model` is the result, where it did not."""

    report: ModelReport
    error: OnnxfoldError | None = None
    model: Model | None = None
    written: Stamps | None = None  # The output's files, as this run left them.


def optimize_model(
    source: ModelSource, output: Path | None, options: Options, progress: Progress = lambda stage: None
) -> CompletedRun:
    """Optimize, verify and, given an output, write. `progress` is told each stage as it starts."""
    done = CompletedRun(new_report(_label(source)))
    with _reporting(done, options), collector_paused(), ExitStack() as resources:
        _optimize(done, source, output, options, progress, resources)
    return done


def merge_models(
    first: ModelSource,
    second: ModelSource,
    connect: object,
    output: str | None,
    options: Options,
    progress: Progress = lambda stage: None,
    *,
    keep_model: bool = False,
) -> CompletedRun:
    """Join two models, and go on as `optimize_model` does. One that is not written is lost, unless kept."""
    done = CompletedRun(new_report(f"{_label(first)} + {_label(second)}"))
    with _reporting(done, options), collector_paused(), ExitStack() as resources:
        from onnxfold.io import export_proto, load_model
        from onnxfold.pipeline.merging import join

        progress("merging")
        path = None if output is None else single_output(Path("merged.onnx"), output)
        with _naming(done.report["source"]):
            joined = join((first, second), connect, path, options, resources)
        try:
            _optimize(done, joined.path, path, options, progress, resources, joined)
        finally:
            done.report["warnings"][:0] = joined.warnings
        # Its weights lie in a file that is about to go.
        is_kept = keep_model and not done.written
        done.model = load_model(export_proto(done.model)) if done.model and is_kept else None
    return done


def _optimize(
    done: CompletedRun,
    source: ModelSource,
    output: Path | None,
    options: Options,
    progress: Progress,
    resources: ExitStack,
    joined: Joined | None = None,
) -> None:
    options = _with_plain_names(source, options, done.report["source"])
    provider = None
    if options.target is not None:
        from onnxfold.pipeline.provider import provider_of_target

        provider = provider_of_target(options)
        options = provider.options if provider else options
    # The worker starts first, so that it loads and runs the source while we import and rewrite.
    check = resources.enter_context(LazyCheck(source, options, joined.origin if joined else None))
    from onnxfold.pipeline.optimization import Optimization

    run = Optimization(source, output, options, done.report, progress, provider)
    run.replay.stamps |= joined.stamps if joined else {}
    with _unless_changed(done.report, lambda: {} if run.written else run.replay.stamps):
        done.model = run.run(check)
    done.written = run.written
    if options.verify and (mix := broken_mix()):
        done.report["warnings"].append(mix)


def _with_plain_names(source: ModelSource, options: Options, label: str) -> Options:
    """The edit and the check both get the source's own names, and no globs in a cut."""
    has_globs = any(map(has_wildcards, (*options.inputs, *options.outputs)))
    if not (has_globs or options.rename or options.input_layout):
        return options
    from onnxfold.io import load_model
    from onnxfold.passes.edit.cut import expand_globs
    from onnxfold.pipeline.source_names import in_source_terms

    graph = load_model(source, allow_outside_weights=options.allow_outside_weights).graph
    with _naming(label):
        options = in_source_terms(graph, options)
        inputs, outputs = expand_globs(graph, options.inputs, options.outputs)
    return replace(options, inputs=inputs, outputs=outputs)


@contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise OptionError(f"{label}: {error}") from None


def verify_models(first: ModelSource, second: ModelSource, options: Options) -> CompletedRun:
    """Compare two models from any tool. The report has the second as its `output`."""
    from onnxfold.verification import Check

    done = CompletedRun(new_report(_label(first)))
    done.report["output"] = _label(second)
    with _reporting(done, options), ExitStack() as resources:
        paths = [resources.enter_context(as_file(source)) for source in (first, second)]
        acceptance = EQUAL.within(options.max_error)
        check = resources.enter_context(
            Check(paths[0], options.part(CheckOptions), acceptance=acceptance, foreign=True)
        )
        from onnxfold.io import load_model
        from onnxfold.report.figures import record_figures, record_verdict

        read: dict[Path, tuple[int, ...]] = {}
        for source, side in ((first, "before"), (second, "after")):
            model = load_model(source, allow_outside_weights=options.allow_outside_weights)
            record_figures(done.report, side, model)
            read = model.stamps | read
        with _unless_changed(done.report, lambda: read):
            verdict = check.compare(paths[1])
            if options.runtime and verdict.status != "mismatch":
                from onnxfold.pipeline.runtime_judge import verdict_with_runtime

                verdict = verdict_with_runtime(verdict, check, paths[1], model, options, done.report)
        record_verdict(done.report, verdict)
        if verdict.status != "verified":
            kind = MismatchError if verdict.status == "mismatch" else UnverifiedError
            raise kind(
                f"{done.report['source']} and {done.report['output']}: {verdict.status}: {verdict.reason}"
            )
    return done


@contextmanager
def _unless_changed(report: ModelReport, read: Callable[[], Stamps]) -> Iterator[None]:
    """Whatever was found about a source that changed meanwhile, good or bad, proves nothing."""
    from onnxfold.io.stamps import confirm_unchanged, first_changed

    def confirm() -> None:
        if first_changed(read()):
            report["rolled_back"], report["check"] = [], None
            confirm_unchanged(read())

    try:
        yield
    except OutputError:  # A commit that failed halfway may itself have replaced the source.
        raise
    except Exception:
        confirm()
        raise
    confirm()


def _label(source: ModelSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "<model>"


@contextmanager
def _reporting(done: CompletedRun, options: Options) -> Iterator[None]:
    report, start = done.report, time.perf_counter()
    try:
        yield
        report["exit_status"] = 0
    except OnnxfoldError as error:
        done.error = error
    except Exception as error:
        if options.debug:
            raise
        cause = "out of memory" if isinstance(error, MemoryError) else f"{type(error).__name__}: {error}"
        done.error = ModelError(f"{report['source']}: cannot be processed ({cause}). --debug shows where.")
        done.error.__cause__ = error
    report["seconds"] = round(time.perf_counter() - start, 3)
    if done.error is not None:
        report["status"] = _STATUS.get(type(done.error), "error")
        report["exit_status"], report["message"] = done.error.exit_status, str(done.error)
        done.error.report = document([report])
