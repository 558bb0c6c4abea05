"""--trust-value-info."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import check, parse, rewritten

FLATTEN = """(float[{},3,3] x) => (float[?,?] y) {{
    p = {}(x)  n = Shape<end=1>(p)  target = Concat<axis=0>(n, rest)  y = Reshape(p, target) }}"""


def stated(batch, shape, op="com.microsoft.Inverse"):
    model = parse(FLATTEN.format(batch, op), {"rest": np.array([-1])}, domains=["com.microsoft"])
    model.graph.value_info.append(helper.make_tensor_value_info("p", TensorProto.FLOAT, shape))
    return model


@pytest.mark.parametrize(("batch", "shape"), [(2, [2, 3, 3]), ("n", ["n", 3, 3]), ("n", [None, 3, 3])])
def test_a_stated_shape_counts_only_when_trusted(batch, shape):
    assert "Shape" in rewritten(stated(batch, shape)).ops
    assert "Shape" not in check(stated(batch, shape), trust_value_info=True).ops


def test_what_is_stated_of_a_known_operator_is_still_a_claim():
    result = rewritten(stated("n", [2, 3, 3], "Relu"), trust_value_info=True)
    assert [2, 9] not in [result.weight(t.name).tolist() for t in result.model.graph.initializer]
    assert "Shape" not in result.ops
