"""Turn the tables of a target file into a Target, and name whatever is wrong in them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from onnx import TensorProto, defs

from onnxfold.errors import did_you_mean
from onnxfold.ir import dtypes
from onnxfold.ir.attributes import normalize_attribute
from onnxfold.ir.operators import NEWEST_OPSET, OLDEST_OPSET, operator
from onnxfold.runtimes.catalog import RUNTIMES
from onnxfold.target.conditions import Choice, OperatorLimits, TensorLimits
from onnxfold.target.files import builtin_targets, load_target, stated_part
from onnxfold.target.provider import known_providers
from onnxfold.target.target import DEFAULT_TARGET, Target, qualified_name

FORMAT_VERSION = 2
# The lowerings among which a target can choose.
PREFERENCES = ("lower-batchnorm", "batchnorm-to-conv", "batchnorm-4d", "matmul-to-conv")

_KEYS = (
    "version", "name", "description", "max_opset", "static_shapes", "types", "max_rank", "allow", "deny",
    "prefer", "operators",
)  # fmt: skip
_KEYS_SINCE_2 = (
    "extends",
    "int64",
    "probed",
    "run_in",
    "provider",
    "inline_weights",
    "runtime",
    "kernels",
    "fusions",
    "costs",
    "quirks",
    "portable",
    "passes",
)
_KINDS = {int: "a whole number", bool: "true or false", str: "a string", dict: "a table"}
_TYPES = {name.lower(): number for name, number in TensorProto.DataType.items() if number}
_TYPES |= {"float32": TensorProto.FLOAT, "float64": TensorProto.DOUBLE}
_TEXT_KINDS = (defs.OpSchema.AttrType.STRING, defs.OpSchema.AttrType.STRINGS)

# Text attributes whose values are keywords, which their descriptions in the schemas list.
_KEYWORD_ATTRIBUTES = re.compile("activations|approximate|auto_pad|direction|reduction|.*mode|.*policy")

T = TypeVar("T")


class BadSettingError(Exception):
    """A setting is wrong. The caller adds the file's name."""


class _Table:
    """A TOML table that knows its place in the file, for messages."""

    def __init__(self, items: dict[str, Any], place: str = "", check_names: bool = True) -> None:
        self.items = items
        self.check_names = check_names
        self._prefix = f"{place}." if place else ""

    def bad(self, key: str, complaint: str) -> BadSettingError:
        return BadSettingError(f"{self._prefix + key!r} {complaint}")

    def only(self, keys: Collection[str], what: str = "setting") -> _Table:
        for key in self.items:
            if key not in keys:
                known = did_you_mean(key, keys) or f" Known: {', '.join(sorted(keys)) or 'none'}."
                if self._prefix and key in _KEYS + _KEYS_SINCE_2:
                    known = " Settings of the whole target go above the first [table]."
                raise self.bad(key, f"is no {what}.{known}")
        return self

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.items.get(key)
        if value is not None and type(value) is not kind:
            raise self.bad(key, f"must be {_KINDS[kind]}, not {value!r}.")
        return value

    def setting(self, key: str, inherited: T, kind: type) -> T:
        return inherited if self.get(key, kind) is None else self.items[key]

    def switches(self, key: str, inherited: Mapping[str, str | bool]) -> dict[str, str | bool]:
        """Each is true, false, or the reason why it is true."""
        table = self.table(key).only(inherited, f"name among the {key}")
        for name, value in table.items.items():
            if not (isinstance(value, bool) or (isinstance(value, str) and " " in value)):
                raise table.bad(name, f"must be true, false or a sentence that says why, not {value!r}.")
        return {**inherited, **table.items}

    def table(self, key: str) -> _Table:
        return _Table(self.get(key, dict) or {}, self._prefix + key, self.check_names)

    def names(self, key: str) -> list[str] | None:
        """Read a list of strings, or one alone."""
        value = self.items.get(key)
        names = [value] if isinstance(value, str) else value
        if names is not None and not (isinstance(names, list) and all(isinstance(n, str) for n in names)):
            raise self.bad(key, f"must be a list of strings, not {value!r}.")
        return names

    def among(self, key: str, known: Collection[str], what: str) -> list[str] | None:
        names = self.names(key)
        for name in names or ():
            if name not in known:
                hint = did_you_mean(name.lower(), known) or f" Known: {', '.join(known)}."
                raise self.bad(key, f"names {name!r}, which is no {what}.{hint}")
        return names

    def types(self) -> frozenset[int] | None:
        names = self.among("types", _TYPES, "element type")
        return None if names is None else frozenset(_TYPES[name] for name in names)

    def choice(self, key: str, kinds: tuple[type, ...]) -> Choice | None:
        """Read one value, a list of values, or a table of `min` and `max`."""
        value = self.items.get(key)
        if value is None:
            return None
        is_range = isinstance(value, dict)
        if is_range:
            listed = list(self.table(key).only(("min", "max")).items.values())
        else:
            listed = value if isinstance(value, list) else [value]
        leaves = [
            leaf for item in listed for leaf in (item if type(item) is list and not is_range else [item])
        ]
        if not all(type(leaf) in kinds and not (is_range and type(leaf) is str) for leaf in leaves):
            wanted = "strings" if kinds == (str,) else "numbers"
            raise self.bad(key, f"takes {wanted}, not {value!r}.")
        if is_range:
            return Choice(None, normalize_attribute(value.get("min")), normalize_attribute(value.get("max")))
        return Choice(normalize_attribute(listed))


