"""Turn a file or bytes into a proto, or say why they are no model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from onnxfold.errors import ModelError
from onnxfold.io import wire
from onnxfold.io.markers import Markers
from onnxfold.io.read.file_types import SIGNATURE_BYTES, describe_foreign, is_lfs_pointer
from onnxfold.io.read.lifting import Payload, lift_payloads
from onnxfold.io.read.limits import TOO_DEEP, nests_too_deep
from onnxfold.io.read.source_file import FileRange, SourceFile
from onnxfold.io.read.utf8_names import check_names, is_all_utf8
from onnxfold.io.stamps import SourceChangedError
from onnxfold.io.text_formats import parse_text, text_format_of
from onnxfold.tuples import NamedTuple

_AGAIN = "Download or export it again."


class Parsed(NamedTuple):
    proto: ModelProto
    markers: Markers[Payload]  # The payloads that were left in the file.


@contextmanager
def errors_naming(subject: object) -> Iterator[None]:
    """Put the name of the model before the cause."""
    try:
        yield
    except SourceChangedError:
        raise
    except ModelError as error:
        cause = str(error)
        advice = "" if cause.endswith(".") else ". Export the model again."
        raise ModelError(f"{subject}: {cause}{advice}") from error.__cause__


def parse_file(path: Path) -> Parsed:
    try:
        file = SourceFile(path)
        whole = FileRange(file, 0, file.size)
        head = whole.first(SIGNATURE_BYTES).read()
        markers: Markers[Payload] = Markers()
        if format_name := text_format_of(path):
            return _parse(lambda: _text_as_binary(whole, format_name, head), b"\x08", markers)
        return _parse(lambda: lift_payloads(file, markers), head, markers)
    except FileNotFoundError:
        cause = "it is a link to a file that does not exist" if path.is_symlink() else "no such file"
        raise ModelError(f"{cause}. Check the path.") from None
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror}. Check the path and its permissions.") from None


def parse_bytes(data: bytes) -> Parsed:
    return _parse(lambda: data, data[:SIGNATURE_BYTES], Markers())


def adopt_proto(proto: ModelProto) -> Parsed:
    """Check a caller's proto as a file would be."""
    _check_complete(proto, b"\x08")
    try:
        check_names(proto)
    except RecursionError:
        raise ModelError(TOO_DEEP) from None
    return Parsed(proto, Markers())


def _text_as_binary(whole: FileRange, format_name: str, head: bytes) -> bytes:
    if not head or is_lfs_pointer(head):
        raise ModelError(describe_foreign(head))
    return parse_text(whole.read(), format_name).SerializeToString()


def _parse(read: Callable[[], bytes], head: bytes, markers: Markers[Payload]) -> Parsed:
    serialized = b""
    try:
        serialized = read()
        all_utf8 = is_all_utf8(serialized, ModelProto)
        proto = ModelProto.FromString(serialized)
    except (wire.WireError, DecodeError, UnicodeDecodeError) as error:
        if nests_too_deep(serialized):
            raise ModelError(TOO_DEEP) from error
        raise ModelError(describe_foreign(head) or _describe_damage(error, head)) from error
    _check_complete(proto, head)
    if not all_utf8:
        check_names(proto)
    return Parsed(proto, markers)


def _describe_damage(error: Exception, head: bytes) -> str:
    if not head.startswith(b"\x08"):  # Exporters write the IR version first.
        return "it is not an ONNX model, or its start is damaged. Check that this is the right file."
    if isinstance(error, wire.TruncatedError):
        return f"it is truncated: {error}. {_AGAIN}"
    if isinstance(error, wire.WireError):
        return f"it is damaged: {error}. {_AGAIN}"
    return f"it is damaged or truncated: protobuf cannot parse it. {_AGAIN}"


def _check_complete(proto: ModelProto, head: bytes) -> None:
    if not proto.HasField("graph"):
        cause = "it has no graph, so it is truncated or not an ONNX model. Check that this is the right file."
        raise ModelError(describe_foreign(head) or cause)
    # The imports follow the graph, so a file cut between the two still parses. IR 3 introduced them.
    if not proto.opset_import and proto.ir_version not in (1, 2):
        raise ModelError(f"it imports no opset, so it is truncated or incomplete. {_AGAIN}")
