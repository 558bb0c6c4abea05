"""Turn options into the driver's plan: which passes run, in what order, with which options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache
from typing import Any

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir.operators import NEWEST_OPSET, OLDEST_OPSET
from onnxfold.passes import OPTIONAL_TOPICS, load_topics
from onnxfold.passes.fuse.guarding import GUARD
from onnxfold.report.schema import DEAD_NODES
from onnxfold.rewrite import Pass, Plan, Selected
from onnxfold.rewrite.registry import PASSES, find_pass
from onnxfold.settings import parsing
from onnxfold.settings.options import Edits, Options, declared_in, flag_of
from onnxfold.target import Target, chosen_target
from onnxfold.target.fragile import FORMS

# To ask for this opset is to ask for Attention and the like, which the runtimes with quirks lack.
_NEWEST_OPERATORS = 23
ENTRY_POINTS = "onnxfold.passes"
# Passes that a flag turns on, and that make no sense without what it says.
FLAGS = {
    "edit-interface": " or ".join(", ".join(map(flag_of, declared_in(Edits))).rsplit(", ", 1)),
    "convert-opset": "--opset",
    "convert-fp16": "--fp16",
    "quantize": "--quantize",
}
SHRINKING = ("share-weights", "narrow-weights")


@cache
def load_plugins() -> None:
    """Import the modules that other packages list under our entry point. Looking is slow, so it waits."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            raise OptionError(
                f"The plugin {entry.name!r} ({entry.value}) cannot be loaded: {error}"
            ) from error


def all_passes() -> list[Pass]:
    """Return every pass, those of plugins too, in the order in which they run."""
    load_topics()
    load_plugins()
    return sorted(PASSES.values(), key=lambda definition: definition.phase)


def make_plan(options: Options, source_opset: int = 0) -> Plan:
    """Return the plan for a model, raising OptionError for whatever is wrong with the choice of passes."""
    for name in options.passes:
        _select(name, options.passes)
    for name in options.save_after:
        if not name.isdecimal():
            _find(name)
    target = chosen_target(options.target, options.deny)
    if target.inline_weights and options.weights == "external":
        raise OptionError(f"{target.name} needs its weights inline, so leave out --weights external.")
    passes = [_select(name, options.passes) for name in _chosen_names(options, target)]
    if options.portable is not None:
        target = replace(target, portable=options.portable)
    elif options.target is None and (options.opset or 0) >= _NEWEST_OPERATORS:
        target = replace(target, portable=False)
    if (options.provider or "").lower().startswith("cuda"):  # The check there would refuse what it fuses.
        target = replace(target, quirks={**target.quirks, "bias-softmax-empty": True})
    for selected in _asked_by_flags(options, target, source_opset):
        _insert(passes, selected)
    _refuse_rival_lowerings(passes)
    if target.is_gate:
        _add_lowerings(passes, target, options)
    return Plan(
        passes,
        target,
        options.trust_dim_names,
        frozenset(options.keep_nodes),
        frozenset(options.keep_ops),
        debug=options.debug,
        strict=options.strict,
        trust_value_info=options.trust_value_info,
    )


def retargeted(plan: Plan, target: Target, options: Options) -> Plan:
    """Return the plan for a target that lacks more, with the lowerings that this calls for."""
    passes = list(plan.passes)
    _add_lowerings(passes, target, options)
    return plan._replace(passes=passes, target=target)


def _find(name: str) -> Pass:
    for topic in OPTIONAL_TOPICS:
        if name not in PASSES:
            load_topics(topic)
    if name not in PASSES:
        load_plugins()
    return find_pass(name)


def _chosen_names(options: Options, target: Target) -> list[str]:
    only = [name for name in options.only or () if name != "none"]
    enabled = (*options.enable, *(SHRINKING if options.shrink else ()))
    for name in (*only, *(options.pipeline or ()), *enabled, *options.disable, *(target.passes or ())):
        if name == DEAD_NODES:
            raise OptionError(f"{name!r} is not chosen by name: it goes along with every pass.")
        if _find(name).name in FLAGS:
            raise OptionError(f"The pass {name!r} is not chosen by name: {FLAGS[name]} turns it on.")
    defaults = [name for name, definition in PASSES.items() if definition.default]
    defaults = defaults if target.passes is None else list(target.passes)
    defaults += [_find("fold-edits").name] if options.converts else []
    names = list(options.pipeline) if options.pipeline is not None else []
    if options.only:
        names, wanted = [name for name in names if name in only], only
    else:
        wanted = defaults if options.pipeline is None else []
    for name in PASSES:
        if name not in names and (name in wanted or name in enabled):
            names.insert(_place_of(PASSES[name], [PASSES[other] for other in names]), name)
    return [name for name in names if name not in options.disable]


