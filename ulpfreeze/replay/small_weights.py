"""Reads the delivered progress from two sets of weights alone. docs/methods.md has the formulas.

A weight near 0 has a ULP far below any update, so its change is the unrounded one. The size of an
update hardly depends on the size of its weight. So if larger weights changed less than small ones,
and less than one rounding on saving explains, then their updates were lost.

That fails once the small weights have grown large, as in a run from scratch. They have then lost
updates too, and give only an upper bound.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels import reference
from ulpfreeze.replay.movement import Movement
from ulpfreeze.replay.pile_up import NearPowers, count_near_powers, piles_up
from ulpfreeze.stream.chunks import Chunk, Group

_MAX_SAMPLE = 1 << 20  # weights of each tensor
_MIN_SMALL = 100  # weights, to measure the unrounded change
_SMALL_ULP = 1 / 32  # a weight is small if its ULP is under this share of the unrounded change
_QUANTILES = (np.arange(256) + 0.5) / 256
_VISIBLE = 0.5  # a change is visible if rounding it once would keep this share of it
# The largest weights are stuck if under this share of as many changed as should have, and that
# should have been at least so many.
_STUCK_BELOW, _MIN_EXPECTED = 0.25, 30
_MIN_STUCK_TENSORS = 0.2  # of those that have enough small weights
# A tensor has moved far if its small weights' mean change is over this share of its first RMS.
_FAR = 0.3
_MIN_FAR_WEIGHTS = 0.2  # the share of the weights in such tensors that leaves only a bound


class Finding(Enum):
    LOST = auto()  # rounding lost updates
    KEPT = auto()  # small updates added up, in a master copy or otherwise
    TOO_SMALL = auto()  # the change is too small, next to a ULP, to tell which


@dataclass(frozen=True)
class Changes:
    """How one tensor's weights changed. Arrays have a value for each size of ULP, ascending."""

    start: Movement  # with no walk
    ulps: np.ndarray
    counts: np.ndarray
    changed: np.ndarray  # how many of them changed
    distances: np.ndarray  # their summed absolute change
    unrounded: np.ndarray | None  # quantiles of the small weights' absolute change
    near_powers: NearPowers  # of the last weights

    @classmethod
    def between(cls, before: np.ndarray, after: np.ndarray, size: int, fmt: Format) -> Self:
        """Compare two flat samples of a tensor of `size` weights."""
        before, after = before.astype(float), after.astype(float)
        start = Movement.starting_at(before, size)
        if (kept := (before != 0) | (after != 0)).any():  # the others are pruned, or padding
            before, after = before[kept], after[kept]
        distance = np.abs(after - before)
        ulps, level = np.unique(reference.spacing(before, fmt), return_inverse=True)
        counts, distances = np.bincount(level), np.bincount(level, distance)

        # Of the sets of smallest weights, take the one that moved farthest: the very smallest
        # weights are often those of dead units.
        cumulative = np.cumsum(counts)
        means = np.cumsum(distances) / cumulative
        usable = (cumulative >= _MIN_SMALL) & (ulps < _SMALL_ULP * means)
        unrounded = None
        if usable.any():
            last = np.argmax(usable * means * (1 - 2 / np.sqrt(cumulative)))
            unrounded = np.quantile(distance[level <= last], _QUANTILES)
        changed = np.bincount(level, distance > 0)
        # Weights that all start at 0 can move in step, which makes peaks too.
        near_powers = count_near_powers(after[(distance > 0) & (before != 0)], fmt)
        return cls(start, ulps, counts, changed, distances, unrounded, near_powers)


class EndsOfRun:
    """Collects each tensor's `Changes` from a run's first weights to its last."""

    def __init__(self, fmt: Format) -> None:
        self._fmt = fmt
        self._first: dict[Group, list[np.ndarray]] = {}
        self._last: dict[Group, list[np.ndarray]] = {}
        self._changes: dict[str, Changes] = {}

    def add(self, chunk: Chunk) -> None:
        group = chunk.group
        if group not in self._first:
            self._first[group] = _samples(reference.weights_before(chunk.updates)[0], group)
        self._last[group] = _samples(chunk.updates.after[-1], group)
        if chunk.last:
            self._compare(group)

    def changes(self) -> dict[str, Changes]:
        for group in list(self._first):
            self._compare(group)
        return self._changes

    def _compare(self, group: Group) -> None:
        ends = self._first.pop(group), self._last.pop(group)
        for name, size, first, last in zip(group.names, group.sizes, *ends, strict=True):
            self._changes[name] = Changes.between(first, last, int(size), self._fmt)


