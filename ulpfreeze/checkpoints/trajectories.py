"""Stream a run's checkpoints as chunks: differences between them, or their rebuilt last updates."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.checkpoints.files.tensor import read_into
from ulpfreeze.kernels.types import Rebuild, Updates
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory, pack
from ulpfreeze.stream.in_memory import group_chunks
from ulpfreeze.stream.tensor_names import Scope
from ulpfreeze.support.arrays import LazyTensor, Shape

Read = Callable[[LazyTensor], np.ndarray]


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
    """Group the tensors whose last updates share their coefficients at every checkpoint."""
    by_settings: dict[Hashable, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        updates = (checkpoint.last_updates[name] for checkpoint in checkpoints)
        settings = tuple((u.rule, u.step, u.lr, u.betas, u.eps, u.weight_decay) for u in updates)
        by_settings[settings][name] = shape
    return [
        group
        for members in by_settings.values()
        for group in weight_groups(checkpoints[-1], members)
    ]


def update_chunks(checkpoints: Sequence[Checkpoint], group: Group, read: Read) -> Iterator[Chunk]:
    """Yield the last update of each checkpoint. All must have state for the whole group."""
    float64 = checkpoints[-1].weights[group.names[0]].dtype == "float64"
    dtype = np.float64 if float64 else np.float32

    def row(tensors: list[LazyTensor]) -> np.ndarray:
        if len(tensors) == 1:
            return np.require(read(tensors[0]), dtype, ["C", "A"]).reshape(1, -1)
        return np.concatenate([read(tensor) for tensor in tensors], None, dtype=dtype)[None]

    def chunk(checkpoint: Checkpoint) -> Chunk:
        updates = [checkpoint.last_updates[name] for name in group.names]
        squares = [update.exp_avg_sq for update in updates if update.exp_avg_sq is not None]
        exp_avg = row([update.exp_avg for update in updates])
        exp_avg_sq = row(squares) if squares else None
        before = Rebuild(exp_avg, exp_avg_sq, *updates[0].coefficients(updates[0].lr, float64))
        after = row([checkpoint.weights[name] for name in group.names])
        return Chunk(group, np.array([checkpoint.step]), Updates(before, after, group.parts))

    return map(chunk, checkpoints)
