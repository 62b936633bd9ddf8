"""`predict` on the same weights in few tensors and in many, as a mixture of experts has them.

Each tensor count is measured in a new process (`python -m` this module), so that the peak memory is
its own. `processes.in_subprocess` would add torch's memory to it.
"""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import ulpfreeze

STEPS = 10


def many_tensors(size: int, counts: list[int], repeats: int) -> dict[str, Any]:
    def measured(*arguments: object) -> Any:
        command = [sys.executable, "-m", __name__, *map(str, arguments)]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    found = {}
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            for step, state in enumerate(_states(size, count)):
                save_file(state, Path(folder, f"step_{step}.safetensors"))
            found[f"{count} in files"] = measured(size, count, repeats, folder)
        found[f"{count} in memory"] = measured(size, count, repeats)
    return found


def _states(size: int, count: int) -> list[dict[str, np.ndarray]]:
    w = np.random.default_rng(0).standard_normal((STEPS + 1, size), np.float32)
    w[0] *= 0.02
    for t in range(1, STEPS + 1):
        w[t] = w[t - 1] + 1e-4 * w[t]
    names = [f"layers.{i // 100}.mlp.experts.{i % 100}.weight" for i in range(count)]
    return [dict(zip(names, row.reshape(count, -1, 50), strict=True)) for row in w]


def _peak_mb() -> float:
    """`ru_maxrss` would include the parent's, from before the fork."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _measure(size: int, count: int, repeats: int, folder: str | None) -> dict[str, float]:
    source = folder or _states(size, count)
    seconds = []
    for _ in range(repeats + 1):
        result, start = None, time.perf_counter()
        result = ulpfreeze.predict(source)
        seconds.append(time.perf_counter() - start)
    assert result is not None
    found = {"seconds": float(np.median(seconds[1:])), "peak_mb": _peak_mb()}
    whole, short = (len(json.dumps(result.to_dict(short))) for short in (False, True))
    return found | {"json_bytes": whole, "short_json_bytes": short}


if __name__ == "__main__":
    size, count, repeats = map(int, sys.argv[1:4])
    print(json.dumps(_measure(size, count, repeats, next(iter(sys.argv[4:]), None))))
