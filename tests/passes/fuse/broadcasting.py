"""Check a fusion under `--opset 23` on feeds in which dims of one name differ."""

import onnx

from tests.support import assert_same, rewritten, session


def _without_dim_names(model):
    """onnxruntime reuses buffers by these names, and would then fail for a reason of its own."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.value_info[:]
    for info in (*copy.graph.input, *copy.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    return copy


def converted(model, feeds):
    passes = ["remove-no-ops", "convert-opset", "fuse-attention"]
    result = rewritten(model, only=passes, options={"convert-opset": {"opset": 23}})
    onnx.checker.check_model(result.model, full_check=True)
    source, fused = (session(_without_dim_names(each)) for each in (model, result.model))
    for feed in feeds:
        assert_same(source.run(None, feed), fused.run(None, feed))
    return result
