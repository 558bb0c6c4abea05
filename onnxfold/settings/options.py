"""Every option, declared once. A field `max_nodes` is also a keyword, a config key and `--max-nodes`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from onnxfold.settings import parsing
from onnxfold.settings.declaration import (
    EVERY_COMMAND,
    Option,
    choice,
    names,
    repeated,
    single,
    switch,
    table,
)
from onnxfold.settings.parsing import ShapeSpec, positive
from onnxfold.settings.ports import Port

DataSource = Path | Mapping[str, Any]
_Part = TypeVar("_Part")

_CHECKING = ("optimize", "verify")
_RUNNING = (*_CHECKING, "bench")
_INSPECTING = ("optimize", "inspect")


# Nothing changes these records, but freezing them would add 3 ms to every start.
# fmt: off
@dataclass(eq=False, repr=False)
class RunOptions:
    """What belongs to the whole run. The other classes belong to one model."""

    output: str | None = single(  # Text, as a final slash says that it is a folder.
        "PATH", parsing.path_text, "Output file, or folder for several sources. Default: NAME.opt.onnx.",
        short="-o", files="written")
    report: tuple[Path, ...] = repeated(
        "FILE", parsing.paths, "Write a .json, .md, .xml (JUnit) or .html report.",
        commands=(*_CHECKING, "merge"), files="written")
    quiet: bool = switch("Print only warnings and errors.", commands=(*_CHECKING, "merge"), short="-q")
    jobs: int | None = single(
        "N", positive(parsing.count), "Models at a time. Default: as cores and memory allow.", short="-j")
    scheduler: str | None = single("ADDRESS", parsing.text, "Run the batch on this Dask cluster.")
    timeout: float | None = single(
        "SECONDS", positive(parsing.number), "Time limit of each model. Default: 1800 in a batch, else none.")
    cache: bool = switch("Whether a batch skips the models that it has finished.", default=True)


@dataclass(eq=False, repr=False)
class Edits:
    """Changes to the interface. Any of them turns on the pass `edit-interface`, and the check is told."""

    input_shape: Mapping[str, ShapeSpec] = table(
        "NAME:1,3,224,224", parsing.shapes, "Give an input this shape. A name makes a dim dynamic.",
        commands=_INSPECTING, help_in={"inspect": "Count FLOPs with an input of this shape."})
    dim: Mapping[str, int] = table(
        "NAME=SIZE,...", parsing.sizes, "Fix a named dim.",
        commands=_INSPECTING, help_in={"inspect": "Count FLOPs with a named dim of this size."})
    pin: Mapping[str, Any] = table(
        "NAME=VALUE", parsing.pins, "Make an input a constant.", files="read", is_file=parsing.is_npy_file)
    inputs: tuple[str, ...] = names("NAME-OR-GLOB", "Cut the graph so that it starts at these values.")
    outputs: tuple[str, ...] = names("NAME-OR-GLOB", "Cut the graph so that it ends at these values.")
    freeze_initializers: bool = switch("Make constants of initializers that are inputs.")
    input_type: Mapping[str, str] = table(
        "NAME:TYPE,...", parsing.element_types, "Take an input in this type.")
    input_layout: Mapping[str, str] = table(
        "NAME:nhwc,...", parsing.layouts, "Take an input in this layout.")
    swap_channels: tuple[str, ...] = names("NAME", "Take an image as BGR in place of RGB, or the reverse.")
    mean: Mapping[str, tuple[float, ...]] = table(
        "NAME:124,116,104", parsing.per_channel, "Subtract this from an input, in the model.")
    std: Mapping[str, tuple[float, ...]] = table(
        "NAME:58,57,59", parsing.divisors, "Then divide the input by this.")
    last_token: tuple[str, ...] = names("NAME", "Give only the last position of an output.")
    output_type: Mapping[str, str] = table(
        "NAME:TYPE,...", parsing.element_types, "Give an output in this type.")
    output_layout: Mapping[str, str] = table(
        "NAME:nhwc,...", parsing.layouts, "Give an output in this layout.")
    rename: Mapping[str, str] = table("OLD=NEW,...", parsing.renames, "Rename an input or output.")

    @property
    def converts(self) -> bool:
        """Whether the caller gives or gets something else than the source's names and values."""
        inputs = (self.input_type, self.input_layout, self.swap_channels, self.mean, self.std)
        return any((*inputs, self.last_token, self.output_type, self.output_layout, self.rename))

    @property
    def changes_shapes(self) -> bool:
        return bool(self.input_shape or self.dim or self.pin)


