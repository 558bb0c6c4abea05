import numpy as np
import onnx
import pytest

import onnxfold
from tests.support import assert_same, make_feed, normal, operators, parse, run

NET = parse(
    """(float[batch,4,length] x, float[batch,1,1] gain, int64 rate)
    => (float[batch,?] y, float[batch,4,length] s) {
    s = Sin(x)
    c = Conv(s, w)
    fast = Equal(rate, high)
    g = If(fast) <then_branch = a () => (float[?,?,?] p) { p = Mul(c, gain) },
                  else_branch = b () => (float[?,?,?] q) { q = Cos(c) }>
    y = Flatten(g) }""",
    {"w": normal(2, 4, 3), "high": np.int64(16000)},
)


def interface(model):
    def dims(info):
        return [dim.dim_param or dim.dim_value or "?" for dim in info.type.tensor_type.shape.dim]

    return {info.name: dims(info) for info in [*model.graph.input, *model.graph.output]}


def edited(model=NET, **options):
    before = model.SerializeToString()
    result = onnxfold.optimize(model, strict=True, debug=True, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result.model, full_check=True)
    return result.model


def test_fixed_sizes_reach_the_inputs_and_outputs():
    found = interface(edited(input_shape="x:-1,4,9", dim="batch=3"))
    assert found == {"x": [3, 4, 9], "gain": [3, 1, 1], "rate": [], "y": [3, 14], "s": [3, 4, 9]}


def test_a_pinned_input_goes_and_takes_its_if_along():
    model = edited(pin="rate=16000")
    assert "rate" not in interface(model)
    assert operators(model) == ["Sin", "Conv", "Mul", "Flatten"]


def test_cutting_keeps_what_lies_between():
    model = edited(inputs="s", outputs="c")
    assert (operators(model), interface(model)) == (
        ["Conv"],
        {"s": ["batch", 4, "length"], "c": ["batch", 2, "?"]},
    )


def test_cutting_at_inputs_keeps_the_others_that_are_needed():
    assert list(interface(edited(inputs="c", outputs="y"))) == ["c", "gain", "rate", "y"]


def test_frozen_initializers_fold_and_a_default_run_says_how():
    model = parse("(float[2] x, float[2] k) => (float[2] y) { n = Sin(k) y = Add(x, n) }", {"k": normal(2)})
    assert "--freeze-initializers" in " ".join(
        onnxfold.optimize(model, verify=False).report["models"][0]["notes"]
    )
    frozen = edited(model, freeze_initializers=True)
    assert (operators(frozen), list(interface(frozen))) == (["Add"], ["x", "y"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2", [2, 2]), ("1,-2.5", [1, -2.5]), ("[0.5, 1e3]", [0.5, 1000]), ([3, 4], [3, 4])],
)
def test_pins_as_people_type_them(text, expected):
    model = parse("(float[2] x, float[2] k) => (float[2] y) { y = Add(x, k) }")
    pinned = onnxfold.optimize(model, pin={"k": text}, verify=False).model
    assert run(pinned, {"x": np.zeros(2, np.float32)})[0].tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": "xx:1,4,9"}, "no input 'xx'. Did you mean 'x'"),
        ({"input_shape": "x:1,4"}, "has 3 dims, not 2"),
        ({"input_shape": "x:1,5,9"}, "axis 1 of 'x' cannot change, since Conv .* exactly 4"),
        ({"input_shape": "x:1,4,2"}, "Conv .* window does not fit"),
        (
            {"input_shape": ["x:2,4,9", "gain:3,1,1"], "pin": "rate=16000"},
            r"Mul .* \[2, 2, 7\] and \[3, 1, 1\]",
        ),
        ({"dim": "bach=1"}, "Did you mean 'batch'"),
        ({"pin": "rate=0.5"}, "int64, which cannot hold"),
        ({"pin": "rate=fast"}, "expected a number"),
        ({"pin": "gain=1"}, r"shape \[\?, 1, 1\]"),
        ({"outputs": "p"}, "inside an If"),
        ({"outputs": "fats"}, "Did you mean 'fast'"),
    ],
)
def test_what_the_model_cannot_take_is_refused(options, message):
    with pytest.raises(onnxfold.OptionError, match=message):
        onnxfold.optimize(NET, verify=False, **options)


def test_a_reshape_that_cannot_hold_the_new_size_is_refused():
    model = parse("(float[N,6] x) => (float[4,3] y) { y = Reshape(x, shape) }", {"shape": [4, 3]})
    with pytest.raises(onnxfold.OptionError, match="Reshape"):
        onnxfold.optimize(model, verify=False, dim={"N": 3})


