import json
import os
import sys
from pathlib import Path

import onnx
import pytest

from onnxfold.batch import runner
from onnxfold.batch.package_files import OTHER_WEIGHTS, why_needless, with_weight_counts
from tests.commands import cli, files_under, save, small_model
from tests.io import models

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links")
CONFIG = '{"model_type": "bert"}'


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    """Starting a worker would be most of each test's time."""
    monkeypatch.setattr(runner.Runner, "_perform", lambda self, task: runner.perform(task))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def optimize(*arguments, status=0):
    ran = cli("optimize", *arguments, "--no-verify", "-j1", "--report", "report.json")
    assert ran.status == status, ran.err
    return ran, json.loads(Path("report.json").read_text()).get("packages", [])


def test_a_hub_folder_keeps_what_its_client_needs_and_says_what_not():
    needed = [
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "LICENSE",
        "tokenizer.json",
        "voices/af.bin",
    ]
    needless = [
        "model.safetensors",
        "pytorch_model.bin",
        "2_Dense/pytorch_model.bin",
        ".env",
        "onnx/old.onnx_data",
    ]
    folders = [".git/config", "checkpoint-5/config.json", "env/pyvenv.cfg", "node_modules/a.js"]
    modules = json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}])
    write({f"hub/{name}": name for name in (*needed, *needless, *folders)})
    write({"hub/config.json": CONFIG, "hub/modules.json": modules})
    save(small_model(), "hub/onnx/model.onnx")
    ran, (package,) = optimize("hub", "-o", "out")
    copied = files_under("out")
    assert len(onnx.load_from_string(copied.pop("onnx/model.onnx")).graph.node) == 1
    assert copied == {
        name: Path("hub", name).read_bytes() for name in (*needed, "config.json", "modules.json")
    }
    assert sorted(package["copied"]) == sorted(copied)
    assert package["left_out"].keys() == {*needless, ".git/", "checkpoint-5/", "env/", "node_modules/"}
    assert [path.name for path in Path("out").glob(".*")] == [".onnxfold-cache"]
    assert "pytorch_model.bin" in ran.out and "warning" not in ran.err


@pytest.mark.parametrize(
    "name",
    ["tf_model.h5", "model.safetensors.index.json", "pytorch_model-00001-of-00002.bin", "flax_model.msgpack",
     "rust_model.ot", "openvino_model.xml", "model.bin", "model-q4.gguf", "a.mlpackage", "model.ckpt.index"],
)  # fmt: skip
def test_other_frameworks_weights(name):
    assert why_needless(Path(name)) == OTHER_WEIGHTS


def test_a_project_is_no_package():
    write({"app/config.json": '{"password": "x"}', "app/main.py": "", "app/voice.onnx.json": "{}"})
    save(small_model(), "app/voice.onnx")
    _, (package,) = optimize("app", "-o", "out")
    assert list(files_under("out")) == ["voice.onnx", "voice.onnx.json"]
    assert package["left_out"] == {"config.json": "not in a model package"}


def test_each_package_of_a_zoo_and_an_output_inside_one():
    write({"zoo/a/vocab.txt": "a", "zoo/b/model_index.json": "b", "zoo/notes.txt": ""})
    save(small_model(), "zoo/a/m.onnx")
    save(small_model(), "zoo/b/unet/m.onnx")
    optimize("zoo", "-o", "out")
    assert list(files_under("out")) == ["a/m.onnx", "a/vocab.txt", "b/model_index.json", "b/unet/m.onnx"]
    for output in ("zoo/a/one", "zoo/a/one", "zoo/a/two"):
        optimize("zoo/a", "-o", output)
        assert list(files_under(output)) == ["m.onnx", "vocab.txt"]


def test_a_copy_follows_its_source_until_the_user_changes_it():
    save(small_model(), "hub/m.onnx")
    write({"hub/vocab.txt": "1", "hub/notes.txt": "theirs", "out/notes.txt": "mine"})
    for text in "12":
        write({"hub/vocab.txt": text})
        ran, _ = optimize("hub", "-o", "out")
        assert Path("out/vocab.txt").read_text() == text and "notes.txt differs and is kept" in ran.err
    write({"hub/vocab.txt": "3", "out/vocab.txt": "edited"})
    optimize("hub", "-o", "out")
    assert [Path("out", name).read_text() for name in ("vocab.txt", "notes.txt")] == ["edited", "mine"]


