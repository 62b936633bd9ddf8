"""Each checkpoint's last step, as a trajectory rebuilt from the optimizer's state."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, LastUpdate
from ulpfreeze.kernels.types import Rebuild, Updates
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory, pack
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.lazy import LazyTensor

Read = Callable[[LazyTensor], np.ndarray]


class Coefficients(NamedTuple):
    """`Rebuild`'s numbers."""

    step_size: float
    root: float
    eps: float
    decay: float


def coefficients(last: LastUpdate, lr: float, wide: bool = False) -> Coefficients:
    # torch multiplies by 1 - lr * decay as a float32, which keeps few of the decay's digits.
    kept = 1 - lr * last.decay
    decay = 1 - (kept if wide else float(np.float32(kept)))
    if last.second is None:
        return Coefficients(lr, 1.0, 0.0, decay)
    first, second = (1 - beta**last.count for beta in last.betas)
    return Coefficients(lr / first, 1 / math.sqrt(second), last.eps, decay)


def with_state(
    checkpoints: Sequence[Checkpoint], shapes: dict[str, Shape]
) -> tuple[list[Checkpoint], dict[str, Shape]]:
    """The tensors of the checkpoint with the most state, and every checkpoint that has as much."""
    held = [{name for name in shapes if name in saved.last_step} for saved in checkpoints]
    most = max(reversed(held), key=lambda names: sum(math.prod(shapes[name]) for name in names))
    chosen = [
        saved for saved, names in zip(checkpoints, held, strict=True) if most and most <= names
    ]
    return chosen, {name: shape for name, shape in shapes.items() if name in most}


def from_state(
    checkpoints: Sequence[Checkpoint], shapes: dict[str, Shape], read: Read
) -> Trajectory:
    """The last steps of `checkpoints`, each of which has state for every tensor of `shapes`."""
    paths = {saved.step: str(saved.path) for saved in checkpoints}
    return Trajectory(
        shapes, _chunks(checkpoints, shapes, read), len(checkpoints), where=paths.__getitem__
    )


def _chunks(
    checkpoints: Sequence[Checkpoint], shapes: dict[str, Shape], read: Read
) -> Iterator[Chunk]:
    def wide(name: str) -> bool:
        return checkpoints[-1].weights[name].dtype == "float64"

    alike: dict[tuple[object, ...], dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        steps = (saved.last_step[name] for saved in checkpoints)
        alike[tuple((s.kind, s.count, s.lr, s.betas, s.eps, s.decay) for s in steps)][name] = shape
    for members in alike.values():
        for group in pack(members, wide):
            for saved in checkpoints:
                yield _chunk(group, saved, wide(group.names[0]), read)


def _chunk(group: Group, saved: Checkpoint, wide: bool, read: Read) -> Chunk:
    dtype = np.float64 if wide else np.float32

    def row(tensors: list[LazyTensor]) -> np.ndarray:
        if len(tensors) == 1:
            return np.require(read(tensors[0]), dtype, ["C", "A"]).reshape(1, -1)
        return np.concatenate([read(tensor) for tensor in tensors], None, dtype=dtype)[None]

    states = [saved.last_step[name] for name in group.names]
    seconds = [state.second for state in states if state.second is not None]
    before = Rebuild(
        row([state.first for state in states]),
        row(seconds) if seconds else None,
        *coefficients(states[0], states[0].lr, wide),
    )
    after = row([saved.weights[name] for name in group.names])
    return Chunk(group, np.array([saved.step]), Updates(before, after, group.parts))
