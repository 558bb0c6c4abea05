import errno
import os
import stat
import sys
from itertools import count

import onnx
import pytest

from onnxfold.errors import OutputError
from onnxfold.io import StagedOutput, load_model, wire
from onnxfold.io.write import staging
from tests.io import models
from tests.io.models import contents, copy_model, listing, normalized, save, save_external

OLD = models.adder(seed=1)
NEW = models.adder(seed=2)
NEW.graph.initializer.reverse()  # With the old offsets, the new weights would load and be wrong.
PAIR = ["m.onnx", "m.onnx.data"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


def scene(name, root):
    """Return a model to save, the output, and the contents that it may have before and after."""
    output = root / "out" / "m.onnx"
    if name == "over the source":
        model = load_model(save_external(OLD, output, gap=5))
        model.proto.doc_string = "changed"
        changed = onnx.ModelProto.FromString(OLD.SerializeToString())
        changed.doc_string = "changed"
        return model, output, normalized(OLD), normalized(changed)
    model = load_model((save if name.startswith("inline") else save_external)(NEW, root / "in.onnx"))
    output.parent.mkdir()
    if name.endswith("pair"):
        save_external(OLD, output)
    elif name.endswith("file"):
        save(OLD, output)
    return model, output, state(output), normalized(NEW)


def state(output):
    return contents(output) if output.exists() else None


SCENES = ["inline", "inline over a file", "inline over a pair", "external", "external over a file"]
SCENES += ["external over a pair", "over the source"]


class Fault:
    """Strikes at the n-th moment, counting one before and one after each call that changes the disk."""

    def __init__(self, patch, moment, strike, after_too=True):
        self.left, self.strike, self.struck = moment, strike, False
        targets = [(os, "replace"), (os, "fsync"), (staging, "write_pieces")]
        for module, name in targets + ([(os, "unlink")] if after_too else []):
            patch.setattr(module, name, self.wrap(getattr(module, name), after_too))

    def wrap(self, function, after_too):
        def wrapped(*args):
            self.tick()
            function(*args)
            if after_too:
                self.tick()

        return wrapped

    def tick(self):
        self.left -= 1
        if self.left == -1:
            self.struck = True
            self.strike()


def attempt(model, output):
    with StagedOutput(model, output) as staged:
        staged.commit()


def assert_a_new_run_tidies_up(root, output):
    copy_model(output if output.exists() else root / "in.onnx", output)
    assert set(listing(output.parent)) <= set(PAIR)
    onnx.checker.check_model(output)


def raiser(error):
    def strike(*_):
        raise error

    return strike


@pytest.mark.parametrize("name", SCENES)
def test_ctrl_c_at_any_moment_leaves_the_old_or_the_new_and_nothing_else(tmp_path, name):
    seen = set()
    for moment in count():
        model, output, old, new = scene(name, tmp_path / str(moment))
        before = listing(output.parent)
        with pytest.MonkeyPatch.context() as patch:
            fault = Fault(patch, moment, raiser(KeyboardInterrupt()))
            try:
                attempt(model, output)
                assert not fault.struck
                break
            except KeyboardInterrupt:
                seen.add(state(output))
        after = before if state(output) == old else ["m.onnx"] if name in SCENES[:2] else PAIR
        assert listing(output.parent) == after
    assert seen == {old, new}
    assert state(output) == new


@pytest.mark.parametrize("name", SCENES)
def test_a_write_failure_at_any_step(tmp_path, name):
    for moment in count():
        model, output, old, new = scene(name, tmp_path / str(moment))
        before = listing(output.parent)
        with pytest.MonkeyPatch.context() as patch:
            fault = Fault(patch, moment, raiser(OSError(errno.ENOSPC, "No space left")), after_too=False)
            try:
                attempt(model, output)
                assert not fault.struck
                break
            except OutputError as error:
                message = str(error)
        assert message.startswith(f"{output}: ") and "No space left" in message
        if "Keep that folder" in message:
            assert state(output) == new
            onnx.checker.check_model(output)
            assert_a_new_run_tidies_up(output.parent.parent, output)
        else:
            assert (state(output), listing(output.parent)) == (old, before)
    assert moment >= 2


@posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "name", ["inline over a file", "external", "external over a pair", "over the source"]
)
def test_a_kill_at_any_moment_leaves_the_old_or_the_new(tmp_path, name):
    seen = set()
    for moment in count():
        model, output, old, new = scene(name, tmp_path / str(moment))
        if not (child := os.fork()):
            try:
                Fault(pytest.MonkeyPatch(), moment, lambda: os._exit(9))
                attempt(model, output)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            break
        assert status == 9
        seen.add(state(output))
        assert_a_new_run_tidies_up(output.parent.parent, output)
    assert seen == {old, new}


