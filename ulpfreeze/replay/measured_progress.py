"""The share of the update that gets through, from windows of measured steps and the lr between."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ulpfreeze.replay.movement import Movement
from ulpfreeze.replay.step_changes import TensorWindow, Window, typical_sizes
from ulpfreeze.replay.tally import IDLE, INTENDED, Sums

_TIMELINE_STEPS = 128
_NOTABLE_SHARE, _FAR_MORE, _MAX_FACTOR = 0.05, 3, 1e6
_NEGLIGIBLE = 1e-30  # a ULP below this loses nothing, and would overflow in a division


def timeline(first: int, last: int) -> np.ndarray:
    """Return steps for equal parts of the run: their middles, and its end."""
    count = min(last - first + 1, _TIMELINE_STEPS)
    middles = first + ((np.arange(count - 1) + 0.5) * (last - first + 1) / count).astype(np.int64)
    return np.append(middles, last)


def sums_at(
    windows: Sequence[Window],
    steps: np.ndarray,
    lrs: np.ndarray,
    fmt: str,
    roundings: Mapping[str, str | None],
) -> Sums | None:
    """Return the sums of the tensors whose updates were seen, or None if there is no such tensor.

    A tensor whose rounding is None gets the sums that nearest rounding would give. Outside the
    windows, an update is that of the last window's later half, scaled by the learning rate.
    """
    seen: dict[str, list[tuple[Window, TensorWindow]]] = {}
    for window in windows:
        for name, tensor in window.tensors.items():
            if tensor.update_sizes is not None:
                seen.setdefault(name, []).append((window, tensor))
    if not seen:
        return None
    sizes = np.array([pairs[0][1].start.size for pairs in seen.values()])
    shares = np.stack(
        [_shares(pairs, steps, lrs, roundings.get(name)) for name, pairs in seen.items()], -1
    )
    keys = INTENDED, IDLE, (fmt, "applied"), (fmt, "frozen"), (fmt, "unchanged")
    return Sums(tuple(seen), sizes, steps, dict(zip(keys, shares * sizes, strict=True)), lrs)


def _shares(
    pairs: list[tuple[Window, TensorWindow]],
    steps: np.ndarray,
    lrs: np.ndarray,
    rounding: str | None,
) -> np.ndarray:
    """Return the columns of `sums_at` for one weight of a tensor, as (columns, steps)."""
    starts = [window.steps[0] for window, _ in pairs]
    latest = np.maximum(np.searchsorted(starts, steps, "right") - 1, 0)
    columns = np.zeros((5, len(steps)))
    for index in np.unique(latest):
        (window, tensor), at = pairs[index], latest == index
        updates = _updates(window, tensor, steps[at], lrs[at])
        if rounding == "nearest" and tensor.is_borrowed:
            updates *= _factor_to_change_as_seen(tensor)
        intended, idle = np.mean(updates**2, axis=1), np.mean(updates == 0, axis=1)
        applied, frozen = intended, idle
        unchanged = np.full(len(updates), tensor.unchanged[len(tensor.unchanged) // 2 :].mean())
        if rounding in (None, "nearest"):
            applied, frozen = _under_nearest(tensor, updates)
            unchanged = frozen
        columns[:, at] = intended, idle, np.minimum(applied, intended), frozen, unchanged
    return columns


def _under_nearest(tensor: TensorWindow, updates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of applied times intended update, and the frozen share, for each row."""
    ulps = np.maximum(tensor.ulps, _NEGLIGIBLE)[:, None, None]
    rounded = np.rint(updates / ulps) * ulps
    frozen = np.minimum(tensor.shares @ np.mean(rounded == 0, axis=2), 1)
    return tensor.shares @ np.mean(rounded * updates, axis=2), frozen


def _factor_to_change_as_seen(tensor: TensorWindow) -> float:
    """If more weights changed than other tensors' updates would have, its own must be larger."""
    assert tensor.update_sizes is not None
    factor, unchanged = 1.0, np.median(tensor.unchanged) + _NOTABLE_SHARE
    while factor < _MAX_FACTOR:
        if np.median(_under_nearest(tensor, factor * tensor.update_sizes)[1]) <= unchanged:
            return factor
        factor *= math.sqrt(2)
    return 1.0  # too few of those updates are above 0


def has_unexplained_changes(windows: Sequence[Window]) -> bool:
    """Return True if a tensor changed far more than its borrowed updates explain."""
    borrowed = (t for window in windows for t in window.tensors.values() if t.is_borrowed)
    return any(_factor_to_change_as_seen(tensor) > _FAR_MORE for tensor in borrowed)


def _updates(
    window: Window, tensor: TensorWindow, steps: np.ndarray, lrs: np.ndarray
) -> np.ndarray:
    assert tensor.update_sizes is not None
    later = np.flatnonzero(window.lrs > 0)
    later = later[len(later) // 2 :]  # Adam's first updates are larger than the rest
    per_lr = tensor.update_sizes[later] / window.lrs[later, None]
    typical = typical_sizes(per_lr.reshape(1, -1)) if len(later) else 0 * tensor.update_sizes[:1]
    updates = lrs[:, None] * typical
    inside = np.isin(steps, window.steps)
    updates[inside] = tensor.update_sizes[np.searchsorted(window.steps, steps[inside])]
    return updates


def movements_of(windows: Sequence[Window], sums: Sums, length: int) -> dict[str, Movement]:
    starts = {name: t.start for window in reversed(windows) for name, t in window.tensors.items()}
    mean_squares = sums.columns[INTENDED].mean(axis=0) / sums.sizes
    return {
        name: starts[name]._replace(walk=math.sqrt(mean_square * length))
        for name, mean_square in zip(sums.names, mean_squares, strict=True)
    }
