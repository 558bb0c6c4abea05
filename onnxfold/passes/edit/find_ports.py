"""Read the flags that convert inputs and outputs against a model, and refuse what cannot be done."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

import numpy as np
from onnx import ValueInfoProto

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.ir import Graph, Tensor, Value, dtypes
from onnxfold.passes.edit.port_axes import Tip, channel_axis, channels_shown, token_axis
from onnxfold.settings.globs import has_wildcards, matching_names
from onnxfold.settings.options import Edits
from onnxfold.settings.ports import ELEMENT_TYPES, OTHER_LAYOUT, Port, Ports

T = TypeVar("T")

_SWAPPED = {3: (2, 1, 0), 4: (2, 1, 0, 3)}  # Alpha stays last.


def find_ports(graph: Graph, edits: Edits) -> Ports:
    inputs = {v.name: Tip(v, v.declared or ValueInfoProto(name=v.name), True) for v in graph.inputs}
    pairs = zip(graph.outputs, graph.output_infos, strict=True)
    outputs = {info.name: Tip(value, info, False) for value, info in pairs}
    names = _new_names({**inputs, **outputs}, edits.rename)
    ports = Ports(_input_ports(inputs, names, edits), _output_ports(graph, outputs, names, edits))
    for name in inputs.keys() & outputs.keys():
        if not _passes_through(ports.inputs[name], ports.outputs[name]):
            raise OptionError(
                f"{name!r} is both an input and an output, so it can only be renamed, or get one narrower "
                "type as both."
            )
    changed = ({n: p for n, p in side.items() if p.is_converted or p.new_name != n} for side in ports)
    return Ports(*changed)


def _passes_through(given: Port, got: Port) -> bool:
    """Tell whether the caller would get back just what they gave."""
    if given != got or given._replace(new_dtype=given.dtype).is_converted:
        return False
    return not given.is_converted or bool(np.can_cast(given.new_dtype, given.dtype))


def _new_names(known: Collection[str], rename: Mapping[str, str]) -> dict[str, str]:
    for name in rename:
        if name not in known:
            raise OptionError(f"--rename: the model has no input or output {name!r}.{_hint(name, known)}")
    names = {name: rename.get(name, name) for name in known}
    holders: dict[str, str] = {}
    for name, new in names.items():
        if holders.setdefault(new, name) != name:
            raise OptionError(f"--rename: both {holders[new]!r} and {name!r} would be named {new!r}.")
    return names


def _input_ports(tips: Mapping[str, Tip], names: Mapping[str, str], edits: Edits) -> dict[str, Port]:
    types = _by_name(edits.input_type, tips, "--input-type", "input")
    layouts = _by_name(edits.input_layout, tips, "--input-layout", "input")
    swapped = _by_name(dict.fromkeys(edits.swap_channels), tips, "--swap-channels", "input")
    means, stds = _by_name(edits.mean, tips, "--mean", "input"), _by_name(edits.std, tips, "--std", "input")
    ports = {}
    for name, tip in tips.items():
        port = _typed(Port(name, names[name]), tip, types.get(name), "--input-type")
        port = _laid_out(port, tip, layouts.get(name, ""), "--input-layout")
        port = port._replace(mean=means.get(name, ()), std=stds.get(name, ()))
        if name in swapped or port.mean or port.std:
            port = _with_channels(port, tip, name in swapped)
        ports[name] = port
    return ports


def _output_ports(
    graph: Graph, tips: Mapping[str, Tip], names: Mapping[str, str], edits: Edits
) -> dict[str, Port]:
    types = _by_name(edits.output_type, tips, "--output-type", "output")
    layouts = _by_name(edits.output_layout, tips, "--output-layout", "output")
    wishes = dict(_with_axis(text, tips) for text in edits.last_token)
    axes = _by_name(wishes, tips, "--last-token", "output")
    ports = {}
    for name, tip in tips.items():
        port = _typed(Port(name, names[name]), tip, types.get(name), "--output-type")
        port = _laid_out(port, tip, layouts.get(name, ""), "--output-layout")
        ports[name] = port._replace(token_axis=token_axis(graph, tip, axes[name])) if name in axes else port
    return ports


def _with_axis(text: str, names: Collection[str]) -> tuple[str, int | None]:
    """Read `logits` or `logits:1`. A name may itself end so."""
    name, _, axis = text.rpartition(":")
    has_axis = text not in names and name and axis.removeprefix("-").isdecimal()
    return (name, int(axis)) if has_axis else (text, None)


def _by_name(wishes: Mapping[str, T], tips: Mapping[str, Tip], flag: str, kind: str) -> dict[str, T]:
    """Spell out globs, and the empty name of an only input or output. A plain name wins over both."""
    free = [name for name, tip in tips.items() if not _has_default(tip.value) or kind == "output"]
    found: dict[str, T] = {}
    for name, wish in sorted(wishes.items(), key=lambda item: item[0] in tips):
        if not name and len(free) != 1:
            raise OptionError(f"{flag} needs a name first, as the model has the {kind}s {_listed(free)}.")
        is_glob = name not in tips and has_wildcards(name)
        matches = matching_names(name, free) if is_glob else [name] if name else free
        if not matches or matches[0] not in tips:
            raise OptionError(f"{flag}: the model has no {kind} {name!r}.{_hint(name, tips)}")
        found |= dict.fromkeys(matches, wish)
    for name in found:
        if name not in free:
            raise OptionError(f"{flag}: the input {name!r} has a default, which would not be converted.")
        if tips[name].value.container is not None or not tips[name].dtype:
            raise OptionError(f"{flag}: the {kind} {name!r} is not known to be a tensor.")
    return found


def _has_default(value: Value) -> bool:
    return isinstance(value.stored, Tensor) and value.const is None


def _typed(port: Port, tip: Tip, wanted: str | None, flag: str) -> Port:
    own = dtypes.to_numpy(tip.dtype).name if tip.dtype in dtypes.ORDINARY else dtypes.name(tip.dtype)
    if wanted and own not in ELEMENT_TYPES:
        raise OptionError(f"{flag}: {port.name!r} is {dtypes.name(tip.dtype)}, which is not converted.")
    return port._replace(dtype=own, new_dtype=wanted or own)


def _laid_out(port: Port, tip: Tip, layout: str, flag: str) -> Port:
    if not layout:
        return port
    if tip.dims is not None and len(tip.dims) != len(layout):
        fitting = " or ".join(other for other in OTHER_LAYOUT if len(other) == len(tip.dims))
        advice = f" It can be {fitting}." if fitting else ""
        raise OptionError(
            f"{flag}: {port.name!r} has {len(tip.dims)} dims, and {layout} {len(layout)}.{advice}"
        )
    shown = channels_shown(tip)
    if shown is not None and shown.axis == layout.index("c"):
        raise OptionError(
            f"{flag}: {port.name!r} is {layout} already, since {shown.node.op} {shown.node.label!r} "
            f"has its axis {shown.axis} for the channels."
        )
    return port._replace(layout=layout)


def _with_channels(port: Port, tip: Tip, swaps: bool) -> Port:
    lists = {flag: numbers for flag, numbers in (("--mean", port.mean), ("--std", port.std)) if numbers}
    for flag in lists:
        if not port.dtype.startswith("float") or port.dtype not in ELEMENT_TYPES:
            raise OptionError(f"{flag}: the source takes {port.name!r} as {port.dtype}, and not as floats.")
    counts = {flag: len(numbers) for flag, numbers in lists.items() if len(numbers) > 1}
    if not (counts or swaps):
        return port
    first = next(iter(counts), "--swap-channels")
    axis, count = channel_axis(tip, port.layout, set(counts.values()) or set(_SWAPPED), first)
    count = count or counts.get(first, 3)
    for flag, given in counts.items():
        if given != count:
            raise OptionError(f"{flag}: {port.name!r} has {count} channels on axis {axis}, not {given}.")
    if swaps and count not in _SWAPPED:
        raise OptionError(f"--swap-channels: {port.name!r} has {count} channels on axis {axis}, not 3 or 4.")
    return port._replace(channel_axis=axis, channels=_SWAPPED[count] if swaps else ())


def _hint(name: str, known: Collection[str]) -> str:
    return did_you_mean(name, known) or f" It has: {_listed(known)}."


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:8]))