@dataclass(eq=False, repr=False)
class CheckOptions:
    """What the check's worker gets. With the defaults, everything is worked out from the model."""

    data: tuple[DataSource, ...] | None = repeated(
        "PATH", parsing.paths_or_arrays, "Your own inputs: .npz, .npy, .pb, .json, or a folder.",
        default=None, commands=_RUNNING, files="read")
    test_shape: Mapping[str, tuple[int, ...]] = table(
        "NAME:2,64", parsing.fixed_shapes, "Run with an input of this shape.", commands=_RUNNING)
    seed: int = single("N", parsing.count, "Seed of the generated inputs.", default=0, commands=_RUNNING)
    runtime: str | None = single(
        "NAME", parsing.runtime, "Also run the result in this runtime. Default: the target's.",
        commands=_RUNNING, completes="runtimes",
        help_in={"verify": "Also run B in this runtime, such as openvino.",
                 "bench": "Time in this runtime. Default: onnxruntime."})
    provider: str | None = single(
        "NAME", parsing.text, "An execution provider, such as cuda. Default: cpu.", commands=_RUNNING)
    provider_option: Mapping[str, str] = table(
        "KEY=VALUE", parsing.provider_options, "An option of the provider, such as device_id=1.",
        commands=_RUNNING)
    provider_library: Path | None = single(
        "LIBRARY", parsing.path, "The library of a plugin provider.", commands=_RUNNING, files="read")
    custom_ops: tuple[Path, ...] = repeated(
        "LIBRARY", parsing.paths, "Custom operators for onnxruntime.", commands=_RUNNING, files="read")
    rtol: float | None = single(
        "X", parsing.tolerance, "Relative tolerance. Default: by an output's precision.", commands=_CHECKING)
    atol: float | None = single(
        "X", parsing.tolerance, "Absolute tolerance. Default: by an output's scale.", commands=_CHECKING)
    check_timeout: float = single(
        "SECONDS", positive(parsing.number), "Time limit of one comparison.", default=300, commands=_CHECKING)
    check_memory: int | None = single(  # Besides mapped weights.
        "SIZE", positive(parsing.byte_count), "Memory limit of the check. Default: half of the machine's.",
        commands=_CHECKING)
    allow_outside_weights: bool = switch(
        "Read external data from outside the model's folder.", commands=(*_RUNNING, "inspect", "diff"))
    ports: Mapping[str, Port] = field(default_factory=dict)  # No option: converted inputs, by new name.


