import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from onnxfold.batch import cache, fingerprints, runner
from onnxfold.batch.task import Task
from onnxfold.pipeline import Options
from onnxfold.settings.layers import options_from
from tests.commands import save
from tests.support import normal, parse

OPTIONS = Options(verify=False)


def task_for(options=OPTIONS):
    output = Path("out/m.onnx")
    entry = cache.entry_path(Path("out"), output)
    return Task(Path("in/m.onnx"), output, options, os.getcwd(), 60, entry, cache.Keys().key_of(options))


@pytest.fixture(autouse=True)
def _finished(_in_empty_folder):
    model = parse("(float[900] x) => (float[900] y) { y = Add(x, w) }", {"w": normal(900)})
    save(model, "in/m.onnx", save_as_external_data=True, location="w.bin")
    assert runner.perform(task_for())["exit_status"] == 0


def test_a_hit_reads_no_model(monkeypatch):
    monkeypatch.setattr(fingerprints, "take_fingerprint", lambda path: pytest.fail(f"read {path}"))
    report = cache.look_up(task_for())
    assert (report["cached"], report["nodes_after"]) == (True, 1)


def test_a_fresh_checkout_of_the_same_content_hits(monkeypatch):
    for folder in ("in", "out"):
        shutil.copytree(folder, Path("elsewhere", folder), copy_function=shutil.copy)
    monkeypatch.chdir("elsewhere")
    assert cache.look_up(task_for())["cached"]


@pytest.mark.parametrize("name", ["in/m.onnx", "in/w.bin", "out/m.onnx", "out/m.onnx.data"])
def test_a_changed_byte_misses_though_size_and_date_stay(name):
    status, content = os.stat(name), bytearray(Path(name).read_bytes())
    content[-1] ^= 1
    Path(name).write_bytes(content)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cache.look_up(task_for()) is None
    os.unlink(name)
    assert cache.look_up(task_for()) is None


@pytest.mark.parametrize("text", ["", "[]", '{"version": 99}', '{"version": 1, "key": 3}'])
def test_a_damaged_or_newer_entry_misses(text):
    task_for().entry.write_text(text)
    assert cache.look_up(task_for()) is None


def test_the_key_covers_options_their_files_and_versions(monkeypatch):
    assert cache.look_up(task_for(replace(OPTIONS, opset=19))) is None
    assert cache.look_up(task_for(replace(OPTIONS, debug=True)))
    keys = set()
    for text in ("deny = []", "deny = ['Add']"):
        Path("t.toml").write_text(text)
        keys.add(cache.Keys().key_of(replace(OPTIONS, target="t.toml")))
    assert len(keys) == 2
    monkeypatch.setattr(cache, "__version__", "99")
    assert cache.look_up(task_for()) is None


def test_a_model_whose_weights_are_missing_is_tried_again():
    os.rename("in/w.bin", "in/away.bin")
    assert runner.perform(task_for())["exit_status"] == 3
    assert cache.look_up(task_for()) is None


def test_a_check_that_was_cut_short_is_tried_again():
    task = task_for(Options(check_timeout=1e-9))
    assert runner.perform(task)["status"] == "unverified"
    assert cache.look_up(task) is None


def test_the_key_covers_the_content_of_a_pinned_file():
    keys = set()
    for content in (b"one", b"two"):
        Path("mask.npy").write_bytes(content)
        keys.add(cache.Keys().key_of(options_from({"pin": ["mask=mask.npy"]})))
    assert len(keys) == 2


def test_the_key_covers_all_data_behind_links():
    os.makedirs("store/set"), os.mkdir("data")
    os.symlink("../store/set", "data/test_data_set_0"), os.symlink("../../data", "store/set/loop")
    keys = set()
    for content in (b"one", b"two"):
        Path("store/set/input_0.pb").write_bytes(content)
        keys.add(cache.Keys().key_of(options_from({"data": ["first.npz", "data"]})))
    assert len(keys) == 2


def test_an_output_that_another_run_replaced_at_once_is_not_recorded(monkeypatch):
    def optimize_model(*arguments, real=runner.optimize_model):
        job = real(*arguments)
        save(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), "out/m.onnx")
        return job

    monkeypatch.setattr(runner, "optimize_model", optimize_model)
    assert runner.perform(task_for())["exit_status"] == 0
    assert cache.look_up(task_for()) is None
