"""Learning rate logs whose step starts again in each epoch."""

from pathlib import Path

import numpy as np

from ulpfreeze.errors import InputError

_REMEDY = "Add a column named global_step, with the optimizer step of the whole run."


def global_steps(
    path: Path, steps: np.ndarray, epochs: np.ndarray, places: list[str]
) -> np.ndarray | None:
    """Each row's step within the whole run, from 1. None if `steps` already are those.

    A resumed run goes back in its steps too, but not to the first step under a later epoch.
    """
    order = np.lexsort((steps, epochs))
    numbers, starts = np.unique(epochs[order], return_index=True)
    ordered = steps[order]
    first = ordered[starts]
    last = np.maximum.reduceat(ordered, starts)
    gaps = np.diff(ordered)[np.diff(epochs[order]) == 0]
    interval = np.median(gaps[gaps > 0]) if gaps.any() else 1
    goes_back = (first[1:] < last[:-1]) | (first[1:] == first[:-1])
    restarts = goes_back & (first[1:] < steps.min() + interval)
    if not restarts.any():
        return None
    # An epoch's length is known only where its last step is logged, as it is when all are.
    every_step = interval == 1 and (first == 1).all()
    every_epoch = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    if not (every_step and every_epoch):
        row = order[starts[restarts.argmax() + 1]]
        raise InputError(
            f"{path}, {places[row]}: the steps start again with a new epoch, and the log does not "
            f"show how long each epoch is. {_REMEDY}"
        )
    before = np.cumsum(last) - last
    return steps + before[np.searchsorted(numbers, epochs)]


def check_not_repeated(path: Path, steps: np.ndarray, rates: np.ndarray, places: list[str]) -> None:
    """With no epoch column and one learning rate, several epochs look like copies of one run."""
    back = np.flatnonzero(np.diff(steps) < 0) + 1
    if not back.size or rates.min() != rates.max():
        return
    first, *later = np.split(steps, back)
    if any(len(part) < 2 for part in (first, *later)):  # rows out of order
        return
    interval = np.diff(first).max()
    # A resumed run starts later than the first part did, or gets further.
    if all(part[0] < first[0] + interval and part[-1] < first[-1] + interval for part in later):
        raise InputError(
            f"{path}, {places[back[0]]}: the steps start again, as in a new epoch or a second run. "
            f"{_REMEDY}"
        )
