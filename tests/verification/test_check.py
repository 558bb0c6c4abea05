"""The check through its real worker process."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

from onnxfold.errors import InternalError, ModelError, OptionError
from onnxfold.verification import Check, CheckOptions, Verdict, spare
from onnxfold.verification.check import AT_ONCE, IfLost
from onnxfold.worker import WorkerLostError
from tests.support import parse
from tests.verification.helpers import ENDLESS, saved

MODEL = "(float[N] x) => (float[N] y) <float k = {1000}> { big = Mul(x, k)  y = OP(big) }"


@pytest.fixture
def source(tmp_path):
    return saved(parse(MODEL.replace("OP", "Neg")), tmp_path)


def test_one_worker_answers_many_questions_from_any_thread(source, tmp_path, capfd):
    wrong = saved(parse(MODEL.replace("OP", "Abs")), tmp_path, "b.onnx")
    broken = saved(parse(MODEL.replace("OP", "Teleport")), tmp_path, "c.onnx")
    (tmp_path / "d.onnx").write_bytes(source.read_bytes()[:-20])
    with Check(source) as check, ThreadPoolExecutor(1) as pool:
        paths = [source, wrong, broken, tmp_path / "d.onnx", source]
        verdicts = list(pool.map(check.compare, paths))
        ranges, feed = check.source_ranges(), check.source_feed()
    assert [v.status for v in verdicts] == ["verified", "mismatch", "mismatch", "mismatch", "verified"]
    assert json.loads(json.dumps(verdicts[1].to_json(), allow_nan=False))["first_difference"] == "y"
    assert ranges["big"] == pytest.approx(1000 * ranges["x"]) and ranges["x"] >= np.abs(feed["x"]).max()
    assert capfd.readouterr() == ("", "")


def test_errors_cross_over_with_their_types(source, tmp_path):
    with Check(source, CheckOptions(provider="Abacus")) as check, pytest.raises(OptionError):
        check.compare(source)
    with Check(source, foreign=True) as check, pytest.raises(ModelError):
        check.compare(tmp_path / "missing.onnx")


def test_an_endless_loop_is_unverified(tmp_path):
    path = saved(parse(ENDLESS), tmp_path)
    with Check(path, CheckOptions(check_timeout=5)) as check:
        result = check.compare(path)
    assert (result.status, result.cut_short) == ("unverified", True) and "did not finish" in result.reason


def test_a_model_that_outgrows_the_memory_limit_is_unverified(tmp_path):
    text = """(float[1] x) => (float y) <int64[1] n = {150000000}> {
        big = Expand(x, n)  more = Sin(big)  y = ReduceMax<keepdims = 0>(more) }"""
    path = saved(parse(text), tmp_path)
    with Check(path, CheckOptions(check_memory=300 << 20)) as check:
        result = check.compare(path)
    assert (result.status, result.cut_short) == ("unverified", True) and "memory limit" in result.reason


def test_a_lost_worker_is_unverified_and_the_next_question_starts_another(source):
    spare.close_all()
    before = set(psutil.Process().children())
    with Check(source) as check:
        (worker,) = set(psutil.Process().children()) - before
        worker.kill()
        assert [check.compare(source).status for _ in range(2)] == ["unverified", "verified"]
    spare.close_all()
    assert set(psutil.Process().children()) <= before


def script(text, *arguments):
    prelude = f"import sys; sys.path[:0] = {sys.path!r}\nfrom onnxfold.verification import Check\n"
    return [sys.executable, "-c", prelude + text, *map(str, arguments)]


def test_a_daemonic_process_can_check_and_loads_nothing_heavy(source):
    text = """import multiprocessing
