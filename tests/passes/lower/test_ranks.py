import numpy as np
import pytest
from onnx import shape_inference

from onnxfold.target.conditions import Choice, OperatorLimits
from tests.passes.lower.lacking import device
from tests.support import check, normal, parse, rewritten

# Each reads `h`, of shape [n,2,3,2,3,4], and gives `r`.
NODES = [
    "r = Transpose<perm=[0,1,4,2,5,3]>(h)",
    "r = Transpose<perm=[0,5,4,3,2,1]>(h)",
    "t = Transpose<perm=[0,1,3,2,4,5]>(h)  s = Softmax(t)  r = Mul(s, t)",
    "r = Add(h, alternating)",
    "m = ReduceMax(h, apart)  r = Sub(h, m)",
    "m = MatMul(h, w)  r = Tanh(m)",
    "t = Transpose<perm=[0,1,2,3,5,4]>(h)  r = MatMul(h, t)",
    "r = MatMul(h, stack)",
    "s = Sigmoid(h)  r = Concat<axis=3>(h, s)",
    "a, b = Split<axis=3, num_outputs=2>(h)  r = Mul(a, b)",
    "s = Sigmoid(h)  r = Gather<axis=2>(s, picks)",
    "r = Gather<axis=1>(x, grid)",
]
WEIGHTS = {
    "shape": np.array([0, 2, 3, 2, 3, 4]), "apart": np.array([1, 3, 5]), "picks": np.array([2, 0]),
    "alternating": normal(2, 1, 2, 1, 4), "w": normal(4, 5), "stack": normal(2, 1, 2, 4, 2),
    "grid": np.arange(16).reshape(2, 2, 2, 2),
}  # fmt: skip


def between_reshapes(nodes, batch, opset=18):
    text = f"(float[{batch},144] x) => (float[?,?] y) {{ h = Reshape(x, shape)  {nodes}  y = Flatten(r) }}"
    return parse(text, {name: array for name, array in WEIGHTS.items() if name in text}, opset=opset)


def ranks(model):
    graph = shape_inference.infer_shapes(model).graph
    found = {info.name: len(info.type.tensor_type.shape.dim) for info in graph.value_info}
    return found | {tensor.name: len(tensor.dims) for tensor in graph.initializer}


@pytest.mark.parametrize("limit", [3, 4])
@pytest.mark.parametrize("batch", [2, "n"])
@pytest.mark.parametrize("nodes", NODES)
def test_every_tensor_is_within_the_limit(nodes, batch, limit):
    feeds = [{"x": normal(size, 144)} for size in ((2,) if batch == 2 else (0, 1, 3))]
    if "stack" in nodes:  # The source refuses an empty batch.
        feeds = feeds[-2:]
    model = between_reshapes(nodes, batch)
    result = check(model, feeds=feeds, enable=["lower-ranks"], target=device(max_rank=limit))
    assert max(ranks(result.model).values()) <= limit, result.log.skips


def test_one_operator_with_a_limit_of_its_own():
    model = parse("(float[2,3,2,3,2] x) => (float[2,3,2,3,2] y) { s = Softmax<axis=2>(x)  y = Sin(s) }")
    target = device(limits={"Softmax": OperatorLimits(rank=Choice(high=3))})
    result = check(model, enable=["lower-ranks"], target=target)
    softmax = next(node for node in result.model.graph.node if node.op_type == "Softmax")
    assert ranks(result.model)[softmax.input[0]] == 3


def test_an_input_of_high_rank_stays():
    model = parse("(float[2,3,2,3,2] x) => (float[2,3,2,3,2] y) { y = Sin(x) }")
    result = rewritten(model, enable=["lower-ranks"], target=device(max_rank=4))
    assert result.ops == ["Sin"]
    assert "lower rank" in result.log.skips[0].reason


def test_windows_of_an_image_of_dynamic_size():
    model = parse(
        """(float[n,h,w,3] x) => (float[?,?,?] y) {
        s = Shape(x)  picked = Gather(s, picks)  counts = Div(picked, by)
        split = Concat<axis=0>(counts, rest)
        target = Gather(split, order)  r = Reshape(x, target)  t = Transpose<perm=[0,1,3,2,4,5]>(r)
        u = Sigmoid(t)  y = Reshape(u, windows) }""",
        {"picks": np.array([0, 1, 2]), "by": np.array([1, 2, 2]), "rest": np.array([2, 3])}
        | {"order": np.array([0, 1, 3, 2, 3, 4]), "windows": np.array([-1, 4, 3])},
        opset=13,
    )
    feeds = [{"x": normal(*shape, 3)} for shape in ((2, 4, 6), (1, 2, 2))]
    settings = {"enable": ["lower-ranks"], "target": device(max_rank=4)}
    assert "--opset 14" in rewritten(model, **settings).log.skips[0].reason
    result = check(model, feeds=feeds, opset=14, **settings)
    assert max(ranks(result.model).values()) <= 4, result.log.skips
