"""The worker by itself. The check's and the batch's tests cover its limits, signals and orphans."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from onnxfold.errors import InternalError, OptionError
from onnxfold.worker import TimeLimitError, Worker, WorkerLostError, process, started_early

SERVED = "tests.test_worker:Served"


class Served:
    def __init__(self, setup, notify):
        self.setup, self.notify = setup, notify

    def add(self, number):
        print("not a reply", flush=True)
        self.notify("adding")
        return self.setup + number

    def fail(self, error):
        raise error

    def die(self):
        os._exit(7)

    def inherited(self):
        return "colorsys" in sys.modules


def test_answers_notes_and_errors_cross_over():
    notes = []
    with closing(Worker(SERVED, 40, "the sum")) as worker:
        assert worker.ask("add", 2, on_note=notes.append) == 42 and notes == ["adding"]
        with pytest.raises(OptionError, match="bad flag") as ours:
            worker.ask("fail", OptionError("bad flag"))
        with pytest.raises(InternalError, match=r"in the sum \(KeyError: 'oops'\)") as bug:
            worker.ask("fail", KeyError("oops"))
        assert "in fail" in str(ours.value.__cause__) and "in fail" in str(bug.value.__cause__)
        with pytest.raises(WorkerLostError, match="ran out of memory"):
            worker.ask("fail", MemoryError())
        with pytest.raises(WorkerLostError) as lost:
            worker.ask("die")
        assert (lost.value.ending, lost.value.crashed) == ("exit status 7", True)
        with pytest.raises(TimeLimitError):
            worker.ask("add", 1, seconds=0)


def test_a_missing_package_is_no_crash():
    with closing(Worker("no_such_package:Served", None, "the sum")) as worker:
        with pytest.raises(WorkerLostError, match="the sum cannot start: No module") as lost:
            worker.ask("add", 1)
        assert not lost.value.crashed


@pytest.fixture
def spawning(monkeypatch):
    """A copy of pytest would write to its captured streams."""
    monkeypatch.setattr(process, "can_fork", lambda: False)


@pytest.mark.usefixtures("spawning")
def test_an_early_process_serves_only_the_next_worker_of_its_kind():
    with started_early(SERVED):
        early = process._early[SERVED]
        with closing(Worker(SERVED, 40, "the sum")) as worker:
            assert worker.ask("add", 2) == 42 and early.poll() is None
        assert early.poll() is not None
    with started_early("json:loads"):
        (other,) = process._early.values()
        with closing(Worker(SERVED, 40, "the sum")) as worker:
            assert other.poll() is not None and worker.ask("add", 2) == 42


@pytest.mark.usefixtures("spawning")
def test_an_early_process_that_nobody_wants_is_ended():
    with started_early(SERVED):
        early = process._early[SERVED]
    assert early.poll() is not None


EARLY = f"""import colorsys, os, signal, threading
from onnxfold.worker import Worker, WorkerLostError, started_early
signal.signal(signal.SIGTERM, signal.default_int_handler)
{{before}}
try:
    with started_early({SERVED!r}):
        worker = Worker({SERVED!r}, 40, "the sum")
        print(worker.ask("add", 2), worker.ask("inherited"))
        try:
            {{ending}}
        except WorkerLostError as lost:
            print(lost.ending)
        worker.close()
finally:
    print("once")"""
DIE, TERMINATE = 'worker.ask("die")', 'os.kill(worker._process.pid, signal.SIGTERM); worker.ask("add", 1)'


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every worker is a new interpreter")
@pytest.mark.parametrize(
    ("before", "ending", "lines"),
    [
        ("", DIE, ["42 True", "exit status 7"]),
        ("", TERMINATE, ["42 True", "SIGTERM"]),
        ("signal.signal(signal.SIGCHLD, signal.SIG_IGN)", DIE, ["42 True", "exit status 0"]),
        ("threading.Thread(target=signal.pause, daemon=True).start()", DIE, ["42 False", "exit status 7"]),
    ],
)
def test_an_early_process_is_a_copy_unless_there_are_threads(before, ending, lines):
    code = EARLY.format(before=before, ending=ending)
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=True,
    )
    assert (done.stdout.splitlines(), done.stderr) == ([*lines, "once"], "")
