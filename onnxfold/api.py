"""The Python interface. It never exits: failures are the exceptions of `onnxfold.errors`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxfold.errors import ModelError, OptionError
from onnxfold.pipeline import CompletedRun, Options, merge_models, optimize_model, verify_models
from onnxfold.report.files import check_report_path, write_report
from onnxfold.report.run import Command, Run
from onnxfold.report.schema import document
from onnxfold.settings.config import load_config
from onnxfold.settings.feeds import is_stream, store_feeds
from onnxfold.settings.layers import options_from, parse_settings, split_run_options
from onnxfold.settings.options import OPTIONS, PER_MODEL
from onnxfold.settings.output_names import single_output

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxfold.io import ModelSource
    from onnxfold.rewrite.registry import RuleFunction

_Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class Result:
    """What `optimize` returns. `report` is the JSON report, as plain data."""

    def __init__(self, done: CompletedRun) -> None:
        self._written = done.written or {}  # The model first.
        self._graph = None if self._written else done.model
        self.report: dict[str, Any] = document([done.report])
        self.status: str = done.report["status"]

    def __repr__(self) -> str:
        return "<Result: {status}, {nodes_before} to {nodes_after} nodes>".format(**self.report["models"][0])

    @cached_property
    def model(self) -> ModelProto:
        """The result in memory. It is made on first use, from the output or else the source's files."""
        from onnxfold.io import export_proto, load_model
        from onnxfold.io.stamps import first_changed

        if self._graph is not None:
            proto, self._graph = export_proto(self._graph), None
            return proto
        try:
            return export_proto(load_model(next(iter(self._written))))
        finally:
            if path := first_changed(self._written, status_too=False):
                raise ModelError(f"{path}: it was replaced or removed before the result's model was read.")

    def __getstate__(self) -> dict[str, Any]:
        """A process pool pickles what it returns. A graph does not pickle, and a written model need not."""
        if self._graph is not None:
            self.model  # noqa: B018
        return self.__dict__


def optimize(
    model: ModelSource,
    output: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    report: _Paths = (),
    **options: Any,
) -> Result:
    """Optimize a model given as a path, bytes or a ModelProto, check the result, and write it to `output`.

    The options are the command's flags with underscores, and `verify=False` for `--no-verify`. They
    win over `config`, the path of a config file; none is read unless it is named.
    """
    _refuse_other_sources(model)
    if not isinstance(output, str | os.PathLike | None):
        raise OptionError(f"the output must be a path, not {type(output).__name__}.")
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    layers = [] if config is None else load_config(Path(config)).layers_for(path)
    parsed = _parse(layers, options)
    destination = None if output is None else single_output(path or Path("model.onnx"), os.fspath(output))
    reports = _report_paths(report, path, destination, *parsed.data or ())
    with _with_stream(parsed, options, reports) as parsed:
        done = optimize_model(model, destination, parsed)
    _finish(done, reports, "optimize")
    result = Result(done)
    if path is None and not isinstance(model, bytes) and done.report["output"] is None:
        result.model  # noqa: B018  # The graph reads from the caller's proto, which they may now change.
    return result


def merge(
    first: ModelSource,
    second: ModelSource,
    output: str | os.PathLike[str] | None = None,
    *,
    connect: str | Mapping[str, str] | Sequence[str | tuple[str, str]] = (),
    config: str | os.PathLike[str] | None = None,
    report: _Paths = (),
    **options: Any,
) -> Result:
    """Join two models, optimize the whole, and check it against the two run in turn.

    `connect` maps outputs of the first to inputs of the second. The rest is as for `optimize`.
    """
    _refuse_other_sources(first, second)
    if not isinstance(output, str | os.PathLike | None):
        raise OptionError(f"the output must be a path, not {type(output).__name__}.")
    parsed = _parse([] if config is None else load_config(Path(config)).layers_for(None), options)
    reports = _report_paths(report, first, second, output, *parsed.data or ())
    destination = None if output is None else os.fspath(output)
    with _with_stream(parsed, options, reports) as parsed:
        done = merge_models(first, second, connect, destination, parsed, keep_model=True)
    _finish(done, reports, "optimize")
    return Result(done)


def verify(first: ModelSource, second: ModelSource, *, report: _Paths = (), **options: Any) -> dict[str, Any]:
    """Compare two models from any tool, and return the report if they agree.

    Raises MismatchError if they differ, and UnverifiedError if they cannot be compared.
    """
    _refuse_other_sources(first, second)
    parsed = _parse([], options)
    given = parse_settings(_without_stream(options))
    if foreign := [name for name in given if not OPTIONS[name].belongs_to("verify")]:
        raise OptionError(f"{foreign[0]!r} is an option of optimize, and means nothing to verify.")
    reports = _report_paths(report, first, second, *parsed.data or ())
    with _with_stream(parsed, options, reports) as parsed:
        done = verify_models(first, second, parsed)
    _finish(done, reports, "verify")
    return document([done.report])


def _keywords(command: str) -> str:
    """List them for `help()`."""
    lines = [
        f"        {name}: {option.summary(command)}\n"
        for name, option in PER_MODEL.items()
        if option.belongs_to(command) or command == "optimize"
    ]
    return "".join(["\n    Options:\n", *lines])


for _function in (optimize, verify):
    _function.__doc__ = f"{_function.__doc__}{_keywords(_function.__name__)}"


def _refuse_other_sources(*sources: object) -> None:
    for source in sources:
        if not isinstance(source, str | os.PathLike | bytes):
            from onnx import ModelProto

            if not isinstance(source, ModelProto):
                raise ModelError(f"A model is a path, bytes or a ModelProto, not {type(source).__name__}.")


def _parse(layers: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> Options:
    run, rest = split_run_options(_without_stream(options))
    if foreign := sorted(run.keys() - {"quiet"}):  # The library is always quiet.
        raise OptionError(f"{foreign[0]!r} is an option of the command's batches. A call does one model.")
    return options_from(*layers, rest)


def _without_stream(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stream of feeds is read last, so that a mistake in another option does not use it up."""
    return {**options, "data": ()} if is_stream(options.get("data")) else options


@contextmanager
def _with_stream(parsed: Options, options: Mapping[str, Any], reports: Sequence[Path]) -> Iterator[Options]:
    if not is_stream(options.get("data")):
        yield parsed
        return
    from onnxfold.io.scratch import scratch_folder

    with scratch_folder() as folder:
        data = parse_settings({"data": store_feeds(options["data"], folder / "feeds")})["data"]
        for path in reports:
            check_report_path(path, data)
        yield replace(parsed, data=data)


def _report_paths(report: _Paths, *used: object) -> Sequence[Path]:
    paths: Sequence[Path] = parse_settings({"report": report or ()})["report"]
    for path in paths:
        check_report_path(path, used)
    return paths


def _finish(done: CompletedRun, reports: Sequence[Path], command: Command) -> None:
    for path in reports:
        write_report(path, Run([done.report], command))
    if done.error is not None:
        raise done.error


def rule(*operators: str, name: str) -> Callable[[RuleFunction], RuleFunction]:
    """Register a function as a rule on these operators, in a pass that `enable=[name]` turns on.

    Several rules may share a name. Like ours, a rule that changes the outputs is rolled back.
    """
    from onnxfold.passes import load_topics
    from onnxfold.rewrite.registry import user_rule

    load_topics()  # Ours are registered first, so that their names are taken.
    return user_rule(operators, name)
