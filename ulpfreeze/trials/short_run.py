"""One short run, in fp32 or with short weights."""

import inspect
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.live.optimizers import live_groups
from ulpfreeze.optim.cdrge import CDRGE
from ulpfreeze.optim.gaf import GAF
from ulpfreeze.optim.wrapper import Wrapper, parameters_of
from ulpfreeze.replay.snapshots import Snapshots
from ulpfreeze.rules import footprint_of
from ulpfreeze.stream.tensor_names import module_weights
from ulpfreeze.support.progress import Advance
from ulpfreeze.trials.batch_copy import copy_batch
from ulpfreeze.trials.clock import Clock
from ulpfreeze.trials.samples import Sampler
from ulpfreeze.trials.sandbox import borrowed, own_random_state, reseed
from ulpfreeze.trials.saved_state import SavedState
from ulpfreeze.trials.storage import ShortWeights, Variant
from ulpfreeze.trials.task import Batch, Task


@dataclass
class ShortRun:
    sizes: dict[str, int]  # of the tensors that train
    training: list[float] = field(default_factory=list)  # one a step
    held_out: dict[int, np.ndarray] = field(default_factory=dict)  # of each batch, by step
    diverged_at: int | None = None  # the step whose loss was not finite; the run ends there
    snapshots: dict[str, Snapshots] = field(default_factory=dict)
    is_adamw: bool = False  # True if `optim.AdamW` can take the optimizer's place

    @property
    def final(self) -> float:
        return math.inf if self.diverged_at is not None else float(self.last.mean())

    @property
    def last(self) -> np.ndarray:
        return self.held_out[max(self.held_out)]


@dataclass
class Runner:
    """Every run starts from the same weights, attributes, batches and random state."""

    task: Task
    batches: Sequence[list[Batch]]
    held_out: Sequence[Batch]
    saved: SavedState  # restored after each run
    seed: int
    advance: Advance
    steps_taken: int = 0

    def run(self, clock: Clock, variant: Variant | None, evaluate_at: Collection[int]) -> ShortRun:
        """In fp32 if there is no `variant`. Step 0 is before the first."""
        model = self.task.model
        reseed(model, self.seed)
        with (
            self.saved,
            borrowed(model, self.task.make_optimizer) as optimizers,
            torch.enable_grad(),
        ):
            held = {p for optimizer in optimizers for p in parameters_of(optimizer)}
            named, _ = module_weights(model, lambda p: p.requires_grad and p in held)
            run = ShortRun({name: p.numel() for name, p in named.items() if p.numel()})
            short = variant and ShortWeights(named, variant, self.seed)
            sampler, groups = Sampler(named, clock), _with_ratios(optimizers)
            decaying = np.arange(len(clock)) > clock.rates.argmax()
            rates = np.maximum(clock.rates, decaying * (variant.min_lr if variant else 0))
            _switch(optimizers, "train")
            for step in range(len(clock) + 1):
                if step:
                    count = int(clock.counts[step - 1])
                    for group, ratio in groups:
                        _set_rate(group, float(rates[step - 1]) * count * ratio)
                    sampler.before(step)
                    run.training.append(self._step(optimizers, held, self.batches[step - 1]))
                    sampler.after(step)
                    if short:
                        short.settle(count, int(clock.reached[step - 1]))
                    self.steps_taken += 1
                    self.advance(1)
                if step in evaluate_at:
                    run.held_out[step] = np.array(self._evaluate(optimizers))
                if not np.isfinite([*run.training[-1:], *run.held_out.get(step, ())]).all():
                    run.diverged_at = step
                    return run
            run.snapshots = sampler.snapshots()
            run.is_adamw = _is_adamw(optimizers)
        return run

    def _loss(self, batch: Batch) -> Tensor:
        # Losses often pop the labels from their batch, or mask it in place.
        loss = self.task.loss(self.task.model, copy_batch(batch))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            what = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"loss must return a tensor of one number, not {what}: take its mean")
        return loss.reshape(())

    def _step(self, optimizers: list[Optimizer], trained: set[Tensor], micro: list[Batch]) -> float:
        filters = [optimizer for optimizer in optimizers if isinstance(optimizer, GAF)]
        values: list[Tensor] = []

        def closure() -> Tensor:
            for p in self.task.model.parameters():
                p.grad = None
            losses = []
            for batch in micro:
                loss = self._loss(batch)
                if torch.is_grad_enabled():  # a zero-order optimizer turns it off
                    if not loss.requires_grad:
                        raise InputError("the loss has no gradient: return it without detaching it")
                    (loss if filters else loss / len(micro)).backward()
                for each in filters:
                    each.accumulate()
                losses.append(loss.detach())
            if self.task.max_grad_norm is not None and not filters:
                torch.nn.utils.clip_grad_norm_(
                    [p for p in self.task.model.parameters() if p in trained],
                    self.task.max_grad_norm,
                )
            values.append(torch.stack(losses).mean())
            return values[-1]

        if not all(map(_needs_closure, optimizers)):
            closure()
        for optimizer in optimizers:
            optimizer.step(*[closure] * _needs_closure(optimizer))  # type: ignore[arg-type]
        return values[0].item()

    def _evaluate(self, optimizers: list[Optimizer]) -> list[float]:
        with _evaluating(self.task.model, optimizers), own_random_state(self.task.model):
            reseed(self.task.model, self.seed)  # a loss may draw its own masks or noise
            return [self._loss(batch).item() for batch in self.held_out]


@contextmanager
def _evaluating(model: torch.nn.Module, optimizers: list[Optimizer]) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    _switch(optimizers, "eval")
    with torch.no_grad():
        yield
    _switch(optimizers, "train")
    for module, training in modes.items():
        module.training = training


def _switch(optimizers: list[Optimizer], mode: str) -> None:
    """A schedule-free optimizer has modes, as a module does."""
    for optimizer in optimizers:
        if callable(switch := getattr(optimizer, mode, None)):
            switch()


def _is_adamw(optimizers: list[Optimizer]) -> bool:
    if any(isinstance(optimizer, Wrapper) for optimizer in optimizers):
        return False  # the wrapper would be lost
    return bool(footprint_of([group for group, _ in live_groups(optimizers)]).is_adamw)


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and (
        closure.default is closure.empty or isinstance(optimizer, CDRGE)
    )


def _with_ratios(optimizers: list[Optimizer]) -> list[tuple[dict, float]]:
    """Each group, with its rate over the highest. A scheduler may have lowered `lr` already."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if any(group.get("lr") is None for group in groups):
        raise InputError("the optimizer has no lr for the schedule to set: give it one")
    peaks = [float(group.get("initial_lr", group["lr"])) for group in groups]
    top = max(peak for peak, group in zip(peaks, groups, strict=True) if group["params"])
    return [(group, peak / top if top else 1.0) for group, peak in zip(groups, peaks, strict=True)]


def _set_rate(group: dict, rate: float) -> None:
    group["lr"] = torch.full_like(group["lr"], rate) if torch.is_tensor(group["lr"]) else rate
