"""A default run makes no form that some runtime fails on, and breaks no pattern that one fuses."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

import onnxfold
from tests.passes.layout.helpers import model_of
from tests.passes.test_respell import forms_in
from tests.support import ORT_ONLY, check, make_feed, normal, operators, parse

FOCUS = " ".join(
    f"p{r}{c} = Slice(x, {{{r},{c}}}, {{END,END}}, {{2,3}}, {{2,2}})" for r in "01" for c in "01"
)
FOCUS += " j = Concat<axis=1>(p00, p10, p01, p11)"
ROLL = "a = Slice(x, {2}, {6}, {1}) b = Slice(x, {0}, {2}, {1}) y = Concat<axis=1>(a, b)"
DENSE = "p{0} = MatMul({0}, W[4,4]) a{0} = Add(p{0}, W[4]) {1} = Tanh(a{0})"
BOTH_WAYS = 'r = GRU<hidden_size=3, direction="bidirectional">(x, W[2,9,4], W[2,9,3])'

# The form that onnxruntime alone would get, the types of x and y, and the body.
TEMPTING = [
    ("average-of-padding", "N,2,5>N,2,5", "p = Pad(x, {0,0,1,0,0,1}) y = AveragePool<kernel_shape=[3]>(p)"),
    ("compound-reduction", "N,5>N,1", "p = Mul(x, x) s = ReduceSum(p, {1}) y = Sqrt(s)"),
    ("conv-1d-uneven-pads", "N,2,5>N,3,5", "p = Pad(x, {0,0,2,0,0,0}) y = Conv(p, W[3,2,3])"),
    ("extreme-of-axes", "N,3,4>N,1,1", "a = ReduceMax(x, {2}) y = ReduceMax(a, {1})"),
    ("gemm-matrix-bias", "N,4>N,4", "p = MatMul(x, W[4,4]) s = Sin(x) y = Add(p, s)"),
    ("integer-clip", "N,4>N,4", "i = Cast<to=7>(x) a = Max(i, #-1) b = Min(a, #6) y = Cast<to=1>(b)"),
    ("log-softmax-underflow", "N,4>N,4",
     "m = ReduceMax(x, {1}) s = Sub(x, m) e = Exp(s) t = ReduceSum(e, {1}) l = Log(t) y = Sub(s, l)"),
    ("mish", "N,5>N,5", "s = Softplus(x) t = Tanh(s) y = Mul(t, x)"),
    ("rnn-layout", "5,1,4>5,1,6", BOTH_WAYS + " t = Transpose<perm=[0,2,1,3]>(r) y = Reshape(t, {0,0,-1})"),
    ("shape-of-some-axes", "N,5>N,3",
     "s = Shape(x) n = Gather(s, #0) u = Unsqueeze(n, {0}) t = Concat<axis=0>(u, {3}) y = Expand(W[3], t)"),
    ("space-to-depth", "1,3,4,6>1,12,2,3", FOCUS + " y = Relu(j)"),
    ("unsqueeze-axes", "N,5>N,5,1,1", "a = Unsqueeze(x, {2}) y = Unsqueeze(a, {3})"),
]  # fmt: skip


def graph(shapes, body, opset=18):
    x, y = shapes.split(">")
    return model_of(f"(float[{x}] x) => (float[{y}] y) {{ {body} }}", opset)


@pytest.mark.parametrize(("form", "shapes", "body"), TEMPTING, ids=[case[0] for case in TEMPTING])
def test_a_fragile_form_is_made_only_for_a_runtime_that_takes_it(form, shapes, body):
    model = graph(shapes, body)
    assert form not in forms_in(check(model).model)
    assert form in forms_in(check(model, target=ORT_ONLY).model)


def test_a_form_that_the_source_has_blocks_no_rule():
    model = graph("N,2,5>N,3,5", "c = Conv<pads=[2,0]>(x, W[3,2,3]) y = Mul(c, W[3,1])")
    assert check(model).ops == ["Conv"]


def test_strided_slices_join_the_next_conv():
    assert check(graph("N,3,8,6>N,2,4,3", FOCUS + " y = Conv<pads=[1,1,1,1]>(j, W[2,12,3,3], W[2])")).ops == [
        "Conv"
    ]


def test_a_row_becomes_a_vector_bias():
    result = check(graph("N,4>N,3", "p = MatMul(x, W[4,3]) y = Add(p, W[1,3])"))
    assert (result.ops, forms_in(result.model)) == (["Gemm"], set())


@pytest.mark.parametrize(
    ("shapes", "body", "op"),
    [
        ("N,6,16>N,6,16", ROLL, "Gather"),
        ("2,5,4>2,5,4", " ".join(DENSE.format(*ends) for ends in ("xb", "bc", "cy")), "Gemm"),
    ],
)
def test_no_list_is_gathered_and_no_batch_merged(shapes, body, op):
    assert op not in check(graph(shapes, body)).ops
    assert op in check(graph(shapes, body), target=ORT_ONLY).ops


def test_a_gru_keeps_its_constant_zero_state():
    text = "(float[5,1,4] x) => (float[5,1,1,3] y) { y = GRU<hidden_size=3>(x, w, r, , , h) }"
    model = parse(text, {"w": normal(1, 9, 4), "r": normal(1, 9, 3), "h": np.zeros((1, 1, 3), np.float32)})
    assert len(check(model).model.graph.node[0].input) == 6
    assert len(check(model, target=ORT_ONLY).model.graph.node[0].input) == 3


def test_an_rnn_of_dynamic_batch_keeps_its_zero_state():
    body = """s = Shape(x) n = Gather(s, {1}) t = Concat<axis=0>({1}, n, {3})
        h = ConstantOfShape<value=float[1] {0.0}>(t)
        y = LSTM<hidden_size=3>(x, W[1,12,4], W[1,12,3], , , h, h)"""
    assert "ConstantOfShape" in check(graph("5,N,4>5,1,N,3", body)).ops
    assert check(graph("5,N,4>5,1,N,3", body), target=ORT_ONLY).ops == ["LSTM"]


@pytest.mark.parametrize("ending", ["m = Mul(x, c) h = Div(m, six)", "m = Div(c, six) h = Mul(x, m)"])
def test_hard_swish_stays_whole_until_there_is_an_operator(ending):
    text = f"""(float[N,2,4,4] x) => (float[N,2,4,4] y)
        <float three = {{3}}, float six = {{6}}, float zero = {{0}}>
        {{ a = Add(x, three) c = Clip(a, zero, six) {ending} s = Mul(h, three) y = Conv(s, w) }}"""
    old, new = (parse(text, {"w": normal(2, 2, 1, 1)}, opset=opset) for opset in (13, 14))
    assert sorted(check(old).ops) == ["Add", "Clip", "Conv", "Div", "Mul"]
    assert check(old, target=ORT_ONLY).ops == ["HardSigmoid", "Mul", "Conv"]
    assert check(new).ops == ["HardSwish", "Conv"]


def layer(x, n):
    """One block of BERT, as PyTorch exports it."""
    heads = " ".join(
        f"{p}0{n} = MatMul({x}, w{p}{n}) {p}1{n} = Add(b{p}{n}, {p}0{n}) {p}2{n} = Reshape({p}1{n}, heads) "
        f"{p}{n} = Transpose<perm=[{perm}]>({p}2{n})"
        for p, perm in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3"))
    )
    return f"""{heads} s{n} = MatMul(q{n}, k{n}) t{n} = Div(s{n}, root) u{n} = Add(t{n}, bias)
        p{n} = Softmax<axis=3>(u{n}) c{n} = MatMul(p{n}, v{n}) d{n} = Transpose<perm=[0,2,1,3]>(c{n})
        e{n} = Reshape(d{n}, joined) o{n} = MatMul(e{n}, wo{n}) f{n} = Add(bo{n}, o{n}) g{n} = Add(f{n}, {x})
        h{n} = LayerNormalization(g{n}, ba{n}, bb{n}) i{n} = MatMul(h{n}, wi{n}) j{n} = Add(bi{n}, i{n})
        l{n} = Div(j{n}, sqrt2) m{n} = Erf(l{n}) n{n} = Add(m{n}, one) r{n} = Mul(j{n}, n{n})
        w{n} = Mul(r{n}, half) z{n} = MatMul(w{n}, wz{n}) a{n} = Add(bz{n}, z{n}) b{n} = Add(a{n}, h{n})
        y{n} = LayerNormalization(b{n}, bc{n}, bd{n})"""


def bert():
    numbers = {"one": 1, "half": 0.5, "sqrt2": 2**0.5, "root": 8**0.5, "lowest": -10000}
    weights = {name: np.float32(number) for name, number in numbers.items()}
    lists = {"heads": [0, 0, 2, 8], "joined": [0, 0, 16], "first": [1], "second": [2]}
    weights |= {name: np.array(items) for name, items in lists.items()}
    for seed, name in enumerate(f"{kind}{p}{n}" for kind in "wb" for p in "qkvoizabcd" for n in "AB"):
        if name[0] == "b" or name[1] not in "abcd":
            weights[name] = normal(*[16] * (2 if name[0] == "w" else 1), seed=seed) / 4
    text = f"""(float[N,T,16] x, int64[N,T] mask) => (float[N,T,16] yB) {{
        x0 = LayerNormalization(x, bcA, bdB) m1 = Unsqueeze(mask, first) m2 = Unsqueeze(m1, second)
        m3 = Cast<to=1>(m2) m4 = Sub(one, m3) bias = Mul(m4, lowest)
        {layer("x0", "A")} {layer("yA", "B")} }}"""
    return parse(text, weights, opset=17, ir=8)


def as_loaded(model, folder):
    """Count the operators that are left once onnxruntime has fused."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return Counter(operators(onnx.load(folder / "loaded.onnx")))


def quantized(model, folder, **options):
    quantize_dynamic(model, folder / "quantized.onnx", **options)
    return onnx.load(folder / "quantized.onnx")


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_model_fuses_no_worse_than_its_source(tmp_path, per_channel):
    source = quantized(bert(), tmp_path, per_channel=per_channel)
    feed = make_feed(source) | {"mask": np.ones((2, 3), np.int64)}
    before, after = as_loaded(source, tmp_path), as_loaded(check(source, feeds=[feed]).model, tmp_path)
    assert before["DynamicQuantizeMatMul"] and not before["MatMulInteger"] + before["Erf"]
    assert not after["MatMulInteger"] + after["Erf"]
    assert after.total() <= before.total()


def test_ort_tools_keeps_what_the_tools_match(tmp_path):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer", reason="it needs sympy")
    result = onnxfold.optimize(bert(), target="ort-tools", verify=False).model
    before, after = (as_loaded(quantized(model, tmp_path), tmp_path) for model in (bert(), result))
    assert all(
        after[op] == before[op] > 0 for op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "Gelu")
    )
    fused = optimizer.optimize_by_fusion(result, "bert", 2, 16)
    assert fused.get_fused_operator_statistics()["Attention"] == 2
