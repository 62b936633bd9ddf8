"""How an optimizer rounds, and how large its updates are, from the weights of consecutive steps.

A weight near 0 has a ULP far below its update, so its changes are the unrounded updates. Those show
how often a larger weight should change under each kind of rounding. See docs/methods.md.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels.reference import spacing
from ulpfreeze.replay.movement import Movement

_SIZES = 64  # that stand for the distribution of a step's updates
_MAX_SMALL = 256
# A weight is small if its ULP is under a share of the mean change. Each share needs enough of them.
_SMALL = ((1 / 8, 32), (1 / 3, 8))
_POOLED_FROM_EACH = 64
_MIN_IDLE = 16  # small weights that never change, to show that a tensor has no update
_CONTRAST = 4  # a ULP tells two roundings apart if one changes this many times as many weights
_MIN_EXPECTED = 30  # changes beyond the other rounding's, among all weights and among small ones
_MIN_REPEATS = 8  # they only name a rounding that keeps its updates
_LIKE_MORE, _LIKE_FEWER = 0.5, 0.25


class SampledSteps(NamedTuple):
    """A sample of one tensor, as (steps, weights), before and after each step."""

    before: np.ndarray
    after: np.ndarray
    uniform: int  # this many weights come first and stand for the tensor; the rest are small ones
    size: int
    fmt: Format
    gradient_share: float  # of the weights; 1 if it is only known that the tensor has a gradient


@dataclass(frozen=True)
class TensorWindow:
    """One tensor over a window of steps."""

    start: Movement  # with no walk
    ulps: np.ndarray
    shares: np.ndarray  # of the weights that have each ULP
    unchanged: np.ndarray  # the share at each step
    update_sizes: np.ndarray | None  # (steps, sizes), unrounded; None if no weight shows them
    is_borrowed: bool  # True if those are other tensors', for lack of small weights of its own
    # For each of `_CONTRASTS`: the count that was seen, those expected under each of the two
    # roundings, and the difference of those among the small weights themselves.
    evidence: np.ndarray


class Window(NamedTuple):
    steps: np.ndarray
    lrs: np.ndarray
    tensors: dict[str, TensorWindow]


# A compensation buffer or a master copy that starts empty delays a change until the updates add up
# to half a ULP. Later it changes a weight as often as stochastic rounding does, but at even
# intervals, so only repeats tell those two apart: changes in one direction at consecutive steps.
_NEAREST, _KAHAN, _STOCHASTIC = range(3)
_CHANGES, _REPEATS = range(2)
_CONTRASTS = (  # what is counted, the rounding that has fewer, and the one that has more
    (_CHANGES, _NEAREST, _KAHAN),
    (_CHANGES, _NEAREST, _STOCHASTIC),
    (_REPEATS, _KAHAN, _STOCHASTIC),
)


def measure_window(
    steps: np.ndarray, lrs: np.ndarray, tensors: Mapping[str, SampledSteps]
) -> Window:
    """`lrs` are those at `steps`, or all 1 if they are not known. Every weight must be finite."""
    changes = {name: t.after.astype(float) - t.before for name, t in tensors.items()}
    ulps = {name: spacing(t.before[0].astype(float), t.fmt) for name, t in tensors.items()}
    pooled, pooled_ulp = _pooled_updates(changes, ulps)
    measured = {}
    for name, tensor in tensors.items():
        updates, is_borrowed = _unrounded(changes[name], ulps[name]), False
        if updates is None:
            seen_idle = np.sum(ulps[name] <= pooled_ulp) >= _MIN_IDLE or not tensor.gradient_share
            if seen_idle and not changes[name].any():
                updates = np.zeros((len(steps), 1))
            elif pooled is not None:
                has_update = np.arange(pooled.shape[1]) < tensor.gradient_share * pooled.shape[1]
                updates, is_borrowed = pooled * has_update, True
        levels, counts = np.unique(ulps[name][: tensor.uniform], return_counts=True)
        measured[name] = TensorWindow(
            start=Movement.starting_at(tensor.before[0, : tensor.uniform], tensor.size),
            ulps=levels,
            shares=counts / tensor.uniform,
            unchanged=np.mean(changes[name][:, : tensor.uniform] == 0, axis=1),
            update_sizes=None if updates is None else typical_sizes(updates),
            is_borrowed=is_borrowed,
            evidence=_evidence(changes[name], ulps[name], updates),
        )
    return Window(steps, lrs, measured)


def _unrounded(changes: np.ndarray, ulps: np.ndarray) -> np.ndarray | None:
    """Return the changes of the small weights, or None if there are too few of those."""
    order = np.argsort(ulps, kind="stable")
    distance = np.cumsum(np.abs(changes).sum(axis=0)[order])
    mean_change = distance / np.maximum(np.cumsum(np.count_nonzero(changes, axis=0)[order]), 1)
    for share, least in _SMALL:
        small = np.flatnonzero(ulps[order] <= share * mean_change)
        if len(small) and (count := small[-1] + 1) >= least:
            return changes[:, order[: count : -(-count // _MAX_SMALL)]]
    return None


def _pooled_updates(
    changes: Mapping[str, np.ndarray], ulps: Mapping[str, np.ndarray]
) -> tuple[np.ndarray | None, float]:
    """Return the updates of the model's small weights that train, and the ULP of a small weight."""
    smallest = {
        name: np.argsort(each, kind="stable")[:_POOLED_FROM_EACH] for name, each in ulps.items()
    }
    pooled = np.hstack([changes[name][:, chosen] for name, chosen in smallest.items()])
    their_ulps = np.concatenate([ulps[name][chosen] for name, chosen in smallest.items()])
    updates = _unrounded(pooled, their_ulps)
    if updates is None or not updates.any():
        return None, 0.0
    return updates[:, updates.any(axis=0)], _SMALL[-1][0] * np.abs(updates[updates != 0]).mean()


