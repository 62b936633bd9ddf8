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
_DCP_LEAVES_OUT = (
    "ulpfreeze: torch.distributed.checkpoint leaves out GAF's seed, skip count and history. "
    "To keep them, also save the result of GAF's own state_dict()."
)


class GAF(Wrapper):
    """Wraps an optimizer so that it steps on the mean of the micro-batch gradients that agree.

    Call `accumulate()` after each micro-batch's backward pass, and then `step()`. A running sum
    starts from one gradient, the pivot, and each later gradient is added if it is close enough to
    that sum. If none is, the step is skipped.

    A missing gradient counts as zeros, and all zeros are at distance 1 from anything. A gradient
    with a NaN or an infinity is dropped whole, and its distance is NaN.

    Args:
        optimizer: the torch optimizer to wrap.
        threshold: the largest distance that counts as agreement, from 0 to 2. 2 is plain averaging.
        pivot: which gradient the sum starts from: "first", or "random" (see `order`).
        seed: fixes the choice of a random pivot.
        metric: "cosine" for the cosine distance, "sign" for that of the signs, or "l2" for
            |a - b|^2 / (|a|^2 + |b|^2).
        blocks: decide separately for this many equal slices of the model, or for each "tensor".
        max_norm: clip the mean gradient to this norm.
        model: if it is a DistributedDataParallel, its own gradient averaging is turned off.
        distributed: the ranks whose gradients are compared. True means the default process group
            if there is one, and False this process alone. A process group is accepted too.

    Attributes:
        distances: the last step's distances, with a row for each gradient but the pivot, and a
            column for each block if there are several.
        history: each step's mean finite distance.
        skipped: the number of steps that were skipped.

    Raises:
        InputError: if an option is out of range.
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
        self._ranks: Ranks | None = None  # set if each rank has its own micro-batch
        self._agreed: bool | None = None  # the result of combine(), until step()
        self._ordered = False  # True once order() was called in this step
        disable_ddp_averaging(model)

    @property
    def skip_rate(self) -> float:
        """The share of all steps so far that were skipped."""
        return self.skipped / max(1, len(self.history))

    def order(self, micro_batches: Iterable[T]) -> list[T]:
        """Move this step's pivot to the front, since the running sum must start from it.

        Args:
            micro_batches: the micro-batches of one step.

        Returns:
            The same micro-batches, in the order in which to run them.
        """
        ordered = list(micro_batches)
        if self.pivot == "random" and ordered:
            ordered.insert(0, ordered.pop(self._draw_pivot(len(ordered), stream=0)))
        self._ordered = True
        return ordered

    @torch.no_grad()
    def accumulate(self) -> None:
        """Take the gradient of one micro-batch, and clear `.grad`. Every rank must call this.

        Raises:
            InputError: if a gradient is sparse or complex, `combine` was already called in this
                step, a random pivot was not put first by `order`, or every rank has the same
                gradient.
        """
        params = parameters_of(self)
        if self._agreed is not None:
            raise InputError("accumulate() was called after combine(): call step() first")
        grads = (param.grad for param in params if param.grad is not None)
        if any(grad.is_sparse or grad.is_complex() for grad in grads):
            raise InputError(
                "a gradient is sparse or complex, and GAF compares only dense real ones: "
                "use sparse=False in embeddings"
            )
        agreement = self._agreement or self._start_step(params)
        if self._ranks is None:
            agreement.offer([_take_gradient(param) for param in params])
        else:
            for gradient in self._exchange(params, self._ranks):
                agreement.offer(gradient)
        self._agreement = agreement

    @torch.no_grad()
    def combine(self) -> bool:
        """Put the mean gradient in `.grad`, so that it can be read or changed before `step`.

        Returns:
            True if any gradient agreed with the pivot.

        Raises:
            InputError: if there are fewer than two gradients, or one was not accumulated.
        """
        if self._agreed is not None:
            return self._agreed
        agreement, params = self._agreement, parameters_of(self)
        if agreement is None or agreement.offered < 2:
            count = 0 if agreement is None else agreement.offered
            raise InputError(
                f"step() has {count} micro-batch gradient(s), and needs two or more to compare: "
                "call accumulate() after each micro-batch's backward(), or with Trainer or "
                "Lightning, call ulpfreeze.callbacks.use_gaf(trainer)"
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
                _set_gradient(param, whole_mean)
        table = np.array(agreement.distances)
        finite = table[np.isfinite(table)]
        self.distances = table[:, 0] if self.blocks == 1 else table
        self.history.append(float(finite.mean()) if finite.size else math.nan)
        self._agreement, self._agreed = None, any(agreed)
        if not self._agreed:
            self.skipped += 1
        return self._agreed

    def step(self, closure: Callable[[], object] | None = None) -> bool:  # type: ignore[override]
        """Step the inner optimizer on the mean of the gradients that agree, if any do.

        Args:
            closure: called first. It may run the last micro-batches and `accumulate` them.

        Returns:
            True if it stepped. Otherwise the inner optimizer and its state are unchanged.

        Raises:
            InputError: if there are fewer than two gradients, or one was not accumulated.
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
            if agreed:
                if self.max_norm is not None:
                    torch.nn.utils.clip_grad_norm_(params, self.max_norm)
                self.optimizer.step()
            elif hasattr(self.optimizer, "_skip_step"):  # LowPrecision counts skipped steps too
                self.optimizer._skip_step()
        finally:
            for param in params:  # or the mean would leak into the next micro-batch's gradient
                param.grad = None
        return agreed

    def state_dict(self) -> StateDict:
        """Return the state to resume from. Save it between steps, as it omits the running sum.

        Returns:
            The inner optimizer's state dict, with the seed, `skipped` and `history` under "gaf".
        """
        if in_dcp_state_dict():
            warnings.warn(_DCP_LEAVES_OUT, RuntimeWarning, stacklevel=2)
        counters = {"seed": self.seed, "skipped": self.skipped, "history": list(self.history)}
        return {**super().state_dict(), "gaf": {"version": STATE_VERSION, **counters}}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume from a saved state.

        Args:
            state_dict: what `state_dict()` of this class, or of the inner optimizer, returned.

        Raises:
            InputError: if GAF's part of it has another version.
        """
        inner = dict(state_dict)
        fresh = {"version": STATE_VERSION, "seed": self.seed, "skipped": 0, "history": []}
        gaf = inner.pop("gaf", fresh)
        if gaf.get("version") != STATE_VERSION:
            raise InputError(
                f"the GAF state has version {gaf.get('version')}, not {STATE_VERSION}: "
                "load it with the version of ulpfreeze that saved it"
            )
        super().load_state_dict(inner)
        self.seed, self.skipped, self.history = gaf["seed"], gaf["skipped"], list(gaf["history"])
        end_step(self)

    def _draw_pivot(self, count: int, stream: int) -> int:
        return int(np.random.default_rng([self.seed, len(self.history), stream]).integers(count))

    def _start_step(self, params: list[Tensor]) -> Agreement:
        ranks = find_ranks(self.distributed, params[0].device)
        sharded = any(map(shards.is_sharded, params))
        if sharded and ranks is None:
            raise InputError(
                "the model is sharded, so its ranks must decide together: remove distributed=False"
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
        local_ranges = list(map(shards.local_range, params))
        return Agreement(*options, local_ranges, shards.Holders.of(params).counted)

    def _exchange(self, params: list[Tensor], ranks: Ranks) -> list[Gradient]:
        """Exchange gradients, and return this rank's slice of each rank's, with the pivot first."""
        drawn = self.pivot == "random" and self._agreement is None
        pivot = self._draw_pivot(ranks.size, stream=1) if drawn else 0
        header = ranks.all_gather_rows([pivot, *(param.grad is not None for param in params)])
        gradients: list[Gradient] = [[None] * len(params) for _ in range(ranks.size)]
        differ = nonzero = False
        for index, (param, ranks_with_gradient) in enumerate(
            zip(params, header.T[1:], strict=True)
        ):
            if ranks_with_gradient.any():
                flat = _take_gradient(param)
                rows = ranks.all_to_all(param.new_zeros(param.numel()) if flat is None else flat)
                differ = differ or not torch.equal(rows, rows[:1].expand_as(rows))
                nonzero = nonzero or bool(rows.any())
                for rank in np.flatnonzero(ranks_with_gradient):
                    gradients[rank][index] = rows[rank]
        any_differ, any_nonzero = ranks.all_reduce_sum(np.array([differ, nonzero]))
        if any_nonzero and not any_differ:
            raise InputError(
                "every rank has exactly the same gradient, so there is nothing to compare: "
                "pass `model=` if it is wrapped in DDP, and give each rank its own micro-batch"
            )
        gradients.insert(0, gradients.pop(int(header[0, 0])))  # every rank uses rank 0's pivot
        return gradients


def disable_ddp_averaging(model: torch.nn.Module | None) -> None:
    if isinstance(model, DistributedDataParallel):
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

        if all(hook is not noop_hook for hook, _ in model._comm_hooks):
            model.register_comm_hook(None, noop_hook)


# These are functions and not methods, to keep them out of GAF's public interface.
def combine_or_skip(gaf: GAF) -> bool:
    """Call `combine`, but skip a step that has only one gradient, as at the end of an epoch."""
    if gaf._agreement is None or gaf._agreement.offered >= 2:
        return gaf.combine()
    gaf.history.append(math.nan)
    gaf.skipped += 1
    gaf._agreement, gaf._agreed = None, False
    return False


def end_step(gaf: GAF) -> None:
    """Forget the current step, without stepping the inner optimizer."""
    gaf._agreement, gaf._agreed, gaf._ordered = None, None, False


def _take_gradient(param: Tensor) -> Tensor | None:
    """Clear the gradient, and return this rank's shard of it, flattened."""
    grad, param.grad = param.grad, None
    if grad is None:
        return None
    return shards.local(grad.detach() if grad.requires_grad else grad).ravel()


def _set_gradient(param: Tensor, flat: Tensor) -> None:
    if flat.dtype != param.dtype:
        flat = flat.to(param.dtype)
    grad = shards.like(param, flat.view_as(shards.local(param)))
    # Fused optimizers read a parameter and its gradient in the same memory order.
    param.grad = grad if param.is_contiguous() else torch.empty_like(param).copy_(grad)
