"""The stage before the optimization of a merge: two models become one file, which is then the source."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from onnxfold.errors import OptionError
from onnxfold.io import ModelSource, load_model
from onnxfold.io.stamps import Stamps
from onnxfold.io.write.neighbours import leads_through
from onnxfold.passes.edit.merge import merge
from onnxfold.pipeline.checking import as_file, temporary_file
from onnxfold.settings import parsing
from onnxfold.settings.options import Options
from onnxfold.tuples import NamedTuple
from onnxfold.verification.options import Origin, Part


class Joined(NamedTuple):
    path: Path
    origin: Origin
    stamps: Stamps  # Of the two models' files.
    warnings: list[str]


def join(
    sources: Sequence[ModelSource],
    connect: object,
    output: Path | None,
    options: Options,
    resources: ExitStack,
) -> Joined:
    try:
        connections = parsing.pairs(connect)
    except ValueError as error:
        raise OptionError(f"Bad value for connect: {error}.") from None
    first, second = (load_model(s, allow_outside_weights=options.allow_outside_weights) for s in sources)
    for file in first.stamps | second.stamps:
        if output is not None and leads_through(file, output):
            raise OptionError(f"the output would replace {os.fspath(file)}, which is part of a source.")
    merged = merge(first, second, connections)
    paths = (
        [resources.enter_context(as_file(source)).absolute() for source in sources] if options.verify else []
    )
    origin = Origin([Part(*part) for part in zip(paths, merged.names, ({}, merged.links), strict=False)])
    path = resources.enter_context(temporary_file(merged.model))
    return Joined(path, origin, merged.model.stamps, merged.warnings)
