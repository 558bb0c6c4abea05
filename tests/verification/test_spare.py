import subprocess
import sys

import psutil
import pytest

import onnxfold
from onnxfold.settings.options import CheckOptions
from onnxfold.verification import Check, spare
from tests.support import normal, parse
from tests.verification.helpers import saved


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setattr(spare, "IDLE_SECONDS", 600)
    monkeypatch.setattr(spare, "_checks", iter(range(1, 100)))
    spare.close_all()
    text = "(float[4] x) => (float[4] y) {{ y = {}(x) }}"
    yield [saved(parse(text.format(op)), tmp_path, f"{op}.onnx") for op in ("Sin", "Cos")]
    spare.close_all()


def checked(source, candidate, **options):
    with Check(source, CheckOptions(**options)) as check:
        return check.compare(candidate).status, check._worker._process.pid


def test_a_worker_serves_the_next_source_and_forgets_the_last(models):
    sin, cos = models
    statuses, workers = zip(checked(sin, sin), checked(cos, sin), checked(cos, cos), strict=True)
    assert statuses == ("verified", "mismatch", "verified") and len(set(workers)) == 1


def test_optimize_leaves_a_spare_that_holds_no_file(models, tmp_path):
    model = parse("(float[1,512] x) => (float[1,512] y) { y = MatMul(x, w) }", {"w": normal(512, 512)})
    assert onnxfold.optimize(saved(model, tmp_path), tmp_path / "b.onnx").status == "verified"
    (worker,) = spare._spares.values()
    process = psutil.Process(worker._process.pid)
    held = [*process.open_files(), *(process.memory_maps() if psutil.LINUX else [])]
    assert [file.path for file in held if str(tmp_path) in file.path] == []


def test_a_spare_that_died_costs_no_verdict(models):
    sin, _ = models
    psutil.Process(checked(sin, sin)[1]).kill()
    assert checked(sin, sin)[0] == "verified"


def test_another_folder_or_limit_takes_a_new_worker(models, tmp_path, monkeypatch):
    sin, _ = models
    workers = [checked(sin, sin)[1], checked(sin, sin, check_memory=1 << 30)[1]]
    monkeypatch.chdir(tmp_path)
    workers.append(checked(sin, sin, check_memory=1 << 30)[1])
    assert [psutil.pid_exists(worker) for worker in workers] == [False, False, True]


def test_a_large_worker_is_not_kept(models, monkeypatch):
    monkeypatch.setattr(spare, "MAX_IDLE_BYTES", 1)
    assert not psutil.pid_exists(checked(models[0], models[0])[1])


def test_an_idle_worker_ends(models, monkeypatch):
    monkeypatch.setattr(spare, "IDLE_SECONDS", 0.01)
    _, worker = checked(models[0], models[0])
    for timer in spare._timers[:]:
        timer.join()
    assert not spare._spares
    psutil.wait_procs([p for p in psutil.Process().children() if p.pid == worker], timeout=60)
    assert not psutil.pid_exists(worker)


def test_one_check_leaves_no_process(models):
    text = "import onnxfold, psutil, sys; onnxfold.verify(*sys.argv[1:]); print(psutil.Process().children())"
    assert subprocess.check_output([sys.executable, "-c", text, models[0], models[0]], text=True) == "[]\n"