@posix
def test_links_lead_to_a_hub_caches_blobs_and_nowhere_else():
    snapshot = Path("cache/models--a--b/snapshots/1")
    write({"cache/models--a--b/blobs/v": "words", "cache/token": "secret", "home/key": "secret"})
    write({f"{snapshot}/.env": "secret"})
    save(small_model(), "cache/models--a--b/blobs/m")
    links = {"vocab.txt": "../../blobs/v", "model.onnx": "../../blobs/m", "loop": ".", "gone.txt": "nothing"}
    leaks = {
        "a.txt": "../../../token",
        "b.txt": ".env",
        "home": os.path.abspath("home"),
        "all": "../../blobs",
    }
    for name, target in (links | leaks).items():
        (snapshot / name).symlink_to(target)
    os.mkfifo(snapshot / "pipe")
    ran, (package,) = optimize(snapshot, "-o", "out")
    assert list(files_under("out")) == ["model.onnx", "vocab.txt"] and not Path("out/vocab.txt").is_symlink()
    assert {name.rstrip("/") for name in package["left_out"]} == {
        *leaks,
        ".env",
        "gone.txt",
        "pipe",
    } and "a.txt is left out" in ran.err


@posix
def test_a_link_in_the_output_is_not_written_through():
    save(small_model(), "hub/m.onnx")
    write({"hub/vocab.txt": "new", "precious": "old"})
    Path("out").mkdir()
    Path("out/vocab.txt").symlink_to("../precious")
    optimize("hub", "-o", "out")
    assert Path("precious").read_text() == "old" and Path("out/vocab.txt").is_symlink()


def test_the_models_that_a_genai_config_names_are_all_there():
    names = {"decoder": {"filename": "model.onnx"}, "vision": {"filename": "vision.opt.onnx"}}
    write({"gen/genai_config.json": json.dumps({"model": names})})
    models.save_external(models.adder(), Path("gen/model.onnx"), "tensors")
    models.save_external(models.adder(), Path("gen/vision.opt.onnx"))
    optimize("gen", "-o", "out")
    assert list(files_under("out")) == [
        "genai_config.json", "model.onnx", "model.onnx.data", "vision.opt.onnx", "vision.opt.onnx.data"
    ]  # fmt: skip


def test_transformers_js_finds_the_weights_where_its_config_says():
    config = {"transformers.js_config": {"use_external_data_format": {"model.onnx": 2}, "dtype": "fp32"}}
    write({"js/config.json": json.dumps(config)})
    source = Path("js/onnx/model.onnx")
    models.save_external(models.adder(), source, lambda index: "model.onnx_data" + "_1" * bool(index))
    optimize("js", "-o", "out")
    assert list(files_under("out")) == ["config.json", "onnx/model.onnx", "onnx/model.onnx_data"]
    config["transformers.js_config"]["use_external_data_format"]["model.onnx"] = 1
    assert json.loads(Path("out/config.json").read_text()) == config


@pytest.mark.parametrize("stated", [True, 1, {"model": 1}, {"model_q4.onnx": True, "model": 3}])
def test_a_config_that_is_right_is_not_rewritten(stated):
    config = {"transformers.js_config": {"use_external_data_format": stated}}
    assert with_weight_counts(config, {"model_q4.onnx": 1}) is None


def test_runs_that_give_no_package_say_so():
    write({"hub/config.json": CONFIG, "hub/onnx/bad.onnx": "?"})
    save(small_model(), "hub/onnx/m.onnx")
    assert optimize("hub", "-o", "none", "--check", status=3)[1] == [] and not Path("none").exists()
    assert optimize("hub", "-o", "out", status=3)[1][0]["left_out"] == {"onnx/bad.onnx": "it failed"}
    assert "Name that folder" in optimize("hub/onnx", "-o", "inner", status=3)[0].err
    assert "goes on loading the sources" in optimize("hub", status=3)[0].err


def test_a_file_that_cannot_be_copied_fails_the_run():
    write({"hub/vocab.txt": "", "hub/sub/a.json": "", "out/sub": "a file"})
    save(small_model(), "hub/m.onnx")
    assert "a.json: cannot be copied" in optimize("hub", "-o", "out", status=3)[0].err


@pytest.mark.parametrize("name", ["m.onnx_data", "weights.bin", "sub/bridge.data"])
def test_an_in_place_run_keeps_the_name_of_the_weight_file(name):
    source = models.adder()
    path = models.save_external(source, Path("dir/m.onnx"), name, gap=3)
    for _ in range(2):
        assert not optimize(path, "-o", path, "--only", "none")[0].err
        assert files_under("dir").keys() == {"m.onnx", name} and models.contents(path) == models.normalized(
            source
        )


def test_an_in_place_run_leaves_a_weight_file_that_another_model_reads():
    path = models.save_external(models.adder(), Path("dir/m.onnx"), "shared.bin", gap=3)
    Path("dir/other.onnx").write_bytes(path.read_bytes())
    before = Path("dir/shared.bin").read_bytes()
    assert "another model may need shared.bin" in optimize(path, "-o", path)[0].err
    assert Path("dir/shared.bin").read_bytes() == before
