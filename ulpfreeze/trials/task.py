"""What a trial trains: the user's model, optimizer, loss, data and schedule, validated."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule, check_trains
from ulpfreeze.support.checks import check_count, check_number
from ulpfreeze.trials.user_state import copy_batch

Batch: TypeAlias = Any  # whatever the user's `loss` takes
MakeOptimizer = Callable[[Module], Optimizer | Iterable[Optimizer]]
Loss = Callable[[Module, Batch], Tensor]
_MAX_MICRO_BATCHES = 100_000  # all of a run's batches are kept in memory
_MAX_HELD_OUT_BATCHES = 32


@dataclass(frozen=True)
class Task:
    model: Module
    make_optimizer: MakeOptimizer
    loss: Loss
    batches: Iterable[Batch]
    held_out: Iterable[Batch]
    schedule: Schedule
    micro_batches: int = 1
    max_grad_norm: float | None = None
    # The kind of trainer that will make the real run, as in `Fix.code_for`. None if unknown.
    trainer: str | None = "loop"
    loss_state: tuple[object, ...] = ()  # what the loss function may change, besides the model
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.model, Module):
            raise InputError(
                f"model is a {type(self.model).__name__}: pass a torch module or a Hugging Face "
                "Trainer"
            )
        for name, example in (
            ("make_optimizer", "lambda model: torch.optim.AdamW(model.parameters())"),
            ("loss", "lambda model, batch: model(**batch).loss"),
        ):
            if not callable(getattr(self, name)):
                raise InputError(f"{name} must be a function, such as {example}")
        for name in ("batches", "held_out"):
            given = getattr(self, name)
            if not hasattr(given, "__iter__") or isinstance(given, dict):
                raise InputError(
                    f"{name} is a {type(given).__name__}: pass a list of batches, or a DataLoader"
                )
        check_trains(self.schedule)
        if check_count("micro_batches", self.micro_batches, 1) > _MAX_MICRO_BATCHES:
            raise InputError(f"micro_batches must be at most {_MAX_MICRO_BATCHES:,}")
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, zero=False)
        for name, p in self.model.named_parameters():
            if p.is_meta or hasattr(p, "full_tensor") or torch.nn.parameter.is_lazy(p):
                raise InputError(
                    f"{name!r} is sharded, lazy or on the meta device, so its values are not "
                    "available: pass the whole, initialized model, in a single process"
                )

    @property
    def epochs(self) -> float | None:
        """The number of epochs in the real run; None if the batches have no length."""
        try:
            length = len(self.batches) if isinstance(self.batches, Sized) else 0
        except TypeError:  # a DataLoader over a stream
            length = 0
        return self.schedule.steps * self.micro_batches / length if length else None

    def take_batches(self, steps: int) -> list[list[Batch]]:
        """Return the micro-batches of each step, in memory, so that every run gets the same."""
        wanted, size = steps * self.micro_batches, self.micro_batches
        batches = _take(self.batches, wanted)
        if len(batches) < wanted:
            raise InputError(
                f"batches ran out after {len(batches):,}, and a trial of {steps:,} steps needs "
                f"{wanted:,}: give more, repeat them as the real run would, or lower trial_steps"
            )
        return [batches[i : i + size] for i in range(0, wanted, size)]

    def take_held_out(self) -> list[Batch]:
        batches = _take(self.held_out, _MAX_HELD_OUT_BATCHES)
        if not batches:
            raise InputError("held_out is empty: give a few batches that training does not see")
        return batches


def _take(batches: Iterable[Batch], count: int) -> list[Batch]:
    taken = itertools.islice(batches, count)
    if isinstance(batches, Sequence):
        return list(taken)
    return [copy_batch(batch) for batch in taken]  # a loader may reuse its buffer


@dataclass(frozen=True)
class RepeatedEpochs:
    """Repeats the batches endlessly. Its length is that of one epoch."""

    one_epoch: Iterable[Batch]  # iterated anew for each epoch

    def __len__(self) -> int:
        return len(self.one_epoch)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        while True:
            empty = True
            for batch in self.one_epoch:
                empty = False
                yield batch
            if empty:
                return
