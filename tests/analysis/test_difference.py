import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from onnxfold.analysis.difference import diff_models
from onnxfold.ir import Tensor
from tests.commands import MODELS, cli, save
from tests.support import normal, parse

WEIGHTS = {"w": normal(8, 8), "v": normal(8, 8, seed=1)}
CHAIN = """(float[N,8] x) => (float[N,8] y) {
    a = MatMul(x, w) b = Relu(a) c = Softmax(b) d = MatMul(c, v) e = Tanh(d) y = Sub(e, a) }"""
BRANCHES = """(float[8] x, bool p) => (float[8] y) { y = If(p) <
    then_branch = t() => (float[8] a) { a = Elu<alpha=2.0>(x) },
    else_branch = e() => (float[8] b) { b = Neg(x) }> }"""


@pytest.fixture
def diff(tmp_path):
    def differences(a, b, **saving):
        """Return only the lists that hold something."""
        found = diff_models(save(a, tmp_path / "a.onnx"), save(b, tmp_path / "b.onnx", **saving))
        json.dumps(found, allow_nan=False)
        lists = {
            f"{part}.{key}": items for part in found["differs"] for key, items in found[part].items() if items
        }
        assert found["same"] == (not lists)
        return lists

    return differences


def renamed(model):
    graph = model.graph
    kept = {"", *(info.name for info in (*graph.input, *graph.output))}
    for node in graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [name if name in kept else f"{name}'" for name in names]
    for tensor in graph.initializer:
        tensor.name += "'"
    del graph.value_info[:]
    return model


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.onnx")), ids=lambda path: path.stem)
def test_inner_names_and_storage_make_no_difference(diff, path):
    assert diff(onnx.load(path), renamed(onnx.load(path)), save_as_external_data=True) == {}


@pytest.mark.parametrize("rename", [renamed, lambda model: model])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Softmax(b)", "Softmax<axis=-1>(b)", {}),
        ("Softmax(b)", "Softmax<axis=0>(b)", {"changed": ["Softmax"]}),
        ("Sub(e, a)", "Sub(a, e)", {"changed": ["Sub"]}),
        ("Sub(e, a)", "Sub(e, b)", {"changed": ["Sub"]}),
        ("e = Tanh(d)", "f = Neg(d) e = Tanh(f)", {"added": ["Neg"], "changed": ["Tanh"]}),
    ],
)
def test_one_change_is_reported_as_one(diff, rename, old, new, expected):
    found = diff(parse(CHAIN, WEIGHTS), rename(parse(CHAIN.replace(old, new), WEIGHTS)))
    found.pop("structure.operators", None)
    operators = {
        key.removeprefix("structure."): [n["operator"] for n in nodes] for key, nodes in found.items()
    }
    assert operators == expected


def test_a_change_in_a_body(diff):
    assert diff(parse(BRANCHES), parse(BRANCHES)) == {}
    ((node,),) = diff(parse(BRANCHES), parse(BRANCHES.replace("2.0", "3.0"))).values()
    assert (node["inside"], node["changes"]) == ("If -> y", [{"name": "alpha", "a": 2.0, "b": 3.0}])


def test_outputs_that_change_places(diff):
    text = "(float[8] x) => (float[8] y, float[8] z) {{ {} = Sin(x) {} = Cos(x) }}"
    found = diff(parse(text.format("y", "z")), parse(text.format("z", "y")))
    assert [each["name"] for each in found["structure.rewired_outputs"]] == ["y", "z"]


def test_the_interface_and_the_versions(diff):
    other = parse(CHAIN.replace("(float[N,8] x)", "(float[1,8] x, int64 k)"), WEIGHTS, opset=19)
    other.metadata_props.add(key="stride", value="32")
    found = diff(parse(CHAIN, WEIGHTS), other)
    shapes = [
        (each["a"] and each["a"]["shape"], each["b"]["shape"]) for each in found.pop("interface.inputs")
    ]
    assert shapes == [(["N", 8], [1, 8]), (None, [])]
    assert found == {
        "interface.metadata": [{"name": "stride", "a": None, "b": "32"}],
        "structure.versions": [{"name": "ai.onnx", "a": 18, "b": 19}],
    }


def holding(tensor):
    model = parse("() => (float[] y) { y = Identity(w) }")
    model.graph.initializer.append(tensor)
    return model


@pytest.mark.parametrize(
    ("kind", "a", "b", "expected"),
    [
        (TensorProto.FLOAT, [np.nan, np.inf, 1], [np.nan, np.inf, 1], None),
        (TensorProto.FLOAT, [np.nan, np.inf, 1], [np.nan, np.inf, 3], (1, 2)),
        (TensorProto.FLOAT, [0.0, 1], [-0.0, 1], (1, 0)),
        (TensorProto.FLOAT, [1, 1], [np.nan, 1], (1, None)),
        (TensorProto.FLOAT, [1, 1], [1], (None, None)),
        (TensorProto.UINT8, [0, 9], [255, 9], (1, 255)),
        (TensorProto.INT64, [2**62], [2**62 + 1], (1, 0)),
        (TensorProto.INT4, [1, -8, 3], [1, 7, 3], (1, 15)),
        (TensorProto.STRING, [b"a"], [b"b"], (None, None)),
    ],
)
def test_weights_are_compared_bit_by_bit(diff, kind, a, b, expected):
    found = diff(*(holding(helper.make_tensor("w", kind, [len(each)], each)) for each in (a, b)))
    assert [(c["elements"], c["largest"]) for c in found.get("weights.changed", ())] == [expected] * bool(
        expected
    )


def test_a_large_weight_streams_however_it_is_stored(diff, monkeypatch):
    values = np.arange(400_001, dtype=np.int32)
    typed = holding(helper.make_tensor("w", TensorProto.INT32, values.shape, values))
    wide = values.astype(np.float64)
    wide[-1] += 0.5
    monkeypatch.setattr(Tensor, "numpy", lambda self: pytest.fail("read whole"))
    (change,) = diff(typed, holding(onnx.numpy_helper.from_array(wide, "w")))["weights.changed"]
    assert (change["b"]["type"], change["elements"], change["largest"]) == ("double", 1, 0.5)


def test_the_command(tmp_path):
    first = save(parse(CHAIN, WEIGHTS), tmp_path / "a.onnx")
    second = save(parse(CHAIN.replace("Relu", "Abs"), WEIGHTS | {"v": WEIGHTS["v"] + 1}), tmp_path / "b.onnx")
    assert [cli("diff", first, other).status for other in (first, second, "gone.onnx")] == [0, 1, 3]
    shown = cli("diff", first, second).out
    assert "Abs -> b" in shown and "64 of 64" in shown and "differ in: structure, weights" in shown
    assert json.loads(cli("diff", first, second, "--json").out)["schema"] == 1
