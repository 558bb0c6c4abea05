import numpy as np
import pytest

from tests.support import check, make_feed, normal, parse, rewritten

ON = {"enable": ["matmul-to-conv"]}
LAYOUT_CHANGES = {"Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}


def lowered(model, **selection):
    result = check(model, **(selection if "only" in selection else ON | selection))
    assert not {"MatMul", "Gemm"} & set(result.ops), result.log.skips
    return result


def single(node, shapes, constant, rank, rng, opset):
    """One node on operands of these shapes, some of whose sizes other than 1 are declared dynamic."""

    def declared(shape):
        sizes = ",".join(str(size) if size == 1 or rng.random() < 0.6 else "?" for size in shape)
        return f"float[{sizes}]" if shape else "float"

    arrays = {name: normal(*shape, seed=index) for index, (name, shape) in enumerate(shapes.items())}
    feed = {name: array for name, array in arrays.items() if name not in constant}
    inputs = ", ".join(f"{declared(array.shape)} {name}" for name, array in feed.items())
    output = f"float[{','.join('?' * rank)}]" if rank else "float"
    weights = {name: array for name, array in arrays.items() if name in constant}
    return parse(f"({inputs}) => ({output} y) {{ y = {node} }}", weights, opset=opset), feed


@pytest.mark.parametrize("seed", range(80))
def test_random_matmul(seed):
    rng = np.random.default_rng(seed)
    k, n = rng.integers(1, 5, 2).tolist()
    data = (*rng.integers(1, 4, rng.integers(0, 5)).tolist(), k)
    weights = [(k, n), (k, n), (k, n), (k,), (1, k, n), (1, 1, k, n)][rng.integers(6)]
    shapes, constant = {"a": data, "b": weights}, rng.choice(["b", "b", ""])
    if rng.random() < 0.25:
        shapes = {"a": (*weights[:-2], *weights[:-3:-1]), "b": (*data[:-2], *data[:-3:-1])}
        constant = "a"
    rank = np.matmul(np.zeros(shapes["a"]), np.zeros(shapes["b"])).ndim
    model, feed = single("MatMul(a, b)", shapes, constant, rank, rng, rng.choice([7, 9, 11, 13, 18]))
    result = lowered(model, feeds=[feed], **({"only": ON["enable"]} if seed % 2 else {}))
    assert result.counts["Conv"] == 1


@pytest.mark.parametrize("seed", range(60))
def test_random_gemm(seed):
    rng = np.random.default_rng(seed)
    (m, k, n), (flip_a, flip_b) = rng.integers(1, 5, 3).tolist(), rng.integers(0, 2, 2).tolist()
    shapes = {"a": (k, m) if flip_a else (m, k), "b": (n, k) if flip_b else (k, n)}
    opset = int(rng.choice([7, 9, 11, 13, 18]))
    if opset < 11 or rng.random() < 0.8:
        shapes["c"] = [(n,), (1, n), (m, n), (m, 1), (1,), ()][rng.integers(6)]
    alpha, beta = rng.choice([1.0, 1.0, 0.3]), rng.choice([1.0, 1.0, -0.7, 0.0])
    node = f"Gemm<alpha={alpha}, beta={beta}, transA={flip_a}, transB={flip_b}>({', '.join(shapes)})"
    model, feed = single(node, shapes, rng.choice(["bc", "bc", "b", "c", "", "ac"]), 2, rng, opset)
    result = lowered(model, feeds=[feed], **({"only": ON["enable"]} if seed % 2 else {}))
    assert result.counts["Conv"] == 1


WEIGHTS = {
    "w1": normal(4, 6), "b1": normal(6), "w2": normal(6, 4), "b2": normal(4), "w3": normal(4, 6, seed=1),
    "half": np.float32(0.5), "last": np.array([-1]), "s": np.float32(0.05), "z": np.int8(2),
}  # fmt: skip
MLPS = {
    "plain": "a = MatMul(x, w1)  b = Add(a, b1)  c = Relu(b)  d = MatMul(c, w2)  y = Add(d, b2)",
    "gelu": "a = MatMul(x, w1)  e = Erf(a)  f = Add(e, half)  c = Mul(a, f)  y = MatMul(c, w2)",
    "gated": "a = MatMul(x, w1)  g = MatMul(x, w3)  h = Sigmoid(g)  c = Mul(a, h)  y = MatMul(c, w2)",
    "residual": """a = MatMul(x, w1)  b = Tanh(a)  c = MatMul(b, w2)  r = Add(x, c)
        d = MatMul(r, w3)  e = PRelu(d, b1)  f = MatMul(e, w2)  y = Add(r, f)""",
    "along features": """a = MatMul(x, w1)  m = ReduceMax(a, last)  b = Sub(a, m)  c = Softmax(b)
        p, q = Split<axis=-1, num_outputs=2>(c)  d = Concat<axis=-1>(q, p)  y = MatMul(d, w2)""",
}


@pytest.mark.parametrize("selection", [{}, {"only": ON["enable"]}], ids=["default", "alone"])
@pytest.mark.parametrize("leading", ["n", "n,5", "n,t", "2,3,5", "n,2,t,2"])
@pytest.mark.parametrize("kind", MLPS)
def test_layout_changes_at_the_two_ends_only(kind, leading, selection):
    model = parse(f"(float[{leading},4] x) => (float[{leading},4] y) {{ {MLPS[kind]} }}", WEIGHTS)
    ops = lowered(model, **selection).ops
    convs = [index for index, op in enumerate(ops) if op == "Conv"]
    assert not LAYOUT_CHANGES & set(ops[convs[0] : convs[-1]]), ops
    assert sum(op in LAYOUT_CHANGES for op in ops) <= 4, ops


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_the_steps_of_a_gru_add_no_layout_changes(direction):
    count = 1 + (direction == "bidirectional")

    def changes(steps):
        model = parse(
            f"""(float[{steps},n,4] x) => (float[{steps},{count},n,3] y)
            {{ y = GRU<hidden_size=3, direction="{direction}">(x, w, r) }}""",
            {"w": normal(count, 9, 4), "r": normal(count, 9, 3)},
        )
        return sum(op in LAYOUT_CHANGES for op in lowered(model, enable=[*ON["enable"], "unroll-rnn"]).ops)

    assert changes(12) == changes(6)


def test_the_bias_joins_the_conv():
    model = parse(f"(float[n,4] x) => (float[n,4] y) {{ {MLPS['plain']} }}", WEIGHTS)
    assert lowered(model).ops[1:-1] == ["Conv", "Relu", "Conv"]


def test_a_value_between_layers_can_be_an_output_too():
    model = parse(f"(float[2,5,4] x) => (float[2,5,4] y, float[2,5,6] c) {{ {MLPS['plain']} }}", WEIGHTS)
    assert lowered(model).counts["Transpose"] == 3


@pytest.mark.parametrize("dims", [{"n": 0, "t": 3}, {"n": 2, "t": 0}, {"n": 0, "t": 0}, {"n": 2, "t": 3}])
@pytest.mark.parametrize("opset", [7, 13, 14])
def test_empty_inputs(dims, opset):
    model = parse(f"(float[n,t,4] x) => (float[n,t,4] y) {{ {MLPS['plain']} }}", WEIGHTS, opset=opset)
    lowered(model, feeds=[make_feed(model, **dims)])


def test_a_dynamic_axis_is_the_width_if_it_is_never_empty():
    model = parse("(float[n,t,4] x) => (float[n,t,6] y) { y = MatMul(x, w1) }", WEIGHTS)
    assert lowered(model, options={"matmul-to-conv": {"nonempty": True}}).counts["Transpose"] == 2


def test_unknown_rank():
    model = parse(
        "(float[n,3,4] v, int64[k] shape) => (float[?,?] y) { x = Reshape(v, shape)  y = MatMul(x, w1) }",
        WEIGHTS,
    )
    lowered(model, feeds=[{"v": normal(2, 3, 4), "shape": np.array([6, 4])}])


def producers(model):
    return {name: node for node in model.graph.node for name in node.output}


@pytest.mark.parametrize(
    ("attributes", "sizes"),
    [("", ()), ("<axis=1>", (6,)), ("<axis=-2>", (4,)), ("<axis=0, block_size=2>", (2, 6))],
)
@pytest.mark.parametrize("stored", ["w = Identity(levels)", "w = QuantizeLinear{}(w1, ws, wz)"])
def test_quantized_weights_stay_quantized(stored, attributes, sizes):
    weights = {
        "levels": (normal(4, 6) * 40).astype(np.int8),
        "ws": np.abs(normal(*sizes)),
        "wz": np.ones(sizes, np.int8),
    }
    model = parse(
        f"""(float[n,5,4] x) => (float[n,5,6] y)
        {{ {stored.format(attributes)}  d = DequantizeLinear{attributes}(w, ws, wz)  y = MatMul(x, d) }}""",
        WEIGHTS | weights,
        opset=21,
    )
    result = lowered(model)
    (conv,) = [node for node in result.model.graph.node if node.op_type == "Conv"]
    assert producers(result.model)[conv.input[1]].op_type == "DequantizeLinear"
    assert result.counts["Transpose"] == 2


@pytest.mark.parametrize("leading", ["n", "n,5", "n,t"])
def test_q_and_dq_stay_beside_the_conv(leading):
    model = parse(
        f"""(float[{leading},4] x) => (float[{leading},4] y) {{
            q0 = QuantizeLinear(x, s, z)  d0 = DequantizeLinear(q0, s, z)  a = MatMul(d0, w1)
            q1 = QuantizeLinear(a, s, z)  d1 = DequantizeLinear(q1, s, z)  b = MatMul(d1, w2)
            q2 = QuantizeLinear(b, s, z)  y = DequantizeLinear(q2, s, z) }}""",
        WEIGHTS,
    )
    ops = [op for op in lowered(model).ops if op not in ("Shape", "Slice", "Concat")]
    start = ops.index("Conv") - 1
    assert ops[start : start + 6] == ["DequantizeLinear", "Conv", "QuantizeLinear"] * 2


def test_layers_go_on_sharing_their_weights():
    text = "(float[n,96] x) => (float[n,96] y) { a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w) }"
    result = lowered(parse(text, {"w": normal(96, 96)}))
    assert len({node.input[1] for node in result.model.graph.node if node.op_type == "Conv"}) == 1


def test_a_copy_of_tied_weights_is_told():
    text = "(int64[n] i) => (float[n,96] y) { a = Gather(w, i)  y = Gemm<transB=1>(a, w) }"
    assert "grows by 36.0 KiB" in "".join(lowered(parse(text, {"w": normal(96, 96)})).log.notes)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ("float[2,3,4] a, float[2,4,3] b", "several matrices"),
        ("float[n,3,4] a, float[n,4,3] b", "--dim n=N"),
        ("int32[2,3,4] a, int32[4,3] b", "no Conv for int32"),
        ("double[2,3,4] a, double[4,3] b", "no Conv for double"),
    ],
)
def test_left_alone(inputs, reason):
    result = rewritten(parse(f"({inputs}) => (y) {{ y = MatMul(a, b) }}"), **ON)
    assert result.ops == ["MatMul"]
    assert reason in result.log.skips[0].reason


