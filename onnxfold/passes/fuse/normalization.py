"""Fuse LayerNormalization, RMSNormalization, InstanceNormalization and GroupNormalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ops.traits import LAYER_NORMS
from onnxfold.passes.common.matching import operand_orders, with_constant
from onnxfold.passes.common.sums import is_short_sum
from onnxfold.passes.common.weights import fits
from onnxfold.passes.fuse.formula import GATE, Formula, Reader
from onnxfold.passes.fuse.moments import Normalization, NormParameters, find_normalization, root_power
from onnxfold.passes.fuse.offsets import CENTRED, Origins, has_small_mean
from onnxfold.passes.fuse.savings import FUSED_TYPES, smallest
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass
from onnxfold.rewrite.rounding.upstream import is_deviation

PASS = define_pass(
    "fuse-normalization", Phase.FUSE, "Fuse LayerNormalization, RMSNormalization and InstanceNormalization."
)

_MAX_PARAMETERS = 1 << 16
_LEAST_INSTANCE_EPSILON = 9e-7  # For the quirk instance-norm-offset.
GROUP_NORM = define_pass(
    "fuse-group-norm",
    Phase.FUSE,
    "Fuse GroupNormalization, from opset 21. It can be slower and less precise than its parts.",
    default=False,
)


def along(parameter: Any, shape: Sequence[Any], axes: Sequence[int]) -> Array | None:
    """Return a parameter with one entry for each position along the axes; None if it varies elsewhere."""
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    if not all(isinstance(size, int) and size > 0 for size in sizes) or np.prod(sizes) > _MAX_PARAMETERS:
        return None
    try:
        return np.broadcast_to(parameter, sizes).reshape([sizes[axis] for axis in axes])
    except ValueError:
        return None


def _parameters(
    build: Builder, x: Value, affine: NormParameters, axes: Sequence[int], has_shift: bool
) -> tuple[Value, Value, NormParameters] | None:
    """Return the operator's scale and bias, and what must be applied after it."""
    shape = x.shape or ()
    ones, scale, shift = (along(part, shape, axes) for part in (1.0, *affine))
    if ones is None or not all(fits(np.asarray(part), x.dtype) for part in affine):
        return None
    if scale is None:
        scale, shift, rest = ones, ones * 0, affine
    elif shift is None or not has_shift:
        shift, rest = ones * 0, NormParameters(1.0, affine.shift)
    else:
        rest = NormParameters(1.0, 0.0)
    return build.const(scale, x.dtype, "scale"), build.const(shift, x.dtype, "bias"), rest


def _apply(build: Builder, y: Value, affine: NormParameters) -> Value:
    for op, part, neutral in (("Mul", affine.scale, 1), ("Add", affine.shift, 0)):
        if not isinstance(part, float) or part != neutral:
            y = build.op(op, y, build.const(part, y.dtype))
    return y


def _moved_last(found: Normalization) -> tuple[list[int], list[int]]:
    """Return the permutation that puts the normalized axes last, and its inverse."""
    perm = [axis for axis in range(found.x.rank or 0) if axis not in found.axes] + found.axes
    return perm, np.argsort(perm).tolist()


def _suits_layer_norm(build: Builder, found: Normalization) -> bool:
    """Tell whether a kernel that adds its terms in turn, in one pass, is as exact as the source."""
    if not is_short_sum(found.x, found.axes, build):
        return False
    if not (found.is_centered and build.target.has_quirk("layer-norm-offset")):
        return True
    return has_small_mean(build.context, found.x, found.axes)


