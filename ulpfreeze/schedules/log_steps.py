"""Turn the steps of a learning rate log into the optimizer steps of one run.

A log's steps may count from 0, start again in each epoch, or go back where the run was resumed.
`places` always holds each row's place in the file, such as "line 7", for messages.
"""

from pathlib import Path

import numpy as np

from ulpfreeze.errors import InputError

_ADD_GLOBAL_STEP = "Add a column named global_step, with the optimizer step of the whole run."


def counts_from_zero(steps: np.ndarray) -> bool:
    """Return True if the log has step 0, or its steps run 49, 99, 149 as Lightning's do."""
    unique = np.unique(steps).astype(np.int64)
    interval = np.gcd.reduce(np.diff(unique)) if unique.size > 2 else 1
    return bool(unique[0] == 0 or (interval > 2 and unique[0] == interval - 1))


def global_steps(
    path: Path, steps: np.ndarray, epochs: np.ndarray, places: list[str]
) -> np.ndarray | None:
    """Return each row's step within the whole run, or None if `steps` are already global.

    A resumed run goes back in its steps too, but not to the first step under a later epoch.
    """
    order = np.lexsort((steps, epochs))
    epoch_numbers, starts = np.unique(epochs[order], return_index=True)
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
    every_epoch = epoch_numbers[0] in (0, 1) and (np.diff(epoch_numbers) == 1).all()
    if not (every_step and every_epoch):
        row = order[starts[restarts.argmax() + 1]]
        raise InputError(
            f"{path}, {places[row]}: the steps start again with a new epoch, and the log does not "
            f"show how long each epoch is. {_ADD_GLOBAL_STEP}"
        )
    steps_before_epoch = np.cumsum(last) - last
    return steps + steps_before_epoch[np.searchsorted(epoch_numbers, epochs)]


def check_not_repeated(path: Path, steps: np.ndarray, lrs: np.ndarray, places: list[str]) -> None:
    """Refuse a log at a constant learning rate whose steps start again.

    With no epoch column, its epochs would otherwise be taken for copies of one short run.
    """
    back = np.flatnonzero(np.diff(steps) < 0) + 1
    if not back.size or lrs.min() != lrs.max():
        return
    first, *later = np.split(steps, back)
    if any(len(segment) < 2 for segment in (first, *later)):  # rows out of order
        return
    interval = np.diff(first).max()
    # A resumed run starts later than the first segment did, or gets further.
    if all(
        segment[0] < first[0] + interval and segment[-1] < first[-1] + interval for segment in later
    ):
        raise InputError(
            f"{path}, {places[back[0]]}: the steps start again, as in a new epoch or a second run. "
            f"{_ADD_GLOBAL_STEP}"
        )


def rows_kept_after_resumes(steps: np.ndarray, lrs: np.ndarray) -> np.ndarray | None:
    """Return a mask of the rows that no resumed run replaced, or None if nothing is replaced."""
    back = np.flatnonzero(np.diff(steps) <= 0) + 1
    if not 0 < len(back) <= max(1, len(steps) // 10):
        return None
    if steps[back].min() <= np.sort(steps[: back[0]])[:2].max():  # a restart, not a resume
        return None
    lowest_later_step = np.append(np.minimum.accumulate(steps[::-1])[-2::-1], np.inf)
    kept = steps < lowest_later_step
    same_lrs = np.allclose(np.interp(steps, steps[kept], lrs[kept]), lrs, rtol=1e-6, atol=0)
    last_row_out_of_order = steps[-1] < steps.max() and back[-1] == len(steps) - 1
    return None if same_lrs or last_row_out_of_order else kept


def one_lr_per_step(
    path: Path, steps: np.ndarray, lrs: np.ndarray, places: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct steps in order with their learning rates. Refuse a mix of runs."""
    unique, first_row, inverse = np.unique(steps, return_index=True, return_inverse=True)
    conflicts = np.flatnonzero(~np.isclose(lrs, lrs[first_row][inverse], rtol=1e-6, atol=0))
    if conflicts.size:
        row = conflicts[0]
        raise InputError(
            f"{path}, {places[row]}, gives a different learning rate for the same step as "
            f"{places[first_row[inverse[row]]]}. The file may hold several runs or parameter "
            "groups: export one. If its steps start again in each epoch, log the global step."
        )
    # Sorting two runs by step interleaves them, so that the learning rate zigzags.
    if count_reversals(lrs[first_row]) > max(2, count_reversals(lrs)):
        place = places[int(np.argmax(np.diff(steps) < 0)) + 1]
        raise InputError(
            f"{path}, {place}: the steps start again, as in a second run or a new epoch. "
            "Export one run, with its global step."
        )
    return unique, lrs[first_row]


def count_reversals(values: np.ndarray) -> int:
    """Count how often the values switch between rising and falling."""
    slopes = np.sign(np.diff(values))
    return int(np.count_nonzero(np.diff(slopes[slopes != 0])))
