"""A real scheduler and real workers, started as the docs say, on loopback alone."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from onnxfold.batch import cluster
from onnxfold.batch.task import Task
from onnxfold.pipeline import Options
from tests.commands import ENVIRONMENT, PROGRAM, ROOT, cli, files_under, wait_until

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def test_a_worker_killed_midway_changes_no_byte(zoo, plugin, tmp_path):
    zoo("Relu", "Cos", "Abs")
    environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(plugin)])}
    with ExitStack() as processes:

        def start(*command, **details):
            process = processes.enter_context(subprocess.Popen(command, env=environment, **details))
            processes.callback(process.kill)
            return process

        def dask(*arguments):  # In another folder than the batch, as on another machine.
            file = ["--scheduler-file", tmp_path / "scheduler.json"]
            return start(sys.executable, "-m", "dask", *arguments, *file, *LOOPBACK, cwd=plugin)

        dask("scheduler", "--port", "0")
        options = ["--nthreads", "1", "--no-nanny", "--local-directory", tmp_path / "scratch"]
        workers = {worker.pid: worker for worker in (dask("worker", *options) for _ in range(2))}
        file = Path("scheduler.json")
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("\n}"))
        address = json.loads(file.read_text())["address"]
        assert address.startswith("tcp://127.0.0.1:")

        arguments = ["optimize", "zoo", "-o", "far", "--enable", "misbehave", "--scheduler", address]
        batch = start(*PROGRAM, *arguments, stdout=subprocess.PIPE, text=True)
        wait_until(Path("stuck").exists)
        workers[int(Path("stuck").read_text().split()[1])].kill()
        summary, _ = batch.communicate(timeout=240)
    assert batch.returncode == 0 and "3 models: 3 verified" in summary
    assert cli("optimize", "zoo", "-o", "near", "--no-verify", "--jobs", "1").status == 0
    assert files_under("far") == files_under("near") and len(files_under("far")) == 3


def test_an_absent_scheduler_is_one_line(zoo, monkeypatch):
    zoo("Relu")
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        ran = cli("optimize", "zoo", "-q", "--scheduler", f"127.0.0.1:{unanswered.getsockname()[1]}")
    assert ran.status == 2 and "cannot connect" in ran.err and ran.err.count("\n") == 1


def test_without_dask_the_error_says_what_to_install(zoo, monkeypatch):
    zoo("Relu")
    monkeypatch.setitem(sys.modules, "distributed", None)
    ran = cli("optimize", "zoo", "--scheduler", "unused")
    assert ran.status == 2 and "pip install distributed" in ran.err


def test_a_worker_of_another_version_refuses():
    report = cluster.optimize_on_worker(Task(Path("a.onnx"), Path("b.onnx"), Options(), ".", 1), "0.0.0")
    assert "Install the same on both" in report["message"]
