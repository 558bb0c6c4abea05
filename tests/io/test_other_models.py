"""A save never costs another model its weights, and never pairs a graph with the wrong ones."""

import os
import shutil
import sys
import tempfile
import threading

import onnx
import pytest

from onnxfold.errors import ModelError, OutputError
from onnxfold.io import StagedOutput, load_model, scratch_folder
from onnxfold.io.read import load
from onnxfold.io.write import locks
from tests.io import models
from tests.io.models import contents, copy_model, listing, normalized, save, save_external

OLD, NEW, THIRD = (models.adder(seed=seed) for seed in range(3))
PAIR = ["m.onnx", "m.onnx.data"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.fixture
def output(tmp_path):
    return save_external(OLD, tmp_path / "project" / "out" / "m.onnx")


def write(model, output):
    assert contents(copy_model(model, output, "external")) == normalized(model)


def naming(location, path, output):
    model = onnx.load(output, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    return save(model, path)


def behind_a_link(output):
    other = naming("w.bin", output.parent.parent / "backups" / "old.onnx", output)
    other.with_name("w.bin").symlink_to(f"{output}.data")
    return other


def hard_linked(output):
    os.link(output, output.with_name("linked.onnx"))
    return output.with_name("linked.onnx")


def behind_the_output(output):
    real = output.rename(output.with_name("real.onnx"))
    output.symlink_to(real.name)
    return real


OTHERS = {
    "copy": lambda output: shutil.copy(output, output.with_name("backup.onnx")),
    "any name": lambda output: shutil.copy(output, output.with_name(".before")),
    "renamed": lambda output: output.rename(output.with_name("first.onnx")),
    "above": lambda output: naming("project/out/m.onnx.data", output.parents[2] / "top.onnx", output),
    "below": lambda output: naming("../m.onnx.data", output.parent / "old" / "m.onnx.bak", output),
    "behind a link": behind_a_link,
    "hard link": hard_linked,
    "behind the output": behind_the_output,
}


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
def test_another_model_keeps_its_weights_and_reruns_add_one_file(make, output):
    other = make(output)
    for model in (NEW, THIRD, OLD, NEW):
        write(model, output)
        assert contents(other) == normalized(OLD)
    assert sorted(file.name for file in output.parent.glob("*.data")) == ["m.onnx.1.data", "m.onnx.data"]


@pytest.mark.parametrize("back_up", [shutil.copy, os.link])
def test_a_backup_of_the_graph_alone_can_be_put_back(back_up, output, tmp_path):
    backup = output.parent.parent / "backups" / "m.onnx" if back_up is shutil.copy else tmp_path / "far"
    backup.parent.mkdir(exist_ok=True)
    back_up(output, backup)
    write(NEW, output), write(THIRD, output)
    assert contents(backup.replace(output)) == normalized(OLD)


def test_a_model_that_cannot_be_read_may_need_the_weights(output):
    output.with_name("arriving.onnx").write_bytes(output.read_bytes()[:-30])
    before = output.with_name("m.onnx.data").read_bytes()
    write(NEW, output)
    assert output.with_name("m.onnx.data").read_bytes() == before


def test_ordinary_reruns_keep_the_usual_name(output):
    save_external(THIRD, output.with_name("unrelated.onnx"))
    shutil.copytree(output.parent, output.parent.with_name("whole copy"))
    output.with_name("latest.onnx").symlink_to(output.name)
    before = listing(output.parent)
    write(NEW, output), write(NEW, output)
    copy_model(output, output, "inline")
    write(OLD, output)
    output.unlink()
    write(THIRD, output)
    assert listing(output.parent) == before


def test_equal_weights_are_shared_with_a_backup(output):
    write(NEW, output)
    shutil.copy(output, output.with_name("backup.onnx"))
    write(NEW, output)
    assert listing(output.parent) == ["backup.onnx", *PAIR]


def test_an_output_and_a_weight_file_never_take_each_others_place(output):
    with pytest.raises(OutputError, match="holds the weights of"):
        copy_model(NEW, output.with_name("m.onnx.data"))
    odd = copy_model(THIRD, output.with_name("n.onnx.data"))
    write(NEW, output.with_name("n.onnx"))
    assert (contents(output), contents(odd)) == (normalized(OLD), normalized(THIRD))


@posix
def test_the_hidden_folder_of_a_failed_run_stays_while_a_backup_points_into_it(output, monkeypatch):
    def replace(old, new, real=os.replace):
        if str(new).endswith(".data"):
            raise OSError(5, "Input/output error")
        real(old, new)

    with monkeypatch.context() as patch, pytest.raises(OutputError, match="Keep that folder"):
        patch.setattr(os, "replace", replace)
        write(NEW, output)
    backup = shutil.copy(output, output.with_name("backup.onnx"))
    write(THIRD, output)
    assert contents(backup) == normalized(NEW)


@posix
def test_a_second_run_waits_until_the_first_has_moved_all_its_files(output, monkeypatch):
    second = threading.Thread(target=write, args=(THIRD, output))
    arrived = threading.Event()

    def wait_for(descriptor, real=locks._wait_for):
        if threading.current_thread() is second:
            arrived.set()
        real(descriptor)

    def replace(old, new, real=os.replace):
        real(old, new)
        if str(new).endswith(".data") and second.ident is None:
            second.start()
            assert arrived.wait(60)
            second.join(0.2)

    monkeypatch.setattr(locks, "_wait_for", wait_for)
    monkeypatch.setattr(os, "replace", replace)
    copy_model(NEW, output, "external")
    second.join()
    assert (contents(output), listing(output.parent)) == (normalized(THIRD), PAIR)


def test_a_graph_is_not_loaded_with_the_weights_of_its_successor(output, monkeypatch):
    def replace_after_parsing(proto):
        monkeypatch.undo()
        write(NEW, output)

    monkeypatch.setattr(load, "check_functions", replace_after_parsing)
    with pytest.raises(ModelError, match="changed"):
        load_model(output)


def test_staged_files_that_another_program_changed_are_not_moved(output):
    with StagedOutput(load_model(NEW), output) as staged, pytest.raises(OutputError, match="staged files"):
        staged.path.write_bytes(b"another")
        staged.commit()
    assert contents(output) == normalized(OLD)


@pytest.mark.parametrize("name", ["m.ort", "m.ORT", "m.tflite", "m.onnx.gz"])
def test_the_extension_of_another_format_is_refused(name, tmp_path):
    with pytest.raises(OutputError, match="another format"):
        copy_model(NEW, tmp_path / name)
    assert not listing(tmp_path)


@pytest.mark.parametrize(("name", "lost"), [("m.json", "does not know"), ("m.onnxtxt", "sparse_initializer")])
def test_a_text_that_would_lose_a_part_is_refused(name, lost, tmp_path):
    model = models.model_of([onnx.helper.make_node("Neg", ["x"], ["y"])], [], [models.info("x", 4)])
    if name == "m.json":
        model.graph.MergeFromString(models.UNKNOWN_FIELD)
    else:
        model.graph.sparse_initializer.extend(models.runnable(4).graph.sparse_initializer)
    with pytest.raises(OutputError, match=lost):
        copy_model(model, tmp_path / name)


@posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_only_the_scratch_folder_of_a_killed_run_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "onnxfold-reports").mkdir()
    with scratch_folder() as alive:
        if not (child := os.fork()):
            with scratch_folder() as folder:
                (folder / "model.onnx").touch()
                os._exit(0)
        os.waitpid(child, 0)
        assert len(listing(tmp_path)) == 4
        with scratch_folder():
            pass
        assert listing(tmp_path) == ["onnxfold-reports", alive.name]