def parse_target(
    document: dict[str, Any], default_name: str, check_names: bool = True, base: Target = DEFAULT_TARGET
) -> Target:
    """Without `check_names`, the file may name operators and attributes that the installed onnx lacks."""
    top = _Table(document, check_names=check_names)
    version = top.get("version", int)
    if version is None:
        raise BadSettingError(f"a target file starts with `version = {FORMAT_VERSION}`.")
    if not 1 <= version <= FORMAT_VERSION:
        raise top.bad("version", f"is {version}, and this onnxfold reads versions 1 to {FORMAT_VERSION}.")
    if version == 1 and (newer := [key for key in _KEYS_SINCE_2 if key in document]):
        raise top.bad(newer[0], "needs `version = 2`.")
    top.only(_KEYS + _KEYS_SINCE_2)
    top.among("extends", builtin_targets(), "built-in target")
    top.among("run_in", RUNTIMES, "runtime that onnxfold can drive")
    top.among("provider", known_providers(), "provider whose kernels are known")
    if top.among("probed", RUNTIMES, "runtime that onnxfold can probe"):
        return _with_stated_part(top, default_name)
    base = load_target(parent) if (parent := top.get("extends", str)) else base
    tables = top.table("operators")
    limits = {_operator_name(top, "operators", name): _limits(tables, name) for name in tables.items}
    allowed, denied = _operator_names(top, "allow"), _operator_names(top, "deny") or frozenset()
    if both := sorted(denied & {*(allowed or ()), *limits}):
        raise top.bad("deny", f"names {both[0]!r}, which the file also allows. Keep one of the two.")
    max_opset = top.setting("max_opset", base.max_opset, int)
    max_rank = top.setting("max_rank", base.max_rank, int)
    if max_opset is not None and max_opset < OLDEST_OPSET:
        raise top.bad("max_opset", f"must be at least {OLDEST_OPSET}.")
    if max_rank is not None and max_rank < 0:
        raise top.bad("max_rank", "cannot be negative.")
    denied |= base.denied - {*(allowed or ()), *limits}
    probed = base.probed - {*limits, *(() if allowed is None else ["allow"])}
    allowed = base.allowed if allowed is None else allowed
    prefer = top.among("prefer", PREFERENCES, "lowering to choose")
    return Target(
        name=top.get("name", str) or default_name,
        description=top.get("description", str) or "",
        denied=denied,
        allowed=None if allowed is None else allowed | limits.keys(),
        limits={**base.limits, **limits},
        types=top.types() if "types" in document else base.types,
        max_rank=max_rank,
        max_opset=max_opset,
        static_shapes=top.setting("static_shapes", base.static_shapes, bool),
        int64=top.setting("int64", base.int64, bool),
        prefer=base.prefer if prefer is None else tuple(prefer),
        run_in=top.setting("run_in", base.run_in, str),
        provider=top.setting("provider", base.provider, str),
        inline_weights=top.setting("inline_weights", base.inline_weights, bool),
        probed=probed,
        runtime=top.setting("runtime", base.runtime, str),
        kernels={**base.kernels, **dict(_kernel(top, name, base) for name in top.table("kernels").items)},
        fusions=top.switches("fusions", base.fusions),
        costs=top.switches("costs", base.costs),
        quirks=top.switches("quirks", base.quirks),
        passes=base.passes if (passes := top.names("passes")) is None else tuple(passes),
        portable=top.setting("portable", base.portable, bool),
    )


def _with_stated_part(top: _Table, default_name: str) -> Target:
    """What a probe found extends what the runtime's built-in target states, which wins on its operators."""
    if "extends" in top.items:
        raise top.bad(
            "extends", "cannot stand beside `probed`, which names the target that this one starts from."
        )
    stated = stated_part(top.setting("probed", "", str))
    rest = {key: value for key, value in top.items.items() if key != "probed"}
    found = parse_target(rest, default_name, top.check_names, stated)
    denied = found.denied | stated.denied
    return replace(
        found,
        denied=denied,
        allowed=found.allowed and found.allowed | (stated.allowed or frozenset()) | stated.limits.keys(),
        limits={**found.limits, **stated.limits},
        probed=frozenset({"allow", *found.limits} - stated.limits.keys()),
    )


