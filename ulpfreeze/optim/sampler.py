"""`MatchedBatchSampler`: micro-batches that have the same mix of classes, for GAF to compare."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ulpfreeze.errors import InputError
from ulpfreeze.support.checks import check_count


class MatchedBatchSampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` whose micro-batches within one step all have the same mix of classes.

    That mix is close to the whole data set's, and no example comes twice in an epoch. Each pass
    over the sampler is a new epoch, unless `set_epoch` chooses it. Examples that do not fill a
    whole step are left out of that epoch.

    Args:
        labels: each example's class or task, as numbers or strings.
        batch_size: the number of examples in a micro-batch.
        micro_batches: the number of micro-batches in one step, over all ranks.
        seed: fixes the order of the examples.
        rank: this process's rank. Only its own micro-batches of each step are yielded.
        world_size: the number of ranks. It must divide `micro_batches`.

    Raises:
        InputError: if an option is out of range, a class has fewer examples than `micro_batches`,
            or `batch_size` is too large to fill one step.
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
                "micro-batches: rank must be below world_size, and micro_batches a multiple of "
                "world_size"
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
        # The indices of each class's examples.
        self._members = np.split(np.argsort(classes, kind="stable"), np.cumsum(counts)[:-1])
        largest = int((counts // micro_batches).sum())
        self._steps = largest // batch_size
        if not self._steps:
            raise InputError(
                f"batch_size {batch_size} is too large to fill {micro_batches} matched "
                f"micro-batches from {len(labels)} examples: use at most {largest}"
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, as when resuming.

        Args:
            epoch: its number, from 0.

        Raises:
            InputError: if `epoch` is not a whole number, 0 or more.
        """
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
