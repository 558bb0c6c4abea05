"""tract."""

from __future__ import annotations

import os
from pathlib import Path

import tract

from onnxfold.runtimes import Usage
from onnxfold.runtimes.driver import Driver, Forward

os.environ["RUST_BACKTRACE"] = "0"  # It would end up in messages.


class Tract(Driver):
    name = "tract"
    names_node = r'#\d+ "(.+?)"'
    noise = r"Caused by:|(?m:^\s+\d+: )"

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self.version = tract.version()

    def prepare(self, path: Path, usage: Usage, threads: int) -> Forward:
        model = tract.onnx().load(path)
        for index in range(model.output_count()):
            model.set_output_fact(index, None)  # It would take the names of dims for facts.
        for index, name in enumerate(usage.feeds[0]):
            *dims, kind = str(model.input_fact(index)).split(",")
            if "?" in dims or "_" in dims:  # Its callers must give such dims a size or a symbol.
                sizes = zip(*(feed[name].shape for feed in usage.feeds), strict=True)
                model.set_input_fact(index, ",".join([*map(_dim, sizes), kind]))
        runnable = model.into_model().into_runnable()
        return lambda feed: [tensor.to_numpy() for tensor in runnable.run(list(feed.values()))]


def _dim(sizes: tuple[int, ...]) -> str:
    """Dims that are equal in each example share a symbol."""
    return str(sizes[0]) if len(set(sizes)) == 1 else "d" + "_".join(map(str, sizes))
