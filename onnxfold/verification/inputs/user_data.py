"""The user's own inputs and test shapes, read and checked against the model."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TypeProto, ValueInfoProto, numpy_helper

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir import Array, dtypes
from onnxfold.verification.inputs.specs import declared_dims, tensor_type_in
from onnxfold.verification.options import InterfaceEdits
from onnxfold.verification.runtime import Values

Inputs = Mapping[str, TypeProto]
_FORMS = "an .npz file, a folder of .npy or .npz files, or ONNX test_data_set_N folders"


def declared_inputs(infos: Sequence[ValueInfoProto]) -> dict[str, TypeProto]:
    return {info.name: info.type for info in infos}


def check_test_shapes(shapes: Mapping[str, Sequence[int]], inputs: Inputs) -> None:
    for name, shape in shapes.items():
        _check_name("--test-shape", name, inputs)
        _check_shape("--test-shape", name, shape, inputs[name])


def check_fixed_dims(origin: str, feed: Values, inputs: Inputs, edits: InterfaceEdits) -> None:
    """Refuse data that the edited model could not take."""
    for name, value in feed.items():
        dims = declared_dims(inputs[name]) or ()
        fixed = edits.input_shapes.get(name) or [edits.dim_sizes.get(str(dim)) for dim in dims]
        shape = getattr(value, "shape", ())
        if any(size not in (None, given) for size, given in zip(fixed, shape, strict=False)):
            raise OptionError(
                f"{origin}: {list(shape)} does not fit the sizes now fixed for the input {name!r}"
            )


def read_feeds(data: Path | Mapping[str, Any], inputs: Inputs, required: Sequence[str]) -> dict[str, Values]:
    """Return feeds by where they came from. `required` lists, in order, the inputs without a default."""
    try:
        raw = (
            {"the given data": dict(data)}
            if isinstance(data, Mapping)
            else _read(Path(data), inputs, required)
        )
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, DecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"it is not {_FORMS}"
        if "Object arrays" in str(error):
            cause = "it holds Python objects; save strings with .astype(str)"
        raise OptionError(f"--data {data}: {cause}") from None
    return {origin: _checked(origin, feed, inputs, required) for origin, feed in raw.items()}


def _read(path: Path, inputs: Inputs, required: Sequence[str]) -> dict[str, Values]:
    if not path.is_dir():
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {str(path): {required[0] if len(required) == 1 else path.stem: loaded}}
        with loaded:
            return {str(path): dict(loaded)}
    if numbered := _numbered(path, r"input_(\d+)\.pb"):
        return {str(path): dict(_read_proto(file, number, inputs, required) for number, file in numbered)}
    files = [file for file in sorted(path.iterdir()) if not file.name.startswith(".")]
    if arrays := [file for file in files if file.suffix.lower() == ".npy"]:
        # A file name cannot hold every character of an input's name.
        names = {re.sub(r'[\\/:*?"<>|]', "_", name): name for name in inputs}
        return {
            str(path): {names.get(file.stem, file.stem): np.load(file, allow_pickle=False) for file in arrays}
        }
    parts = [folder for _, folder in _numbered(path, r"test_data_set_(\d+)")]
    parts = parts or [file for file in files if file.suffix.lower() == ".npz"]
    if not parts:
        raise OptionError(f"--data {path}: no inputs there; give {_FORMS}")
    return {origin: feed for part in parts for origin, feed in _read(part, inputs, required).items()}


def _numbered(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    matches = [(re.fullmatch(pattern, path.name), path) for path in folder.iterdir()]
    return sorted((int(match[1]), path) for match, path in matches if match)


def _read_proto(file: Path, number: int, inputs: Inputs, required: Sequence[str]) -> tuple[str, Any]:
    name = required[number] if number < len(required) else file.stem
    kind = inputs[name].WhichOneof("value") if name in inputs else None
    if kind == "sequence_type":
        return name, numpy_helper.to_list(onnx.SequenceProto.FromString(file.read_bytes()))
    if kind == "optional_type":
        return name, numpy_helper.to_optional(onnx.OptionalProto.FromString(file.read_bytes()))
    if kind == "map_type":
        return name, numpy_helper.to_dict(onnx.MapProto.FromString(file.read_bytes()))
    tensor = onnx.TensorProto.FromString(file.read_bytes())
    if not dtypes.is_known(tensor.data_type):
        raise ValueError
    return tensor.name if tensor.name in inputs else name, numpy_helper.to_array(tensor, str(file.parent))


def _checked(origin: str, feed: Values, inputs: Inputs, required: Sequence[str]) -> Values:
    if list(feed) == ["arr_0"] and "arr_0" not in inputs and len(required) == 1:
        feed = {required[0]: feed["arr_0"]}  # From np.savez without a name.
    for name in feed:
        _check_name(origin, name, inputs)
    if missing := [
        name for name in required if name not in feed and not inputs[name].HasField("optional_type")
    ]:
        raise OptionError(f"{origin}: no data for the input {_listed(missing)}")
    checked = dict(feed)
    for name, value in feed.items():
        if inputs[name].HasField("tensor_type"):
            checked[name] = _typed(origin, name, np.asarray(value), tensor_type_in(inputs[name]).elem_type)
            _check_shape(origin, name, checked[name].shape, inputs[name])
    return checked


def _typed(origin: str, name: str, array: Array, dtype: int) -> Array:
    """Convert within a kind, since numpy's defaults of float64 and int64 are rarely the model's."""
    wanted = dtypes.to_numpy(dtype)
    if dtype == dtypes.STRING and array.dtype.kind in "OUS":
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    kinds = {array.dtype.kind, wanted.kind}
    if (
        kinds <= set("fV")
        or kinds == {"b"}
        or (kinds <= set("iuV") and (array.astype(wanted) == array).all())
    ):
        return array.astype(wanted, order="C")
    raise OptionError(f"{origin}: the input {name!r} takes {dtypes.name(dtype)}, not this {array.dtype} data")


def _check_name(origin: str, name: str, inputs: Collection[str]) -> None:
    if name not in inputs:
        hint = did_you_mean(str(name), inputs) or f" Its inputs are {_listed(list(inputs))}."
        raise OptionError(f"{origin}: the model has no input {name!r}.{hint}")


def _check_shape(origin: str, name: str, shape: Sequence[int], declared: TypeProto) -> None:
    dims = declared_dims(declared)
    if dims is not None and (
        len(dims) != len(shape)
        or any(isinstance(d, int) and d != n for d, n in zip(dims, shape, strict=True))
    ):
        wanted = ", ".join(str(dim) or "?" for dim in dims)
        raise OptionError(
            f"{origin}: the input {name!r} has shape [{wanted}], which {list(shape)} does not fit"
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