@pytest.mark.parametrize(("shape", "moves"), [("n,4", 2), ("2,2,2,3,4", 2), ("n,3,4", 8)])
@pytest.mark.parametrize("norm", ["LayerNormalization(h, g, g)", "RMSNormalization(h, g)"])
def test_a_normalization_stays_in_the_layout_where_that_has_no_width(shape, moves, norm):
    text = f"""(float[{shape}] x) => (float[{shape}] y) {{
        h = MatMul(x, w) a = {norm} r = Relu(a) y = MatMul(r, u) }}"""
    model = parse(text, {"w": normal(4, 8), "u": normal(8, 4), "g": normal(8)}, opset=23, ir=11)
    assert len(lowered(model).ops) == 4 + moves


def test_a_lowered_quantizer_after_a_product_needs_no_integers():
    text = """(float[n,4] x) => (float[n,8] y) {
        h = MatMul(x, w) q = QuantizeLinear(h, s) y = DequantizeLinear(q, s) }"""
    model = parse(text, {"w": normal(4, 8), "s": np.float32(0.3)})
    assert "Cast" not in check(model, enable=["matmul-to-conv", "lower-qdq"]).ops


@pytest.mark.parametrize("dims", ["a,b,4", "a,b,c,4", "a,b,c,d,e,4"])
@pytest.mark.parametrize("empty", "abce")
def test_an_empty_axis_costs_one_tile_before_opset_14(dims, empty):
    model = parse(
        f"(float[{dims}] x) => (float[{dims}] y) {{ y = MatMul(x, w) }}", {"w": normal(4, 4)}, opset=13
    )
    result = lowered(model, feeds=[make_feed(model), make_feed(model, **{empty: 0})])
    assert result.counts["Tile"] == 1
    assert "--opset 14" in " ".join(result.log.notes)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = MatMul(x, w) q = QuantizeLinear<output_dtype=17>(a, s) y = DequantizeLinear(q, s)",
        "a = MatMul(x, w) q = Cast<to=17>(a) y = DequantizeLinear(q, s)",
        "q = QuantizeLinear<output_dtype=17>(x, s) d = DequantizeLinear(q, s) y = MatMul(d, w)",
    ],
)
def test_float8_is_never_moved(nodes):
    weights = {"w": np.eye(4, dtype=np.float32)[::-1] * 2, "s": np.float32(0.25)}
    result = lowered(parse(f"(float[2,4] x) => (float[2,4] y) {{ {nodes} }}", weights, opset=21))
    assert [node.op_type for node in result.model.graph.node if "q" in node.input] == ["DequantizeLinear"]


def test_a_later_layer_may_get_an_empty_axis():
    text = """(float[N,1,4] x, float[N,S,4] p) => (float[N,S,3] y) {
        a = MatMul(x, w) b = Add(a, p) c = Relu(b) y = MatMul(c, v) }"""
    model = parse(text, {"w": normal(4, 4), "v": normal(4, 3)})
    assert lowered(model, feeds=[make_feed(model), make_feed(model, S=0)]).counts["Conv"] == 2


def test_a_dynamic_number_of_columns_may_be_zero():
    model = parse("(float[N,2,2,2,4] x, float[4,K] w) => (float[N,2,2,2,K] y) { y = MatMul(x, w) }", opset=13)
    assert lowered(model, feeds=[make_feed(model), make_feed(model, K=0)]).counts["Conv"] == 1


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize("empty", "NSKM")
def test_any_axis_of_either_operand_may_be_empty(empty, opset):
    model = parse("(float[N,S,K] a, float[K,M] b) => (float[N,S,M] y) { y = MatMul(a, b) }", opset=opset)
    lowered(model, feeds=[make_feed(model, **{empty: 0})])