def _kernel(top: _Table, name: str, base: Target) -> tuple[str, dict[str, int]]:
    """`true` or `false` speaks for every type and opset. A table changes only the entries that it has."""
    op, kernels = _operator_name(top, "kernels", name), top.table("kernels")
    if isinstance(kernels.items[name], bool):
        return op, {"others": kernels.items[name]}
    table = kernels.table(name).only([*_TYPES, "others", "until"], "element type")
    for key, value in table.items.items():
        if not isinstance(value, int) or value < 0 or (key == "until" and isinstance(value, bool)):
            raise table.bad(key, f"must be an opset or, for a type, true or false, not {value!r}.")
    entries = {dtypes.name(_TYPES[key]) if key in _TYPES else key: at for key, at in table.items.items()}
    return op, {**base.kernels.get(op, {}), **entries}


def _operator_names(top: _Table, key: str) -> frozenset[str] | None:
    names = top.names(key)
    return None if names is None else frozenset(_operator_name(top, key, name) for name in names)


def _operator_name(top: _Table, key: str, text: str) -> str:
    try:
        return operator_name(text, top.check_names)
    except BadSettingError as error:
        raise top.bad(key, str(error)) from None


def operator_name(text: str, check: bool = True) -> str:
    """Check a bare name against ONNX's. One with a domain is taken as it is, `ai.onnx::Newer` too."""
    domain, separator, name = text.rpartition("::")
    if separator or not check or defs.has(name):
        return qualified_name(domain, name)
    known = {qualified_name(schema.domain, schema.name) for schema in defs.get_all_schemas()}
    by_case = {other.rpartition("::")[2].lower(): other for other in sorted(known, reverse=True)}
    hint = did_you_mean(by_case.get(name.lower(), name), sorted(known))
    raise BadSettingError(
        f"names {text!r}, which is no ONNX operator.{hint or ' Write others as DOMAIN::NAME.'}"
    )


def _limits(tables: _Table, name: str) -> OperatorLimits:
    table = tables.table(name).only(("types", "rank", "attributes", "inputs"))
    attributes, inputs = table.table("attributes"), table.table("inputs")
    kinds: dict[str, tuple[type, ...]] = dict.fromkeys(attributes.items, (int, float, bool, str))
    positions = [key for key in inputs.items if key.isdecimal() or not tables.check_names]
    input_names: list[str] = []
    if "::" not in name and tables.check_names:
        versions = [operator("", name, opset).schema for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1)]
        schemas = list({schema.since_version: schema for schema in versions if schema}.values())
        specs = {key: spec for schema in schemas for key, spec in schema.attributes.items()}
        attributes.only(specs, f"attribute of {name}")
        kinds = {key: (str,) if specs[key].type in _TEXT_KINDS else (int, float, bool) for key in kinds}
        for key in filter(_KEYWORD_ATTRIBUTES.fullmatch, attributes.items):
            if kinds[key] == (str,):
                _check_keywords(attributes, key, schemas)
        input_names = [formal.name for schema in schemas for formal in schema.inputs]
    inputs.only({*input_names, *positions}, f"input of {name}, by name or by position")
    return OperatorLimits(
        types=table.types(),
        rank=table.choice("rank", (int,)),
        attributes={key: attributes.choice(key, kinds[key]) or Choice() for key in attributes.items},
        inputs={key: _tensor_limits(inputs.table(key)) for key in inputs.items},
    )


def _check_keywords(attributes: _Table, key: str, schemas: list[defs.OpSchema]) -> None:
    """A misspelt keyword would match no node, and so have every one lowered or refused."""
    texts = [
        s.doc if key == "activations" else s.attributes[key].description
        for s in schemas
        if key in s.attributes
    ]
    words = set(re.findall(r"\w+", " ".join(text or "" for text in texts)))
    choice = attributes.choice(key, (str,))
    for item in (choice and choice.values) or ():
        for word in item if isinstance(item, tuple) else (item,):
            if words and word not in words:
                hint = did_you_mean(word, sorted(words))
                raise attributes.bad(key, f"names {word!r}, which ONNX does not define for it.{hint}")


def _tensor_limits(table: _Table) -> TensorLimits:
    table.only(("types", "rank", "constant", "given"))
    return TensorLimits(
        table.types(), table.choice("rank", (int,)), table.get("constant", bool), table.get("given", bool)
    )
