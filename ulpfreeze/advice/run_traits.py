"""What shows whether a run's learning rate is too low or too high. See docs/methods.md."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from ulpfreeze.replay.movement import Movement
from ulpfreeze.replay.snapshots import Snapshots
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of

# Norm weights start out equal. If they differ by this many times the distance of the run's own
# random walk, a start from scratch is half as likely as with equal ones.
_SPREAD_OF_PRETRAINED = 8
_MAX_SCRATCH_CHANCE = 0.95  # a model that was pretrained in bf16 can have equal norm weights too

# The chance that a pretrained model gets a new head: for a language model, and for any other.
_NEW_HEAD_OF_LANGUAGE_MODEL, _NEW_HEAD_OTHERWISE = 0.1, 0.8
_CLASSIFIER_OR_ENCODER = re.compile(r"classif|(^|\.)score\.|pooler|token_type|vocab_transform")

# Parts of the summed learning rate, at which the loss log is read.
_EARLY, _LATE = (0.15, 0.35), (0.7, 1.0)
_FIRST_STEPS = 0.02  # the share of the steps whose mean loss is taken as the first
_MIN_LOGGED = 20  # entries. With fewer, most of the loss's fall comes before the first one.
_MIN_COVERED = 0.9  # the share of the summed learning rate that the log must reach


class Start(StrEnum):
    PRETRAINED = "pretrained"  # with its own head, so the first small steps gain the most
    NEW_HEAD = "new head"  # pretrained, apart from the head
    SCRATCH = "scratch"
    ADAPTERS = "adapters"


@dataclass(frozen=True)
class RunTraits:
    steps: int | None
    # The log of the run's movement, in the units in which each start has one best value. It
    # is empty if the movement is not known.
    log_movement: dict[Start, float]
    chances: dict[Start, float]
    late_fall: float | None = None  # see `late_fall`
    log_is_of_fp32: bool = True  # False if that loss log is the low-precision run's own
    vocabulary: int | None = None


def traits_of_samples(
    snapshots: Mapping[str, Snapshots], sizes: Mapping[str, int], steps: int
) -> RunTraits:
    movement_of = functools.cache(Movement.of)  # the tensors of a pool share their snapshots
    movements = {name: movement_of(snapshots[name], size, steps) for name, size in sizes.items()}
    return traits_of(movements, steps)


def traits_of(movements: Mapping[str, Movement], steps: int | None) -> RunTraits:
    sizes = {name: movement.size for name, movement in movements.items()}
    kinds = kinds_of(sizes)
    vocabulary = _vocabulary(sizes, kinds)
    new_head = _NEW_HEAD_OTHERWISE
    if vocabulary and not any(map(_CLASSIFIER_OR_ENCODER.search, sizes)):
        new_head = _NEW_HEAD_OF_LANGUAGE_MODEL
    moving = {name: m for name, m in movements.items() if 0 < m.walk < math.inf}
    if not moving:
        return RunTraits(steps, {}, _chances(0.5, new_head))
    matrices = [m for name, m in moving.items() if kinds[name] not in (Kind.NORMS, Kind.BIASES)]
    size, walk, rms, _ = np.transpose(matrices or list(moving.values()))
    relative_walk = walk / np.maximum(rms, walk)
    movement = {
        Start.PRETRAINED: relative_walk,
        Start.NEW_HEAD: relative_walk,
        # Under Adam, the best learning rate falls as 1 / width (arXiv 2203.03466).
        Start.SCRATCH: walk * np.sqrt(size),
        Start.ADAPTERS: walk,
    }
    spreads = [m.spread for name, m in movements.items() if kinds[name] is Kind.NORMS]
    scratch = _MAX_SCRATCH_CHANCE / 2
    if spreads and np.isfinite(spreads).all():
        spread = np.median(spreads) / np.median(walk)
        scratch = _MAX_SCRATCH_CHANCE / (1 + (spread / _SPREAD_OF_PRETRAINED) ** 3)
    chances = _chances(scratch, new_head)
    if sum(kinds[name] is Kind.ADAPTERS for name in moving) > len(moving) / 2:
        chances = {Start.ADAPTERS: 1.0}
    log_movement = {start: float(np.median(np.log(movement[start]))) for start in chances}
    return RunTraits(steps, log_movement, chances, vocabulary=vocabulary)


def _chances(scratch: float, new_head: float) -> dict[Start, float]:
    """`new_head` is the chance for a model that is known to be pretrained."""
    return {
        Start.PRETRAINED: (1 - scratch) * (1 - new_head),
        Start.NEW_HEAD: (1 - scratch) * new_head,
        Start.SCRATCH: scratch,
    }


def _vocabulary(sizes: Mapping[str, int], kinds: Mapping[str, Kind]) -> int | None:
    """Return the number of rows of a language model's embedding. A norm's size is their width."""
    embeddings, norms = (
        [size for name, size in sizes.items() if kinds[name] is kind]
        for kind in (Kind.EMBEDDINGS, Kind.NORMS)
    )
    if not embeddings or not norms or any("patch" in name for name in sizes):
        return None
    rows = max(embeddings) // max(norms)
    return rows if rows > 1 else None


def late_fall(losses: Mapping[int, float], steps: np.ndarray, lrs: np.ndarray) -> float | None:
    """Return the share of the logged loss's fall that comes after a quarter of the summed lr.

    It is large in a run that is short of movement. `lrs` are those at `steps`, which cover the
    run. Returns None if the log is too coarse or too short to show it, or if the loss did not fall.
    """
    logged = np.array(sorted(item for item in losses.items() if math.isfinite(item[1])))
    summed = np.cumsum(np.nan_to_num(lrs) * np.diff(steps, prepend=0))
    if len(logged) < _MIN_LOGGED or logged[0, 0] > steps[-1] / _MIN_LOGGED or not summed[-1]:
        return None
    at, loss = logged.T
    done = np.interp(at, [0, *steps], [0, *summed]) / summed[-1]
    parts = [at <= max(_FIRST_STEPS * steps[-1], at[0])]
    parts += [(low <= done) & (done <= high) for low, high in (_EARLY, _LATE)]
    if done[-1] < _MIN_COVERED or not all(part.any() for part in parts):
        return None
    first, early, late = (loss[part].mean() for part in parts)
    return float(np.clip((early - late) / (first - late), 0, 1)) if late < first else None
