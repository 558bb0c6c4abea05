"""Record what a program feeds its own onnxruntime session, as a folder for `--data`."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from onnxfold.errors import OptionError

_Session = TypeVar("_Session")
# Not `warnings`, which a program may have turned into exceptions.
_log = logging.getLogger("onnxfold")


def record(
    session: _Session, folder: str | os.PathLike[str], *, limit: int = 128, every: int = 1
) -> _Session:
    """Return a stand-in for an InferenceSession, which saves the feed of each run that succeeds.

    It saves the first run and one in `every` from there on, until it has added `limit` files to the folder.
    If one cannot be written, it logs a warning and records no more.
    """
    if not callable(getattr(session, "run", None)):
        raise OptionError(f"record wraps an onnxruntime InferenceSession, not {type(session).__name__}.")
    if not isinstance(folder, str | os.PathLike):
        raise OptionError(f"the folder must be a path, not {type(folder).__name__}.")
    for name, value, least in (("limit", limit, 0), ("every", every, 1)):
        if not isinstance(cast("object", value), Integral) or value < least:
            raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    recording = _Recording(Path(os.path.abspath(os.path.expanduser(folder))), limit, every)
    return cast("_Session", _RecordingSession(session, recording))


class _RecordingSession:
    """The parameters have onnxruntime's names, since callers may use them."""

    __slots__ = ("__weakref__", "_recorded", "_recording")

    def __init__(self, session: Any, recording: _Recording) -> None:
        self._recorded, self._recording = session, recording

    def run(self, output_names: Any, input_feed: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = self._recorded.run(output_names, input_feed, *args, **kwargs)
        self._recording.offer(input_feed)
        return outputs

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, *args: Any, **kwargs: Any
    ) -> Any:
        outputs = self._recorded.run_with_ort_values(output_names, input_dict_ort_values, *args, **kwargs)
        self._recording.offer(input_dict_ort_values)
        return outputs

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        feed = dict(input_feed)  # The caller may put the next inputs into its dict at once.

        def finished(outputs: Any, user_data: Any, error: str) -> Any:
            if not error:
                self._recording.offer(feed)
            return callback(outputs, user_data, error)

        return self._recorded.run_async(output_names, feed, finished, *args, **kwargs)

    def run_with_iobinding(self, *args: Any, **kwargs: Any) -> Any:
        self._recording.warn_once("run_with_iobinding is not recorded, as a binding does not show its inputs")
        return self._recorded.run_with_iobinding(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries ask isinstance(session, InferenceSession)."""
        return cast("type", self._recorded.__class__)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_recorded"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._recorded, name, value)


class _Recording:
    """The lock guards only the counts, so that one thread's file never holds up another's run."""

    def __init__(self, folder: Path, limit: int, every: int) -> None:
        self._folder, self._limit, self._every = folder, limit, every
        self._started = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        self._lock = threading.Lock()
        self._runs = 0
        self._warnings: set[str] = set()

    def offer(self, feed: Mapping[str, Any]) -> None:
        with self._lock:
            number, is_skipped = divmod(self._runs, self._every)
            self._runs += 1
        if is_skipped or number >= self._limit:
            return
        try:
            # The random part keeps recorders and forked processes apart.
            _save(feed, self._folder, f"{self._started}-{number:05}-{os.urandom(8).hex()}")
        except Exception as error:
            self._limit = 0
            self.warn_once(f"recording has stopped: {getattr(error, 'strerror', None) or error}")

    def warn_once(self, message: str) -> None:
        with self._lock:
            is_new = message not in self._warnings
            self._warnings.add(message)
        if is_new:
            _log.warning("onnxfold.record into %s: %s.", self._folder, message)


def _save(feed: Mapping[str, Any], folder: Path, stem: str) -> None:
    """A file is hidden until it is whole, so the folder can be read at any time."""
    values = {name: _plain(value) for name, value in feed.items() if value is not None}
    has_sequence = any(isinstance(value, list) for value in values.values())
    folder.mkdir(parents=True, exist_ok=True)
    staged = folder / f".{stem}.tmp"
    try:
        if has_sequence:
            staged.write_text(json.dumps(values, default=np.ndarray.tolist), encoding="utf-8")
        else:
            # numpy.savez would take an input called "file" for its own argument.
            with zipfile.ZipFile(staged, "x") as archive:
                for name, array in values.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
        staged.rename(folder / f"{stem}{'.json' if has_sequence else '.npz'}")
    finally:
        with suppress(OSError):
            staged.unlink()


def _plain(value: Any) -> Any:
    """Return an array that holds no Python objects, or for a sequence a list of them."""
    if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
        return [_plain(item) for item in value]
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)  # An OrtValue has this method.
    if array.dtype.kind not in "OS":
        return array
    texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("only tensors and sequences of them can be saved")
    return np.array(texts, str).reshape(array.shape)