@posix
@pytest.mark.parametrize("size", [5000, 50_000], ids=["buffered", "copied by the system"])
def test_a_disk_that_really_fills_up(tmp_path, size):
    import resource

    model = load_model(save(models.adder(size), tmp_path / "in.onnx"))
    output = save(OLD, tmp_path / "m.onnx")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 * size, limits[1]))
    try:
        with pytest.raises(OutputError, match="Free some space"):
            attempt(model, output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (contents(output), listing(tmp_path)) == (normalized(OLD), ["in.onnx", "m.onnx"])


def test_copying_goes_on_where_the_system_refuses(tmp_path, monkeypatch):
    source = save(models.adder(300_000), tmp_path / "in.onnx")
    monkeypatch.setattr(os, "copy_file_range", raiser(OSError(errno.EXDEV, "Other device")), raising=False)
    assert copy_model(source, tmp_path / "m.onnx").read_bytes() == source.read_bytes()


def test_staging_alone_leaves_nothing_and_can_be_repeated(tmp_path):
    model = load_model(save_external(NEW, tmp_path / "in.onnx"))
    staged = StagedOutput(model, tmp_path / "a" / "b" / "m.onnx")
    with staged:
        assert (listing(staged.path.parent), contents(staged.path)) == (PAIR, normalized(NEW))
        assert staged.nbytes == sum(file.stat().st_size for file in staged.path.parent.iterdir())
    assert listing(tmp_path) == ["in.onnx", "in.onnx.data"]
    with staged:
        staged.commit()
    assert listing(tmp_path / "a" / "b") == PAIR


def test_two_runs_for_one_output_leave_each_other_alone(tmp_path):
    with StagedOutput(load_model(OLD), tmp_path / "m.onnx") as first:
        copy_model(NEW, tmp_path / "m.onnx")
        first.commit()
    assert (contents(tmp_path / "m.onnx"), listing(tmp_path)) == (normalized(OLD), ["m.onnx"])


@pytest.mark.parametrize("through_link", [False, True])
def test_the_weights_of_another_source_are_never_replaced(tmp_path, through_link):
    source = save_external(OLD, tmp_path / "renamed.onnx", "w.bin" if through_link else "m.onnx.data")
    if through_link:
        (tmp_path / "w.bin").rename(tmp_path / "m.onnx.data")
        (tmp_path / "w.bin").symlink_to("m.onnx.data")
    os.link(source, tmp_path / "m.onnx")  # The same file, and still not the source.
    assert contents(copy_model(source, tmp_path / "m.onnx")) == normalized(OLD)
    assert (tmp_path / "m.onnx.1.data").exists()
    with pytest.raises(OutputError, match="holds the source's weights"):
        copy_model(source, tmp_path / "m.onnx.data")
    copy_model(source, tmp_path / "m.onnx", "inline")
    assert contents(source) == contents(tmp_path / "m.onnx") == normalized(OLD)


def test_the_source_is_recognized_by_another_spelling(tmp_path):
    source = save_external(OLD, tmp_path / "real" / "m.onnx", gap=5)
    (tmp_path / "link").symlink_to("real", target_is_directory=True)
    assert contents(copy_model(source, tmp_path / "link" / ".." / "link" / "m.onnx")) == normalized(OLD)


def test_outputs_that_are_not_files(tmp_path):
    (tmp_path / "m.onnx.data").mkdir()
    (tmp_path / "file").touch()
    cases = {"m.onnx.data": "a folder", "m.onnx": "a folder", "file/m.onnx": "in the place of its folder"}
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        cases["pipe"] = "a pipe"
    before = listing(tmp_path)
    for name, cause in cases.items():
        with pytest.raises(OutputError, match=cause):
            copy_model(OLD, tmp_path / name, "external")
    assert listing(tmp_path) == before


@posix
def test_a_replaced_output_keeps_its_permissions(tmp_path):
    output = save_external(OLD, tmp_path / "m.onnx")
    for name in PAIR:
        (tmp_path / name).chmod(0o600)
    copy_model(NEW, output, "external")
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in PAIR] == [0o600, 0o600]


def test_external_data_is_chosen_when_protobuf_could_not_hold_the_model(tmp_path, monkeypatch):
    model = load_model(source := save(NEW, tmp_path / "in.onnx"))
    for room, external in ((0, False), (-1, True)):
        monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", source.stat().st_size + room)
        with StagedOutput(model, tmp_path / "m.onnx") as staged:
            assert (staged.external, contents(staged.path)) == (external, normalized(NEW))
    with (
        pytest.raises(OutputError, match="limit of 2 GB"),
        StagedOutput(model, tmp_path / "m.onnx", "inline"),
    ):
        pass
