"""`--trial`: a trial in place of a Hugging Face Trainer's training."""

import copy
import functools
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from torch.utils.data import Subset

from ulpfreeze.errors import InputError
from ulpfreeze.support.files import write_atomically
from ulpfreeze.watch.exchange import TRIAL, TRIAL_ERROR
from ulpfreeze.watch.stopping import stop

_MAX_HELD_OUT = 512  # rows
_in_trial = False


def replace_training(trainer_class: Any, folder: Path, parent: int) -> None:
    @functools.wraps(trainer_class.train)
    def train(trainer: Any, *_: object, **__: object) -> NoReturn:
        global _in_trial
        _in_trial = True
        try:
            with redirect_stdout(sys.stderr):
                _trial(trainer).save(folder / TRIAL)
        except InputError as error:
            write_atomically(folder / TRIAL_ERROR, str(error))
        except Exception:
            write_atomically(folder / TRIAL_ERROR, f"the trial failed:\n{traceback.format_exc()}")
        stop(folder, parent)

    trainer_class.train = train


def refuse_other_training(folder: Path, parent: int) -> None:
    """Call it before each optimizer step. The user asked for a trial, and not for the real run."""
    if not _in_trial:
        message = (
            "--trial needs a command that builds a Hugging Face Trainer or one of TRL's, and this "
            "one trains without: use ulpfreeze.trial(model, ...) in the script"
        )
        write_atomically(folder / TRIAL_ERROR, message)
        stop(folder, parent)


def _trial(trainer: Any) -> Any:
    from ulpfreeze import trial
    from ulpfreeze.trials.trainer import trainer_schedule

    if trainer.eval_dataset is not None or trainer.train_dataset is None:
        return trial(trainer)
    schedule, split = trainer_schedule(trainer), copy.copy(trainer)
    split.train_dataset, split.eval_dataset = _held_out(trainer.train_dataset)
    result = trial(split, schedule=schedule)
    result.notes.append("The trainer has no eval_dataset, so some training rows were held out.")
    return result


def _held_out(rows: Any) -> tuple[Any, Any]:
    """Split off up to a tenth of the rows, from all over the data set."""
    if not hasattr(rows, "__len__"):
        if not hasattr(rows, "take"):
            raise InputError("the training data is a stream: give the trainer an eval_dataset")
        return rows.skip(_MAX_HELD_OUT), rows.take(_MAX_HELD_OUT)
    every = max(10, len(rows) // _MAX_HELD_OUT)
    kept = [i for i in range(len(rows)) if i % every]
    select = rows.select if hasattr(rows, "select") else functools.partial(Subset, rows)
    return select(kept), select(range(0, len(rows), every))
