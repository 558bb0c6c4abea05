import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

from onnxfold.batch import runner
from tests.commands import ENVIRONMENT, PROGRAM, ROOT, cli, files_under, reported, wait_until

MISBEHAVING = ["optimize", "zoo", "-o", "out", "--no-verify", "--enable", "misbehave"]


def test_a_broken_file_stops_nothing_and_a_second_run_does_nothing(zoo, monkeypatch):
    zoo("Relu", "Abs")
    Path("zoo/broken.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    first, models = reported("optimize", "zoo", "-o", "out", "--jobs", "2")
    assert first.status == 3 and "3 models: 2 verified, 1 error" in first.out
    assert [model["status"] for model in models] == ["verified", "verified", "error"]
    assert list(files_under("out")) == ["0/Relu.onnx", "1/Abs.onnx"]

    monkeypatch.setattr(runner.Runner, "run", lambda self, task: pytest.fail(f"ran {task.source}"))
    second, again = reported("optimize", "zoo", "-o", "out")
    assert second.status == 3 and second.err == first.err.splitlines(keepends=True)[-1]
    assert again == [model | {"cached": True} for model in models]


def test_no_cache_does_it_again(zoo):
    zoo("Relu")
    for flags, cached in (([], False), ([], True), (["--no-cache"], False)):
        assert [m["cached"] for m in reported("optimize", "zoo", "--no-verify", *flags)[1]] == [cached]
    assert list(files_under("zoo")) == ["0/Relu.onnx", "0/Relu.opt.onnx"]


def test_overrides_apply_by_glob_and_the_lowest_status_wins(zoo):
    zoo("Relu", "Abs")
    Path("onnxfold.toml").write_text("verify = false\n[[overrides]]\nmatch = 'zoo/1/*'\nmax-nodes = 0\n")
    ran, models = reported("optimize", "zoo", "gone.onnx", "--check", "-o", "out", "-j", "1")
    assert (ran.status, [model["exit_status"] for model in models]) == (3, [0, 4, 3])
    assert not Path("out").exists()


def test_a_misspelt_pass_in_one_override_stops_the_batch_before_it_starts(zoo):
    zoo("Relu", "Abs")
    Path("onnxfold.toml").write_text("[[overrides]]\nmatch = 'Abs.onnx'\nenable = 'unrol-rnn'\n")
    ran = cli("optimize", "zoo", "-o", "out")
    assert ran.status == 2 and ran.err.count("\n") == 1 and not Path("out").exists()


def test_a_crash_costs_one_model(zoo, plugin):
    zoo("Tan", "Relu")
    ran, models = reported(*MISBEHAVING, "--jobs", "1")
    assert ran.status == 3 and "its process died (exit status 9)" in models[0]["message"]
    assert list(files_under("out")) == ["1/Relu.onnx"]


def test_a_hang_costs_one_model(zoo, plugin, monkeypatch):
    zoo("Sin", "Relu")
    run = runner.Runner.run  # Only the model that hangs gets a limit, as the machine may be slow.
    monkeypatch.setattr(
        runner.Runner,
        "run",
        lambda self, task: run(self, task._replace(timeout=600) if "Relu" in task.source.name else task),
    )
    ran, models = reported(*MISBEHAVING, "--jobs", "1", "--timeout", "1.5")
    assert ran.status == 3 and "not finished after 1.5 s" in models[0]["message"]
    assert list(files_under("out")) == ["1/Relu.onnx"]


def test_a_single_model_under_a_time_limit_is_not_cached(zoo):
    zoo("Relu")
    assert cli("optimize", "zoo/0/Relu.onnx", "--no-verify", "--timeout", "600").status == 0
    assert sorted(os.listdir("zoo/0")) == ["Relu.onnx", "Relu.opt.onnx"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize(("signal_name", "status"), [("SIGKILL", -9), ("SIGTERM", 130), ("SIGHUP", 130)])
def test_a_run_killed_midway_leaves_no_process_and_resumes(zoo, plugin, signal_name, status):
    zoo("Relu", "Cos", "Abs")
    environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(plugin)])}
    command = [*PROGRAM, *MISBEHAVING, "--jobs", "1"]
    heed_hangups = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=heed_hangups
    ) as batch:
        wait_until(Path("stuck").exists)
        batch.send_signal(getattr(signal, signal_name))
        _, errors = batch.communicate(timeout=60)  # Workers share this pipe, so they have ended too.
    assert batch.returncode == status and "Traceback" not in errors
    assert list(files_under("out")) == ["0/Relu.onnx"]
    resumed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert resumed.returncode == 0 and "3 unverified (1 cached)" in resumed.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_worker_that_another_program_terminates_is_named_so(zoo, plugin):
    zoo("Sin")

    def terminate():
        wait_until(Path("stuck").exists)
        os.kill(int(Path("stuck").read_text().split()[0]), signal.SIGTERM)

    threading.Thread(target=terminate, daemon=True).start()
    ran = cli(*MISBEHAVING)
    assert ran.status == 3 and "was terminated (SIGTERM)" in ran.err


def test_a_frozen_program_does_a_batch_without_starting_itself(zoo, monkeypatch):
    zoo("Relu", "Abs")
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **details: pytest.fail("started a process"))
    assert cli("optimize", "zoo", "-o", "out", "--no-verify").status == 0
    assert list(files_under("out")) == ["0/Relu.onnx", "1/Abs.onnx"]


def test_an_output_may_not_replace_what_a_source_links_to(zoo):
    zoo("Relu")
    os.mkdir("in"), os.symlink("../zoo/0/Relu.onnx", "in/linked.onnx")
    Path("in/Relu.onnx").write_bytes(b"another")
    ran = cli("optimize", "in", "-o", "zoo/0")
    assert ran.status == 2 and "would replace the source" in ran.err
