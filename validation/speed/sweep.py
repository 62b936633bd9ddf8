"""One step in bf16 and at every mantissa length, in each checkout: as a command, and as a call.

The call is timed in a process of its own (`python -m` this module), which imports that checkout.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import ulpfreeze
from validation.speed.arrays import MANTISSA_FORMATS, walk
from validation.speed.timing import medians, read

_ROOT = Path(__file__).parents[2]


def one_step(size: int, repeats: int, checkouts: Mapping[str, Path]) -> dict[str, Any]:
    from validation.speed.commands import time_command  # which older packages cannot import

    rounds = [{n: _in_checkout(c, size) for n, c in checkouts.items()} for _ in range(repeats or 1)]
    calls = {
        name: {work: np.median([each[name][work] for each in rounds]) for work in seconds}
        for name, seconds in rounds[0].items()
    }
    with tempfile.TemporaryDirectory() as folder:
        for step, w in enumerate(walk(1, size)):
            save_file({"w": w}, Path(folder, f"step_{step}.safetensors"))
        every_length = [f"--format={name}" for name in MANTISSA_FORMATS]
        commands = {
            name: time_command(["predict", folder, *flags], checkouts, repeats)
            for name, flags in (("bf16", []), ("m1 to m23", every_length))
        }
    return {"calls": calls, "commands": commands}


def _in_checkout(checkout: Path, size: int) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, str(size)]
    environment = os.environ | {"PYTHONPATH": str(_ROOT)}
    return dict(json.loads(subprocess.check_output(command, cwd=checkout, env=environment)))


def _time_calls(size: int) -> dict[str, float]:
    w = walk(1, size)
    work: dict[str, Callable[[], object]] = {
        "read": partial(read, w),
        "bf16": partial(ulpfreeze.predict, w),
        "m1 to m23": partial(ulpfreeze.predict, w, MANTISSA_FORMATS),
    }
    return medians(work, 15)


if __name__ == "__main__":
    print(json.dumps(_time_calls(int(sys.argv[1]))))
