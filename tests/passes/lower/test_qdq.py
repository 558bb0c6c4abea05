import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxfold.target import Target
from scripts.runtime_version import IS_OLD_RUNTIME
from tests.support import check, normal, parse, rewritten, run

ON = {"enable": ["lower-qdq"]}
RANGES = {
    TensorProto.UINT8: (0, 255), TensorProto.INT8: (-128, 127), TensorProto.UINT16: (0, 65535),
    TensorProto.INT16: (-32768, 32767), TensorProto.UINT4: (0, 15), TensorProto.INT4: (-8, 7),
}  # fmt: skip
PACKED = (TensorProto.UINT4, TensorProto.INT4)


def assert_same_bits(model, feed, expected=None, **selection):
    result = rewritten(model, **(selection or ON))
    assert not [op for op in result.ops if op.endswith("Linear")], result.log.skips
    onnx.checker.check_model(result.model, full_check=True)
    for want, got in zip(expected or run(model, feed), run(result.model, feed), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
        assert got.tobytes() == want.tobytes()
    return result


def random_parameters(rng, opset, shape):
    """Return attributes, the shape of the scale, and a function that spreads it over the input."""
    axis = int(rng.integers(-len(shape), len(shape)))
    kind = rng.choice(["tensor", "axis", "block"][: 1 + (opset >= 13) + (opset >= 21)])
    if kind == "tensor":
        return {}, [(), (1,)][rng.integers(2)], lambda p: p.reshape(())
    if kind == "axis":
        return (
            {"axis": axis},
            (shape[axis],),
            lambda p: p.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape))),
        )
    block, sizes = int(rng.integers(2, 4)), list(shape)
    sizes[axis] = -(-shape[axis] // block)
    return (
        {"axis": axis, "block_size": block},
        tuple(sizes),
        lambda p: p.take(np.arange(shape[axis]) // block, axis),
    )


def by_the_spec(arrays, spread, integer):
    """Return q and y, computed in float32 and in integers."""
    scale = spread(arrays["scale"]).astype(np.float32)
    zero = spread(arrays["zero"]).astype(np.int32) if "zero" in arrays else 0
    if "q" in arrays:
        q = arrays["q"].astype(np.int32)
    else:
        q = np.clip(np.rint(arrays["x"].astype(np.float32) / scale) + zero, *RANGES[integer]).astype(np.int32)
    y = ((q - zero).astype(np.float32) * scale).astype(arrays["scale"].dtype)
    return {"q": q.astype(helper.tensor_dtype_to_np_dtype(integer)), "y": y}


def random_case(seed):
    """Return a model, its feed, the outputs by the spec, and whether the form is a plain one."""
    rng = np.random.default_rng(seed)
    opset = int(rng.choice([10, 11, 13, 19, 21, 21, 21]))
    integer = int(rng.choice(list(RANGES)[: 6 if opset >= 21 else 2]))
    real = np.float16 if opset >= 19 and rng.random() < 0.3 else np.float32
    (low, high), shape = RANGES[integer], tuple(rng.integers(4, 9, rng.integers(1, 4)).tolist())
    attributes, sizes, spread = random_parameters(rng, opset, shape)
    scale = np.asarray(rng.uniform(0.01, 0.4, sizes), real)
    levels = rng.integers(low, high + 1, sizes) * (rng.random() < 0.8)
    arrays = {"scale": scale, "zero": np.asarray(levels).astype(helper.tensor_dtype_to_np_dtype(integer))}
    # Half of the values are ties, and some lie beyond both ends.
    steps = rng.integers(low - high, high - low, shape) + np.where(
        rng.random(shape) < 0.5, 0.5, rng.random(shape)
    )
    steps.flat[:4] = [-0.25, np.inf, -np.inf, -0.5]
    arrays["x"] = (steps * spread(scale)).astype(real)
    form = "pair" if integer in PACKED else rng.choice(["pair", "both", "quantize", "dequantize"])
    has_zero = rng.random() < 0.7 or (opset < 21 and integer != TensorProto.UINT8)
    operands = ["scale", "zero"][: 1 + has_zero]
    chosen = {"output_dtype": integer} if opset >= 21 and not has_zero else {}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", *operands], ["q"], **attributes, **chosen),
        helper.make_node("DequantizeLinear", ["q", *operands], ["y"], **attributes),
    ]
    types = {"q": integer, "y": helper.np_dtype_to_tensor_dtype(np.dtype(real))}
    outputs = {"pair": ["y"], "both": ["q", "y"], "quantize": ["q"], "dequantize": ["y"]}[form]
    if form == "dequantize":
        nodes, arrays["q"] = nodes[1:], rng.integers(low, high + 1, shape).astype(arrays["zero"].dtype)
    nodes = nodes[:1] if form == "quantize" else nodes
    arrays = {name: array for name, array in arrays.items() if any(name in node.input for node in nodes)}
    chances = {"x": 0.8, "q": 0.7, "scale": 0.3, "zero": 0.3 * (integer not in PACKED)}
    feed = {name: array for name, array in arrays.items() if rng.random() < chances[name]}
    dynamic = rng.random() < 0.4
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(a.dtype),
            [None] * a.ndim if dynamic and name in "xq" else a.shape,
        )
        for name, a in feed.items()
    ]
    results = [helper.make_tensor_value_info(name, types[name], [None] * len(shape)) for name in outputs]
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feed]
    graph = helper.make_graph(nodes, "g", inputs, results, constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    expected = by_the_spec(arrays, spread, integer)
    is_plain = real is np.float32 and "block_size" not in attributes and integer not in PACKED
    return model, feed, [expected[name] for name in outputs], is_plain


@pytest.mark.parametrize("seed", range(150))
def test_same_bits_as_onnxruntime(seed):
    model, feed, expected, is_plain = random_case(seed)
    # The other kernels once truncated and wrapped at infinity, which folding would take over.
    trusted = is_plain or not IS_OLD_RUNTIME
    assert_same_bits(model, feed, expected, **(ON if seed % 3 and trusted else {"only": ["lower-qdq"]}))
    if trusted:
        assert [array.tobytes() for array in run(model, feed)] == [array.tobytes() for array in expected]


def pair(before="", after="", opset=18):
    weights = {"s": np.float32(0.037), "z": np.int8(-3), "k": np.float32(1.7)}
    return parse(
        f"""(float[n] x) => (float[n] y) {{ a = {before or "Identity(x)"}  q = QuantizeLinear(a, s, z)
            d = DequantizeLinear(q, s, z)  y = {after or "Identity(d)"} }}""",
        weights,
        opset=opset,
    )


TIES = {"x": ((np.arange(-600, 600) / 2) * np.float32(0.037)).astype(np.float32)}


def test_a_pair_needs_no_integer_tensor():
    assert assert_same_bits(pair(), TIES).ops == ["Div", "Round", "Add", "Clip", "Sub", "Mul"]


@pytest.mark.parametrize("op", ["Mul", "Div", "Add", "Max"])
def test_neighbours_are_not_merged_into_the_arithmetic(op):
    assert_same_bits(pair(f"{op}(x, k)", f"{op}(d, k)"), TIES)


def test_the_arithmetic_stays_float32_in_a_float16_model():
    assert_same_bits(pair(), TIES, enable=["lower-qdq", "convert-fp16"])


def test_rounds_by_addition_where_the_target_lacks_round():
    result = assert_same_bits(pair(), TIES, target=Target("t", denied=frozenset({"Round"})), **ON)
    assert "Round" not in result.ops


@pytest.mark.parametrize("constant", [True, False])
def test_int32_bias(constant):
    bias = np.array([2**24 + 1, -(2**31), 2**31 - 1, 12345], np.int32)
    model = parse(
        f"({'' if constant else 'int32[4] b'}) => (float[4] y) {{ y = DequantizeLinear<axis=0>(b, s) }}",
        {"s": np.abs(normal(4))} | ({"b": bias} if constant else {}),
    )
    assert_same_bits(model, {} if constant else {"b": bias})


def test_int32_input():
    """onnxruntime has no kernel for it."""
    model = parse(
        "(int32[n] x) => (int8[n] y) { y = QuantizeLinear(x, s, z) }", {"s": np.float32(2), "z": np.int8(1)}
    )
    (y,) = run(rewritten(model, **ON).model, {"x": np.array([1, 3, 5, -3, 999, -999], np.int32)})
    np.testing.assert_array_equal(y, np.array([1, 3, 3, -1, 127, -128], np.int8), strict=True)


@pytest.mark.parametrize(
    ("x_type", "attribute", "precision"),
    [("float16", "", np.float16), ("float", "", np.float16), ("float16", "<precision=1>", np.float32)],
)
def test_precision_of_the_division(x_type, attribute, precision):
    """From opset 23 the scale's type decides, unless `precision` does."""
    scale = np.float16(0.013)
    model = parse(
        f"({x_type}[n] x) => (int16[n] y) {{ y = QuantizeLinear{attribute}(x, s, z) }}",
        {"s": scale, "z": np.int16(0)},
        opset=23,
    )
    x = (normal(500) * 90).astype(np.float16 if x_type == "float16" else np.float32)
    (y,) = run(rewritten(model, **ON).model, {"x": x})
    np.testing.assert_array_equal(y, np.rint(x.astype(precision) / scale.astype(precision)).astype(np.int16))


def test_output_type_of_dequantize():
    scale, x = np.float32(0.01337), np.arange(-3000, 3000, dtype=np.int16)
    model = parse(
        "(int16[n] x) => (float16[n] y) { y = DequantizeLinear<output_dtype=10>(x, s) }",
        {"s": scale},
        opset=23,
    )
    (y,) = run(rewritten(model, **ON).model, {"x": x})
    np.testing.assert_array_equal(y, (x * scale).astype(np.float16), strict=True)


@pytest.mark.parametrize("x", [normal(999), np.abs(normal(50)), -np.abs(normal(50)), np.zeros(4, np.float32)])
def test_dynamic_quantize(x):
    model = parse("(float[n] x) => (uint8[n] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }")
    assert_same_bits(model, {"x": x})


def test_the_operators_of_onnxruntime():
    model = parse(
        """(float[n] x) => (uint16[n] q, float[n] y)
        { q = com.microsoft.QuantizeLinear(x, s, z)  y = com.microsoft.DequantizeLinear(q, s, z) }""",
        {"s": np.float32(0.037), "z": np.uint16(300)},
        opset=17,
        domains=["com.microsoft"],
    )
    assert_same_bits(model, TIES)


def test_large_weights_become_floats_and_the_growth_is_told():
    weights = {"w": (normal(512, 1024) * 40).astype(np.int8), "s": np.abs(normal(1024))}
    model = parse(
        "(float[n,512] x) => (float[n,1024] y) { d = DequantizeLinear(w, s)  y = MatMul(x, d) }", weights
    )
    result = check(model, **ON)
    assert result.ops == ["MatMul"]
    assert list(result.log.notes) == [
        "lower-qdq stores quantized weights as floats: the file grows by 1.5 MiB."
    ]


def test_float8_is_left_alone():
    model = parse(
        "(float[n] x) => (float8e4m3fn[n] y) { y = QuantizeLinear<output_dtype=17>(x, s) }",
        {"s": np.float32(2)},
        opset=21,
    )
    assert [skip.reason for skip in rewritten(model, **ON).log.skips] == ["float8e4m3fn is no integer type"]


def test_a_scale_of_the_wrong_length_is_left_alone():
    model = parse(
        "() => (float[2,3] y) { y = DequantizeLinear(w, s) }", {"w": np.ones((2, 3), np.int8), "s": normal(2)}
    )
    assert "does not suit" in rewritten(model, **ON).log.skips[0].reason
