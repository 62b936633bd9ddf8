"""Running `ulpfreeze run` as a user does, in a folder of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ulpfreeze import Prediction

SCRIPTS = Path(__file__).with_name("scripts")
LOOP, TRAINERS = ([sys.executable, SCRIPTS / name] for name in ("loop.py", "trainers.py"))
RUN = [sys.executable, "-m", "ulpfreeze", "run"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str
    folder: Path

    @property
    def said(self):
        return " ".join(self.err.split())

    @property
    def result(self):
        assert (self.folder / "result.json").exists(), self.err
        return Prediction.load(self.folder / "result.json")

    @property
    def truth(self):
        return json.loads((self.folder / "truth.json").read_text())


def start(folder, command, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        list(map(str, command)), cwd=folder, env=environment, text=True, **pipes
    )


def finish(process, folder):
    out, err = process.communicate(timeout=300)
    return Outcome(process.returncode, out, err, folder)


def run(folder, command, *flags, **environment):
    command = [*RUN, "--out", "result.json", *flags, "--", *command]
    return finish(start(folder, command, **environment), folder)
