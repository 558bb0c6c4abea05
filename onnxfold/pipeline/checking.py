"""Start the check of a source as early as what it needs is known."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxfold.settings.options import CheckOptions, Options
from onnxfold.verification import EQUAL, FLOAT16, InterfaceEdits
from onnxfold.verification.acceptance import BEFORE_QUANTIZING

if TYPE_CHECKING:
    from onnxfold.io import ModelSource, WeightsMode
    from onnxfold.ir import Model
    from onnxfold.pipeline.fitting import Fitted
    from onnxfold.rewrite import Plan
    from onnxfold.verification import Check
    from onnxfold.verification.options import Origin


def weights_mode(plan: Plan, asked: WeightsMode = "auto") -> WeightsMode:
    return "inline" if plan.target.inline_weights else asked


@contextmanager
def temporary_file(model: Model, weights: WeightsMode = "auto") -> Iterator[Path]:
    """Write a model where the worker can read it."""
    from onnxfold.io import StagedOutput, scratch_folder

    with (
        scratch_folder() as folder,
        StagedOutput(model, folder / "model.onnx", weights) as staged,
    ):
        yield staged.path


@contextmanager
def as_file(source: ModelSource) -> Iterator[Path]:
    if isinstance(source, str | os.PathLike):
        yield Path(source)
    else:
        from onnxfold.io import load_model

        with temporary_file(load_model(source)) as path:
            yield path


class LazyCheck:
    """Starts at once, unless the check is off, or the edits must first be read against the model."""

    def __init__(self, source: ModelSource, options: Options, origin: Origin | None = None) -> None:
        self._source, self._origin = source, origin
        self._options = options
        self._resources = ExitStack()
        self._check: Check | None = None
        exact = BEFORE_QUANTIZING if options.quantize else EQUAL
        self._acceptance = FLOAT16.within(options.max_error) if options.fp16 else exact

    def __enter__(self) -> LazyCheck:
        options = self._options
        if options.verify and not (options.pin or options.input_shape or options.converts):
            self.start(options.part(InterfaceEdits, trust_dim_names=options.trust_dim_names))
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def start(self, edits: InterfaceEdits, fitted: Fitted | None = None) -> Check:
        """Where fixed dims change or ports are converted, the edited model stands in for the source."""
        if self._check is not None:
            return self._check
        from onnxfold.verification import Check

        resources, edits = self._resources, replace(edits, origin=self._origin)
        path = resources.enter_context(as_file(self._source))
        options = self._options.part(CheckOptions)
        make: Callable[..., Check] = Check
        if fitted and fitted.opened:
            (path, edits, make), options = fitted.opened.check_edit(path, edits, resources), fitted.inputs
        if fitted and fitted.converted:
            (path, edits), options = fitted.converted.stand_in(path, edits, resources), fitted.inputs
        self._check = resources.enter_context(make(path, options, edits, acceptance=self._acceptance))
        return self._check