@pytest.mark.parametrize(
    ("signature", "nodes", "weights", "good", "bad"),
    [
        ("[K] x) => (float[?]", "a = Reshape(x, s) y = Reshape(a, t)", {"s": [-1, 4], "t": [-1]}, 8, 6),
        ("[K] x) => (float[?]", "a = Reshape(x, s) y = Reshape(a, t)", {"s": [2, 4], "t": [-1]}, 8, 6),
        ("[K] x) => (float[2]", "y = Gather(x, i)", {"i": [0, -5]}, 5, 4),
        ("[N,K] x) => (float[N,4]", "y = MatMul(x, w)", {"w": normal(8, 4)}, 8, 9),
        ("[N,K] x) => (float[N,4]", "y = Gemm(x, w)", {"w": normal(8, 4)}, 8, 9),
        (
            "[N,1,K] x) => (float[N,1,?]",
            "y = Conv<strides=[4], pads=[1,0]>(x, w)",
            {"w": normal(1, 1, 5)},
            4,
            3,
        ),
        ("[N,1,K,K] x) => (float[N,4,?,?]", "y = SpaceToDepth<blocksize=2>(x)", {}, 4, 5),
    ],
)
def test_a_size_is_refused_just_where_the_source_fails(signature, nodes, weights, good, bad):
    model = parse(f"(float{signature} y) {{ {nodes} }}", weights, opset=11)
    result = onnxfold.optimize(model, verify=False, dim={"K": good}).model
    feed = make_feed(model, K=good)
    assert_same(run(model, feed), run(result, feed))
    with pytest.raises(onnxfold.OptionError, match="cannot take these shapes"):
        onnxfold.optimize(model, verify=False, dim={"K": bad})


def test_the_signal_that_pytorch_gives_an_stft_takes_a_fixed_length():
    model = parse(
        "(float[B,N] x) => (float[B,?,?,2] y) { s = Sin(x)  y = STFT(s, step, window) }",
        {"step": np.int64(4), "window": normal(8)},
        opset=17,
    )
    result = onnxfold.optimize(model, verify=False, dim={"N": 40}).model
    onnx.checker.check_model(result, full_check=True)
    assert [node.op_type for node in result.graph.node] == ["Sin", "Unsqueeze", "STFT"]
    feed = make_feed(model, N=40)
    assert_same(run(model, feed), run(result, feed))


def test_a_pin_on_which_a_node_fails_is_refused():
    model = parse("(float[6] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }")
    with pytest.raises(onnxfold.OptionError, match=r"cannot make \[4, 4\] of 6"):
        onnxfold.optimize(model, verify=False, pin={"s": "4,4"})


@pytest.mark.parametrize("fixed", [{"dim": "batch=2"}, {"input_shape": "gain:2,1,1"}])
def test_one_number_fills_an_input_whose_shape_a_flag_fixes(fixed):
    model = onnxfold.optimize(NET, verify=False, pin="gain=3", **fixed).model
    feed = {"x": normal(2, 4, 9), "rate": np.array(16000)}
    assert_same(run(NET, feed | {"gain": np.full((2, 1, 1), 3, np.float32)}), run(model, feed))


def test_an_input_that_a_cut_makes_can_be_given_a_shape():
    model = onnxfold.optimize(NET, verify=False, inputs="s", outputs="c", input_shape="s:1,4,9").model
    assert interface(model) == {"s": [1, 4, 9], "c": [1, 2, 7]}


@pytest.mark.parametrize(
    "node",
    [
        """y = If(c) <then_branch = a () => (float[1,3] p) { p = Neg(x) },
                      else_branch = b () => (float[?,?] q) { q = Abs(x) }>""",
        """y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
                    body = b (float[1] column) => (float[1] p) { p = Neg(column) }>(x)""",
    ],
)
def test_sizes_that_a_body_declares_give_way_to_the_fixed_ones(node):
    model = parse(f"(float[N,3] x, bool c) => (float[?,?] y) {{ {node} }}")
    result = onnxfold.optimize(model, verify=False, dim={"N": 5}).model
    onnx.checker.check_model(result, full_check=True)
    assert_same(run(result, {"x": normal(5, 3), "c": np.array(True)}), [-normal(5, 3)])


def test_a_pin_corrects_the_shape_of_an_output():
    model = parse("(float[6] x, int64[2] p) => (float[3,2] y) { y = Reshape(x, p) }")
    assert interface(onnxfold.optimize(model, pin={"p": "2,3"}).model)["y"] == [2, 3]


def test_a_pin_keeps_every_bit_of_a_large_integer():
    model = parse("(uint64[2] p) => (uint64[2] y) { y = Identity(p) }")
    result = onnxfold.optimize(model, verify=False, pin={"p": f"{2**63 + 1},1"}).model
    assert run(result, {})[0].tolist() == [2**63 + 1, 1]


def test_a_number_is_no_pin_for_a_string():
    with pytest.raises(onnxfold.OptionError, match="in quotes"):
        onnxfold.optimize(parse("(string p) => (string y) { y = Identity(p) }"), pin={"p": 3})
