"""Read the files that people keep their inputs in, and tell which arrays make up one sample."""

from __future__ import annotations

import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TypeProto, numpy_helper

from onnxfold.errors import OptionError
from onnxfold.ir import Array, dtypes
from onnxfold.tuples import NamedTuple
from onnxfold.verification.spool import Spool

FORMS = "an .npz, .npy, .pb or .json file, or a folder of them"
_JSON = (".json", ".jsonl", ".ndjson")
_ARRAYS = (".npy", ".npz", ".pb")
_DAMAGE = (ValueError, TypeError, EOFError, RecursionError, zipfile.BadZipFile, zlib.error, DecodeError)


class Sample(NamedTuple):
    """Values by name, for some or all of the inputs. A name that is no input's has no value."""

    origin: str
    values: dict[str, Any]


class DataReader:
    """`required` lists, in order, the inputs without a default: arrays that have no names go to them."""

    def __init__(
        self, inputs: Mapping[str, TypeProto], required: Sequence[str], aliases: Mapping[str, str]
    ) -> None:
        self._inputs, self._required = inputs, required
        names = {**aliases, **{name: name for name in inputs}}
        # A file name cannot hold every character of an input's name.
        self._by_stem = {re.sub(r'[\\/:*?"<>|]', "_", key): name for key, name in names.items()}
        self._by_stem |= names
        self._above: list[str] = []
        self._spool = Spool()

    def read(self, path: Path) -> list[Sample]:
        with _explained(path):
            if path.is_dir():
                samples = self._folder(path)
            elif path.suffix.lower() in _JSON:
                samples = self._json(path)
            elif path.suffix.lower() == ".pb":
                samples = [self._proto(path)]
            else:
                samples = self._numpy(path)
        if not samples:
            raise OptionError(f"--data {path}: no inputs there; give {FORMS}")
        return samples

    def named(self, origin: str, arrays: Mapping[str, Any]) -> Sample:
        """Only the inputs are read, since other arrays may be large or hold Python objects."""
        keys = {key: self._by_stem.get(key) if key not in self._inputs else key for key in arrays}
        return Sample(origin, {name or key: arrays[key] if name else None for key, name in keys.items()})

    def _unnamed(self, path: Path, value: Any) -> Sample:
        name = self._by_stem.get(path.stem) or (self._required[0] if len(self._required) == 1 else path.stem)
        return Sample(str(path), {name: value})

    def _numpy(self, path: Path) -> list[Sample]:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [self._unnamed(path, loaded)]
        with loaded:
            if any(key.endswith("/data.pkl") for key in loaded):
                raise OptionError(f"--data {path}: it is a PyTorch file; save the inputs with numpy.savez")
            sample = self.named(str(path), loaded)
            # numpy.savez numbers the arrays that it is given without names.
            keys = [key for key in loaded if re.fullmatch(r"arr_\d+", key) and key not in self._inputs]
            keys.sort(key=lambda key: (len(key), key))
            unnamed = [name for name in self._required if name not in sample.values]
            for name, key in zip(unnamed, keys, strict=False):
                del sample.values[key]
                sample.values[name] = loaded[key]
            if len(self._required) > 1 or not (unnamed and keys):
                return [sample]
            # Further arrays for an only input are samples if they are like the first, and else labels.
            name, first = unnamed[0], sample.values[unnamed[0]]
            further = (Sample(f"{path}, {key}", {name: loaded[key]}) for key in keys[1:])
            return [sample, *(other for other in further if _is_like(other.values[name], first))]

    def _proto(self, path: Path) -> Sample:
        name = next(iter(self._unnamed(path, None).values))
        if (match := re.fullmatch(r"input_(\d+)", path.stem)) is not None:
            number = int(match[1])
            name = self._required[number] if number < len(self._required) else path.stem
        kind = self._inputs[name].WhichOneof("value") if name in self._inputs else None
        value: Any
        if kind == "sequence_type":
            value = numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
        elif kind == "optional_type":
            value = numpy_helper.to_optional(onnx.OptionalProto.FromString(path.read_bytes()))
        elif kind == "map_type":
            value = numpy_helper.to_dict(onnx.MapProto.FromString(path.read_bytes()))
        else:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if not dtypes.is_known(tensor.data_type):
                raise ValueError
            name = self._by_stem.get(tensor.name, name)
            value = numpy_helper.to_array(tensor, str(path.parent))
        return Sample(str(path), {name: value})

    def _json(self, path: Path, named_only: bool = False) -> list[Sample]:
        documents = list(_documents(path))
        if len(documents) == 1 and _is_records(documents[0]):
            documents = documents[0]
        return [
            self._document(path, f"{path}, sample {number}" if len(documents) > 1 else str(path), document)
            for number, document in enumerate(documents, 1)
            if isinstance(document, dict) or not named_only
        ]

    def _document(self, path: Path, origin: str, document: Any) -> Sample:
        # The request of a model server, or a test case that has its outputs too.
        if isinstance(document, dict) and "inputs" in document and self._inputs.keys().isdisjoint(document):
            document = document["inputs"]
            if _is_records(document) and all("name" in item for item in document):
                document = {item["name"]: item for item in document}
        if not isinstance(document, dict):
            return Sample(origin, self._unnamed(path, document).values)
        sample = self.named(origin, document)
        for name, value in sample.values.items():
            if isinstance(value, dict) and {"shape", "data"} <= value.keys():
                try:
                    sample.values[name] = np.reshape(value["data"], value["shape"])
                except (ValueError, TypeError):
                    raise OptionError(f"{origin}: the data of {name!r} does not fill its shape") from None
        return sample

    def _folder(self, path: Path) -> list[Sample]:
        if (real := os.path.realpath(path)) in self._above:  # A link that leads back.
            return []
        entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith((".", "__"))]
        parts = [entry for entry in entries if re.fullmatch(r"input_\d+\.pb", entry.name)]
        parts = parts or [entry for entry in entries if self._is_named_for_an_input(entry)]
        if parts:
            samples = [sample for part in parts for sample in self.read(part)]
            if any(name in self._required for sample in samples for name in sample.values):
                return [Sample(str(path), {k: v for sample in samples for k, v in sample.values.items()})]
        sets = [entry for entry in entries if re.fullmatch(r"test_data_set_\d+", entry.name)]
        self._above.append(real)
        try:
            entries = sorted(sets, key=lambda entry: (len(entry.name), entry.name)) or entries
            has_arrays = any(entry.suffix.lower() in _ARRAYS for entry in entries)
            found = (sample for entry in entries for sample in self._samples_in(entry, has_arrays))
            return [Sample(origin, self._spool.keep(values)) for origin, values in found]
        finally:
            self._above.pop()

    def _is_named_for_an_input(self, path: Path) -> bool:
        return path.stem in self._by_stem and path.suffix.lower() in (".npy", ".pb", ".json")

    def _samples_in(self, entry: Path, among_arrays: bool) -> list[Sample]:
        """Leave out what lies among samples: expected outputs, settings and lists of labels."""
        with _explained(entry):
            if entry.is_dir():
                return self._folder(entry)
            if entry.suffix.lower() in _JSON:
                samples = self._json(entry, named_only=among_arrays)
                return [sample for sample in samples if not self._inputs.keys().isdisjoint(sample.values)]
        is_array = entry.suffix.lower() in _ARRAYS and not re.fullmatch(r"output_\d+\.pb", entry.name)
        return self.read(entry) if is_array else []


