from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxfold.io import export_proto, load_model, model_files
from onnxfold.io.read.file_tensor import FileTensor
from onnxfold.io.wire import field_header
from onnxfold.ir.tensor import ProtoTensor
from tests.io import models
from tests.io.models import contents, copy_model, normalized, save, save_external

NUMERIC = [t for t in helper.get_all_tensor_dtypes() if t != TensorProto.STRING]


def stored(path):
    return {value.name: value.stored for value in load_model(path).graph.initializers}


def external_names(path):
    model = onnx.load(path, load_external_data=False)
    return {t.name for t in models.tensors_in(model) if t.data_location == TensorProto.EXTERNAL}


@pytest.mark.parametrize("kind", ["path", "text path", "bytes", "proto"])
def test_an_inline_model_comes_back_byte_for_byte(tmp_path, kind):
    proto = models.everything()
    data = proto.SerializeToString()
    path = save(proto, tmp_path / "in.onnx")
    source = {"path": path, "text path": str(path), "bytes": data, "proto": proto}[kind]
    assert copy_model(source, tmp_path / "out.onnx").read_bytes() == data
    assert export_proto(load_model(source)).SerializeToString() == data
    assert proto.SerializeToString() == data


def test_the_models_inside_the_wheels_come_back_whole(tmp_path):
    paths = [p for package in (onnx, onnxruntime) for p in Path(package.__file__).parent.rglob("*.onnx")]
    assert paths
    for path in sorted(paths)[:: len(paths) // 200 + 1]:  # Older wheels hold some 1,800.
        assert onnx.load(copy_model(path, tmp_path / "out.onnx")) == onnx.load(path), path


@pytest.mark.parametrize("weights", ["auto", "inline"])
@pytest.mark.parametrize("location", [None, lambda index: f"parts/{index}.bin"], ids=["one file", "many"])
def test_external_data_survives_in_every_place(tmp_path, weights, location):
    proto = models.everything()
    source = save_external(proto, tmp_path / "in" / "m.onnx", location, gap=3)
    output = copy_model(source, tmp_path / "out" / "m.onnx", weights)
    assert contents(output) == normalized(proto) == normalized(export_proto(load_model(source)))
    assert models.listing(output.parent) == ["m.onnx", "m.onnx.data"][: 2 if weights == "auto" else 1]
    assert sorted(model_files(source)) == sorted(p for p in source.parent.rglob("*") if p.is_file())
    assert set(load_model(source).weight_files) == set(model_files(source)[1:])


def test_a_single_external_tensor_is_found_among_the_nodes(tmp_path):
    nodes = [helper.make_node("Mystery", [], ["y"], many=[models.floats("a")])]
    source = save_external(models.model_of(nodes), tmp_path / "in" / "m.onnx")
    assert contents(copy_model(source, tmp_path / "m.onnx")) == contents(source)


def test_large_payloads_stay_in_the_file_wherever_the_ir_reads_them(tmp_path):
    model = load_model(save(models.runnable(), tmp_path / "m.onnx"))
    values = [value for graph in model.graph.graphs() for value in graph.values()]
    lazy = {value.name for value in values if isinstance(value.const, FileTensor)}
    assert lazy == {"w", "typed", "c", "yes_c", "yes_w", "no_c", "no_w"}


@pytest.mark.parametrize("dtype", NUMERIC, ids=TensorProto.DataType.Name)
@pytest.mark.parametrize("raw", [False, True], ids=["typed", "raw"])
def test_each_element_type_reads_and_moves_out_as_onnx_decodes_it(tmp_path, dtype, raw):
    proto = models.typed_tensor(dtype, 9001)
    expected = numpy_helper.to_array(proto)
    as_raw = numpy_helper.from_array(expected, proto.name)
    source = save(models.model_of([], [as_raw if raw else proto]), tmp_path / "in.onnx")
    tensor = stored(source)[proto.name]
    assert isinstance(tensor, FileTensor) or (not raw and "FLOAT6" in proto.name)
    array = tensor.numpy()
    assert (array.dtype, array.shape, array.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    assert (tensor.head(), tensor.digest) == (ProtoTensor(as_raw).head(), ProtoTensor(as_raw).digest)
    assert copy_model(source, tmp_path / "same.onnx").read_bytes() == source.read_bytes()
    moved = copy_model(source, tmp_path / "moved.onnx", "external")
    assert external_names(moved) == {proto.name}
    assert numpy_helper.to_array(onnx.load(moved).graph.initializer[0]).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [TensorProto.INT64, TensorProto.FLOAT], ids=TensorProto.DataType.Name)
def test_a_payload_of_several_chunks(tmp_path, dtype):
    proto = models.typed_tensor(dtype, 300_000)
    expected = numpy_helper.to_array(proto)
    source = save(models.model_of([], [proto]), tmp_path / "m.onnx")
    tensor = stored(source)[proto.name]
    assert tensor.payload.span.length > 1 << 20
    np.testing.assert_array_equal(tensor.numpy(), expected)
    assert tensor.summary == (expected.min(), expected.max())
    assert copy_model(source, tmp_path / "out.onnx").read_bytes() == source.read_bytes()


def test_auto_keeps_each_tensor_where_the_source_had_it(tmp_path):
    source = save_external(models.runnable(), tmp_path / "in.onnx")
    out = {"w", "c", "yes_c", "yes_w", "no_c", "no_w"}
    assert external_names(copy_model(source, tmp_path / "auto.onnx")) == out
    assert external_names(copy_model(source, tmp_path / "all.onnx", "external")) == out | {"typed"}
    onnx.checker.check_model(tmp_path / "all.onnx")


def test_shape_operands_stay_inline_and_the_rest_is_aligned(tmp_path):
    sizes = numpy_helper.from_array(np.ones(500, np.int64), "sizes")
    weights = [sizes, *(models.floats(f"w{n}", n) for n in (257, 259, 4099, 4101))]
    output = copy_model(models.model_of([], weights), tmp_path / "m.onnx", "external")
    tensors = onnx.load(output, load_external_data=False).graph.initializer
    assert [[e.value for e in t.external_data[1:2]] for t in tensors] == [
        [],
        ["0"],
        ["1088"],
        ["4096"],
        ["24576"],
    ]


def test_tied_ranges_are_written_once(tmp_path):
    source = save_external(models.adder(count=1), tmp_path / "in.onnx")
    proto = onnx.load(source, load_external_data=False)
    proto.graph.initializer.append(proto.graph.initializer[0])
    proto.graph.initializer[1].name = "tied"
    output = copy_model(save(proto, source), tmp_path / "out.onnx")
    assert contents(output) == contents(source)
    assert (tmp_path / "out.onnx.data").stat().st_size == 20_000


def test_offset_and_length_may_be_left_out(tmp_path):
    source = save_external(models.adder(), tmp_path / "in.onnx")
    proto = onnx.load(source, load_external_data=False)
    del proto.graph.initializer[0].external_data[1:]
    assert contents(copy_model(save(proto, source), tmp_path / "out.onnx")) == normalized(models.adder())


def _field(number, body):
    return field_header(number, len(body)) + body


HEADER = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[600]).SerializeToString()
HALF = np.arange(300, dtype=np.float32).tobytes()
GROUP = b"\xbb\x3e\x08\x01\xbc\x3e"
ENCODINGS = {
    "split": HEADER + _field(4, HALF) + _field(4, HALF),
    "unpacked": HEADER + b"".join(b"\x25" + HALF[i : i + 4] for i in range(0, 1200, 4)) * 2,
    "payload first": _field(9, HALF * 2) + HEADER,
    "overwritten": HEADER + _field(9, bytes(2400)) + _field(9, HALF * 2),
    "group before": GROUP + HEADER + _field(4, HALF * 2),
    "padded length": HEADER + b"\x4a\xe0\x92\x80\x00" + HALF * 2,
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("lead", [b"", GROUP], ids=["plain", "group in the graph"])
def test_unusual_encodings_read_as_in_protobuf(tmp_path, encoding, lead):
    data = models.model_of([]).SerializeToString() + _field(7, lead + _field(5, ENCODINGS[encoding]))
    (path := tmp_path / "m.onnx").write_bytes(data)
    assert stored(path)["w"].numpy().tobytes() == HALF * 2
    assert onnx.load(copy_model(path, tmp_path / "out.onnx")) == onnx.ModelProto.FromString(data)


def test_a_tensor_attribute_given_in_two_parts_is_merged(tmp_path):
    attribute = onnx.AttributeProto(name="value", type=onnx.AttributeProto.TENSOR).SerializeToString()
    attribute += _field(5, HEADER + _field(4, HALF)) + _field(5, _field(4, HALF))
    node = helper.make_node("Constant", [], ["c"]).SerializeToString() + _field(5, attribute)
    data = models.model_of([]).SerializeToString() + _field(7, _field(1, node))
    (path := tmp_path / "m.onnx").write_bytes(data)
    assert export_proto(load_model(path)) == onnx.ModelProto.FromString(data)