def typical_sizes(updates: np.ndarray) -> np.ndarray:
    """Sum each row up as equally likely sizes, with the row's own mean square."""
    squares = np.sort(updates**2, axis=1)
    count = squares.shape[1]
    summed = np.hstack([np.zeros((len(squares), 1)), np.cumsum(squares, axis=1)])
    edges = np.linspace(0, count, _SIZES + 1)
    at_edges = np.array([np.interp(edges, np.arange(count + 1), row) for row in summed])
    return np.sqrt(np.diff(at_edges, axis=1).clip(0) * _SIZES / count)


def _evidence(changes: np.ndarray, ulps: np.ndarray, updates: np.ndarray | None) -> np.ndarray:
    evidence = np.zeros((len(_CONTRASTS), 4))
    if updates is None or not updates.any():
        return evidence
    levels, level_of, counts = np.unique(ulps, return_inverse=True, return_counts=True)
    # One step may have rounded, scaled or replaced the weights, which would look like kept updates.
    usual = np.arange(len(changes)) != np.count_nonzero(changes, axis=1).argmax()
    seen = np.array([np.bincount(level_of, x) for x in _counts(np.sign(changes), usual)])
    # Every rounding keeps an update of many ULPs.
    large = levels > np.abs(updates[updates != 0]).mean() / 2
    levels, counts, seen = levels[large], counts[large], seen[:, large]
    in_ulps = updates / levels[:, None, None]
    compensated = np.diff(np.rint(np.cumsum(in_ulps, axis=1)), axis=1, prepend=0)
    chances = np.array([np.rint(in_ulps), compensated, in_ulps]).clip(-1, 1)
    among_small = _counts(chances, usual).sum(axis=-1)
    expected = among_small * counts / updates.shape[1]
    for row, (what, fewer, more) in zip(evidence, _CONTRASTS, strict=True):
        low, high = among_small[what, [fewer, more]]
        columns = seen[what], expected[what, fewer], expected[what, more], high - low
        row[:] = [x[high > _CONTRAST * low].sum() for x in columns]
    return evidence


def _counts(chances: np.ndarray, counted_steps: np.ndarray) -> np.ndarray:
    """Return each weight's expected changes and repeats.

    `chances` is (..., steps, weights): the probability of a change, with the sign of its direction.
    """
    chances = chances * counted_steps[:, None]
    repeats = np.maximum(chances[..., 1:, :] * chances[..., :-1, :], 0)
    return np.array([np.abs(chances).sum(axis=-2), repeats.sum(axis=-2)])


def roundings(
    windows: Sequence[Window], families: Mapping[str, Hashable] | None = None
) -> dict[str, str | None]:
    """Return how each tensor is rounded, or None where the evidence is too thin.

    "kahan" also stands for a master copy. A tensor whose own changes do not tell is taken to be
    rounded like the others of its family, such as those of one optimizer.
    """
    own: dict[str, list[TensorWindow]] = {}
    for window in windows:
        for name, tensor in window.tensors.items():
            own.setdefault(name, []).append(tensor)
    members: dict[Hashable, list[TensorWindow]] = {}
    family_of = {name: (families or {}).get(name) for name in own}
    for name, tensors in own.items():
        members.setdefault(family_of[name], []).extend(tensors)

    def judged(tensors: Iterable[TensorWindow]) -> str | None:
        return _judge(sum((t.evidence for t in tensors), np.zeros((len(_CONTRASTS), 4))))

    def of_unborrowed(tensors: Sequence[TensorWindow]) -> str | None:
        return judged(tensor for tensor in tensors if not tensor.is_borrowed)

    # Updates that are larger than the borrowed ones would look kept, so these never clear a run.
    of_family = {
        key: of_unborrowed(each) or ("nearest" if judged(each) == "nearest" else None)
        for key, each in members.items()
    }
    found = {}
    for name, tensors in own.items():
        alone, together = of_unborrowed(tensors), of_family[family_of[name]]
        disagrees = alone is not None and (alone == "nearest") != (together == "nearest")
        found[name] = alone if disagrees else together or alone
    return found


def main_rounding(found: Iterable[str | None]) -> str | None:
    """Return "nearest" if any tensor loses updates, or else the most common known rounding."""
    known = Counter(filter(None, found))
    return "nearest" if known["nearest"] else max(known, key=known.__getitem__, default=None)


def _judge(evidence: np.ndarray) -> str | None:
    # Where each count lies between those of its two roundings: 0 at the first, 1 at the second.
    seen, fewer, more, among_small = evidence.T
    enough = more - fewer >= [_MIN_EXPECTED, _MIN_EXPECTED, _MIN_REPEATS]
    # Few small weights can miss the rare large updates that nearest rounding lets through.
    enough[:2] &= among_small[:2] >= _MIN_EXPECTED
    to_kahan, to_stochastic, beyond_kahan = np.divide(
        seen - fewer, more - fewer, out=np.full(len(_CONTRASTS), np.nan), where=enough
    )
    if to_kahan <= _LIKE_FEWER:
        return "nearest"
    if to_kahan >= _LIKE_MORE or to_stochastic >= _LIKE_MORE:
        is_stochastic = to_stochastic if np.isnan(beyond_kahan) else beyond_kahan
        return "stochastic" if is_stochastic >= _LIKE_MORE else "kahan"
    return None
