"""ONNX's text formats, which the extension chooses, as it does for `onnx.load`."""

from __future__ import annotations

import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import ModelProto, TensorProto, numpy_helper, parser, serialization

from onnxfold.errors import ModelError
from onnxfold.io.read.limits import TOO_DEEP

# The parser of ONNX's syntax recurses in C++, where a deep text would end the process.
_MAX_BRACKETS = 200
_ENCODING = (
    "raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data", "data_location",
)  # fmt: skip
_REMARKS = ("doc_string", "denotation")


def text_format_of(path: Path) -> str | None:
    name = serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def parse_text(data: bytes, format_name: str) -> ModelProto:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(
            f"its extension means {format_name}, and it is not UTF-8 text. "
            "Save it as UTF-8, or name a binary model .onnx."
        ) from None
    if format_name == "onnxtxt" and _bracket_depth(text) > _MAX_BRACKETS:
        raise ModelError(TOO_DEEP)
    try:
        if format_name == "onnxtxt":
            return parser.parse_model(text)
        return serialization.registry.get(format_name).deserialize_proto(text, ModelProto())
    except RecursionError:
        raise ModelError(TOO_DEEP) from None
    except Exception as error:  # The parsers share no base, and the one in C++ raises what it meets.
        detail = error.args[0] if error.args else ""
        detail = detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)
        line = " ".join(detail.split())[:300]
        raise ModelError(f"it is not an ONNX model in the {format_name} format: {line!r}.") from None


def print_text(proto: ModelProto, format_name: str) -> bytes:
    return bytes(serialization.registry.get(format_name).serialize_proto(proto))


def lost_in_text(written: Message, read_back: Message) -> str | None:
    """Name the first part of a model that its text does not hold. Defaults and encodings may differ."""
    if len(UnknownFieldSet(written)):
        return "fields that the installed onnx does not know"
    skipped: tuple[str, ...] = ()
    if isinstance(written, TensorProto) and isinstance(read_back, TensorProto) and written != read_back:
        if written.data_type != read_back.data_type or _values(written) != _values(read_back):
            return f"values in the tensor {written.name!r}"
        skipped = _ENCODING
    for field, value in written.ListFields():
        if field.name in skipped or field.name in _REMARKS:
            continue
        ours, theirs = _as_list(value), _as_list(getattr(read_back, field.name))
        if len(ours) != len(theirs):
            return str(field.name)
        for a, b in zip(ours, theirs, strict=True):
            if isinstance(a, Message):
                if lost := lost_in_text(a, b):
                    return lost
            elif a != b and a == a:  # NaN differs from itself.
                return f"{field.name} of a {written.DESCRIPTOR.name}"
    return None


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, Message | str | bytes | int | float) else list(value)


def _values(tensor: TensorProto) -> object:
    return tensor.string_data[:] or numpy_helper.to_array(tensor).tobytes()


def _bracket_depth(text: str) -> int:
    tokens = re.findall(r'"(?:[^"\\]|\\.)*"?|#.*|[(){}]', text.replace("\\\n", "\\ "))
    steps = {"(": 1, "{": 1, ")": -1, "}": -1}
    return max(accumulate(steps.get(token, 0) for token in tokens), default=0)
