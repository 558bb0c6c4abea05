"""What `--tune` may change in a run's options. A choice of these is also a config."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from onnxfold.ir.operators import NEWEST_OPSET
from onnxfold.passes import load_topics
from onnxfold.pipeline.search import Candidate
from onnxfold.rewrite import Phase
from onnxfold.rewrite.registry import PASSES
from onnxfold.settings.options import Options
from onnxfold.tuples import NamedTuple

_FUSING_OPSETS = (23, 20, 17)  # They add Attention, Gelu and LayerNormalization.
# The operators that a pass needs, where they are not those that its rules start from.
_NEEDED = {"conv-before-resize": ("Resize", "Upsample"), "respell-gelu": ("Erf", "Tanh", "Sigmoid")}
_MERGING = ("merge-layers", "merge-siblings")  # A wider result may no longer fit a cache.
_CORRECTING = ("guard-targets",)  # They keep a runtime from wrong results, whatever that costs.


class Alternative(NamedTuple):
    """Of several with one `subject`, a choice holds the last."""

    label: str
    subject: str
    settings: Mapping[str, Any]  # As a config spells them.
    speeds_up: tuple[str, ...] = ()  # Parts of the names of the kernels whose time it can save; else any.
    grows: bool = False  # Whether it takes more weights.
    keeps_products: bool = False  # Whether it leaves Convs and matrix products about the same work.
    rules_out_int8: bool = False  # Whether the Convs that it respells have no int8 form afterwards.


def _enabling(name: str, options: Mapping[str, Any] = {}, **details: Any) -> Alternative:
    label = ", ".join([name, *(f"{key} = {str(value).lower()}" for key, value in options.items())])
    settings = {"enable": [name], "passes": {name: options}} if options else {"enable": [name]}
    return Alternative(label, name, settings, speeds_up=("Conv",))._replace(**details)


_RESPELLINGS = (
    _enabling("unsigned-activations", speeds_up=()),
    _enabling("unsigned-activations", {"weights": True}, speeds_up=()),
    _enabling("dft-to-gemm", speeds_up=("DFT", "STFT"), grows=True),
    _enabling("conv-to-gemm"),
    _enabling("winograd-conv", rules_out_int8=True),
    _enabling("conv-before-resize"),
    _enabling("respell-gelu", speeds_up=("Erf", "Tanh", "Sigmoid", "Mul", "Add")),
    _enabling("conv-to-2d"),
    _enabling("winograd-conv", {"min-saving": 100}, rules_out_int8=True),
    _enabling("conv-to-2d", {"min-taps": 2}),
    _enabling("conv-to-gemm", {"pointwise": True}),
    _enabling("conv-to-gemm", {"max-positions": 0}),
    _enabling("pad-channels", grows=True),
    _enabling("pad-channels", {"multiple": 8}, grows=True),
)
_NOT_PORTABLE = Alternative(
    "forms that are not portable", "portable", {"portable": False}, keeps_products=True
)
# The last resort, where all else is slower than the source.
NO_REWRITES = Alternative("no rewrites", "none", {"only": ["none"]})


def alternatives_for(default: Candidate, options: Options) -> list[Alternative]:
    """Return the most promising first. What the user chose, on or off, stays so."""
    load_topics("tune")
    operators = default.model.operator_counts()
    may_grow = options.quantize or not options.shrink
    found = [_NOT_PORTABLE] if _may_leave_portable(default, options) else []
    found += [
        each
        for each in _RESPELLINGS
        if _has_work(each.subject, operators) and (may_grow or not each.grows)
        if not any(key.replace("-", "_") in options.passes.get(each.subject, {}) for key in _options_of(each))
    ]
    found += [Alternative(f"opset {n}", "opset", {"opset": n}) for n in _higher_opsets(default, options)]
    found += [
        Alternative(f"without {name}", name, {"disable": [name]}, keeps_products=name not in _MERGING)
        for name in _optional_passes(default)
    ]
    chosen = {*options.enable, *options.disable, *(options.only or ()), *(options.pipeline or ())}
    return [each for each in found if each.subject not in chosen]


def _may_leave_portable(default: Candidate, options: Options) -> bool:
    """A target says for itself which forms its device takes, and that device may not be what is timed."""
    target = default.plan.target
    return target.portable and not target.is_gate and options.portable is None


def _has_work(name: str, operators: Collection[str]) -> bool:
    if name in _NEEDED:
        return any(op in operators for op in _NEEDED[name])
    return any(op in operators for rule in PASSES[name].rules for op in rule.operators)


def _options_of(alternative: Alternative) -> Collection[str]:
    return list(alternative.settings.get("passes", {}).get(alternative.subject, ()))


def _higher_opsets(default: Candidate, options: Options) -> list[int]:
    """Only a target can say that a newer opset loads where the model is deployed."""
    highest = default.plan.target.max_opset
    if highest is None or options.opset is not None or "opset" in options.passes.get("convert-opset", {}):
        return []
    return [opset for opset in _FUSING_OPSETS if default.model.opset < opset <= min(highest, NEWEST_OPSET)]


def _optional_passes(default: Candidate) -> list[str]:
    """Fusing and compacting save nodes, which need not save time. The busiest pass comes first."""
    counts = default.log.counts_by_pass()
    passes = [each.definition for each in default.plan.passes]
    names = [p.name for p in passes if p.phase in (Phase.FUSE, Phase.COMPACT) and p.name in counts]
    return sorted((name for name in names if name not in _CORRECTING), key=lambda name: -counts[name])


def settings_of(choice: Sequence[Alternative]) -> dict[str, Any]:
    """Join the settings of a choice."""
    joined: dict[str, Any] = {}
    for alternative in {each.subject: each for each in choice}.values():
        for key, value in alternative.settings.items():
            if isinstance(value, list):
                joined[key] = [*joined.get(key, ()), *value]
            else:
                joined[key] = {**joined.get(key, {}), **value} if isinstance(value, Mapping) else value
    return joined
