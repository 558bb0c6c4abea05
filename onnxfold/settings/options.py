"""Everything that steers the work on one model. Flags, config keys and keywords all end up here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.settings import parsing
from onnxfold.settings.parsing import ShapeSpec
from onnxfold.verification import CheckOptions
from onnxfold.verification.options import DataSource


def _option(parse: Callable[[Any], Any], default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse})


def _table(parse: Callable[[Any], Any]) -> Any:
    return field(default_factory=dict, metadata={"parse": parse})


@dataclass(frozen=True)
class Options:
    """Each field is named like its flag. Build one with `from_settings`, which parses and checks."""

    enable: tuple[str, ...] = _option(parsing.names, ())
    disable: tuple[str, ...] = _option(parsing.names, ())
    only: tuple[str, ...] | None = _option(parsing.names)
    pipeline: tuple[str, ...] | None = _option(parsing.names)
    passes: Mapping[str, Mapping[str, Any]] = _table(parsing.tables)
    keep_nodes: tuple[str, ...] = _option(parsing.names, ())
    keep_ops: tuple[str, ...] = _option(parsing.names, ())
    trust_dim_names: bool = _option(parsing.switch, False)

    input_shape: Mapping[str, ShapeSpec] = _table(parsing.shapes)
    dim: Mapping[str, int] = _table(parsing.sizes)
    pin: Mapping[str, Any] = _table(parsing.pins)
    inputs: tuple[str, ...] = _option(parsing.names, ())
    outputs: tuple[str, ...] = _option(parsing.names, ())
    freeze_initializers: bool = _option(parsing.switch, False)
    opset: int | None = _option(parsing.count)
    fp16: bool = _option(parsing.switch, False)
    target: str | None = _option(parsing.text)

    weights: Literal["auto", "inline", "external"] = _option(
        parsing.choice("auto", "inline", "external"), "auto"
    )
    allow_outside_weights: bool = _option(parsing.switch, False)
    check: bool = _option(parsing.switch, False)  # Do everything but write the model.
    max_nodes: int | None = _option(parsing.count)
    max_bytes: int | None = _option(parsing.byte_count)

    verify: bool = _option(parsing.switch, True)
    strict: bool = _option(parsing.switch, False)
    data: tuple[DataSource, ...] | None = _option(parsing.paths_or_arrays)
    test_shape: Mapping[str, tuple[int, ...]] = _table(parsing.fixed_shapes)
    rtol: float | None = _option(parsing.number)
    atol: float | None = _option(parsing.number)
    seed: int = _option(parsing.count, 0)
    provider: str | None = _option(parsing.text)
    custom_ops: tuple[Path, ...] = _option(parsing.paths, ())
    check_timeout: float = _option(parsing.number, CheckOptions.timeout)
    check_memory: int | None = _option(parsing.byte_count)
    save_repro: Path | None = _option(parsing.path)  # A folder for models that reproduce rollbacks.
    debug: bool = _option(parsing.switch, False)

    @classmethod
    def from_settings(cls, *layers: Mapping[str, Any]) -> Options:
        """Parse layers of settings, such as a config and then flags. A later layer wins."""
        merged: dict[str, Any] = {}
        for layer in layers:
            merged = _overlay(merged, parse_settings(layer))
        options = cls(**merged)
        if options.strict and not options.verify:
            raise OptionError("--strict demands a verified model, so it cannot go with --no-verify.")
        options.check_options()
        return options

    def check_options(self) -> CheckOptions:
        return CheckOptions(
            data=self.data,
            test_shapes=self.test_shape,
            rtol=self.rtol,
            atol=self.atol,
            seed=self.seed,
            provider=self.provider,
            custom_ops=self.custom_ops,
            timeout=self.check_timeout,
            memory_limit=self.check_memory,
            allow_outside_weights=self.allow_outside_weights,
        )


_PARSERS = {item.name: item.metadata["parse"] for item in fields(Options)}
_PLURALS = {f"{name}s": name for name in ("input_shape", "dim", "pin", "test_shape")}


def parse_settings(settings: Mapping[str, Any], also_known: Collection[str] = ()) -> dict[str, Any]:
    """Return parsed values under the names of `Options`. None means "not given".

    `also_known` are keys that the caller handles itself, offered when a key is misspelt.
    """
    parsed: dict[str, Any] = {}
    for key, value in settings.items():
        name = key.replace("-", "_")
        name = _PLURALS.get(name, name)
        if name not in _PARSERS and name != "no_verify":
            known = [
                known.replace("_", "-") if "_" not in key else known for known in [*_PARSERS, *also_known]
            ]
            raise OptionError(f"Unknown option {key!r}.{did_you_mean(key, known)}")
        if value is None:
            continue
        try:
            name, value = (
                ("verify", not parsing.switch(value))
                if name == "no_verify"
                else (name, _PARSERS[name](value))
            )
        except ValueError as error:
            raise OptionError(f"Bad value for {key.replace('_', '-')}: {error}.") from None
        if name in parsed:
            raise OptionError(f"The option {name.replace('_', '-')} is given twice, once as {key!r}.")
        parsed[name] = value
    if both := [name for name in parsed.get("enable", ()) if name in parsed.get("disable", ())]:
        raise OptionError(f"The pass {both[0]!r} is both enabled and disabled.")
    return parsed


def _overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, and so do the choices of passes; anything else is replaced."""
    if top.get("only") or top.get("pipeline"):
        dropped = ("only", "enable", "disable") if top.get("pipeline") else ("enable", "disable")
        base = {name: value for name, value in base.items() if name not in dropped}
    merged = {**base, **top}
    for name in ("input_shape", "dim", "pin", "test_shape"):
        merged[name] = {**base.get(name, {}), **top.get(name, {})}
    below, above = base.get("passes", {}), top.get("passes", {})
    merged["passes"] = {name: {**below.get(name, {}), **above.get(name, {})} for name in {**below, **above}}
    for ours, opposite in (("enable", "disable"), ("disable", "enable")):
        inherited = [name for name in base.get(ours, ()) if name not in top.get(opposite, ())]
        merged[ours] = tuple(dict.fromkeys([*inherited, *top.get(ours, ())]))
    if top.get("verify") is False and "strict" not in top:
        merged["strict"] = False
    if top.get("strict") and "verify" not in top:
        merged["verify"] = True
    return merged
