"""The user's own inputs and test shapes, read and checked against the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TypeProto, ValueInfoProto

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir import Array, dtypes
from onnxfold.runtimes import Values
from onnxfold.verification.inputs.data_files import DataReader, Sample
from onnxfold.verification.inputs.signature import declared_dims, tensor_type_in
from onnxfold.verification.options import Data, InterfaceEdits
from onnxfold.verification.spool import Spool

Inputs = Mapping[str, TypeProto]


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
        fixed = edits.fixed_shapes.get(name) or [edits.dim.get(str(dim)) for dim in dims]
        shape = getattr(value, "shape", ())
        if any(size not in (None, given) for size, given in zip(fixed, shape, strict=False)):
            raise OptionError(
                f"{origin}: {list(shape)} does not fit the sizes now fixed for the input {name!r}"
            )


def read_feeds(
    data: Data, inputs: Inputs, required: Sequence[str], aliases: Mapping[str, str] | None = None
) -> dict[str, Values]:
    """Return feeds by where they came from. `required` lists, in order, the inputs without a default."""
    reader = DataReader(inputs, required, aliases or {})
    sources = data if isinstance(data, tuple) else (data,)
    samples: list[Sample] = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            samples.append(reader.named(f"the given data{f' {number}' * (len(sources) > 1)}", source))
        else:
            samples += reader.read(Path(source))
    needed = [name for name in required if not inputs[name].HasField("optional_type")]
    spool = Spool()  # For the arrays that are converted.
    return {
        each.origin: spool.keep(_checked(each, inputs, needed)) for each in _joined(samples, inputs, needed)
    }


def _joined(samples: Sequence[Sample], inputs: Inputs, needed: Sequence[str]) -> list[Sample]:
    """Samples of different inputs, as from `--data a.npy --data b.npy`, make up one."""
    joined: list[Sample] = []
    for sample in samples:
        given = inputs.keys() & sample.values.keys()
        if needed and given and joined and given.isdisjoint((last := joined[-1]).values):
            joined[-1] = Sample(f"{last.origin} with {sample.origin}", last.values | sample.values)
        else:
            joined.append(sample)
    return joined


def _checked(sample: Sample, inputs: Inputs, needed: Sequence[str]) -> Values:
    """Other arrays, such as labels, are left aside, unless one may be meant for an input that has none."""
    origin, values = sample
    unfed = [name for name in inputs if name not in values]
    missing = [name for name in needed if name in unfed]
    likeness = 0.5 if missing else 0.8
    for name in values:
        if len(unfed) == len(inputs) or get_close_matches(str(name), unfed, cutoff=likeness):
            _check_name(origin, name, inputs)
    if missing:
        raise OptionError(f"{origin}: no data for the input {_listed(missing)}")
    return {name: converted(origin, name, values[name], inputs[name]) for name in inputs if name in values}


def converted(origin: str, name: str, value: Any, declared: TypeProto) -> Any:
    match declared.WhichOneof("value"):
        case "tensor_type":
            array = _typed(origin, name, _as_array(origin, name, value), tensor_type_in(declared).elem_type)
            _check_shape(origin, name, array.shape, declared)
            return array
        case "optional_type" if value is not None:
            return converted(origin, name, value, declared.optional_type.elem_type)
        case "sequence_type" if isinstance(value, list | np.ndarray) and np.iterable(value):
            element = declared.sequence_type.elem_type
            if element.HasField("tensor_type"):
                dtype = element.tensor_type.elem_type
                return [_typed(origin, name, _as_array(origin, name, item), dtype) for item in value]
    return value


def _as_array(origin: str, name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except ValueError:
        raise OptionError(f"{origin}: the rows of the input {name!r} differ in length") from None


def _typed(origin: str, name: str, array: Array, dtype: int) -> Array:
    """The types of numpy and JSON are rarely the model's. Converting may lose only a float's last digits."""
    wanted = dtypes.to_numpy(dtype)
    if array.dtype.type is np.void and wanted.kind == "V" and array.itemsize == wanted.itemsize:
        array = array.view(wanted)  # numpy saves bfloat16 and its like as plain bytes.
    kind = array.dtype.kind
    if dtype == dtypes.STRING:
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in array.flat]
        if all(isinstance(text, str) for text in texts):
            return np.array(texts, object).reshape(array.shape)
    elif kind in "biufV" and array.dtype.type is not np.void:
        with np.errstate(all="ignore"):
            converted = array.astype(wanted, order="C", copy=False)
            is_whole = "int" in wanted.name or wanted.kind == "b"  # numpy knows no kind for int4.
            is_kept = converted == array if is_whole else np.isfinite(converted) == np.isfinite(array)
        if is_kept.all():
            return converted
        raise OptionError(
            f"{origin}: the input {name!r} takes {dtypes.name(dtype)}, not this {array.dtype} data, "
            f"which holds {array[~is_kept].flat[0]}"
        )
    items = array.ravel().tolist() if kind in "OU" else []
    odd = [item for item in items if not isinstance(item, int | float)]
    found = f"{odd[0]!r:.60}" if odd and dtype != dtypes.STRING else f"this {array.dtype} data"
    raise OptionError(f"{origin}: the input {name!r} takes {dtypes.name(dtype)}, not {found}")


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
