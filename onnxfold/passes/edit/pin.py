"""Turn inputs into constants."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir import Array, Graph, Model, Tensor, Value, dtypes


def find_input(model: Model, name: str, flag: str) -> Value:
    """Return the tensor input that a flag names."""
    inputs = {value.name: value for value in model.graph.inputs if value.const is None}
    if name not in inputs:
        hint = did_you_mean(name, inputs) or f" It has: {', '.join(map(repr, list(inputs)[:8]))}."
        raise OptionError(f"{flag}: the model has no input {name!r}.{hint}")
    declared = inputs[name].declared
    if declared is None or not declared.type.HasField("tensor_type"):
        raise OptionError(f"{flag}: the input {name!r} is not a tensor.")
    return inputs[name]


def pinned_arrays(
    model: Model,
    pins: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    sizes: Mapping[str, int] | None = None,
) -> dict[str, Array]:
    """Return each pin as an array of its input's type and shape.

    One number fills a shape that is fixed, by the model or by the `shapes` and `sizes` that the user gave.
    """
    arrays = {}
    for name, given in pins.items():
        declared = find_input(model, name, "--pin").declared
        assert declared is not None
        tensor = declared.type.tensor_type
        try:
            array = _typed(given, tensor.elem_type)
            if tensor.HasField("shape"):
                dims = [
                    d.dim_value
                    if d.HasField("dim_value") and d.dim_value >= 0
                    else (sizes or {}).get(d.dim_param)
                    for d in tensor.shape.dim
                ]
                for axis, size in enumerate((shapes or {}).get(name, ())[: len(dims)]):
                    dims[axis] = size if isinstance(size, int) and dims[axis] is None else dims[axis]
                array = _shaped(array, dims)
        except (ValueError, TypeError, OverflowError, OSError) as error:
            raise OptionError(f"--pin {name!r}: {error}.") from None
        arrays[name] = array
    return arrays


def _typed(given: Any, dtype: int) -> Array:
    if isinstance(given, str) and given.endswith(".npy"):
        given = np.load(given)
    elif dtype == dtypes.STRING:
        texts = np.array(given, object)
        if not all(isinstance(text, str | bytes) for text in texts.flat):
            raise ValueError("the input takes strings, so put the value in quotes")
        return texts
    elif isinstance(given, str):
        try:
            given = json.loads(f"[{given.lower()}]")
        except ValueError:
            raise ValueError(
                f"expected a number, true, false, a list of them or a .npy file, not {given!r}"
            ) from None
        given = given[0] if len(given) == 1 else given
    exact = np.asarray(given)
    if exact.dtype == np.float64 and dtype in dtypes.INTEGERS and not isinstance(given, np.ndarray):
        exact = np.array(given, object)  # numpy rounds a list that mixes signed and very large integers.
    with np.errstate(all="ignore"):
        array = exact.astype(dtypes.to_numpy(dtype))
        same = np.isfinite(array) == np.isfinite(exact) if dtype in dtypes.FLOATS else array == exact
    if not np.all(same):
        raise ValueError(f"the input is {dtypes.name(dtype)}, which cannot hold this value")
    return array


def _shaped(array: Array, dims: list[int | None]) -> Array:
    if array.ndim == 0 and None not in dims:
        return np.full([dim or 0 for dim in dims], array, array.dtype)
    if array.ndim != len(dims) or any(
        dim not in (None, size) for dim, size in zip(dims, array.shape, strict=True)
    ):
        wanted = ", ".join("?" if dim is None else str(dim) for dim in dims)
        hint = "" if array.ndim else "; one number fills it once --dim or --input-shape fixes it"
        raise ValueError(f"the input has the shape [{wanted}], and the value {list(array.shape)}{hint}")
    return array


def make_constant(graph: Graph, constants: Mapping[Value, Tensor]) -> None:
    graph.inputs = [value for value in graph.inputs if value not in constants]
    for value, tensor in constants.items():
        value.set_const(tensor)
        value.declared = None
        graph.add_initializer(value)
