"""Micro-batches with the same classes in each."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ulpfreeze.errors import InputError
from ulpfreeze.support.checks import check_count


class MatchedBatchSampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` in which each run of `micro_batches` batches has the same composition.

    labels: each example's class or task, as numbers or strings.
    micro_batches: the micro-batches of one step, over all ranks.
    rank, world_size: yield only this rank's micro-batches of each step.

    Each batch has nearly the data's own mix, and no example comes twice in an epoch. Each pass is a
    new epoch, unless `set_epoch` names it. What does not fill a step is left out of that epoch.
    `seed` fixes the order. Raises InputError if a class is too rare, or `batch_size` too large.
    """

    def __init__(
        self,
        labels: ArrayLike | Tensor,
        batch_size: int,
        *,
        micro_batches: int = 2,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.batch_size = check_count("batch_size", batch_size, 1)
        self.micro_batches = check_count("micro_batches", micro_batches, 2)
        self.seed, self.epoch = check_count("seed", seed, 0), 0
        self.rank = check_count("rank", rank, 0)
        self.world_size = check_count("world_size", world_size, 1)
        if rank >= world_size or micro_batches % world_size:
            raise InputError(
                f"rank {rank} of world_size {world_size} cannot share {micro_batches} "
                "micro-batches: give a rank below world_size, and a multiple of it as micro_batches"
            )
        labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        if labels.ndim != 1 or not len(labels):
            raise InputError(f"labels has shape {labels.shape}: give one label for each example")
        names, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        if counts.min() < micro_batches:
            raise InputError(
                f"labels: class {names.tolist()[counts.argmin()]!r} has {counts.min()} example(s), "
                f"too few to give one to each of {micro_batches} micro-batches: "
                "merge or drop the class, or use fewer micro-batches"
            )
        self._members = np.split(np.argsort(classes, kind="stable"), np.cumsum(counts)[:-1])
        largest = int((counts // micro_batches).sum())
        self._steps = largest // batch_size
        if not self._steps:
            raise InputError(
                f"batch_size {batch_size} is too large to fill {micro_batches} matched "
                f"micro-batches from {len(labels)} examples: use at most {largest}"
            )

    def set_epoch(self, epoch: int) -> None:
        self.epoch = check_count("epoch", epoch, 0)

    def __len__(self) -> int:
        return self._steps * self.micro_batches // self.world_size

    def __iter__(self) -> Iterator[list[int]]:
        rng, k = np.random.default_rng([self.seed, self.epoch]), self.micro_batches
        self.epoch += 1
        # A row is k examples of one class; column j of a step's rows is its micro-batch j.
        rows = [rng.permutation(m)[: len(m) // k * k].reshape(-1, k) for m in self._members]
        # Each class is spread evenly over the epoch. A chance surplus of one class would be in
        # every micro-batch of its step, and they would agree on it even if the labels were noise.
        times = [(np.arange(len(r)) + rng.random(len(r))) / len(r) for r in rows]
        order = np.argsort(np.concatenate(times))[: self._steps * self.batch_size]
        for step in np.concatenate(rows)[order].reshape(self._steps, self.batch_size, k):
            yield from step.T[self.rank :: self.world_size].tolist()
