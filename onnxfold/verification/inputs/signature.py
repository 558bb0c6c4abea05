"""A model's inputs, and the sizes among their dims that are free to choose."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from onnx import TypeProto

from onnxfold.ir import Model, Value, dtypes
from onnxfold.ops.traits import POOLS
from onnxfold.settings.ports import Port
from onnxfold.verification.inputs.bounds import bounds_of
from onnxfold.verification.inputs.columns import Column, columns_of
from onnxfold.verification.inputs.roles import Role, role_of
from onnxfold.verification.probes.taps import FED

Sizes = dict[str, int]
_NO_NAME = ("", "?", "None", "-1")
_WINDOWED = POOLS | {"Conv", "ConvInteger", "QLinearConv"}
_LONGEST_UNIT = {1: 512, 2: 64}  # By the number of spatial axes. Branches that meet again count twice.
_MULTIPLES = ((2, 3, 4), (3, 2, 5), (2, 4, 3))
_SIGNAL_MULTIPLES = (5, 4, 7)  # One open axis needs more steps to make a sequence worth the name.
_PLAIN_SIZES = ((11, 5, 9, 4, 14, 10), (6, 8, 12, 7, 15, 13), (67, 19, 17, 21, 23, 25))
_TINY_SIZES = ((3, 2, 4, 1, 2, 1), (2, 3, 1, 2, 1, 3), (5, 1, 3, 2, 1, 2))
_ROOMY_ELEMENTS = 1 << 19  # An input with more, as one with many dynamic dims has, gets the tiny sizes.


@dataclass
class Size:
    """One free size, shared by all the dims that bear its key."""

    label: str
    kind: Literal["batch", "plain", "spatial", "past"]
    unit: int = 1  # A spatial size should be a multiple of it.
    given: int | None = None  # The user fixed a dim of this name.
    terms: tuple[tuple[int, str | None], ...] = ()  # It is probably this sum of multiples of other sizes.


@dataclass
class InputInfo:
    value: Value
    name: str
    type: TypeProto
    dtype: int  # Of the tensors inside, for a sequence or an optional.
    dims: list[int | str] | None  # Numbers, and keys of sizes.
    role: Role
    port: Port  # What it was before any edit, which says more of the values that it takes.
    columns: list[Column] = field(default_factory=list)

    @cached_property
    def bounds(self) -> list[float]:
        return bounds_of(self.value)


def tensor_type_in(declared: TypeProto) -> TypeProto.Tensor:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type


def declared_dims(declared: TypeProto) -> list[int | str] | None:
    """Return numbers and names; an unknown size without a name is the empty string."""
    tensor = tensor_type_in(declared)
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else
        "" if dim.dim_param in _NO_NAME else dim.dim_param
        for dim in tensor.shape.dim
    ]  # fmt: skip


class Signature:
    """The inputs that a run must be given. `shapes` and `named_sizes` fix dims."""

    def __init__(
        self,
        model: Model,
        shapes: Mapping[str, Sequence[int | None]],
        named_sizes: Mapping[str, int],
        ports: Mapping[str, Port] | None = None,
    ) -> None:
        self.is_tabular = any(node.operator.domain == "ai.onnx.ml" for node in model.graph)
        self.inputs = [
            _info(v, (ports or {}).get(v.name, Port(v.name, v.name)))
            for v in model.graph.inputs
            if v.stored is None
        ]
        self.sizes: dict[str, Size] = {}
        declared = (value.declared for value in (*model.graph.inputs, *model.graph.outputs) if value.declared)
        self._rank = max((len(declared_dims(info.type) or ()) for info in declared), default=0)
        strides = _strides(model) if any(str in map(type, s.dims or [""]) for s in self.inputs) else {}
        for info in self.inputs:
            self._name_sizes(info, strides.get(info.value))
        self._tokens = self._fit_masks_to_cache()
        for key, size in self.sizes.items():
            size.terms = size.terms or _terms(key, self.sizes)
        for info in self.inputs:
            self._fix(info, shapes.get(info.name), named_sizes)
        if self.is_tabular or any(info.dtype == dtypes.STRING for info in self.inputs):
            self._find_columns(model)

    @property
    def free(self) -> list[str]:
        """The keys of the sizes that some dim still follows."""
        return list(dict.fromkeys(key for *_, key in self.places))

    @property
    def open(self) -> list[str]:
        """Those of `free` that the user did not fix."""
        return [key for key in self.free if self.sizes[key].given is None]

    @property
    def places(self) -> list[tuple[str, int, str]]:
        """The input, the axis and the key of each dim that follows a size."""
        return [(i.name, n, d) for i in self.inputs for n, d in enumerate(i.dims or ()) if isinstance(d, str)]

    def preferred(self, turn: int, tiny: bool = False) -> Sizes:
        """Return small sizes that differ from each other, and from those of the other turns (0 to 2)."""
        sizes = self._chosen(turn, _PLAIN_SIZES[turn])
        shapes = ([sizes[d] if isinstance(d, str) else d for d in info.dims or ()] for info in self.inputs)
        plain = sorted((sizes[key] for key in self.open if self.sizes[key].kind == "plain"), reverse=True)
        broadcast = plain[: self._rank]  # The dims of several inputs may meet in one tensor.
        is_large = any(math.prod(shape) > _ROOMY_ELEMENTS for shape in (*shapes, broadcast))
        return self._chosen(turn, _TINY_SIZES[turn]) if is_large or tiny else sizes

    def _chosen(self, turn: int, plain: Sequence[int]) -> Sizes:
        chosen: Sizes = {}
        is_signal = sum(size.kind == "spatial" for size in self.sizes.values()) == 1
        counts = dict.fromkeys(("batch", "plain", "spatial", "past"), 0)
        for key, size in self.sizes.items():
            rank = counts[size.kind]
            counts[size.kind] += 1
            if size.given is not None:
                chosen[key] = size.given
            elif size.kind == "batch":
                chosen[key] = (1, 509, 3)[turn] if self.is_tabular else turn + 1
            elif size.kind == "past":
                chosen[key] = (0, 5, 0)[turn]
            elif key == self._tokens and turn == 1:
                chosen[key] = 1
            elif size.kind == "spatial":
                unit = size.unit * math.ceil(4 / size.unit)
                multiple = _MULTIPLES[turn][rank % 3] - (unit >= 64)
                chosen[key] = unit * (_SIGNAL_MULTIPLES[turn] if is_signal else multiple)
            else:
                chosen[key] = plain[rank % len(plain)]
        return chosen

    def with_sums(self, sizes: Sizes) -> Sizes:
        sums = {key: size.terms for key, size in self.sizes.items() if size.terms and size.given is None}
        return sizes | {key: max(0, sum(n * sizes[k] if k else n for n, k in t)) for key, t in sums.items()}

    def _name_sizes(self, info: InputInfo, stride: tuple[int, int] | None) -> None:
        role = info.role
        if info.dims is None and role.rank:
            info.dims = [""] * role.rank
        dims = info.dims or []
        # The one open dim of a recurrent state is the batch of the data beside it.
        is_state = "?batch" in self.sizes and dims.count("") == 1 and role.cache_axis is None
        is_state = is_state and (stride is None or stride[0] == 1)
        for axis, dim in enumerate(dims):
            if isinstance(dim, int):
                continue
            # Nameless dims in the same place of like inputs usually agree.
            is_batch = (axis == 0 and len(dims) > 1) or (is_state and axis == 1 and len(dims) == 3)
            dims[axis] = key = dim or ("?batch" if is_batch else f"?{len(dims)}.{axis}")
            size = self.sizes.setdefault(
                key, Size(repr(dim) if dim else f"axis {axis} of {info.name!r}", "plain")
            )
            if forced := role.fixed.get(axis) or role.fixed.get(axis - len(dims)):
                dims[axis] = size.given = forced
            elif axis == role.cache_axis:
                size.kind = "past"
            elif "batch" in key.lower() or (axis == 0 and (len(dims) > 1 or self.is_tabular)):
                size.kind = "batch"
            elif stride and size.kind == "plain" and info.dtype not in (dtypes.INT32, dtypes.INT64):
                size.kind, size.unit = "spatial", min(stride[0], _LONGEST_UNIT.get(stride[1], 16))

    def _fit_masks_to_cache(self) -> str | None:
        """Make a decoder's mask span the past and the new tokens; return the key of their count."""
        past = next((key for key, size in self.sizes.items() if size.kind == "past"), None)
        takers = [s for s in self.inputs if s.role.cache_axis is None and not s.role.is_mask]
        takers.sort(key=lambda info: info.dtype not in dtypes.INTEGERS)  # Token numbers before embeddings.
        tokens = next((info.dims[1] for info in takers if info.dims and len(info.dims) > 1), None)
        if past is None or tokens is None:
            return None
        others = {dim for info in takers for dim in info.dims or ()} - {tokens}
        for info in self.inputs:
            key = info.dims[-1] if info.dims and info.role.is_mask else None
            if info.dims and isinstance(key, str) and key not in others:
                if key in (tokens, past):
                    info.dims[-1] = key = f"?total of {info.name}"
                    self.sizes[key] = Size(f"the last axis of {info.name!r}", "plain")
                new = (1, tokens) if isinstance(tokens, str) else (tokens, None)
                self.sizes[key].terms = ((1, past), new)
        return tokens if isinstance(tokens, str) else None

    def _fix(self, info: InputInfo, shape: Sequence[int | None] | None, named: Mapping[str, int]) -> None:
        if shape is not None and len(info.dims or ()) != len(shape):
            info.dims = [f"?{len(shape)}.{axis}" for axis in range(len(shape))]
            for axis, key in enumerate(info.dims):
                self.sizes.setdefault(str(key), Size(f"axis {axis} of {info.name!r}", "plain"))
        for axis, dim in enumerate(dims := info.dims or []):
            number = None if shape is None else shape[axis]
            number = named.get(dim) if number is None and isinstance(dim, str) else number
            if number is not None:
                dims[axis] = number
                if isinstance(dim, str):
                    self.sizes[dim].given = number

    def _find_columns(self, model: Model) -> None:
        from onnxfold.infer import Inference

        Inference(model).infer_all()
        for info in self.inputs:
            width = info.dims[-1] if info.dims and len(info.dims) > 1 else 1
            info.columns = columns_of(info.value, width if isinstance(width, int) and width < 10_000 else 1)


