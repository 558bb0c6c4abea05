"""ONNX's text formats, which the extension chooses, as it does for `onnx.load`."""

from __future__ import annotations

import re
from itertools import accumulate
from pathlib import Path

from onnx import ModelProto, parser, serialization

from onnxfold.errors import ModelError
from onnxfold.io.limits import TOO_DEEP

# The parser of ONNX's syntax recurses in C++, where a deep text would end the process.
_MAX_BRACKETS = 200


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


def _bracket_depth(text: str) -> int:
    tokens = re.findall(r'"(?:[^"\\]|\\.)*"?|#.*|[(){}]', text.replace("\\\n", "\\ "))
    steps = {"(": 1, "{": 1, ")": -1, "}": -1}
    return max(accumulate(steps.get(token, 0) for token in tokens), default=0)
