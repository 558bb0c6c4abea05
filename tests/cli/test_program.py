"""What holds only for a process of its own: its imports, its terminal and its encoding."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.commands import ENVIRONMENT, PROGRAM, cli, save, small_model


def imports_of(*arguments):
    command = [sys.executable, "-X", "importtime", *PROGRAM[1:], *arguments]
    lines = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}


def test_a_single_run_imports_no_display_and_no_batch():
    imported = imports_of("optimize", "m.onnx", "--no-verify")
    assert "onnx" in imported
    assert imported.isdisjoint({"rich", "onnxruntime", "onnxfold.batch.run", "onnxfold.report.formats.page"})


def test_a_finished_batch_imports_nothing_heavy():
    with open("onnxfold.toml", "w") as config:
        config.write('target = "no-rnn"\nverify = false\n')
    assert cli("optimize", ".", "-o", "out").status == 0
    imported = imports_of("optimize", ".", "-o", "out")
    assert "onnxfold.batch.cache" in imported
    assert imported.isdisjoint({"numpy", "onnx", "rich"})


def test_a_name_that_the_terminal_cannot_encode():
    save(small_model(), "\u6a21\u578b.onnx")
    environment = ENVIRONMENT | {"PYTHONIOENCODING": "cp1252"}
    ran = subprocess.run([*PROGRAM, "inspect", "\u6a21\u578b.onnx"], env=environment, capture_output=True)
    assert ran.returncode == 0 and rb"\u6a21\u578b.onnx" in ran.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_progress_and_colour(no_color):
    script = """if True:
        import time
        from onnxfold.cli import console, progress
        from onnxfold.report.blocks import Line
        progress.DELAY_SECONDS = 0
        with progress.ProgressLine(quiet=False) as line:
            line.show_batch(1, 2, "[bold]m\\x1b[2J")
            input()
        console.print_blocks([Line("verified", "good")])
    """
    ours, theirs = os.openpty()
    environment = ENVIRONMENT | {"TERM": "xterm", "NO_COLOR": no_color, "COLUMNS": "100"}
    pipes = {"stdin": subprocess.PIPE, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as process:
        os.close(theirs)
        shown = b""
        while b"[2J" not in shown:
            shown += os.read(ours, 4096)
        process.stdin.write(b"\n")
        process.stdin.close()
        while b"verified" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert b"1/2" in shown and rb"[bold]m\x1b[2J" in shown
    assert (b"\x1b[32mverified" in shown) == (not no_color)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no EPIPE")
def test_a_reader_that_goes_away_changes_no_status():
    reading, writing = os.pipe()
    os.close(reading)
    command = [*PROGRAM, "optimize", "m.onnx", "--no-verify"]
    ran = subprocess.run(command, env=ENVIRONMENT, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (ran.returncode, ran.stderr) == (0, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_a_full_output_stream_fails_only_a_command_whose_result_it_is():
    with open("/dev/full", "w") as full:
        streams = {"env": ENVIRONMENT, "stdout": full, "stderr": full}
        assert subprocess.run([*PROGRAM, "optimize", "m.onnx", "--no-verify"], **streams).returncode == 0
        assert subprocess.run([*PROGRAM, "inspect", "m.opt.onnx", "--json"], **streams).returncode == 3
    assert os.path.exists("m.opt.onnx")


@pytest.mark.skipif(sys.platform == "win32", reason="needs preexec_fn")
@pytest.mark.parametrize("closed", [1, 2])
def test_a_closed_stream_is_no_error(closed):
    command = [*PROGRAM, "optimize", "m.onnx", "--no-verify"]
    ran = subprocess.run(command, env=ENVIRONMENT, capture_output=True, preexec_fn=partial(os.close, closed))
    assert (ran.returncode, ran.stderr) == (0, b"")


def run_after(code, **variables):
    """Optimize a model in a program that has run this code first."""
    Path("program.py").write_text(f"import os, signal, sys\n{code}\nfrom onnxfold.cli import main\nmain()")
    command = [sys.executable, "program.py", "optimize", "m.onnx", "--strict"]
    return subprocess.run(command, env=ENVIRONMENT | variables, capture_output=True, text=True)


def test_the_check_needs_no_proc():
    code = "listdir = os.listdir\nos.listdir = lambda path: listdir(str(path).replace('/proc/', '/none/'))"
    ran = run_after(code)
    assert (ran.returncode, ran.stderr) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every worker is a new interpreter")
@pytest.mark.parametrize(("threads", "is_imported"), [("1", True), ("4", False)])
def test_the_worker_is_forked_before_numpy_can_start_threads(threads, is_imported):
    code = "os.register_at_fork(before=lambda: os._exit(40 + ('numpy' in sys.modules)))"
    assert run_after(code, OPENBLAS_NUM_THREADS=threads).returncode == 40 + is_imported


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every worker is a new interpreter")
def test_a_signal_is_heeded_where_an_exception_would_be_lost():
    ran = run_after("os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM))")
    assert (ran.returncode, ran.stderr) == (130, "") and not os.path.exists("m.opt.onnx")


def test_an_interrupt_while_the_arguments_are_read_is_no_mismatch():
    ran = run_after("import click\nclick.Group.parse_args = lambda *_: signal.raise_signal(signal.SIGTERM)")
    assert (ran.returncode, ran.stderr) == (130, "")