def _is_fused_at_load(build: Builder, found: Normalization) -> bool:
    """Match PyTorch's spelling: over the last axis, with Pow, a scale and a bias."""
    x, quotient = found.x, found.results[0][0].made_by("Div")
    if quotient is None or found.axes != [(x.rank or 0) - 1] or not is_deviation(quotient.inputs[1]):
        return False
    result = quotient.output
    for op in ("Mul", "Add"):
        step = result.sole_user(op)
        operands = with_constant(step)
        if step is None or operands is None or operands[1].shape != (x.shape or ())[-1:]:
            return False
        result = step.output
    centring = quotient.inputs[0].made_by("Sub")
    if centring is None or centring.inputs[0] is not x:
        return False
    mean = centring.inputs[1].sole_producer("ReduceMean")
    others = [reader for reader in centring.output.users if reader is not quotient]
    is_squared = [reader.op for reader in others] == ["Pow"] and others[0].output.sole_user("ReduceMean")
    return mean is not None and mean.inputs[0] is x and bool(is_squared) and build.target.fuses("layer-norm")


def _as_layer_norm(build: Builder, found: Normalization, affine: NormParameters) -> Value | None:
    op = "LayerNormalization" if found.is_centered else "RMSNormalization"
    if not build.has(op) or not (_suits_layer_norm(build, found) or _is_fused_at_load(build, found)):
        return None
    parameters = _parameters(build, found.x, affine, found.axes, found.is_centered)
    if parameters is None:
        return None
    scale, bias, rest = parameters
    perm, back = _moved_last(found)
    x = build.transpose(found.x, perm)
    given = bias if bias.const is not None and bias.const.uniform != 0 else None
    y = build.op(op, x, scale, given, axis=-len(found.axes), epsilon=found.epsilon)
    return _apply(build, build.transpose(y, back), rest)


def _as_instance_norm(build: Builder, found: Normalization, affine: NormParameters) -> Value | None:
    perm, back = _moved_last(found)
    kept, shape = len(perm) - len(found.axes), found.x.shape or ()
    if not found.is_centered or kept not in (1, 2):
        return None
    is_tame = found.epsilon >= _LEAST_INSTANCE_EPSILON and build.context.state(Origins).of(found.x) == CENTRED
    if not is_tame and build.target.has_quirk("instance-norm-offset"):
        return None
    may_be_empty = not all(is_nonzero(shape[axis]) for axis in found.axes)
    if may_be_empty and found.x.dtype == dtypes.FLOAT16 and build.target.has_quirk("instance-norm-empty"):
        return None
    parameters = _parameters(build, found.x, affine, perm[1:kept], True)
    if parameters is None:
        return None
    scale, bias, rest = parameters
    x = build.transpose(found.x, perm)
    if kept == 1:
        x = build.unsqueeze(x, [1])
        scale, bias = (build.derive(np.ravel, part, shape=[1]) for part in (scale, bias))
    y = build.op("InstanceNormalization", x, scale, bias, epsilon=found.epsilon)
    # Applied before the Transpose back, which can then meet the next one.
    moved = NormParameters(*[_permuted(part, perm) for part in rest])
    return build.transpose(_apply(build, build.squeeze(y, [1] if kept == 1 else []), moved), back)


def _permuted(parameter: Any, perm: list[int]) -> Any:
    return parameter if isinstance(parameter, float) else np.array(parameter, ndmin=len(perm)).transpose(perm)


@PASS.rule("Sqrt", "Pow")
def fuse_normalization(root: Node, build: Builder) -> Outcome:
    """Division by a standard deviation or an RMS, with its scale and shift, becomes one operator."""
    if root.output.dtype not in FUSED_TYPES or root_power(root) is None:
        return None
    found = find_normalization(root, build)
    if found is None or found.x.graph is not root.graph:
        return None
    staged = (
        (result, stage(build, found, affine))
        for stage in (_as_layer_norm, _as_instance_norm)
        for result, affine in reversed(found.results)
    )
    return smallest({old: new} for old, new in staged if new is not None)


def _normalized_shape(norm: Node) -> tuple[int, ...] | None:
    shape = norm.inputs[0].shape
    sizes = () if shape is None else shape[norm.attr("axis") :]
    numbers = tuple(size for size in sizes if isinstance(size, int))
    return numbers if sizes and len(numbers) == len(sizes) else None


