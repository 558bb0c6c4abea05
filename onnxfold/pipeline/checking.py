"""Start the check of a source as early as what it needs is known."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from onnxfold.settings.options import CheckOptions, Options
from onnxfold.verification import EQUAL, FLOAT16, Check, InterfaceEdits

if TYPE_CHECKING:
    from onnxfold.io import ModelSource, WeightsMode
    from onnxfold.ir import Model
    from onnxfold.pipeline.opened_check import Opened
    from onnxfold.rewrite import Plan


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
    """Starts at once, unless the check is off, or pins and shapes must first be read against the model."""

    def __init__(self, source: ModelSource, options: Options) -> None:
        self._source = source
        self._options = options
        self._resources = ExitStack()
        self._check: Check | None = None
        self._acceptance = FLOAT16.within(options.max_error) if options.fp16 else EQUAL

    def __enter__(self) -> LazyCheck:
        options = self._options
        if options.verify and not (options.pin or options.input_shape):
            self.start(options.part(InterfaceEdits, trust_dim_names=options.trust_dim_names))
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def start(self, edits: InterfaceEdits) -> Check:
        if self._check is None:
            path = self._resources.enter_context(as_file(self._source))
            check = Check(path, self._options.part(CheckOptions), edits, acceptance=self._acceptance)
            self._check = self._resources.enter_context(check)
        return self._check

    def start_opened(self, edits: InterfaceEdits, opened: Opened) -> Check:
        """Start the check of a model whose fixed dims change."""
        path = self._resources.enter_context(as_file(self._source))
        return opened.start_check(path, edits, self._acceptance, self._resources)
