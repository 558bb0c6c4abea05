"""Operators that may do nothing, and calls of local functions."""

from __future__ import annotations

from onnx import AttributeProto, helper

from scripts.random_graphs.maker import Maker, Tensor, motif, need


@motif()
def idle(make: Maker, x: Tensor) -> Tensor:
    kind = make.pick(["cast", "split", "reduce", "resize", "expand"])
    if kind == "cast":
        need(make.opset >= 15)
        return make.op("CastLike", x, make.similar(x))
    if kind == "split":
        return make.op("Split", x, axis=make.axis(x), num_outputs=1 if make.opset >= 18 else None)
    if kind == "reduce":
        need(make.opset >= 18)
        return make.op(make.pick(["ReduceSum", "ReduceMax", "ReduceL1"]), x, noop_with_empty_axes=1)
    if kind == "resize":
        need(make.opset >= 13 and x.rank == 4)
        mapping = make.pick(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
        mode = make.pick(["nearest", "linear"])
        return make.op(
            "Resize", x, "", make.const([1] * 4), mode=mode, coordinate_transformation_mode=mapping
        )
    return make.op("Expand", x, [1] * (x.rank + 1), shape=[1, *x.shape])


@motif()
def call(make: Maker, x: Tensor) -> Tensor:
    leak = helper.make_node("LeakyRelu", ["a"], ["t"])
    leak.attribute.add(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT)
    nodes = [leak, helper.make_node(make.pick(["Add", "Mul"]), ["t", "b"], ["r"])]
    name, opsets = make.fresh("Function"), [helper.make_opsetid("", make.opset)]
    default = [helper.make_attribute("slope", 0.25)]
    make.functions.append(
        helper.make_function("local", name, ["a", "b"], ["r"], nodes, opsets, None, default)
    )
    return make.op(name, x, make.similar(x), domain="local", slope=make.pick([None, 0.5]))
