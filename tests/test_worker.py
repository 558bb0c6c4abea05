"""The worker by itself. The check's and the batch's tests cover its limits, signals and orphans."""

import os
from contextlib import closing

import pytest

from onnxfold import worker as worker_module
from onnxfold.errors import InternalError, OptionError
from onnxfold.worker import TimeLimitError, Worker, WorkerLostError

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


def test_an_early_process_serves_only_the_next_worker_of_its_kind():
    with worker_module.started_early(SERVED):
        early = worker_module._early[SERVED]
        with closing(Worker(SERVED, 40, "the sum")) as worker:
            assert worker.ask("add", 2) == 42 and early.poll() is None
        assert early.poll() is not None
    with worker_module.started_early("json:loads"):
        (other,) = worker_module._early.values()
        with closing(Worker(SERVED, 40, "the sum")) as worker:
            assert other.poll() is not None and worker.ask("add", 2) == 42


def test_an_early_process_that_nobody_wants_is_ended():
    with worker_module.started_early(SERVED):
        early = worker_module._early[SERVED]
    assert early.poll() is not None