@dataclass(repr=False)
class Options(CheckOptions, Edits):
    """Everything that steers the work on one model. `options_from` builds one from what users give."""

    enable: tuple[str, ...] = names("PASS", "Add a pass.", completes="passes")
    disable: tuple[str, ...] = names("PASS", "Drop a pass.", completes="passes")
    only: tuple[str, ...] | None = names(
        "PASS", "Run just these passes; `none` only loads and saves.", default=None, completes="passes")
    pipeline: tuple[str, ...] | None = names("PASS", "The passes and their order.", default=None, commands=())
    passes: Mapping[str, Mapping[str, Any]] = table("", parsing.tables, "Each pass's options.", commands=())
    keep_nodes: tuple[str, ...] = names("NAME", "Leave these nodes as they are.")
    keep_ops: tuple[str, ...] = names("OP", "Leave nodes of these operators as they are.")
    trust_dim_names: bool = switch("Take input dims of one name as equal.")
    trust_value_info: bool = switch("Take the stated shapes of unknown operators' results as facts.")
    opset: int | None = single("N", parsing.count, "Convert to this opset, and use the operators it adds.")
    fp16: bool = switch("Convert to float16, but for the interface and fragile operators.")
    tune: bool = switch("Time exact alternatives on this machine, and keep the fastest.")
    tune_seconds: float = single(
        "SECONDS", positive(parsing.number), "Time for the trials of --tune. Default: 60.", default=60)
    threads: int = single(
        "N", positive(parsing.count), "Threads that --tune and --min-speedup time on. Default: 1.", default=1)
    shrink: bool = switch("Store weights in fewer bytes, with no loss.")
    quantize: bool = switch("Spend the error budget on speed and size. It includes --tune and --shrink.")
    max_error: Mapping[str, float] = table(
        "[NAME:]2%", parsing.error_budget, "The error budget of --quantize (default: 2%) or --fp16.",
        commands=_CHECKING, help_in={"verify": "Pass if each output's mean relative error is within this."})
    target: str | None = single(
        "NAME-OR-FILE", parsing.text, "Lower what it lacks; fail on what remains.",
        commands=_INSPECTING, help_in={"inspect": "List what it lacks for the model."},
        completes="targets", files="read", is_file=parsing.is_target_file)
    deny: tuple[str, ...] = names(
        "OP", "Lower these operators, as a target that lacks them would.",
        commands=_INSPECTING, help_in={"inspect": "List the nodes of these operators."})
    portable: bool | None = switch(
        "Keep clear of forms that harm some other runtime. Default: as the target says.", default=None)
    best_effort: bool = switch("Write the model although the target is not met, and list what is left.")

    weights: Literal["auto", "inline", "external"] = choice(
        "auto|inline|external", "Where the weights go; auto is as in the source.", default="auto")
    max_nodes: int | None = single("N", parsing.count, "Fail if the result has more nodes.")
    max_bytes: int | None = single("SIZE", parsing.byte_count, "Fail if the result is larger, as in 25MB.")
    min_speedup: float | None = single(
        "X", parsing.factor, "Fail unless the result runs this many times as fast as the source.",
        commands=("optimize", "bench"), help_in={"bench": "Fail unless B runs this many times as fast as A."})
    check: bool = switch("Do everything but write the model.", opposite="--write")

    verify: bool = switch("Compare the result's outputs with the source's.", default=True)
    strict: bool = switch("Fail on an unverified model or a rollback.")
    save_repro: Path | None = single(
        "DIR", parsing.path, "Save a small model that reproduces each rollback.", files="written")
    trace: bool = switch("Print each rewrite as it happens, to standard error.", changes_result=False)
    save_after: tuple[str, ...] = names(
        "PASS-OR-N", "Also save the graph after this pass's last rewrite, or after N rewrites.",
        completes="passes", changes_result=False)
    debug: bool = switch("Show tracebacks of errors.", commands=EVERY_COMMAND, changes_result=False)

    @property
    def is_timed(self) -> bool:
        return bool(self.tune or self.quantize) or self.min_speedup is not None

    def part(self, kind: type[_Part], **changes: Any) -> _Part:
        """Return just the options that this class declares, such as `CheckOptions` or `Edits`."""
        return kind(**{name: getattr(self, name) for name in declared_in(kind)} | changes)
# fmt: on


def declared_in(kind: type[Any]) -> dict[str, Option]:
    return {item.name: item.metadata[Option] for item in fields(kind) if Option in item.metadata}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


PER_RUN, PER_MODEL = declared_in(RunOptions), declared_in(Options)
OPTIONS = PER_RUN | PER_MODEL
