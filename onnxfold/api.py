"""The Python interface. It never prints or exits: failures are the exceptions of `onnxfold.errors`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxfold.errors import OptionError
from onnxfold.pipeline import Job, Options, document, optimize_model, verify_models

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxfold.io import ModelSource
    from onnxfold.rewrite.registry import RuleFunction

_CHECK_OPTIONS = frozenset({
    "allow_outside_weights", "atol", "check_memory", "check_timeout", "custom_ops", "data", "debug",
    "provider", "rtol", "seed", "test_shape", "test_shapes",
})  # fmt: skip


class Result:
    """What `optimize` returns. `report` is the JSON report, as plain data."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.report: dict[str, Any] = document([job.report])
        self.status: str = job.report["status"]

    @cached_property
    def model(self) -> ModelProto:
        """The result in memory. It is made on first use, from the output or else the source's files."""
        from onnxfold.io import export_proto, load_model

        output, model = self._job.report["output"], self._job.model
        return export_proto(model if model is not None and output is None else load_model(output or ""))


def optimize(
    model: ModelSource,
    output: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Result:
    """Optimize a model given as a path, bytes or a ModelProto, check the result, and write it to `output`.

    The options are the command's flags with underscores, and `verify=False` for `--no-verify`. They
    win over `config`, the path of a config file; none is read unless it is named.
    """
    layers = [] if config is None else _config_layers(Path(config), model)
    job = optimize_model(
        model, None if output is None else Path(output), Options.from_settings(*layers, options)
    )
    if job.error is not None:
        raise job.error
    return Result(job)


def _config_layers(path: Path, model: ModelSource) -> list[Mapping[str, Any]]:
    from onnxfold.pipeline.config import load_config

    return load_config(path).layers_for(Path(model) if isinstance(model, str | os.PathLike) else None)


def verify(first: ModelSource, second: ModelSource, **options: Any) -> dict[str, Any]:
    """Compare two models from any tool, and return the report if they agree.

    Raises MismatchError if they differ, and UnverifiedError if they cannot be compared.
    """
    parsed = Options.from_settings(options)
    if foreign := sorted(options.keys() - _CHECK_OPTIONS):
        raise OptionError(f"{foreign[0]!r} is an option of optimize, and means nothing to verify.")
    job = verify_models(first, second, parsed)
    if job.error is not None:
        raise job.error
    return document([job.report])


def rule(*operators: str, name: str) -> Callable[[RuleFunction], RuleFunction]:
    """Register a function as a rule on these operators, in a pass that `enable=[name]` turns on.

    Several rules may share a name. Like ours, a rule that changes the outputs is rolled back.
    """
    from onnxfold.passes import load_lowerings
    from onnxfold.rewrite.registry import user_rule

    load_lowerings()  # Ours are registered first, so that their names are taken.
    return user_rule(operators, name)
