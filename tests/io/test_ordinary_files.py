import os
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from onnxfold.errors import ModelError, OutputError
from onnxfold.io import export_proto, load_model, weightless_proto
from tests.io import models
from tests.io.models import contents, copy_model, normalized, save, save_external

FEED = {"x": np.linspace(-1, 1, 5000, dtype=np.float32), "flag": np.array(True)}


def run(model, folder=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, FEED)[0]


def hub_cache(model, root):
    plain = save_external(model, root / "plain" / "model.onnx", "model.onnx_data")
    repo = root / "hub" / "models--someone--net"
    snapshot = repo / "snapshots" / "0a1b" / "onnx"
    snapshot.mkdir(parents=True)
    (repo / "blobs").mkdir()
    for index, file in enumerate(sorted(plain.parent.iterdir())):
        file.rename(repo / "blobs" / f"hash{index}")
        (snapshot / file.name).symlink_to(f"../../../blobs/hash{index}")
    return snapshot / "model.onnx"


def hub_cache_with_shared_blobs(model, root):
    path = hub_cache(model, root)
    (root / "hub" / "blobs" / "ab").mkdir(parents=True)
    blob = path.with_name("model.onnx_data").resolve()
    blob.rename(root / "hub" / "blobs" / "ab" / "ab12")
    blob.symlink_to("../../blobs/ab/ab12")
    return path


def hard_linked(model, root):
    path = save_external(model, root / "m.onnx")
    for name in ("m.onnx", "m.onnx.data"):
        os.link(root / name, root / f"twin-{name}")
    return path


def linked_folder(model, root):
    save_external(model, root / "real" / "m.onnx")
    (root / "link").symlink_to("real", target_is_directory=True)
    return root / "link" / "m.onnx"


def read_only(model, root):
    path = save_external(model, root / "locked" / "m.onnx")
    for file in (*path.parent.iterdir(), path.parent):
        file.chmod(0o555)
    return path


def as_text(suffix, prefix=b"", newline=b"\n"):
    def write(model, root):
        onnx.save(model, root / f"m{suffix.lower()}")
        text = (root / f"m{suffix.lower()}").read_bytes()
        (root / f"m{suffix}").write_bytes(prefix + text.replace(b"\n", newline))
        return root / f"m{suffix}"

    return write


