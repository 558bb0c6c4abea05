"""Option values as people type them, on a command line, in TOML or in Python. Bad ones raise ValueError."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from onnxfold.settings.ports import ELEMENT_TYPES, OTHER_LAYOUT

# A size, a new name for a dynamic dim, or None to leave the dim as it is.
ShapeSpec = tuple[int | str | None, ...]

EVERY_OUTPUT = "*"  # In an error budget.

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_LARGEST = 2**63 - 1
RUNTIME_NAMES = ["onnxruntime", "openvino", "opencv", "opencv-4", "mnn", "ncnn", "tract"]
_LARGEST_FLOAT32 = 3.4e38
_TYPE_WORDS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "fp16": "float16",
    "fp32": "float32",
}


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, not {value!r}")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError(f"expected a name or a path, not {value!r}")
    return str(value)


def one_of(choices: list[str], value: Any) -> str:
    if value not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}, not {value!r}")
    return str(value)


def runtime(value: Any) -> str:
    return one_of(RUNTIME_NAMES, value)


def count(value: Any) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= _LARGEST:
        raise ValueError(f"expected a whole number, 0 or more, not {value!r}")
    return int(value)


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | str):
        raise ValueError(f"expected a number, not {value!r}")
    try:
        return float(value)
    except ValueError:
        raise ValueError(f"expected a number, not {value!r}") from None


def tolerance(value: Any) -> float:
    if not 0 <= (parsed := number(value)) < math.inf:
        raise ValueError(f"expected a finite number, 0 or more, not {value!r}")
    return parsed


def positive(parse: Callable[[Any], float]) -> Callable[[Any], float]:
    def parse_positive(value: Any) -> float:
        if not (parsed := parse(value)) > 0:
            raise ValueError(f"expected more than 0, not {value!r}")
        return parsed

    return parse_positive


def factor(value: Any) -> float:
    """Read `1.2` or `1.2x`."""
    return positive(number)(value.strip().removesuffix("x") if isinstance(value, str) else value)


def byte_count(value: Any) -> int:
    """Read `5000000`, `5MB` or `1.5 GiB`."""
    if not isinstance(value, str):
        return count(value)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?:[kmg]i?)?)b?", value.strip().lower())
    if match is None:
        raise ValueError(f"expected a size such as 5000000, 5MB or 1.5GiB, not {value!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def path_text(value: Any) -> str:
    return os.path.expanduser(text(value))


def path(value: Any) -> Path:
    return Path(path_text(value))


def paths(value: Any) -> tuple[Path, ...]:
    return tuple(map(path, _items(value)))


def paths_or_arrays(value: Any) -> tuple[Path | Mapping[str, Any], ...] | None:
    items = [value] if isinstance(value, Mapping) or hasattr(value, "shape") else _items(value)
    return tuple(map(_path_or_feed, items)) or None


def _path_or_feed(item: Any) -> Path | Mapping[str, Any]:
    from onnxfold.settings.feeds import StoredFeed

    if isinstance(item, Mapping):
        return item if isinstance(item, StoredFeed) else dict(item)  # An open .npz file does not pickle.
    if hasattr(item, "shape"):
        raise ValueError("an array needs its input's name, as in {'x': array}")
    return path(item)


def names(value: Any) -> tuple[str, ...]:
    """Read a list of names, each of which may be several with commas between them."""
    items = (str(item) if type(item) is int else text(item) for item in _items(value) if item != "")
    parts = (part.strip() for item in items for part in item.split(","))
    return tuple(part for part in parts if part)


def tables(value: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(value, Mapping) or not all(isinstance(table, Mapping) for table in value.values()):
        raise ValueError("expected a table of options for each pass, as under [passes.fold-constants]")
    return {
        name: {key.replace("-", "_"): item for key, item in table.items()} for name, table in value.items()
    }


def assignments(value: Any) -> dict[str, Any]:
    """Read a table, or items of the form `name=value`."""
    if isinstance(value, Mapping):
        return dict(value)
    return _without_conflicts(_split(text(item), "=", "NAME=VALUE") for item in _items(value))


def error_budget(value: Any) -> dict[str, float]:
    """Read `2%` or `0.02` for every output, and `logits:2%` or a table for single ones."""
    if isinstance(value, Mapping):
        return {text(name): _share(item) for name, item in value.items()}
    pairs = [
        _split(item, ":", "NAME:2%") if isinstance(item, str) and ":" in item else (EVERY_OUTPUT, item)
        for item in _items(value)
    ]
    return _without_conflicts((name, _share(item)) for name, item in pairs)


def _share(value: Any) -> float:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    try:
        share = number(value.strip()[:-1]) / 100 if is_percent else number(value)
    except ValueError:
        share = math.nan
    if not 0 < share < 1:
        raise ValueError(f"expected an error above 0 and below 100%, such as 2% or 0.02, not {value!r}")
    return share


def is_npy_file(pin: str, folder: Path) -> bool:
    return pin.endswith(".npy")


def is_target_file(target: str, folder: Path) -> bool:
    """A bare word names a built-in target, unless the folder has a file of that name."""
    return Path(target).stem != target or os.path.isfile(folder / target)


def pins(value: Any) -> dict[str, Any]:
    given = assignments(value)
    return {name: os.fspath(pin) if isinstance(pin, os.PathLike) else pin for name, pin in given.items()}


def provider_options(value: Any) -> dict[str, str]:
    """onnxruntime takes text alone, and 1 and 0 for a switch."""
    given = assignments(value)
    for key, item in given.items():
        if not isinstance(item, str | int | float | os.PathLike):
            raise ValueError(f"{key} takes one word or number, not {item!r}")
    return {key: str(int(item) if isinstance(item, bool) else item) for key, item in given.items()}


def sizes(value: Any) -> dict[str, int]:
    """Read `batch=1`, or `batch=1,sequence=128`."""
    return {
        name: count(size)
        for name, size in assignments(value if isinstance(value, Mapping) else names(value)).items()
    }


def shapes(value: Any) -> dict[str, ShapeSpec]:
    """Read a table, or items such as `x:1,3,8,8`, `x:1x3x8x8` and `x:[1, 3, 8, 8]`. Names may hold colons.

    A shape without a name, which is for a model's only input, gets the name "".
    """
    if isinstance(value, Mapping):
        return {name: _shape(dims) for name, dims in value.items()}
    items = map(text, _items(value))
    pairs = (_split(item, ":", "NAME:1,3,224,224") if ":" in item else ("", item) for item in items)
    return _without_conflicts((name, _shape(dims)) for name, dims in pairs)


def fixed_shapes(value: Any) -> dict[str, ShapeSpec]:
    parsed = shapes(value)
    for name, dims in parsed.items():
        if not name:
            raise ValueError("expected NAME:1,3,224,224, with the input's name")
        if not all(isinstance(dim, int) for dim in dims):
            raise ValueError(f"every dim of {name!r} needs a size")
    return parsed


def pairs(value: Any) -> list[tuple[str, str]]:
    """Read a table, pairs, or items such as `a=b` and `a=b,c=d`."""
    found = []
    for item in value.items() if isinstance(value, Mapping) else _items(value):
        if isinstance(item, str):
            found += [_split(part, "=", "NAME=NAME") for part in names(item)]
        elif len(both := _items(item)) == 2:
            found.append((both[0], both[1]))
        else:
            raise ValueError(f"expected NAME=NAME, not {item!r}")
    return [(text(first), text(second)) for first, second in found]


def renames(value: Any) -> dict[str, str]:
    return _without_conflicts(pairs(value))


def element_types(value: Any) -> dict[str, str]:
    def parse(word: Any) -> str:
        word = str(getattr(word, "__name__", word)).lower()  # numpy's types too.
        return one_of(list(ELEMENT_TYPES), _TYPE_WORDS.get(word, word))

    return _named(value if isinstance(value, Mapping) else names(value), parse)


def layouts(value: Any) -> dict[str, str]:
    items = value if isinstance(value, Mapping) else names(value)
    return _named(items, lambda word: one_of(list(OTHER_LAYOUT), str(word).lower()))


def per_channel(value: Any) -> dict[str, tuple[float, ...]]:
    """Read a table, or items such as `x:124,116,104`, `x:[0.5, 0.5, 0.5]` and `x:127.5`."""

    def parse(given: Any) -> tuple[float, ...]:
        parts = re.split(r" *, *| +", given.strip("[](), ")) if isinstance(given, str) else _items(given)
        numbers = tuple(map(number, parts))
        if not numbers or not all(abs(each) <= _LARGEST_FLOAT32 for each in numbers):
            raise ValueError(f"expected one finite number, or one for each channel, not {given!r}")
        return numbers

    return _named(value, parse)


def divisors(value: Any) -> dict[str, tuple[float, ...]]:
    parsed = per_channel(value)
    if any(abs(each) < 1 / _LARGEST_FLOAT32 for numbers in parsed.values() for each in numbers):
        raise ValueError("nothing can be divided by 0")
    return parsed


def _named(value: Any, parse: Callable[[Any], Any]) -> dict[str, Any]:
    """Read a table, or items `name:rest`. One without a name gets the name "", as in `shapes`."""
    if isinstance(value, Mapping):
        return {name: parse(item) for name, item in value.items()}
    items = _items(value)
    if not all(isinstance(item, str) for item in items):
        return {"": parse(items)}
    found = (_split(item, ":", "NAME:VALUE") if ":" in item else ("", item) for item in items)
    return _without_conflicts((name, parse(rest)) for name, rest in found)


def _shape(dims: Any) -> ShapeSpec:
    if isinstance(dims, str):
        inner = dims.strip().strip("[]()").strip()
        # Only between sizes is an x a separator: it is also a letter of names such as max_length.
        crossed = re.fullmatch(r"(-?\d+|\?)( *[xX\u00d7*] *(-?\d+|\?))+", inner)
        parts = (
            re.split(r" *[xX\u00d7*] *" if crossed else r" *, *| +", inner.removesuffix(",")) if inner else []
        )
        return tuple(_dim(part) for part in parts)
    if not isinstance(dims, Iterable):
        raise ValueError(f"expected a list of dims, not {dims!r}")
    return tuple(_dim(dim) for dim in dims)


def _dim(dim: Any) -> int | str | None:
    if dim in (None, -1, "-1", "?", "None"):
        return None
    if isinstance(dim, str) and dim.isidentifier() and not re.search(r"x\d+x\d", dim):
        return dim
    try:
        return count(dim)
    except ValueError:
        raise ValueError(f"{dim!r} is no dim: give sizes, names or -1, with commas between them") from None


def _items(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable) else list(value)


def _split(item: str, separator: str, form: str) -> tuple[str, str]:
    name, found, rest = item.rpartition(separator) if separator == ":" else item.partition(separator)
    if not found or not name.strip():
        raise ValueError(f"expected {form}, not {item!r}")
    return name.strip(), rest.strip()


def _without_conflicts(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for name, value in pairs:
        if table.setdefault(name, value) != value:
            raise ValueError(f"{name!r} is given twice, with different values")
    return table
