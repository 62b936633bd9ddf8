"""The command run as a real process: closed pipes, signals and a read-only installation."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.helpers import decaying_walk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and signals")
COMMAND = [sys.executable, "-m", "ulpfreeze"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for step, w in enumerate(decaying_walk(12)):
        save_file({"w": w, "gain": np.ones(4, "f4")}, folder / f"step_{step}.safetensors")
    return folder


def run_command(arguments, stdout):
    done = subprocess.run([*COMMAND, *arguments], stdout=stdout, stderr=subprocess.PIPE, text=True)
    return done.returncode, done.stderr


@pytest.mark.parametrize(("flag", "code"), [("--json", 0), ("--fail-on-freeze", 1), ("--help", 0)])
def test_a_closed_pipe_does_not_change_the_exit_code_or_the_files(run, tmp_path, flag, code):
    reading, writing = os.pipe()
    os.close(reading)
    assert run_command(["predict", run, flag, "--report", tmp_path / "r.html"], writing) == (
        code,
        "",
    )
    os.close(writing)
    assert (tmp_path / "r.html").exists() == (flag != "--help")


@pytest.mark.parametrize("flag", ["--json", "--fail-on-freeze"])
def test_a_full_disk_exits_with_2_and_not_1(run, flag):
    with open("/dev/full", "w") as full:
        code, message = run_command(["predict", run, flag], full)
    assert (code, message) == (2, "ulpfreeze: cannot write the output: No space left on device\n")


@pytest.mark.parametrize("module", ["typer", "numpy", "numba"])
def test_ctrl_c_during_an_import_exits_quietly(run, module):
    script = f"""
import os, runpy, sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        os.kill(os.getpid(), {int(signal.SIGINT)})
sys.addaudithook(interrupt)
sys.argv = ["ulpfreeze", "predict", {str(run)!r}]
runpy.run_module("ulpfreeze", run_name="__main__")
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # & in a shell blocks it
    )
    assert (done.returncode, done.stderr) == (130, "")


def test_kernels_run_without_a_writable_cache():
    # Root can write anywhere, so make Numba's check of its cache folder fail as for other users.
    script = """
from numba.core import caching
def refuse(self):
    raise PermissionError(13, "Permission denied")
caching._CacheLocator.ensure_cache_path = refuse
import numpy, ulpfreeze
print(ulpfreeze.quantize(numpy.float32([1.001, 470]), "bf16").tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[1.0, 470.0]\n", done.stderr
