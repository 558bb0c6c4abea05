"""Say what a file is when it is not an ONNX model."""

from __future__ import annotations

import re

SIGNATURE_BYTES = 512

_LFS = rb"version https://(git-lfs|hawser)\.github\.com/spec"
_EXPORT = "Export the model to ONNX first."
_UNPACK = "Unpack it first."
_MARK = rb"(\xef\xbb\xbf)?\s*"
# Compiled only after a failure, to spare the start-up.
_KINDS = [
    (_LFS, "a Git LFS pointer, not the model", "Run `git lfs pull`, or download the file itself."),
    (rb"\.*/annex/objects/", "a git-annex pointer, not the model", "Run `git annex get`."),
    (rb"..\0\0ORTM", "in onnxruntime's .ort format, not ONNX", "Use the .onnx file that it was made from."),
    (rb"PK\x03\x04.*(data\.pkl|/data/|/version)", "a PyTorch checkpoint (a zip archive), not ONNX", _EXPORT),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive or a PyTorch checkpoint, not ONNX", "Unpack or export it."),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as a PyTorch checkpoint, not ONNX", _EXPORT),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "a compressed archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb'.{4}\0\0\0\0\{\s*"', "a safetensors file, which holds weights and no graph", _EXPORT),
    (rb"GGUF", "a GGUF file, not ONNX", _EXPORT),
    (rb"....TFL3", "a TensorFlow Lite model, not ONNX", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model, not ONNX", _EXPORT),
    (rb"\x93NUMPY", "a NumPy array, not an ONNX model", "Pass the model's file."),
    (_MARK + rb"<\s*(ir_version|opset_import)", "in ONNX's text syntax", "Give it the extension .onnxtxt."),
    (_MARK + rb"ir_version\s*:", "in protobuf's text format", "Give it the extension .textproto."),
    (_MARK + rb'\{\s*"(ir_version|irVersion)"', "an ONNX model in JSON", "Give it the extension .json."),
    (_MARK + rb"<[!?A-Za-z]", "an HTML or XML page, not a model", "Download it again from the direct link."),
    (_MARK + rb'[{\[]\s*"', "JSON text, not an ONNX model", "If it was downloaded, read it for an error."),
    (
        rb"\0{16}",
        "filled with zeros at its start, as an unfinished download is",
        "Download or copy it again.",
    ),
]


def is_binary_model(head: bytes) -> bool:
    """Writers put the fields in order: the IR version, then the producer, the graph or one between them."""
    return re.match(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]", head) is not None


def is_lfs_pointer(head: bytes) -> bool:
    return re.match(_LFS, head) is not None


def describe_foreign(head: bytes) -> str | None:
    """Return the cause and the remedy for a file that failed to parse, if its first bytes tell."""
    if not head:
        return "it is empty. Download or export it again."
    for pattern, kind, advice in _KINDS:
        if re.match(pattern, head, re.DOTALL):
            return f"it is {kind}. {advice}"
    return None
