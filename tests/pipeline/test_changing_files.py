"""Files that change during a run, or after it."""

import os
import pickle
import shutil

import pytest

import onnxfold
from onnxfold.verification import Check, Verdict
from tests.io import models
from tests.io.models import contents, normalized, save_external


@pytest.fixture
def source(tmp_path):
    return save_external(models.adder(seed=1), tmp_path / "a" / "m.onnx")


def during_the_check(monkeypatch, change, status):
    def compare(self, candidate):
        change()
        return Verdict(status, "as planned")

    monkeypatch.setattr(Check, "__enter__", lambda self: self)
    monkeypatch.setattr(Check, "compare", compare)


def test_a_run_in_place_keeps_a_newer_source(source, tmp_path, monkeypatch):
    newer = save_external(models.adder(seed=2), tmp_path / "b" / "m.onnx")
    moves = [(f"{newer}{end}", f"{source}{end}") for end in (".data", "")]
    during_the_check(monkeypatch, lambda: [os.replace(*move) for move in moves], "verified")
    with pytest.raises(onnxfold.ModelError, match="changed"):
        onnxfold.optimize(source, source)
    assert contents(source) == normalized(models.adder(seed=2))


@pytest.mark.parametrize("status", ["verified", "mismatch"])
@pytest.mark.parametrize("call", ["write", "check", "verify"])
def test_weights_that_change_under_their_old_date_stop_the_run(call, status, source, tmp_path, monkeypatch):
    def change():
        data = source.with_name("m.onnx.data")
        before = data.stat()
        while data.stat().st_ctime_ns == before.st_ctime_ns:
            data.write_bytes(bytes(before.st_size))
            os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))

    during_the_check(monkeypatch, change, status)
    with pytest.raises(onnxfold.ModelError, match=r"m\.onnx\.data: the file changed") as raised:
        if call == "verify":
            onnxfold.verify(source, source)
        else:
            onnxfold.optimize(source, tmp_path / "out.onnx", check=call == "check")
    assert not raised.value.report["models"][0]["rolled_back"] and not (tmp_path / "out.onnx").exists()


def test_the_model_of_a_result_is_never_a_later_one(source, tmp_path):
    first = onnxfold.optimize(source, tmp_path / "out.onnx", verify=False)
    second = onnxfold.optimize(models.adder(seed=2), tmp_path / "out.onnx", verify=False)
    (tmp_path / "out.onnx").chmod(0o600)
    assert second.model.doc_string == "seed 2"
    with pytest.raises(onnxfold.ModelError, match="replaced or removed"):
        first.model  # noqa: B018


@pytest.mark.parametrize("output", [None, "out.onnx"])
def test_a_result_can_be_pickled(output, source, tmp_path):
    result = onnxfold.optimize(source, output and tmp_path / output, verify=False)
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.model, copy.report) == (result.model, result.report) and copy.model.graph.node


def test_weights_under_another_name_are_announced(source):
    shutil.copy(source, source.with_name("backup.onnx"))
    result = onnxfold.optimize(models.adder(seed=2), source, weights="external", verify=False)
    (report,) = result.report["models"]
    assert report["warnings"] == [
        "The weights are in m.onnx.1.data, since another model may need m.onnx.data."
    ]
    assert report["bytes_after"] == sum(os.path.getsize(f"{source}{end}") for end in ("", ".1.data"))
    assert result.model.doc_string == "seed 2"