def _info(value: Value, port: Port) -> InputInfo:
    declared = TypeProto() if value.declared is None else value.declared.type
    dims, dtype = declared_dims(declared), tensor_type_in(declared).elem_type
    role = role_of(value, dtype, None if dims is None else len(dims), port.name)
    return InputInfo(value, value.name.removesuffix(FED), declared, dtype, dims, role, port)


def _strides(model: Model) -> dict[Value, tuple[int, int]]:
    """For each value that reaches a sliding window: the stride of all that follow, and their axes."""
    found: dict[Value, tuple[int, int]] = {}
    for top in reversed(list(model.graph)):
        for node in reversed(list(top.walk())) if top.subgraphs else (top,):
            after = max((found[value] for value in node.outputs if value in found), default=None)
            if node.op in _WINDOWED:
                steps = node.attr("strides") or (1,)
                axes = len(node.attr("kernel_shape") or node.attr("strides") or (1, 1))
                after = (min((after or (1,))[0] * max(steps), 1 << 20), axes)
            if after and node.op not in ("Shape", "Size"):
                found.update({value: max(found.get(value, after), after) for value in node.inputs})
    return found


def _terms(name: str, sizes: Mapping[str, Size]) -> tuple[tuple[int, str | None], ...]:
    """Read a dim's name as a sum, such as `past + sequence` or `2*n - 1`, of other dims."""
    terms: list[tuple[int, str | None]] = []
    for term in filter(None, name.replace(" ", "").replace("-", "+-1*").split("+")):
        factors = term.split("*")
        numbers = [int(factor) for factor in factors if re.fullmatch(r"-?[0-9]{1,6}", factor)]
        keys = [factor for factor in factors if factor in sizes and factor != name]
        if len(keys) > 1 or len(keys) + len(numbers) < len(factors):
            return ()
        terms.append((math.prod(numbers), keys[0] if keys else None))
    return tuple(terms) if any(key for _, key in terms) else ()
