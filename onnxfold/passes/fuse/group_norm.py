"""Fuse GroupNormalization, which exporters spell as an InstanceNormalization between two Reshapes."""

from __future__ import annotations

from onnxfold.ir import Array, Node
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.passes.fuse.formula import GATE, Formula, Reader
from onnxfold.passes.fuse.normalization import along
from onnxfold.passes.fuse.offsets import CENTRED, Origins
from onnxfold.passes.fuse.savings import FUSED_TYPES, smallest
from onnxfold.rewrite import Builder, Outcome, Phase, define_pass

PASS = define_pass(
    "fuse-group-norm",
    Phase.FUSE,
    "Fuse GroupNormalization, from opset 21. It can be slower and less precise than its parts.",
    default=False,
)


@PASS.rule("InstanceNormalization")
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
