"""Adapters for Upsample and Resize."""

from __future__ import annotations

import numpy as np

from onnxfold.ir import Array, Node, Value, dtypes
from onnxfold.passes.convert.adapter import Converted, adapts, expands, integers, rank_of, rebuild, size_of
from onnxfold.passes.convert.signature import UnconvertibleError
from onnxfold.rewrite import Builder

_COORDINATES = "coordinate_transformation_mode"


@adapts("Resize", "Upsample")
@expands("Resize", "Upsample")
def restate_resize(node: Node, build: Builder) -> Converted:
    if node.op == "Upsample" or node.version < 11:
        factors = node.input(1) or build.const(node.attr("scales"), dtypes.FLOAT)
        return _by_scales(node, build, factors, node.op == "Upsample")
    if build.opset < 11:
        return _by_scales(node, build, _plain_scales(node, build), False)
    roi, scales, sizes = _operands(node, build, spread=build.opset < 18)
    changes: dict[str, str | None] = {"axes": None} if build.opset < 18 else {}
    if build.opset >= 13 and node.attr(_COORDINATES) == "tf_half_pixel_for_nn":
        if (node.attr("mode"), node.attr("nearest_mode")) != ("nearest", "floor"):
            raise UnconvertibleError("that opset has no tf_half_pixel_for_nn")
        changes |= {_COORDINATES: "half_pixel", "nearest_mode": "round_prefer_ceil"}
    operands = _or_empty(build, roi), _or_empty(build, scales), sizes
    return rebuild(node, build, node.inputs[0], *operands, **changes)  # type: ignore[arg-type]


def _or_empty(build: Builder, value: Value | None) -> Value | None:
    """Opset 11 spells a missing operand as an empty tensor."""
    return build.const([], dtypes.FLOAT) if value is None and build.opset < 13 else value


def _constant(value: Value, name: str) -> Array:
    if (array := value.array) is None:
        raise UnconvertibleError(f"its input {name!r} is not constant")
    return array


def _operands(node: Node, build: Builder, spread: bool) -> tuple[Value | None, Value | None, Value | None]:
    """Return roi, scales and sizes; with `spread`, for every axis rather than for the listed ones."""
    roi, scales, sizes = (v if v and v.shape != (0,) else None for v in map(node.input, (1, 2, 3)))
    if scales is not None and sizes is not None:  # Opset 11 spells the missing one as an empty tensor.
        if sizes.static_shape is None and scales.static_shape is None:
            raise UnconvertibleError("it is not known whether its scales or its sizes are empty")
        scales, sizes = (None, sizes) if scales.static_shape is None else (scales, None)
    if not spread or node.attr("axes") is None:
        return roi, scales, sizes
    x = node.inputs[0]
    rank = rank_of(x)
    axes = [axis % rank for axis in node.attr("axes")]
    order = [rank + axes.index(axis) if axis in axes else axis for axis in range(rank)]

    def filled(rest: Value, given: Value) -> Value:
        return build.op("Gather", build.concat([rest, given], 0), order)

    if roi is not None:
        whole = np.repeat([[0.0], [1.0]], rank, axis=1)
        whole[:, axes] = _constant(roi, "roi").reshape(2, -1)
        roi = build.const(whole.ravel(), roi.dtype)
    if scales is not None and scales.array is not None:
        scales = build.const(np.concatenate([np.ones(rank), scales.array])[order], dtypes.FLOAT)
    elif scales is not None:
        scales = filled(build.const(np.ones(rank), dtypes.FLOAT), scales)
    return roi, scales, sizes and filled(build.op("Shape", x), sizes)


def _plain_scales(node: Node, build: Builder) -> Value:
    """Return the scales with which opset 10 does what this Resize does."""
    x, mode = node.inputs[0], node.attr("mode")
    _, scales, sizes = _operands(node, build, spread=True)
    if node.attr("antialias") or node.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnconvertibleError("that opset has no antialias and no aspect ratio policy")
    if scales is None:
        factors = np.ones(rank_of(x))
        for axis, size in zip(
            node.attr("axes", range(len(factors))), integers(node, "sizes", 3), strict=True
        ):
            factors[axis] = size / max(size_of(x, axis), 1)
        if sizes is None or (factors % 1).any():
            raise UnconvertibleError("its sizes are no multiples of the input's")
        scales = build.const(factors, dtypes.FLOAT)
    sampling = node.attr(_COORDINATES), node.attr("nearest_mode")
    if mode == "linear" and sampling[0] == "asymmetric":
        return scales
    if mode == "nearest":
        factors = _constant(scales, "scales")
        centered = sampling[0] in ("half_pixel", "pytorch_half_pixel") and sampling[1].startswith("round")
        if (factors >= 1).all() and (
            sampling == ("asymmetric", "floor") or (centered and not (factors % 1).any())
        ):
            return scales
    raise UnconvertibleError(f"that opset has no {mode} sampling at {sampling[0]} coordinates")


def _by_scales(node: Node, build: Builder, scales: Value, only_grows: bool) -> Value:
    """Stage what Upsample and the first Resize do."""
    x, mode, known = node.inputs[0], node.attr("mode").removeprefix("bi"), scales.array
    only_grows = only_grows or (known is not None and bool((known >= 1).all()))
    if build.opset == 10:
        return build.op("Resize", x, scales, mode=mode)
    if build.opset < 10:
        if not only_grows:
            raise UnconvertibleError("that opset can only enlarge")
        if build.opset == 9:
            return build.op("Upsample", x, scales, mode=mode)
        return build.op("Upsample", x, scales=_constant(scales, "scales"), mode=mode)

    def resize(value: Value, factors: Value, rounding: str | None) -> Value:
        attributes = {"mode": mode, _COORDINATES: "asymmetric", "nearest_mode": rounding}
        return build.op("Resize", value, _or_empty(build, None), factors, **attributes)

    if mode != "nearest" or only_grows:
        return resize(x, scales, "floor" if mode == "nearest" else None)
    # The old operator rounds up along the axes that shrink, and down along those that grow.
    if known is not None and (known <= 1).all():
        return resize(x, scales, "ceil")
    one = build.const(1, dtypes.FLOAT)
    return resize(resize(x, build.op("Min", scales, one), "ceil"), build.op("Max", scales, one), "floor")