@PASS.rule(*LAYER_NORMS)
def absorb_norm_parameter(norm: Node, build: Builder) -> Outcome:
    """A Mul or Add after a normalization without scale or bias becomes that input."""
    user = norm.output.sole_user("Mul", "Add")
    if user is None or norm.input(2) is not None or any(value.uses for value in norm.outputs[1:]):
        return None
    x, scale = norm.inputs[:2]
    other = next(b for a, b in operand_orders(user) if a is norm.output)
    if other.shape is None or other.shape != _normalized_shape(norm) or other.dtype != x.dtype:
        return None
    if user.op == "Add":
        return {user.output: build.like(norm, x, scale, other)} if norm.op == "LayerNormalization" else None
    return {user.output: build.like(norm, x, other)} if scale.const and scale.const.uniform == 1 else None


@PASS.rule(*LAYER_NORMS)
def absorb_norm_casts(norm: Node, build: Builder) -> Outcome:
    """Casts from and to float16 around a normalization go, since it computes in float32 anyway."""
    before, after, scale = norm.inputs[0].made_by("Cast"), norm.output.sole_user("Cast"), norm.inputs[1].const
    if not (before and after and scale) or norm.input(2) or any(value.uses for value in norm.outputs[1:]):
        return None
    x = before.inputs[0]
    if not x.dtype == after.output.dtype == dtypes.FLOAT16 or norm.inputs[0].dtype != dtypes.FLOAT:
        return None
    if norm.attr("stash_type") != dtypes.FLOAT or scale.uniform != 1:
        return None
    return {after.output: build.like(norm, x, build.const(np.ones(scale.shape), x.dtype, "scale"))}


@GROUP_NORM.rule("InstanceNormalization")
def fuse_group_normalization(norm: Node, build: Builder) -> Outcome:
    """Reshape, InstanceNormalization, Reshape, Mul and Add become GroupNormalization."""
    split, restore = norm.inputs[0].made_by("Reshape"), norm.output.sole_user("Reshape")
    gain, offset = norm.inputs[1].array, norm.inputs[2].array
    if build.opset < 21 or split is None or restore is None or gain is None or offset is None:
        return None
    x, y = split.inputs[0], restore.output
    shape, grouped = x.shape or (), norm.output.shape or ()
    if (
        x.dtype not in FUSED_TYPES
        or len(shape) < 3
        or y.shape != shape
        or grouped[:2] != (shape[0], gain.size)
    ):
        return None
    if not isinstance(channels := shape[1], int) or not gain.size or channels % gain.size:
        return None
    if not all(map(is_nonzero, shape)):  # Its definition reshapes with a -1, as the pattern usually does.
        return "GroupNormalization would refuse an empty input"
    origin = build.context.state(Origins).of(x)
    if (
        origin != CENTRED
        and not origin == channels > gain.size
        and build.target.has_quirk("group-norm-offset")
    ):
        return "GroupNormalization gives NaN on data far from zero, which this input may hold"

    def per_channel(formula: Formula) -> list[Array] | None:
        factor = formula.varying.ratio(GATE, 0)
        scale = None if factor is None else along(factor, shape, [1])
        shift = along(formula.constant, shape, [1])
        if scale is None or shift is None:
            return None
        copies = channels // gain.size
        return [scale * gain.repeat(copies), scale * offset.repeat(copies) + shift]

    results = [(y, per_channel(GATE)), *Reader(x, {y: GATE}, arrays=True).find(y, per_channel)]
    attributes = {"num_groups": gain.size, "epsilon": norm.attr("epsilon")}
    return smallest(
        {
            old: build.op(
                "GroupNormalization", x, *[build.const(part, x.dtype) for part in parts], **attributes
            )
        }
        for old, parts in results
        if parts is not None
    )