multiprocessing.current_process().daemon = True
with Check(sys.argv[1]) as check:
    print(check.compare(sys.argv[1]).status, {"numpy", "onnx", "onnxruntime"} & set(sys.modules))"""
    assert subprocess.check_output(script(text, source), text=True).strip() == "verified set()"


def test_no_worker_outlives_a_killed_parent(tmp_path):
    text = "with Check(sys.argv[1]) as check:\n    print(flush=True)\n    check.compare(sys.argv[1])"
    with subprocess.Popen(script(text, saved(parse(ENDLESS), tmp_path)), stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        worker = psutil.Process(parent.pid).children(recursive=True)[-1]
        parent.kill()
    deadline = time.monotonic() + 60
    try:
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass


@pytest.mark.parametrize(
    ("note", "status"),
    [
        (IfLost(), "unverified"),
        (IfLost(blames_candidate=True), "mismatch"),
        (IfLost(verdict=Verdict("mismatch", "the outputs differ")), "mismatch"),
    ],
)
def test_a_crash_is_judged_by_what_the_worker_was_doing(source, monkeypatch, note, status):
    setups = []

    class CrashingWorker:
        is_waiting = False

        def __init__(self, factory, setup, *_):
            setups.append(setup)

        def ask(self, *call, seconds, on_note=id):
            on_note(note)
            raise WorkerLostError("the runtime crashed", "SIGSEGV")

        def close(self):
            pass

    spare.close_all()
    monkeypatch.setattr("onnxfold.verification.check.Worker", CrashingWorker)
    with Check(source) as check:
        result = check.compare(source)
    assert result.status == status and "crashed" in result.reason
    assert [(setup.cautious, setup.load_only) for setup in setups] == (
        [(False, False), (True, False), (True, True)] if status == "unverified" else [(False, False)]
    )


def planted(monkeypatch, code):
    """Run this code in each worker before it starts."""
    from onnxfold.worker import process

    monkeypatch.setenv("PLANTED", code)  # No spare worker serves under other variables.

    start = "from onnxfold.worker"
    monkeypatch.setattr(process, "_BOOTSTRAP", process._BOOTSTRAP.replace(start, f"exec({code!r}); {start}"))


def test_a_bug_in_the_check_is_an_internal_error_with_its_traceback(source, monkeypatch):
    planted(
        monkeypatch,
        "from onnxfold.verification.compare import coverage\ncoverage.covered = lambda *_: {}['oops']",
    )
    with Check(source) as check, pytest.raises(InternalError, match=r"KeyError: 'oops'") as failure:
        check.compare(source)
    assert "candidate.py" in str(failure.value.__cause__)


CRASH_ON_EMPTY = """import os
from onnxfold.verification.probes.model import ProbeSession as Session
run = Session.run
Session.run = lambda self, feed, *rest: run(self, feed, *rest) if feed["x"].size else os._exit(9)"""


def test_an_edge_case_that_crashes_the_source_is_left_out(source, monkeypatch):
    planted(monkeypatch, CRASH_ON_EMPTY)
    with Check(source) as check:
        result = check.compare(source)
    assert result.status == "verified" and "an empty batch" in result.not_covered[0]
    assert any("flat values" in line for line in result.covered)


def test_the_result_must_load_though_the_source_crashes_the_worker(source, tmp_path, monkeypatch):
    planted(monkeypatch, CRASH_ON_EMPTY.replace('feed["x"].size', "False"))
    broken = saved(parse(MODEL.replace("OP", "Teleport")), tmp_path, "b.onnx")
    with Check(source) as check:
        result = check.compare(broken)
    assert result.status == "mismatch" and "does not load" in result.reason


CRASH_IN_OPTIMIZER = """import os
from onnxfold.runtimes.ort import OnnxRuntime as Runtime
load = Runtime.load
is_fatal = lambda model, options: options.level == "all" and WHICH
Runtime.load = lambda self, *given: os._exit(9) if is_fatal(*given[:2]) else load(self, *given)"""


@pytest.mark.parametrize(("which", "status"), [("model.doc_string", "mismatch"), ("True", "verified")])
def test_a_crash_beside_other_work_is_laid_to_the_session_that_caused_it(source, monkeypatch, which, status):
    planted(monkeypatch, CRASH_IN_OPTIMIZER.replace("WHICH", which))
    model = onnx.load(source)
    model.doc_string = "second"
    with Check(source) as check:
        result = check.compare(saved(model, source.parent, "b.onnx"))
    assert result.status == status and AT_ONCE not in repr(result)
    assert "default session options" in (result.reason if status == "mismatch" else result.not_covered[0])


def test_a_frozen_program_is_not_started_again(source, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a process was started"))
    with Check(source) as check:
        result = check.compare(source)
    assert result.status == "unverified" and "interpreter" in result.reason
