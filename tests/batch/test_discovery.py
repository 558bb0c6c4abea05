from pathlib import Path

import pytest

from onnxfold.batch.cache import entry_path
from onnxfold.batch.discovery import discover
from onnxfold.batch.local import default_jobs
from onnxfold.errors import OptionError


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def placed(sources, output=None):
    return {
        item.source.as_posix(): item.output.as_posix() for item in discover(sources.split(), output).models
    }


@pytest.fixture(autouse=True)
def _tree(_in_empty_folder):
    touch("zoo/a/m.onnx", "zoo/b/m.onnx", "zoo/top.ONNX", "zoo/a/m.onnx.data", "zoo/notes.txt")
    touch("zoo/a/m.opt.onnx", "zoo/.venv/x.onnx", "zoo/a/._m.onnx")


BOTH = {"zoo/a/m.onnx": "out/a/m.onnx", "zoo/b/m.onnx": "out/b/m.onnx"}


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ("zoo", BOTH | {"zoo/top.ONNX": "out/top.ONNX"}),
        ("zoo/**", BOTH | {"zoo/top.ONNX": "out/top.ONNX"}),
        ("zoo/a zoo/b", BOTH),
        ("zoo/a/m.onnx zoo/b/m.onnx", BOTH),
        ("zoo/*/*", BOTH),
        ("zoo/**/m.onnx", BOTH),
        ("zoo/[ab] zoo/a/../a/m.onnx", BOTH),
        ("zoo/a/*.onnx", {"zoo/a/m.onnx": "out/m.onnx"}),
    ],
)
def test_the_output_mirrors_the_tree(sources, expected):
    assert placed(sources, "out") == expected


def test_a_shells_glob_does_not_bring_back_our_outputs():
    assert placed("zoo/a/m.onnx zoo/a/m.opt.onnx") == {"zoo/a/m.onnx": "zoo/a/m.opt.onnx"}


def test_output_folders_among_the_sources_are_skipped_unless_named():
    touch("zoo/a/out/m.onnx", "zoo/a/old/m.onnx", entry_path(Path("zoo/a/old"), Path("zoo/a/old/m.onnx")))
    assert list(placed("zoo/a", "zoo/a/out")) == ["zoo/a/m.onnx"]
    assert list(placed("zoo/a/m.onnx zoo/a/old/m.onnx", "zoo/a/old")) == ["zoo/a/m.onnx"]
    assert list(placed("zoo/a/old", "again")) == ["zoo/a/old/m.onnx"]


def test_links_are_followed_but_not_in_circles():
    Path("zoo/b/loop").symlink_to(".")
    Path("zoo/b/link.onnx").symlink_to("m.onnx")
    assert list(placed("zoo/b/**/*.onnx")) == list(placed("zoo/b")) == ["zoo/b/link.onnx", "zoo/b/m.onnx"]


def test_a_name_that_looks_like_a_glob():
    touch("odd[1]/m[2].onnx")
    assert list(placed("odd[1]")) == list(placed("odd[1]/m[2].onnx")) == ["odd[1]/m[2].onnx"]


def test_a_source_without_models_is_a_problem():
    touch("empty/readme.txt")
    assert list(discover(["empty", "zoo/*.pb", "zoo/a"], None).problems) == ["empty", "zoo/*.pb"]


@pytest.mark.parametrize(
    ("sources", "output", "words"),
    [
        ("zoo", "zoo", "would replace the source"),
        ("zoo/a/m.onnx zoo/a/m.pb", None, "would both be written"),
        ("zoo/a/m.onnx zoo/a/M.onnx", "out", "would both be written"),
        ("zoo", "out.onnx", "name a folder"),
    ],
)
def test_clashes_are_refused(sources, output, words):
    with pytest.raises(OptionError, match=words):
        placed(sources, output)


def test_the_default_number_of_jobs_heeds_cores_and_memory():
    gb = 2**30
    assert default_jobs([1000] * 50, cores=8, memory=64 * gb) == 8
    assert default_jobs([10 * gb] * 50, cores=8, memory=64 * gb) == 2
    assert default_jobs([100 * gb], cores=8, memory=gb) == 1