def _is_like(a: Array, b: Array) -> bool:
    return (a.dtype, a.ndim, a.shape[1:]) == (b.dtype, b.ndim, b.shape[1:])


def _is_records(document: Any) -> bool:
    return isinstance(document, list) and bool(document) and all(isinstance(item, dict) for item in document)


def _documents(path: Path) -> Iterator[Any]:
    """Yield the one document of a JSON file, or the many of JSON Lines."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise OptionError(f"--data {path}: the name {key!r} is given twice")
            table[key] = value
        return table

    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data))
    decoder, start, position = json.JSONDecoder(object_pairs_hook=without_repeats), re.compile(r"\S"), 0
    while (match := start.search(text, position)) is not None:
        document, position = decoder.raw_decode(text, match.start())
        yield document


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OptionError(f"--data {path}: {error.strerror or error}") from None
    except json.JSONDecodeError as error:
        raise OptionError(f"--data {path}: it is not valid JSON: {error}") from None
    except UnicodeDecodeError:
        raise OptionError(f"--data {path}: it is not UTF-8 text; save it as UTF-8") from None
    except _DAMAGE as error:
        cause = f"it is not {FORMS}"
        if "Object arrays" in str(error):
            cause = "it holds Python objects; save strings with .astype(str), and a dict with numpy.savez"
        raise OptionError(f"--data {path}: {cause}") from None
