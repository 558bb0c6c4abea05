"""Lower what `deny` names, and hold the result to the source in onnxruntime."""

from dataclasses import replace

import numpy as np
import onnx

from onnxfold.target import DEFAULT_TARGET
from tests.support import check, operators, plain_session, rewritten

NAMES = {
    np.dtype(kind): onnx.TensorProto.DataType.Name(
        onnx.helper.np_dtype_to_tensor_dtype(np.dtype(kind))
    ).lower()
    for kind in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?")
}


def type_name(dtype):
    return NAMES[np.dtype(dtype)]


def lowered(model, deny, feeds=None, **settings):
    result = check(model, feeds=feeds, deny=deny, **settings)
    assert not set(deny.split(",")) & set(operators(result.model)), result.log.skips
    for feed in feeds or ():
        plain_session(result.model).run(None, feed)
    return result


def why_left(model, deny, **settings):
    result = rewritten(model, deny=deny, **settings)
    assert deny.split(",")[0] in result.ops
    return " ".join(skip.reason for skip in result.log.skips)


def device(**limits):
    return replace(DEFAULT_TARGET, name="dev", is_gate=True, **limits)
