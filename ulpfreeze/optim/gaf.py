"""Gradient Agreement Filtering (Chaubard, Eddy and Kochenderfer, arXiv 2412.18052)."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.optim.agreement import Agreement, Blocks, Gradient, Metric
from ulpfreeze.optim.wrapper import Wrapper, parameters_of
from ulpfreeze.ranks import shards
from ulpfreeze.ranks.collectives import Ranks, find_ranks
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.checks import check_choice, check_count, check_number
from ulpfreeze.support.frames import in_dcp_state_dict

T = TypeVar("T")
STATE_VERSION = 1
_LEFT_OUT = (
    "ulpfreeze: torch.distributed.checkpoint leaves out GAF's seed, skip count and history: "
    "save GAF's own state_dict() to keep them."
)


class GAF(Wrapper):
    """Step `optimizer` on the mean of the micro-gradients that agree, or not at all.

    threshold: the largest distance that counts as agreement, from 0 to 2. 2 is plain averaging.
    pivot: which micro-gradient the sum starts from. For "random", see `order`.
    metric: the cosine distance, that of the signs, or |a - b|^2 / (|a|^2 + |b|^2).
    blocks: decide apart for this many equal stretches of the model, or for each "tensor".
    max_norm: clip the mean to this norm.
    model: if it is a DistributedDataParallel, its own averaging is turned off.
    distributed: True for the default process group if there is one, a group, or False.

    A missing gradient counts as zeros, and all zeros are at distance 1 from anything. A
    micro-gradient with a NaN or an infinity is dropped whole, at distance NaN.

    `distances` holds the last step's: a row for each micro-gradient but the pivot, with a column
    for each block if there are several. `history` holds each step's mean finite distance. Raises
    InputError for an option out of range. `seed` fixes the draws of a random pivot.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        threshold: float = 0.97,
        *,
        pivot: Literal["first", "random"] = "first",
        seed: int = 0,
        metric: Metric = "cosine",
        blocks: Blocks = 1,
        max_norm: float | None = None,
        model: torch.nn.Module | None = None,
        distributed: bool | torch.distributed.ProcessGroup = True,
    ) -> None:
        self.threshold = check_number("threshold (tau)", threshold, most=2)
        self.pivot = check_choice("pivot", pivot, ("first", "random"))
        self.metric = check_choice("metric", metric, ("cosine", "sign", "l2"))
        self.blocks: Blocks = blocks if blocks == "tensor" else check_count("blocks", blocks, 1)
        self.max_norm = None if max_norm is None else check_number("max_norm", max_norm, zero=False)
        self.seed, self.distributed = check_count("seed", seed, 0), distributed
        super().__init__(optimizer)
        self.distances = np.empty(0)
        self.history: list[float] = []
        self.skipped = 0
        self._agreement: Agreement | None = None
        self._ranks: Ranks | None = None  # where each has a micro-gradient of its own
        self._agreed: bool | None = None  # from combine() until step()
        self._ordered = False
        stop_averaging(model)

    @property
    def skip_rate(self) -> float:
        """The share of all steps so far that were skipped."""
        return self.skipped / max(1, len(self.history))

    def order(self, micro_batches: Iterable[T]) -> list[T]:
        """`micro_batches` with this step's pivot in front, where the running sum must start."""
        ordered = list(micro_batches)
        if self.pivot == "random" and ordered:
            ordered.insert(0, ordered.pop(self._draw(len(ordered), stream=0)))
        self._ordered = True
        return ordered

    @torch.no_grad()
    def accumulate(self) -> None:
        """Take the gradients of one micro-batch, and clear them. Every rank must call this."""
        params = parameters_of(self)
        if self._agreed is not None:
            raise InputError("accumulate() came after combine(): call step() first")
        grads = (param.grad for param in params if param.grad is not None)
        if any(grad.is_sparse or grad.is_complex() for grad in grads):
            raise InputError(
                "a gradient is sparse or complex, and GAF compares dense real ones: "
                "use sparse=False in embeddings"
            )
        agreement = self._agreement or self._begin(params)
        if self._ranks is None:
            agreement.offer([_take(param) for param in params])
        else:
            for gradient in self._exchange(params, self._ranks):
                agreement.offer(gradient)
        self._agreement = agreement

    @torch.no_grad()
    def combine(self) -> bool:
        """Put the mean in `.grad`, to be read or changed before `step`. True if any agreed."""
        if self._agreed is not None:
            return self._agreed
        agreement, params = self._agreement, parameters_of(self)
        if agreement is None or agreement.offered < 2:
            raise InputError(
                f"step() has {agreement.offered if agreement else 0} micro-gradient(s), and needs "
                "two or more to compare: call accumulate() after each micro-batch's backward(), "
                "or under Trainer or Lightning, ulpfreeze.callbacks.use_gaf(trainer)"
            )
        if any(param.grad is not None for param in params):
            raise InputError(
                "step() found gradients that were never compared: "
                "call accumulate() after the last backward() too"
            )
        means, agreed = agreement.mean()
        for index, param in enumerate(params):
            mean, means[index] = means[index], None
            if mean is not None and agreed[index]:
                whole_mean = self._ranks.all_gather(mean, param.numel()) if self._ranks else mean
                _give(param, whole_mean)
        table = np.array(agreement.distances)
        finite = table[np.isfinite(table)]
        self.distances = table[:, 0] if self.blocks == 1 else table
        self.history.append(float(finite.mean()) if finite.size else math.nan)
        self._agreement, self._agreed = None, any(agreed)
        self.skipped += not self._agreed
        return self._agreed

    def step(self, closure: Callable[[], object] | None = None) -> bool:  # type: ignore[override]
        """True if it stepped. If not, the inner optimizer and its state are untouched.

        `closure` is called first; it may run the last micro-batches and `accumulate` them. Raises
        InputError with under two micro-gradients, or one that was not accumulated.
        """
        if in_dcp_state_dict():
            self.optimizer.step()
            return True
        if closure is not None:
            with torch.enable_grad():
                closure()
        agreed, params = self.combine(), parameters_of(self)
        self._agreed, self._ordered = None, False
        try:
            if agreed and self.max_norm is not None:
                torch.nn.utils.clip_grad_norm_(params, self.max_norm)
            if agreed:
                self.optimizer.step()
            elif hasattr(self.optimizer, "_skip_step"):  # LowPrecision counts skipped steps too
                self.optimizer._skip_step()
        finally:
            for param in params:  # or the mean would leak into the next micro-gradient
                param.grad = None
        return agreed

    def state_dict(self) -> StateDict:
        """The inner optimizer's, with the counts. Save between steps: a pending sum is left out."""
        if in_dcp_state_dict():
            warnings.warn(_LEFT_OUT, RuntimeWarning, stacklevel=2)
        counters = {"seed": self.seed, "skipped": self.skipped, "history": list(self.history)}
        return {**super().state_dict(), "gaf": {"version": STATE_VERSION, **counters}}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load GAF's `state_dict` or the inner optimizer's. Another version raises InputError."""
        inner = dict(state_dict)
        fresh = {"version": STATE_VERSION, "seed": self.seed, "skipped": 0, "history": []}
        gaf = inner.pop("gaf", fresh)
        if gaf.get("version") != STATE_VERSION:
            raise InputError(
                f"the GAF state has version {gaf.get('version')}, not {STATE_VERSION}: "
                "load it with the ulpfreeze that saved it"
            )
        super().load_state_dict(inner)
        self.seed, self.skipped, self.history = gaf["seed"], gaf["skipped"], list(gaf["history"])
        end_step(self)

    def _draw(self, count: int, stream: int) -> int:
        return int(np.random.default_rng([self.seed, len(self.history), stream]).integers(count))

    def _begin(self, params: list[Tensor]) -> Agreement:
        ranks = find_ranks(self.distributed, params[0].device)
        sharded = any(map(shards.is_sharded, params))
        if sharded and ranks is None:
            raise InputError(
                "the model is sharded, so its ranks decide together: drop distributed=False"
            )
        self._ranks = None if sharded else ranks
        if self.pivot == "random" and self._ranks is None and not self._ordered:
            raise InputError(
                "pivot='random' needs the pivot to come first: "
                "loop over `gaf.order(micro_batches)` in each step"
            )
        sizes = [param.numel() for param in params]
        options = sizes, self.blocks, self.threshold, self.metric, ranks
        if not sharded:
            return Agreement(*options)
        for index, param in enumerate(params):
            shards.check_layout(param, f"parameter {index}")
        return Agreement(
            *options, list(map(shards.local_range, params)), shards.Holders.of(params).counted
        )

    def _exchange(self, params: list[Tensor], ranks: Ranks) -> list[Gradient]:
        """Trade this rank's whole gradient for its share of every rank's, with the pivot first."""
        drawn = self.pivot == "random" and self._agreement is None
        pivot = self._draw(ranks.size, stream=1) if drawn else 0
        header = ranks.all_gather_rows([pivot, *(param.grad is not None for param in params)])
        gradients: list[Gradient] = [[None] * len(params) for _ in range(ranks.size)]
        differ = nonzero = False
        for index, (param, given) in enumerate(zip(params, header.T[1:], strict=True)):
            if given.any():
                flat = _take(param)
                rows = ranks.all_to_all(param.new_zeros(param.numel()) if flat is None else flat)
                differ = differ or not torch.equal(rows, rows[:1].expand_as(rows))
                nonzero = nonzero or bool(rows.any())
                for rank in np.flatnonzero(given):
                    gradients[rank][index] = rows[rank]
        any_differ, any_nonzero = ranks.all_reduce_sum(np.array([differ, nonzero]))
        if any_nonzero and not any_differ:
            raise InputError(
                "every rank gave the very same gradient, so there is nothing to compare: pass "
                "`model=` if it is wrapped in DDP, and give each rank its own micro-batch"
            )
        gradients.insert(0, gradients.pop(int(header[0, 0])))  # rank 0's draw holds for all
        return gradients


def stop_averaging(model: torch.nn.Module | None) -> None:
    if isinstance(model, DistributedDataParallel):
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

        if all(hook is not noop_hook for hook, _ in model._comm_hooks):
            model.register_comm_hook(None, noop_hook)


# Functions, so that they are no part of the public class.
def decide(gaf: GAF) -> bool:
    """`combine`; but a lone micro-gradient, as at an epoch's end, is a skip."""
    if gaf._agreement is None or gaf._agreement.offered >= 2:
        return gaf.combine()
    gaf.history.append(math.nan)
    gaf._agreement, gaf._agreed, gaf.skipped = None, False, gaf.skipped + 1
    return False


def end_step(gaf: GAF) -> None:
    gaf._agreement, gaf._agreed, gaf._ordered = None, None, False


def _take(param: Tensor) -> Tensor | None:
    grad, param.grad = param.grad, None
    if grad is None:
        return None
    return shards.local(grad.detach() if grad.requires_grad else grad).ravel()


def _give(param: Tensor, flat: Tensor) -> None:
    grad = (flat if flat.dtype == param.dtype else flat.to(param.dtype)).view_as(
        shards.local(param)
    )
    grad = shards.like(param, grad)
    # Fused optimizers walk a parameter and its gradient in the same memory order.
    param.grad = grad if param.is_contiguous() else torch.empty_like(param).copy_(grad)