def _place_of(new: Pass, order: list[Pass]) -> int:
    """Return the position after the last pass of the same or an earlier phase."""
    return max((index for index, other in enumerate(order, 1) if other.phase <= new.phase), default=0)


def _insert(passes: list[Selected], new: Selected) -> None:
    passes.insert(_place_of(new.definition, [selected.definition for selected in passes]), new)


def _select(name: str, settings: Mapping[str, Mapping[str, Any]], by_target: bool = False) -> Selected:
    definition = _find(name)
    kind = definition.options
    defaults = {item.name: item.default for item in fields(kind) if "help" in item.metadata} if kind else {}
    values = {}
    for key, value in settings.get(name, {}).items():
        if key not in defaults:
            known = [option.replace("_", "-") for option in defaults]
            hint = did_you_mean(key, known) or f" It takes: {', '.join(known) or 'no options'}."
            raise OptionError(f"The pass {name!r} has no option {key.replace('_', '-')!r}.{hint}")
        parsers: dict[type, Any] = {bool: parsing.switch, int: parsing.byte_count, float: parsing.number}
        parsers |= {str: parsing.text, tuple: parsing.names}
        try:
            values[key] = parsers[type(defaults[key])](value)
        except ValueError as error:
            raise OptionError(
                f"Bad value for {key.replace('_', '-')} of the pass {name!r}: {error}."
            ) from None
    return Selected(definition, kind(**values) if kind else None, by_target)


def lossy_step(options: Options) -> Selected:
    """Return the pass of `--quantize`, which waits until the exact result is accepted."""
    return _select("quantize", options.passes)


def _asked_by_flags(options: Options, target: Target, source_opset: int) -> list[Selected]:
    edits = options.part(Edits)
    asked = [Selected(_find("edit-interface"), edits)] if any(vars(edits).values()) else []
    opset, highest = options.opset, target.max_opset
    conversion = options.passes.get("convert-opset", {})
    if opset is None and "opset" in conversion:
        opset = _select("convert-opset", options.passes).options.opset or None
    if opset is not None and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise OptionError(
            f"--opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, the newest that onnx knows."
        )
    if opset is not None and highest is not None and opset > highest:
        raise OptionError(f"--opset {opset} is above the target's highest, {highest}.")
    if opset is None and highest is not None and source_opset > highest:
        opset = highest
    if opset is not None:
        asked.append(_select("convert-opset", {"convert-opset": {**conversion, "opset": opset}}))
    elif target.provider is not None and options.only is None:  # The pass chooses, by the kernels.
        asked.append(_select("convert-opset", options.passes, by_target=True))
    wanted = {
        "fuse-skip-norm": target.is_slow_at("residual-add") and options.only is None,
        GUARD: target.has_quirk("attention-unusual-sizes"),
    }
    for name in filter(wanted.get, wanted):
        if name not in (*options.disable, *options.enable, *(options.only or ())):
            asked.append(_select(name, options.passes, by_target=True))
    if options.fp16:
        asked.append(_select("convert-fp16", options.passes))
    return asked


def _refuse_rival_lowerings(passes: list[Selected]) -> None:
    lowered_by: dict[str, str] = {}
    for selected in passes:
        name = selected.definition.name
        for op in selected.definition.removes:
            if lowered_by.setdefault(op, name) != name:
                raise OptionError(f"{lowered_by[op]} and {name} both lower {op}: enable one of them.")


def _add_lowerings(passes: list[Selected], target: Target, options: Options) -> None:
    from onnxfold.passes.lower import lowerings_for

    taken = {op for selected in passes for op in (*selected.definition.removes, selected.definition.name)}
    for name in lowerings_for(target) + ["respell"] * any(map(target.has_quirk, FORMS)):
        if name not in options.disable and taken.isdisjoint((*_find(name).removes, name)):
            _insert(passes, _select(name, options.passes, by_target=True))