def _samples(weights: np.ndarray, group: Group) -> list[np.ndarray]:
    spans = zip(group.spans.start, group.spans.length, strict=True)
    return [weights[at : at + size : size // _MAX_SAMPLE | 1].copy() for at, size in spans]


@dataclass(frozen=True)
class Measured:
    finding: Finding
    delivered_progress: float | None = None
    movements: dict[str, Movement] = field(default_factory=dict)
    progress: dict[str, float] = field(default_factory=dict)  # of the tensors that show it
    stuck: set[str] = field(default_factory=set)  # the tensors whose largest weights lost all
    untrained: set[str] = field(default_factory=set)  # not even their small weights changed
    most_progress: float | None = None  # an upper bound, in place of `delivered_progress`


class _Compared(NamedTuple):
    """One tensor's changes beside those that it would show if no update had been lost."""

    progress: float
    visible_share: float
    stuck: bool


def measure(tensors: Mapping[str, Changes]) -> Measured:
    own = {name: t.unrounded for name, t in tensors.items() if t.unrounded is not None}
    if not own:
        return Measured(Finding.TOO_SMALL)
    # A tensor with too few small weights, such as a norm's, is compared with a typical one.
    typical = sorted(own.values(), key=np.mean)[len(own) // 2]
    untrained = {
        name
        for name, tensor in tensors.items()
        if not tensor.changed.any() and tensor.ulps[0] < _SMALL_ULP * typical.mean()
    }
    trained = [name for name in tensors if name not in untrained]
    compared = {name: _compare(tensors[name], own.get(name, typical)) for name in trained}
    sizes = np.array([tensors[name].start.size for name in trained])
    changes = {name: float(unrounded.mean()) for name, unrounded in own.items()}
    movements = {n: t.start.with_change(changes.get(n, np.nan)) for n, t in tensors.items()}

    stuck = {name for name in own if compared[name].stuck}
    far = {name for name in own if changes[name] > _FAR * tensors[name].start.rms}
    moved_far = sum(tensors[name].start.size for name in far) >= _MIN_FAR_WEIGHTS * sizes.sum()
    piled_up = moved_far and piles_up(tensors[name].near_powers for name in far)
    if piled_up or len(stuck) >= _MIN_STUCK_TENSORS * len(own):
        progress = {name: each.progress for name, each in compared.items()}
        lengths = sizes * [changes.get(name, typical.mean()) for name in trained]
        overall = float(np.average(list(progress.values()), weights=lengths))
        if moved_far:
            # A tensor in which nothing changed needs no reference.
            progress = {name: 0.0 for name in progress if not progress[name]}
            return Measured(Finding.LOST, None, movements, progress, stuck, untrained, overall)
        return Measured(Finding.LOST, overall, movements, progress, stuck, untrained)
    if np.average([each.visible_share for each in compared.values()], weights=sizes) < 0.5:
        return Measured(Finding.TOO_SMALL)
    # A tensor that should show a change and does not may be stuck, or frozen on purpose.
    kept = [name for name, each in compared.items() if each.progress or each.visible_share < 0.5]
    progress = dict.fromkeys(kept, 1.0)
    return Measured(Finding.KEPT, 1.0, movements, progress, untrained=untrained)


def _compare(tensor: Changes, unrounded: np.ndarray) -> _Compared:
    ulps, counts = tensor.ulps, tensor.counts
    # What would show if the whole change were rounded once, as when a master copy is saved.
    rounded = np.rint(unrounded / ulps[:, None]) * ulps[:, None]
    visible = rounded.mean(axis=1) >= _VISIBLE * unrounded.mean()
    progress = tensor.distances.sum() / (counts.sum() * unrounded.mean())

    # Sums over the visible weights of each ULP and above.
    expected = np.cumsum((visible * counts * np.mean(rounded > 0, axis=1))[::-1])
    changed = np.cumsum((visible * tensor.changed)[::-1])
    stuck = np.any((expected >= _MIN_EXPECTED) & (changed < _STUCK_BELOW * expected))
    return _Compared(min(float(progress), 1.0), counts[visible].sum() / counts.sum(), bool(stuck))
