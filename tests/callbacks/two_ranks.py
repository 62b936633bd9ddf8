"""Two ranks of a Trainer run that is resumed: `python -m tests.callbacks.two_ranks FOLDER`."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from tests.callbacks.helpers import frozen_in_bf16
from tests.callbacks.test_trainer import WeightLog, train
from ulpfreeze.callbacks import TrainerCallback


def run(rank, folder):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    callback, weight_log = TrainerCallback(), WeightLog()
    options = {"ddp_backend": "gloo", "max_steps": 20, "save_strategy": "steps", "save_steps": 10}
    train(folder, TrainerCallback(preflight=False), weight_log, **options)
    _, messages = train(folder, callback, weight_log, resume=folder / "checkpoint-10", **options)
    w = weight_log.weights
    found = {
        "warnings": len(messages),
        "shares": callback.result()["bf16"].frozen_share.tolist(),
        "truth": [frozen_in_bf16(w[t - 1], w[t]) for t in range(1, 21)],
    }
    (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")  # so that the imports are paid for once
    ranks = [fork.Process(target=run, args=(r, Path(sys.argv[1])), daemon=True) for r in "01"]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
    sys.exit(any(process.exitcode != 0 for process in ranks))
