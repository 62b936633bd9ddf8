"""Stream a run's checkpoints as chunks: differences between them, or their rebuilt last updates."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.checkpoints.files.read_ahead import read_ahead
from ulpfreeze.checkpoints.files.tensor import read_flat, read_into
from ulpfreeze.kernels.types import Rebuild, Updates
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory, pack
from ulpfreeze.stream.in_memory import group_chunks
from ulpfreeze.stream.tensor_names import Scope
from ulpfreeze.support.arrays import LazyTensor, Shape


def weight_groups(checkpoint: Checkpoint, shapes: dict[str, Shape]) -> list[Group]:
    return pack(shapes, lambda name: checkpoint.weights[name].dtype == "float64")


def weight_chunks(run: SavedRun, groups: Sequence[Group]) -> Iterator[Chunk]:
    """Yield the change between checkpoints, which is one update only if `run.has_every_step`."""
    steps = np.array([checkpoint.step for checkpoint in run.checkpoints])
    weights = [checkpoint.weights for checkpoint in run.checkpoints]
    return group_chunks(
        groups,
        lambda i, name: weights[i][name].read(),
        lambda i, names, row: read_into([weights[i][name] for name in names], row),
        steps,
    )


def from_weights(run: SavedRun, scope: Scope) -> Trajectory:
    checkpoints, left_out = run.checkpoints, dict(run.checkpoints[-1].left_out)
    shapes = scope.select(checkpoints[-1].shapes, left_out)
    chunks = weight_chunks(run, weight_groups(checkpoints[-1], shapes))
    steps = len(checkpoints) - 1
    return Trajectory(
        shapes,
        chunks,
        steps,
        left_out,
        run.notes,
        where=path_at(checkpoints),
        footprint=run.footprint,
    )


def path_at(checkpoints: Sequence[Checkpoint]) -> Callable[[int], str]:
    """Return a function that names the last checkpoint at or before a step, for messages."""
    steps = [checkpoint.step or 0 for checkpoint in checkpoints]
    return lambda step: str(checkpoints[bisect.bisect(steps, step) - 1].path)


def with_state(
    checkpoints: Sequence[Checkpoint], shapes: dict[str, Shape]
) -> tuple[list[Checkpoint], dict[str, Shape]]:
    """Choose the checkpoints and the tensors whose last updates can be rebuilt.

    The tensors are those of the checkpoint that has last updates for the most weights. The
    checkpoints are those that have last updates for all of these tensors.
    """
    covered = [{name for name in shapes if name in saved.last_updates} for saved in checkpoints]
    best = max(reversed(covered), key=lambda names: sum(math.prod(shapes[name]) for name in names))
    chosen = [c for c, names in zip(checkpoints, covered, strict=True) if best and best <= names]
    return chosen, {name: shape for name, shape in shapes.items() if name in best}


def update_groups(checkpoints: Sequence[Checkpoint], shapes: dict[str, Shape]) -> list[Group]:
    """Group the tensors whose last updates have the same settings, or none, at every checkpoint."""
    by_settings: dict[Hashable, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        by_settings[update_settings(checkpoints, name)][name] = shape
    return [
        group
        for members in by_settings.values()
        for group in weight_groups(checkpoints[-1], members)
    ]


def update_settings(checkpoints: Sequence[Checkpoint], name: str) -> Hashable:
    """Return what decides a tensor's last updates, apart from its saved moments."""
    updates = [checkpoint.last_updates.get(name) for checkpoint in checkpoints]
    return tuple(
        u and (u.rule, u.step, u.lr, u.betas, u.eps, u.weight_decay, u.exact) for u in updates
    )


def saved_tensors(checkpoint: Checkpoint, group: Group) -> list[list[LazyTensor]]:
    """Return the weights of one of the `update_groups`, then each moment that it has there."""
    weights = [checkpoint.weights[name] for name in group.names]
    if group.names[0] not in checkpoint.last_updates:
        return [weights]
    updates = [checkpoint.last_updates[name] for name in group.names]
    squares = [update.exp_avg_sq for update in updates if update.exp_avg_sq is not None]
    return [weights, [update.exp_avg for update in updates], *([squares] if squares else [])]


def float_type(last: Checkpoint, group: Group) -> type:
    return np.float64 if last.weights[group.names[0]].dtype == "float64" else np.float32


def update_chunks(checkpoints: Sequence[Checkpoint], group: Group) -> Iterator[Chunk]:
    """Yield the last update of each checkpoint. All must have state for the whole group."""
    dtype = float_type(checkpoints[-1], group)
    saved = [saved_tensors(checkpoint, group) for checkpoint in checkpoints]
    for i in read_ahead([itertools.chain(*arrays) for arrays in saved]):
        checkpoint = checkpoints[i]
        after, exp_avg, *exp_avg_sq = (read_flat(tensors, dtype)[None] for tensors in saved[i])
        update = checkpoint.last_updates[group.names[0]]
        coefficients = update.coefficients(update.lr, dtype is np.float64)
        before = Rebuild(exp_avg, exp_avg_sq[0] if exp_avg_sq else None, *coefficients)
        yield Chunk(group, np.array([checkpoint.step]), Updates(before, after, group.parts))
