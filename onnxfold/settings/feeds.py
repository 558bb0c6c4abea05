"""Python's `data` as an iterable that may be read only once, and may not end."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from onnxfold.errors import OptionError

MAX_FEEDS = 10_000
MAX_BYTES = 2 * 2**30


class StoredFeed(Mapping[str, Any]):
    """A feed in a file that this run wrote. A value is read when it is asked for, also in a worker."""

    def __init__(self, file: Path, offsets: Mapping[str, int]) -> None:
        self._file, self._offsets = file, offsets

    def __getitem__(self, name: str) -> Any:
        with self._file.open("rb") as stream:
            stream.seek(self._offsets[name])
            return pickle.load(stream)

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)


def is_stream(data: object) -> bool:
    """Lists and tuples are in memory already, and a path, a feed or an array is one thing."""
    is_whole = isinstance(data, list | tuple | str | bytes | os.PathLike | Mapping)
    return isinstance(data, Iterable) and not is_whole and not hasattr(data, "__array__")


def store_feeds(items: Iterable[Any], file: Path) -> list[Any]:
    """Move each feed into the file as it comes. Paths stay, and so do the iterable's own exceptions."""
    stored: list[Any] = []
    for number, item in enumerate(items, 1):
        if number > MAX_FEEDS:
            raise _too_much(f"{MAX_FEEDS:,} feeds", MAX_FEEDS)
        if not isinstance(item, Mapping | str | os.PathLike):
            raise OptionError(
                f"data: item {number} is of type {type(item).__name__}, and a feed is a dict of arrays "
                "by input name, as in {'x': array}."
            )
        stored.append(_stored(item, number, file) if isinstance(item, Mapping) else item)
    if not stored:
        raise OptionError("data: it gave no feeds. A generator is empty once it has been read.")
    return stored


def _stored(feed: Mapping[str, Any], number: int, file: Path) -> StoredFeed:
    try:
        with file.open("ab") as stream:
            offsets = {name: _append(stream, value, name, number) for name, value in feed.items()}
            if stream.tell() > MAX_BYTES:
                raise _too_much(f"{MAX_BYTES / 2**30:g} GiB", number - 1)
    except OSError as error:
        raise OptionError(
            f"data: feed {number} cannot be stored in {file.parent.parent}: {error.strerror or error}. "
            "Give fewer, or set TMPDIR."
        ) from None
    return StoredFeed(file, offsets)


def _append(stream: IO[bytes], value: Any, name: str, number: int) -> int:
    import numpy as np

    offset = stream.tell()
    try:
        # As an array, another library's tensor needs no import of that library in the worker.
        pickle.dump(np.asarray(value) if hasattr(value, "__array__") else value, stream, protocol=5)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
        raise OptionError(f"data: {name!r} of feed {number} is not an array: {error}") from None
    return offset


def _too_much(limit: str, fitting: int) -> OptionError:
    some = max(min(fitting, 128), 1)
    return OptionError(f"data: it gave more than {limit}. Take some, as with itertools.islice(data, {some}).")
