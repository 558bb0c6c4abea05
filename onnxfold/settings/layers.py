"""Parse what users give, and lay it over one another: a config, its overrides, then flags or keywords."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.settings.options import OPTIONS, PER_RUN, Options

_TABLES = [name for name, option in OPTIONS.items() if option.form == "table"]
_NEGATED = {f"no_{name}": name for name, option in OPTIONS.items() if option.form == "switch"}
_SPELLINGS = _NEGATED | {f"{name}s": name for name in _TABLES} | {name: name for name in OPTIONS}
_TUNE_SECONDS = 20  # As a part of --quantize.


def options_from(*layers: Mapping[str, Any]) -> Options:
    """Parse layers of settings for one model. A later layer wins."""
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = _overlay(merged, parse_settings(layer))
    if merged.get("quantize"):
        is_timed = merged["passes"].get("quantize", {}).get("timing") is not False
        merged = {"tune": is_timed, "tune_seconds": _TUNE_SECONDS, "shrink": True} | merged
    options = Options(**merged)
    if options.strict and not options.verify:
        raise OptionError("--strict demands a verified model, so it cannot go with --no-verify.")
    if options.quantize and options.fp16:
        raise OptionError("--quantize chooses each layer's precision, so it cannot go with --fp16.")
    return options


def overlaid(options: Options, settings: Mapping[str, Any]) -> Options:
    """Return the options with one more layer, beside which their `enable` and `disable` still hold."""
    merged = _overlay(vars(options), parse_settings(settings))
    for name in ("enable", "disable"):
        merged[name] = tuple(dict.fromkeys([*getattr(options, name), *merged[name]]))
    return Options(**merged)


def split_run_options(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parsed fields of `RunOptions`, and the other settings as they came."""
    run = {key: value for key, value in settings.items() if _SPELLINGS.get(key.replace("-", "_")) in PER_RUN}
    return parse_settings(run), {key: value for key, value in settings.items() if key not in run}


def parse_settings(settings: Mapping[str, Any], also_known: Collection[str] = ()) -> dict[str, Any]:
    """Return parsed values under their declared names. None means "not given".

    `also_known` are keys that the caller handles itself, offered when a key is misspelt.
    """
    parsed: dict[str, Any] = {}
    for key, value in settings.items():
        spelling = key.replace("-", "_")
        if (name := _SPELLINGS.get(spelling)) is None:
            known = [known if "_" in key else known.replace("_", "-") for known in [*OPTIONS, *also_known]]
            raise OptionError(f"Unknown option {key!r}.{did_you_mean(key, known)}")
        if value is None:
            continue
        if name in parsed:
            raise OptionError(f"The option {name.replace('_', '-')} is given twice, once as {key!r}.")
        try:
            value = OPTIONS[name].parse(value)
        except ValueError as error:
            raise OptionError(f"Bad value for {key.replace('_', '-')}: {error}.") from None
        parsed[name] = not value if spelling in _NEGATED else value
    if both := [name for name in parsed.get("enable", ()) if name in parsed.get("disable", ())]:
        raise OptionError(f"The pass {both[0]!r} is both enabled and disabled.")
    return parsed


def _overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, and so do the choices of passes; anything else is replaced."""
    if top.get("only") or top.get("pipeline"):
        dropped = ("only", "enable", "disable") if top.get("pipeline") else ("enable", "disable")
        base = {name: value for name, value in base.items() if name not in dropped}
    merged = {**base, **top}
    for name in _TABLES:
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
