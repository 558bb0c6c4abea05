"""Write a model beside its output, then move it into place so that old or new is whole at every moment."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxfold.errors import ModelError, OutputError
from onnxfold.io.read.source_file import FileRange, SourceFile
from onnxfold.io.stamps import Stamps, confirm_unchanged, first_changed, take_stamps
from onnxfold.io.text_formats import lost_in_text, parse_text, print_text, text_format_of
from onnxfold.io.write.destination import (
    check_data_output,
    check_output,
    place_weights,
    replaces_source,
    usual_weight_file,
    wanted_weight_file,
)
from onnxfold.io.write.export import Layout, WeightsMode, export_proto
from onnxfold.io.write.locks import taking_turns
from onnxfold.io.write.neighbours import models_that_need
from onnxfold.io.write.splicing import Piece, write_pieces
from onnxfold.io.write.staging_folder import StagingFolder
from onnxfold.ir import Model

_BUFFER_BYTES = 256 * 1024
_Move = tuple[Path, Path]


class StagedOutput:
    """On entry, writes the model under its final names in a hidden folder beside the output.

    `path` is the staged model, `nbytes` its size with its weights, and `external` whether it has a weight
    file. Call `commit` inside the `with` block; without that, leaving it leaves nothing behind. After the
    commit, `written` has the stamps of the output's files.
    """

    path: Path
    nbytes: int
    external: bool
    written: Stamps

    def __init__(self, model: Model, output: Path, weights: WeightsMode = "auto") -> None:
        self.output = output
        self._data = self._wanted = usual_weight_file(output)
        self._model = model
        self._weights = weights
        self._layout: Layout | None = None
        self._folder = StagingFolder(output)
        self._bridge: Path | None = None

    def __enter__(self) -> StagedOutput:
        self._bridge = None
        self._data = self._wanted = usual_weight_file(self.output)
        try:
            with self._naming_errors():
                self._stage()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._layout = None
        try:
            self._clean_up()
        except KeyboardInterrupt:
            self._clean_up()
            raise

    def commit(self) -> None:
        """Move the staged files into place. Once the first has moved, Ctrl-C waits for the others."""
        with self._naming_errors(), taking_turns(self._folder.turn):
            check_output(self._model, self.output)
            if first_changed(self._staged, status_too=False):
                raise OutputError("another program changed its staged files. Run again.")
            is_source = replaces_source(self._model, self.output)
            moves = self._prepare_moves()
            # The only copy should outlast a power cut too. A model in memory may have come from the output.
            is_only_copy = is_source or (self._model.path is None and os.path.lexists(self.output))
            for staged, final in moves:
                if is_only_copy:
                    _flush_to_disk(staged)
                _keep_permissions(final if os.path.lexists(final) else self.output, staged)
            if is_only_copy and self._bridge is not None:
                _flush_to_disk(self._staged_data)
            confirm_unchanged(self._model.stamps)
            try:
                self._move(moves)
            except KeyboardInterrupt:
                if not moves[0][0].exists():
                    self._move([move for move in moves if move[0].exists()])
                raise
            self.written = take_stamps([self.output, self._data] if self.external else [self.output])
            self._folder.remove_earlier(lambda folder: self._is_needed(folder, is_source))

    @property
    def notice(self) -> str | None:
        """What to tell a user who would look for the weights under their usual name."""
        if self._data == self._wanted:
            return None
        return f"The weights are in {self._data.name}, since another model may need {self._wanted.name}."

    def _is_needed(self, folder: Path, is_source: bool) -> bool:
        def is_inside(file: Path) -> bool:
            return file.parent.name == folder.name

        if not is_source and any(map(is_inside, self._model.weight_files)):
            return True
        return any(models_that_need(is_inside, self.output))

    def _stage(self) -> None:
        check_output(self._model, self.output)
        self._folder = StagingFolder(self.output)
        model: list[Piece]
        data: list[Piece]
        if format_name := text_format_of(self.output):
            model, data = [self._as_text(format_name)], []
        else:
            location = self._data.name.encode(errors="replace").decode()
            self._layout = Layout(self._model, self._weights, location)
            model, data = self._layout.model, self._layout.data
        self.external = bool(data)
        if data:
            check_data_output(self._data)
        else:
            self._layout = None
        self.path = self._folder.create() / self.output.name
        self.nbytes = _write(self.path, model) + (_write(self._staged_data, data) if data else 0)
        self._staged = take_stamps([self.path, self._staged_data])

    def _as_text(self, format_name: str) -> Piece:
        advice = "Name the output .onnx."
        if self._weights == "external":
            raise OutputError(f"the {format_name} format is written without external data. {advice}")
        proto = export_proto(self._model)
        try:
            text = print_text(proto, format_name)
            lost = lost_in_text(proto, parse_text(text, format_name))
        except (ModelError, ValueError, TypeError, RuntimeError) as error:
            raise OutputError(f"the {format_name} format cannot express this model. {advice}") from error
        if lost:
            raise OutputError(f"the {format_name} format would lose this model's {lost}. {advice}")
        return text

    @property
    def _staged_data(self) -> Path:
        return usual_weight_file(self.path)

    def _prepare_moves(self) -> list[_Move]:
        """Write all that the commit needs, and return the renames that remain, in order."""
        if not self.external:
            return [(self.path, self.output)]
        assert self._layout is not None
        self._wanted = wanted_weight_file(self._model, self.output)
        place = place_weights(self._model, self.output, self._staged_data, self._wanted)
        if place.path != self._data:
            self._data = place.path
            self.nbytes -= self.path.stat().st_size
            self.path.unlink()
            location = self._data.relative_to(self.output.parent).as_posix()
            self.nbytes += _write(self.path, self._layout.relocated(location))
        if place.is_there:
            return [(self.path, self.output)]
        if not place.is_named:
            return [(self._staged_data, self._data), (self.path, self.output)]
        # Two renames would pair one model with the other's weights for a moment. So the output first
        # becomes a bridge, which points into staging. Its data is copied, as onnx refuses hard links.
        stem = "next" if self.path.name.casefold().startswith("bridge") else "bridge"
        bridge, copy = self.path.with_name(stem), self.path.with_name(f"{stem}.data")
        staged = SourceFile(self._staged_data)
        _write(copy, [FileRange(staged, 0, staged.size)])
        _write(bridge, self._layout.relocated(f"{self.path.parent.name}/{self._staged_data.name}"))
        self._folder.mark_in_use()
        self._bridge = bridge
        return [(bridge, self.output), (copy, self._data), (self.path, self.output)]

    def _move(self, moves: list[_Move]) -> None:
        try:
            for staged, final in moves:
                os.replace(staged, final)
        except OSError as error:
            if self._is_bridged:
                raise OutputError(
                    f"could not be finished: {error.strerror}. It holds the whole new model, whose weights "
                    f"are still in {self.path.parent}. Keep that folder until a run succeeds."
                ) from error
            if self.external and not self._staged_data.exists():
                with suppress(OSError):
                    self._data.unlink()
            raise

    @property
    def _is_bridged(self) -> bool:
        """Whether the output points into staging. The files tell, wherever a commit was cut short."""
        return self._bridge is not None and not self._bridge.exists() and self.path.exists()

    def _clean_up(self) -> None:
        if not self._is_bridged:
            self._bridge = None
            self._folder.remove()
        self._folder.unlock()

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OutputError as error:
            raise type(error)(f"{self.output}: {error}") from error.__cause__
        except OSError as error:
            raise OutputError(f"{self.output}: cannot be written: {_explain(error)}") from error


def _explain(error: OSError) -> str:
    if isinstance(error, FileExistsError | NotADirectoryError):
        return "a file is in the place of its folder. Choose another output."
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return (
        f"{error.strerror or error}. {'Free some space, or choose' if is_full else 'Choose'} another output."
    )


def _write(path: Path, pieces: list[Piece]) -> int:
    with open(path, "xb", buffering=_BUFFER_BYTES) as file:
        write_pieces(pieces, file)
        return file.tell()


def _keep_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):
        status = old.lstat()
        if stat.S_ISREG(status.st_mode):
            new.chmod(stat.S_IMODE(status.st_mode) & 0o777)


def _flush_to_disk(path: Path) -> None:
    with open(path, "r+b", buffering=0) as file:
        os.fsync(file.fileno())