SAVERS = {
    "inline": lambda model, root: save(model, root / "m.onnx"),
    "dots": lambda model, root: save(model, root / "m..v2.onnx"),
    "no extension": lambda model, root: save(model, root / "model"),
    "spaces and accents": lambda model, root: save_external(model, root / "mes modèles" / "模型 1.ONNX"),
    "unaligned": lambda model, root: save_external(model, root / "m.onnx", gap=1),
    "many files": lambda model, root: save_external(model, root / "m.onnx", lambda i: f"./w{i % 2}/{i}"),
    "hub cache": hub_cache,
    "shared blobs": hub_cache_with_shared_blobs,
    "hard links": hard_linked,
    "linked folder": linked_folder,
    "read-only": read_only,
    "textproto": as_text(".textproto"),
    "json from Windows": as_text(".JSON", b"\xef\xbb\xbf", b"\r\n"),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_each_way_of_saving_loads_and_runs(tmp_path, saver):
    proto = models.runnable()
    source = SAVERS[saver](proto, tmp_path)
    assert contents(copy_model(source, tmp_path / "out" / "m.onnx")) == normalized(proto)
    np.testing.assert_array_equal(run(*weightless_proto(source)), run(proto))


def test_the_stand_in_points_into_the_model_file(tmp_path):
    proto = models.runnable()
    stand_in, folder = weightless_proto(save(proto, tmp_path / "m.onnx"))
    external = {t.name for t in models.tensors_in(stand_in) if t.external_data}
    assert external == {"w", "typed", "c", "yes_c", "yes_w", "no_c", "no_w"}
    assert folder == os.path.realpath(tmp_path)


def test_the_stand_in_keeps_inline_what_cannot_be_mapped(tmp_path):
    sizes = onnx.numpy_helper.from_array(np.ones(5000, np.int64), "sizes")
    proto = models.model_of(
        [], [sizes, models.typed_tensor(onnx.TensorProto.INT8, 30_000), models.floats("w")]
    )
    assert weightless_proto(save(proto, tmp_path / "m.onnx")) == (proto, None)


def test_relative_paths_outlast_a_change_of_folder(tmp_path, monkeypatch):
    save_external(models.adder(), tmp_path / "in" / "m.onnx")
    monkeypatch.chdir(tmp_path / "in")
    model = load_model("m.onnx")
    monkeypatch.chdir(tmp_path)
    assert normalized(export_proto(model)) == normalized(models.adder())


def test_output_over_a_hub_cache_replaces_the_links_and_not_the_blobs(tmp_path):
    source = hub_cache(models.adder(), tmp_path)
    blobs = {path: path.read_bytes() for path in tmp_path.rglob("hash*")}
    assert contents(copy_model(source, source)) == normalized(models.adder())
    assert {path: path.read_bytes() for path in blobs} == blobs


def outside(root, location):
    source = save_external(models.adder(), root / "in" / "m.onnx", location)
    assert not (root / "in" / location).resolve().is_relative_to(root / "in")
    return source


def linked_outside(root, name="m.onnx.data", source=None):
    source = source or save_external(
        models.adder(), root / "in" / "m.onnx", "sub/w" if name == "sub" else None
    )
    shutil.move((source.parent / name).resolve(), root / "elsewhere")
    (source.parent / name).unlink(missing_ok=True)
    (source.parent / name).symlink_to(root / "elsewhere")
    return source


ESCAPES = {
    "parent": lambda root: outside(root, "../w.bin"),
    "sibling with the same start": lambda root: outside(root, "../in2/w.bin"),
    "absolute": lambda root: outside(root, str(root / "w.bin")),
    "linked file": linked_outside,
    "linked subfolder": lambda root: linked_outside(root, "sub"),
    "out of a hub cache": lambda root: linked_outside(
        root, "model.onnx_data", hub_cache(models.adder(), root)
    ),
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_weights_outside_the_folder_need_the_flag(tmp_path, escape):
    (tmp_path / "in").mkdir()
    source = ESCAPES[escape](tmp_path)
    for read in (load_model, weightless_proto):
        with pytest.raises(ModelError, match=r"outside the model's folder.*--allow-outside-weights"):
            read(source)
    output = copy_model(source, tmp_path / "out.onnx", allow_outside_weights=True)
    assert contents(output) == normalized(models.adder())
    stand_in, folder = weightless_proto(source, allow_outside_weights=True)
    assert normalized(stand_in, tmp_path / (folder or "")) == normalized(models.adder())


TEXT = """<ir_version: 8, opset_import: ["": 17]>
g (float[2] x) => (float[2] y) <float[2] w = {0.1, 3}> { y = Add(x, w) }"""


@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
def test_text_formats_are_read_and_written(tmp_path, suffix):
    (tmp_path / "m.onnxtxt").write_text(f"# (((( a comment\n{TEXT}\n", "utf-8-sig")
    output = copy_model(tmp_path / "m.onnxtxt", tmp_path / f"out{suffix}")
    assert "Add" in output.read_text()
    assert export_proto(load_model(output)).graph == onnx.parser.parse_model(TEXT).graph
    with pytest.raises(OutputError, match="without external data"):
        copy_model(output, output, "external")


def test_an_ir_version_from_before_opsets(tmp_path):
    graph = helper.make_graph(
        [helper.make_node("Relu", ["x"], ["y"])], "g", [models.info("x")], [models.info("y")]
    )
    source = save(onnx.ModelProto(ir_version=2, graph=graph), tmp_path / "m.onnx")
    assert copy_model(source, tmp_path / "out.onnx").read_bytes() == source.read_bytes()


def test_free_text_in_another_encoding_passes_through(tmp_path):
    proto = models.runnable(600)
    proto.producer_name = "caf?"
    for part in (proto, proto.graph, *proto.graph.node, *proto.graph.initializer, *proto.graph.input):
        part.doc_string = "caf?"
    data = proto.SerializeToString().replace(b"caf?", b"caf\xe9")
    (tmp_path / "m.onnx").write_bytes(data)
    for source in (tmp_path / "m.onnx", onnx.ModelProto.FromString(data)):
        assert copy_model(source, tmp_path / "out.onnx").read_bytes() == data


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode names")
def test_a_folder_whose_name_is_not_utf8(tmp_path):
    proto = models.runnable()
    source = save_external(proto, tmp_path / os.fsdecode(b"caf\xe9") / "m.onnx")
    assert contents(copy_model(source, source.with_name("out.onnx"))) == normalized(proto)
    np.testing.assert_array_equal(run(*weightless_proto(source)), run(proto))
    with pytest.raises(OutputError, match="not UTF-8"):
        copy_model(source, tmp_path / os.fsdecode(b"caf\xe9.onnx"))
