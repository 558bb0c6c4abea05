import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import AttributeProto, TensorProto, helper

from onnxfold.errors import ModelError
from onnxfold.io import StagedOutput, export_proto, load_model, model_files, weightless_proto
from onnxfold.io.read import limits
from onnxfold.io.wire import field_header
from tests.io import models
from tests.io.models import call, function, model_of, save, save_external

GOOD = models.adder().SerializeToString()
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def refusal(source, read=load_model):
    with pytest.raises(ModelError) as caught:
        read(source)
    subject, _, message = str(caught.value).partition(": ")
    assert subject == (str(source) if isinstance(source, os.PathLike) else "the model in memory")
    assert message.isprintable() and message.endswith(".")
    return message


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, GOOD)
    return buffer.getvalue()


FOREIGN = {
    "empty": b"",
    "Git LFS pointer": LFS,
    "HTML": b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "JSON text": b'{"error": "Entry not found"}',
    "a zip archive or": zipped("model.onnx"),
    "a PyTorch checkpoint (a zip": zipped("archive/data.pkl"),
    "pickle": pickle.dumps({"weight": [1.0]}, protocol=2),
    "compressed": gzip.compress(GOOD),
    "safetensors": (20).to_bytes(8, "little") + b'{"w": {"dtype": "F32"',
    "GGUF": b"GGUF\x03\0\0\0" + bytes(64),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(64),
    "zeros": bytes(4096),
    "extension .onnxtxt": b'<ir_version: 8, opset_import: ["": 17]> g () => () {}',
    "extension .textproto": str(models.adder(2)).encode(),
    "not an ONNX model": b"Not Found",
    "no graph": onnx.ModelProto(ir_version=8).SerializeToString(),
    "truncated": GOOD[: len(GOOD) // 2],
    "damaged": GOOD.replace(b"\x4a\xa0\x9c\x01", b"\x4a\xa0\x9d\x01"),
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_a_file_that_is_no_model_gets_its_cause(tmp_path, cause):
    (path := tmp_path / "m.onnx").write_bytes(FOREIGN[cause])
    for read in (load_model, weightless_proto, model_files):
        assert cause in refusal(path, read)
    assert cause in refusal(FOREIGN[cause])


def test_an_ort_file(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    onnxruntime.InferenceSession(GOOD, options)
    assert ".ort format" in refusal(tmp_path / "m.ort")


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    proto = models.adder(260)
    del proto.opset_import[1:]
    data = proto.SerializeToString()
    for length in [*range(1, 200), *range(len(data) - 200, len(data))]:
        (path := tmp_path / f"{length}.onnx").write_bytes(data[:length])
        assert "truncated" in refusal(path)


def test_what_is_not_a_file(tmp_path):
    assert "no such file" in refusal(tmp_path / "m.onnx")
    assert "a folder" in refusal(tmp_path)
    (tmp_path / "link").symlink_to("gone")
    assert "link" in refusal(tmp_path / "link")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        assert "a pipe" in refusal(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("m.onnxtxt", b"g (float x) => (", "onnxtxt format"),
        ("m.onnxtxt", b"g (" + b"seq(" * 100_000, "nest"),
        ("m.textproto", b"graph { node { attribute { g {" + b" node { attribute { g {" * 5000, "nest"),
        ("config.json", b'{"hidden_size": 4}', "json format"),
        ("m.json", GOOD, "not UTF-8"),
        ("m.json", LFS, "Git LFS"),
    ],
    ids=range(6),
)
def test_bad_text(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    assert cause in refusal(tmp_path / name)


def set_entry(key, value):
    def damage(source, data):
        proto = onnx.load(source, load_external_data=False)
        next(e for e in proto.graph.initializer[1].external_data if e.key == key).value = value
        save(proto, source)

    return damage


WEIGHT_FAULTS = {
    "missing": lambda source, data: data.unlink(),
    "truncated: it has 39,999": lambda source, data: os.truncate(data, 39_999),
    "Git LFS pointer": lambda source, data: data.write_bytes(LFS),
    "a folder": set_entry("location", "."),
    "names no file": set_entry("location", ""),
    "invalid offset": set_entry("offset", "-4"),
    "invalid length": set_entry("length", "9" * 5000),
    "disagrees": set_entry("length", "19996"),
}


@pytest.mark.parametrize("cause", WEIGHT_FAULTS)
def test_bad_weights(tmp_path, cause):
    source = save_external(models.adder(), tmp_path / "m.onnx")
    WEIGHT_FAULTS[cause](source, tmp_path / "m.onnx.data")
    assert cause in refusal(source)
    assert cause in refusal(source, weightless_proto)


def test_external_data_cannot_be_found_from_memory(tmp_path):
    shift = function("Shift", [helper.make_node("Constant", [], ["b"], value=models.floats("k"))])
    for index, proto in enumerate([models.adder(), model_of([], functions=[shift])]):
        data = save_external(proto, tmp_path / f"{index}.onnx").read_bytes()
        assert "not loaded" in refusal(data)
        assert "not loaded" in refusal(onnx.ModelProto.FromString(data))


def relu(source, result):
    return helper.make_node("Relu", [source], [result])


@pytest.mark.parametrize(
    ("cause", "nodes"),
    [
        ("cycle", [relu("b", "a"), relu("a", "b")]),
        ("defined twice", [relu("x", "a"), relu("x", "a")]),
        ("never defined", [relu("\x1b[2J\n", "a")]),
    ],
)
def test_bad_graphs(tmp_path, cause, nodes):
    assert cause in refusal(save(model_of(nodes, inputs=[models.info("x")]), tmp_path / "m.onnx"))


def test_a_subgraph_attribute_given_twice():
    node = helper.make_node("Scope", [], ["y"], body=helper.make_graph([], "body", [], []))
    node.attribute.append(node.attribute[0])
    assert "'body' twice" in refusal(model_of([node]))


BAD_TENSORS = [
    *({"dims": [n + extra], "raw_data": bytes(4 * n)} for n in (2, 600) for extra in (-1, 1)),
    *({"dims": [n + 1], "float_data": [1.0] * n} for n in (0, 2, 600)),
    *({"dims": [n + 1], "int64_data": [-1] * n, "data_type": TensorProto.INT64} for n in (2, 600)),
    {"dims": [600], "int64_data": [-1] * 600},
    {"dims": [256], "raw_data": bytes(2048), "data_type": TensorProto.STRING},
    {"dims": [2**40, 2**40], "raw_data": bytes(4)},
    {"dims": [-1, -1], "raw_data": bytes(4)},
    {"dims": [0, 2**40, 2**40]},
    {"dims": [1] * 65, "raw_data": bytes(4)},
]


@pytest.mark.parametrize("fields", BAD_TENSORS, ids=range(len(BAD_TENSORS)))
def test_a_tensor_that_disagrees_with_its_dims(tmp_path, fields):
    tensor = TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT} | fields)
    constant = helper.make_node("Constant", [], ["b"], value=tensor)
    listed = helper.make_node("Mystery", [], ["b"], many=[tensor])
    for proto in (
        model_of([], [tensor]),
        model_of([constant]),
        model_of([listed]),
        model_of([], functions=[function("F", [constant])]),
    ):
        assert "dims" in refusal(save(proto, tmp_path / "m.onnx"))
        assert "dims" in refusal(proto)
    assert "dims" in refusal(save(model_of([], [tensor]), tmp_path / "m.onnx"), weightless_proto)


@pytest.mark.parametrize("tail", [b"\x80", b"\x80" * 10 + b"\x01"], ids=["cut short", "too long"])
def test_bad_varints(tmp_path, tail):
    data = TensorProto(name="w", dims=[2000], data_type=TensorProto.INT64).SerializeToString()
    data += field_header(7, 1999 + len(tail)) + bytes(1999) + tail
    for number in (5, 7):
        data = field_header(number, len(data)) + data
    (path := tmp_path / "m.onnx").write_bytes(GOOD + data)
    assert "cut short or too long" in refusal(path)


@pytest.mark.parametrize(
    "name", [b"yes_w", b"picked", b"typed", b"Reshape", b"then_branch", b"Shift", b"main"]
)
def test_a_name_that_is_not_utf8(tmp_path, name):
    data = models.runnable(600).SerializeToString().replace(name, name[:-1] + b"\xe9")
    (path := tmp_path / "m.onnx").write_bytes(data)
    for source in (path, onnx.ModelProto.FromString(data)):
        assert f"'{name[:-1].decode()}\\xe9' is not UTF-8" in refusal(source)


def nested(depth, size):
    proto = model_of([], inputs=[models.info("flag", dtype=TensorProto.BOOL)])
    graph = proto.graph
    for level in range(depth):
        node = graph.node.add(op_type="Scope", output=[f"y{level}"])
        graph = node.attribute.add(name="body", type=AttributeProto.GRAPH).g
    graph.initializer.append(models.floats("w", size))
    graph.output.append(models.info("w", size))
    return proto


@pytest.mark.parametrize("size", [1, 300], ids=["left to protobuf", "walked"])
def test_the_limit_on_nesting(tmp_path, size):
    deepest = nested(limits.MAX_NESTING, size)
    assert export_proto(load_model(save(deepest, tmp_path / "m.onnx"))) == deepest
    for depth in (limits.MAX_NESTING + 1, 2000):
        assert "nest more than 31" in refusal(save(nested(depth, size), tmp_path / "m.onnx"))
        assert "nest more than 31" in refusal(nested(depth, size))


def tower(levels, calls, last=None, **attributes):
    """F0 runs `calls("F1")`, F1 runs `calls("F2")`, and so on."""
    names = ["body"] if attributes else []
    functions = [function(f"F{i}", calls(f"F{i + 1}"), names) for i in range(levels)]
    functions.append(function(f"F{levels}", last or [relu("a", "b")], names))
    return model_of([call("F0", **attributes)], inputs=[models.info("a")], functions=functions)


def once(name):
    return [call(name)]


def twice(name):
    return [call(name, "a", "t"), call(name, "t", "b")]


def scoped(nodes):
    return helper.make_graph(nodes, "body", [], [])


def in_a_subgraph(name):
    return [helper.make_node("Scope", [], ["b"], body=scoped(once(name)))]


def using_the_body(result):
    node = helper.make_node("Scope", [], [result])
    node.attribute.add(name="body", ref_attr_name="body", type=AttributeProto.GRAPH)
    return node


def doubling_the_body(name):
    return [call(name, body=scoped([using_the_body("p"), using_the_body("q")]))]


HEAVY = [helper.make_node("Constant", [], ["b"], value=onnx.numpy_helper.from_array(np.zeros(2**17)))]
FUNCTION_FAULTS = {
    "'F0' calls itself,": tower(0, once, once("F0")),
    "calls itself through": tower(2, in_a_subgraph, once("F0")),
    "nest more than 100": tower(3000, once),
    "over 1,000,000 nodes": tower(60, twice),
    "1,000,000 nodes": tower(25, doubling_the_body, [using_the_body("b")], body=scoped([])),
    "over 4 GiB": tower(13, twice, HEAVY),
    "nested more than 31": tower(32, in_a_subgraph),
    "defined twice": model_of([], functions=[function("F", [relu("a", "b")]), function("F", once("G"))]),
}


@pytest.mark.parametrize("cause", FUNCTION_FAULTS)
def test_bad_functions(tmp_path, cause):
    assert cause in refusal(save(FUNCTION_FAULTS[cause], tmp_path / "m.onnx"))


def test_functions_within_the_limits_load():
    for proto in (tower(99, once), tower(17, twice), tower(11, twice, HEAVY), tower(31, in_a_subgraph)):
        assert len(load_model(proto).functions) == len(proto.functions)


def rewrite_in_place(path):
    status = path.stat()
    with open(path, "r+b") as file:
        file.write(b"\x08")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))


def swap(path):
    (twin := path.with_name("twin")).write_bytes(path.read_bytes())
    os.utime(twin, ns=(0, path.stat().st_mtime_ns))
    twin.replace(path)


@pytest.mark.parametrize("change", [rewrite_in_place, swap, os.unlink, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("size", [5000, 50_000], ids=["read", "copied by the system"])
def test_a_source_that_changes_after_loading(tmp_path, change, size):
    source = save(models.adder(size), tmp_path / "m.onnx")
    model = load_model(source)
    change(source)
    with pytest.raises(ModelError, match=r"m\.onnx: the file (changed|can no longer)"):
        next(iter(model.graph.initializers)).const.numpy()
    with pytest.raises(ModelError, match="the file"), StagedOutput(model, tmp_path / "out" / "m.onnx"):
        pass
    assert not (tmp_path / "out").exists()


def test_a_source_that_changes_during_the_walk(tmp_path, monkeypatch):
    source = save(models.adder(), tmp_path / "m.onnx")
    monkeypatch.setattr("onnxfold.io.markers.Markers.add", lambda *_: os.truncate(source, 100) or b"marker")
    with pytest.raises(ModelError, match="changed while"):
        load_model(source)
