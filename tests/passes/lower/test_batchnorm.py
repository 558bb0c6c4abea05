import numpy as np
import onnx
import pytest

from tests.support import assert_same, check, normal, parse, rewritten, run

PASSES = ("lower-batchnorm", "batchnorm-to-conv", "batchnorm-4d")
TYPES = {np.float32: "float", np.float16: "float16", np.float64: "double"}


def spelt(shape):
    return ",".join(map(str, shape))


def batchnorm(shape, sizes, attributes="", opset=15, variable=(), dtype=np.float32, **changed):
    arrays = {name: normal(*sizes, seed=seed, dtype=dtype) for seed, name in enumerate("gbmv")}
    arrays = arrays | {"v": np.abs(arrays["v"]) + dtype(0.1)} | changed
    inputs = "".join(f", {TYPES[dtype]}[{spelt(sizes)}] {name}" for name in variable)
    tensor = f"{TYPES[dtype]}[{spelt(shape)}]"
    node = f"BatchNormalization<epsilon=0.01 {attributes}>(x, g, b, m, v)"
    text = f"({tensor} x {inputs}) => ({tensor} y) {{ y = {node} }}"
    return parse(text, {k: v for k, v in arrays.items() if k not in variable}, opset=opset), arrays


def by_the_spec(x, arrays):
    g, b, m, v = (
        a.astype(np.float64).reshape(a.shape + (1,) * (x.ndim - 1 - a.ndim)) for a in arrays.values()
    )
    return ((x - m) / np.sqrt(v + 0.01) * g + b).astype(x.dtype)


def ranks_at(model, op):
    inferred = onnx.shape_inference.infer_shapes(model).graph
    ranks = {v.name: len(v.type.tensor_type.shape.dim) for v in [*inferred.input, *inferred.value_info]}
    return [ranks[node.input[0]] for node in model.graph.node if node.op_type == op]


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("name", PASSES)
def test_random_forms(name, seed):
    rng = np.random.default_rng(seed)
    shape, opset = rng.integers(1, 5, 2 + seed % 4).tolist(), int(rng.choice([7, 8, 9, 14, 15, 21]))
    per_activation = opset < 9 and rng.random() < 0.7
    variable = [name for name in "gbmv" if rng.random() < 0.2]
    declared = [size if rng.random() < 0.6 else f"d{axis}" for axis, size in enumerate(shape)]
    sizes = shape[1:] if per_activation else shape[1:2]
    model, arrays = batchnorm(declared, sizes, ", spatial=0" * per_activation, opset, variable)
    x = normal(*shape)
    feed = {"x": x} | {name: arrays[name] for name in variable}
    result = check(model, feeds=[feed], **{"only" if seed % 3 == 0 else "enable": [name]})
    assert_same(by_the_spec(x, arrays), run(result.model, feed)[0])
    assert ranks_at(result.model, "BatchNormalization") == (
        [max(len(shape), 4)] if name == "batchnorm-4d" else []
    )
    assert result.counts["Conv"] == (name == "batchnorm-to-conv")


@pytest.mark.parametrize("shape", [("n", 3), ("n", 3, "t"), ("n", 3, 4, 5), (2, 3, 4, 5, 6)])
def test_one_mul_and_one_add(shape):
    assert check(batchnorm(shape, [3])[0], enable=["lower-batchnorm"]).ops == ["Mul", "Add"]


@pytest.mark.parametrize("shape", [("n", 3), ("n", 3, 4), ("n", 3, 4, 5), ("n", 3, 4, 5, 6)])
def test_the_conv_is_depthwise_and_4d(shape):
    result = check(batchnorm(shape, [3])[0], enable=["batchnorm-to-conv"])
    (conv,) = [node for node in result.model.graph.node if node.op_type == "Conv"]
    assert result.weight(conv.input[1]).shape == (3, 1, 1, 1)
    assert len(result.ops) == (1 if len(shape) == 4 else 3)


@pytest.mark.parametrize("opset", [7, 15])
@pytest.mark.parametrize("rank", [3, 4, 5])
@pytest.mark.parametrize("name", PASSES)
def test_any_axis_may_be_empty(name, rank, opset):
    model, _ = batchnorm(("n", 3, *"hwd")[:rank], [3], opset=opset)
    full = normal(*(2, 3, 4, 2, 5)[:rank])
    feeds = [{"x": full}] + [{"x": full.take([], axis)} for axis in range(rank) if axis != 1]
    result = check(model, feeds=feeds, enable=[name])
    assert result.counts["Conv"] == (name == "batchnorm-to-conv")


def test_a_promise_of_no_empty_axis_saves_the_slice():
    options = {"batchnorm-to-conv": {"nonempty": True}}
    assert check(batchnorm(("n", 3, "h", "w"), [3])[0], enable=options, options=options).ops == ["Conv"]


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("flat", [3, 12])
def test_per_activation_mode_with_flat_statistics(name, flat):
    model, arrays = batchnorm(("n", 3, 4), [flat], ", spatial=0", opset=7)
    x, shaped = normal(2, 3, 4), {key: array.reshape(3, -1) for key, array in arrays.items()}
    assert_same(by_the_spec(x, shaped), run(rewritten(model, enable=[name]).model, {"x": x})[0])


@pytest.mark.parametrize("name", PASSES[:2])
@pytest.mark.parametrize(("mean", "casts"), [(0, 0), (1000, 2)])
def test_float16_is_widened_where_the_shift_would_swamp_the_result(name, mean, casts):
    model, arrays = batchnorm((5, 3), [3], dtype=np.float16, m=np.full(3, mean, np.float16))
    x, result = (normal(5, 3) + mean).astype(np.float16), rewritten(model, enable=[name])
    assert result.counts["Cast"] == casts
    assert_same(by_the_spec(x, arrays), run(result.model, {"x": x})[0])


def test_a_negative_variance_still_gives_nan():
    model, _ = batchnorm((2, 3), [3], v=np.array([1, -1, 2], np.float32))
    assert "BatchNormalization" not in check(model, enable=["lower-batchnorm"]).ops


def test_double():
    model, _ = batchnorm((2, 3), [3], dtype=np.float64)
    assert check(model, enable=["lower-batchnorm"], rtol=1e-12).ops == ["Mul", "Add"]
    assert "no Conv for double" in check(model, enable=["batchnorm-to-conv"]).log.skips[0].reason


@pytest.mark.parametrize("name", PASSES)
def test_training_mode_is_left_alone(name):
    model = parse(
        "(float[2,3] x) => (float[2,3] y) { y, a, b = BatchNormalization<training_mode=1>(x, p, p, p, p) }",
        {"p": np.ones(3, np.float32)},
    )
    assert "training mode" in check(model, enable=[name]).log.skips[0].reason


@pytest.mark.parametrize("name", PASSES)
def test_folding_into_a_conv_comes_first(name):
    model = parse(
        "(float[1,2,5] x) => (float[1,3,3] y) { c = Conv(x, w)  y = BatchNormalization(c, p, p, p, p) }",
        {"w": normal(3, 2, 3), "p": np.abs(normal(3))},
    )
    assert check(model, enable=[name]).ops == ["Conv"]
