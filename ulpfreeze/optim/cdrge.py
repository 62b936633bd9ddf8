"""Central-difference random gradient estimation (Chaubard and Kochenderfer, arXiv 2505.17852)."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.device.tables import upload
from ulpfreeze.kernels.tensors import copy_all
from ulpfreeze.optim import state_dicts
from ulpfreeze.optim.tensor_batches import contiguous_copies, in_batches
from ulpfreeze.optim.vmap_losses import losses_at
from ulpfreeze.optim.widening import upcast_copies, upcast_dtype
from ulpfreeze.ranks.collectives import Ranks, find_ranks
from ulpfreeze.support.arrays import StateDict, dtype_name
from ulpfreeze.support.checks import check_count, check_number
from ulpfreeze.support.frames import in_dcp_state_dict

Closure = Callable[[], Tensor | float]
Loss = Callable[[], Tensor]  # a closure whose result has been checked
STATE_VERSION = 1
STATE_KEY = "cdrge"
SIGNS_AT_ONCE = 2**20  # limits the memory for one batch of tensors while the update is computed


@dataclass(frozen=True)
class _ProbedParameter:
    param: Tensor
    lr: float
    epsilon: float
    weight_decay: float


class CDRGE(Optimizer):
    """A zero-order optimizer: it estimates the gradient from losses alone, with no backward pass.

    The estimate is `g = mean[(L(w + eps*p) - L(w - eps*p)) / (2*eps) * p]`, over random
    directions `p` of +-1 in every coordinate, which are called probes.

    Args:
        params: the parameters or parameter groups.
        lr: the learning rate.
        epsilon: the size of a probe. None makes it equal to the current learning rate.
        probes: the number of probes in one step. Each costs two forward passes.
        weight_decay: the decoupled weight decay, as in AdamW.
        seed: fixes the probes, together with the step number.
        batch: the number of probes that `torch.vmap` evaluates at once. Above 1, it needs `model`.
        model: the module that holds all the parameters.
        distributed: the ranks that divide the probes between them. True means the default process
            group if there is one, and False this process alone. A process group is accepted too.

    Raises:
        InputError: if an option is out of range, or `batch` is above 1 and `model` does not hold
            all the parameters.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        epsilon: float | None = None,
        probes: int = 96,
        *,
        weight_decay: float = 0.0,
        seed: int = 0,
        batch: int = 1,
        model: nn.Module | None = None,
        distributed: bool | torch.distributed.ProcessGroup = True,
    ) -> None:
        self.probes, self.seed = check_count("probes", probes, 1), check_count("seed", seed, 0)
        self.batch = check_count("batch", batch, 1)
        self.model, self.distributed = model, distributed
        self.steps = 0
        self._round: Callable[[Tensor, Tensor], Tensor] | None = None
        self._ranks_checked = False
        super().__init__(params, {"lr": lr, "epsilon": epsilon, "weight_decay": weight_decay})
        probed = self._probed()
        if batch > 1:
            self._names_in_model(probed)  # so that a missing model is reported at once

    def set_grid(self, round_: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Round the probed weights to a storage format. `LowPrecision` calls this.

        Args:
            round_: takes a parameter and its probed values, and returns the values rounded.
        """
        self._round = round_

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> float:  # type: ignore[override]
        """Evaluate the probes, and update the parameters.

        Args:
            closure: returns the loss of the same batch at every call. It must not call backward().

        Returns:
            The mean loss over the probes.

        Raises:
            InputError: if `closure` is missing, a loss is not a single finite number, no parameter
                is trainable, or the ranks started differently. No weight is changed then.
        """
        if closure is None and in_dcp_state_dict():  # DCP calls step() only to create the state
            return math.nan
        if closure is None:
            raise InputError(
                "CDRGE.step() needs a closure that returns the loss: step(lambda: ...)"
            )
        probed = self._probed()
        if not probed:
            raise InputError("no parameter of CDRGE has requires_grad: set it on those to train")
        ranks = find_ranks(self.distributed, probed[0].param.device)
        if ranks and not self._ranks_checked:
            self._check_ranks(ranks, probed)
        own_probes = range(ranks.rank, self.probes, ranks.size) if ranks else range(self.probes)
        evaluate = self._losses_by_vmap if self.batch > 1 else self._one_by_one
        losses = np.zeros((self.probes, 2))
        evaluated = evaluate(_checked_and_repeatable(closure, probed), probed, own_probes)
        if evaluated:
            losses[own_probes] = torch.cat(evaluated).view(-1, 2).tolist()
        if ranks:
            losses = ranks.all_reduce_sum(losses)
        if not np.isfinite(losses).all():
            raise InputError(
                f"the closure returned {losses[~np.isfinite(losses)][0]} in step {self.steps + 1}, "
                "so the weights were left as they were: check the batch, or lower epsilon or lr"
            )
        self._update(probed, (losses[:, 0] - losses[:, 1]) / (2 * self.probes))
        self.steps += 1
        return float(losses.mean())

    def state_dict(self) -> StateDict:
        """Return everything that a resumed run needs, apart from the model's weights.

        Returns:
            torch's usual state dict, with the seed and the step count under "cdrge".
        """
        counters = {"version": STATE_VERSION, "seed": self.seed, "steps": self.steps}
        state_dicts.remove_placeholders(self, [STATE_KEY])
        if not in_dcp_state_dict():
            return {**super().state_dict(), STATE_KEY: counters}
        probed = (entry.param for entry in self._probed())
        extras = {p: {STATE_KEY: state_dicts.encode_json(counters, p.device)} for p in probed}
        return state_dicts.add_extras(self, super().state_dict(), extras)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume from a saved state.

        Args:
            state_dict: what `state_dict()` returned.

        Raises:
            InputError: if it is another optimizer's, or has another version.
        """
        inner = dict(state_dict)
        state = inner.pop(STATE_KEY, {})
        if not state and in_dcp_state_dict():
            inner, extras = state_dicts.split_extras(self, inner, [STATE_KEY])
            if extras:  # every parameter has the same counters
                state = state_dicts.decode_json(next(iter(extras.values()))[STATE_KEY])
        if state.get("version") != STATE_VERSION:
            raise InputError(
                f"this is not a CDRGE state of version {STATE_VERSION}: "
                "pass what CDRGE.state_dict() returned in this version of ulpfreeze"
            )
        super().load_state_dict(inner)
        self.seed, self.steps, self._ranks_checked = state["seed"], state["steps"], False

    def __getstate__(self) -> StateDict:
        options = "probes", "seed", "batch", "model", "distributed"
        names = (*options, "steps", "_round", "_ranks_checked")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in names}}

    def _probed(self) -> list[_ProbedParameter]:
        probed = []
        for group in self.param_groups:
            lr = check_number("lr", group["lr"])
            decay = check_number("weight_decay", group["weight_decay"])
            if group["epsilon"] is None:
                epsilon = lr
            else:
                epsilon = check_number("epsilon", group["epsilon"], zero=False)
            probed += [
                _ProbedParameter(p, lr, epsilon, decay) for p in group["params"] if p.requires_grad
            ]
        return probed

    def _names_in_model(self, probed: list[_ProbedParameter]) -> list[str]:
        names = {} if self.model is None else {id(p): n for n, p in self.model.named_parameters()}
        if any(id(entry.param) not in names for entry in probed):
            raise InputError(
                f"batch={self.batch} needs the module that holds all the parameters: "
                "pass it as `model=`, or use batch=1"
            )
        return [names[id(entry.param)] for entry in probed]

    def _check_ranks(self, ranks: Ranks, probed: list[_ProbedParameter]) -> None:
        """Check that the ranks start alike. They exchange only losses, which would not show it."""
        sums = [float(entry.param.sum(dtype=torch.float64)) for entry in probed]
        table = ranks.all_gather_rows([self.seed, self.steps, self.probes, *sums])
        same_settings = (table[:, :3] == table[0, :3]).all()
        if not (same_settings and np.allclose(table, table[0], rtol=1e-9, atol=1e-9)):
            raise InputError(
                "the ranks differ in CDRGE's seed, probes, step count or weights: "
                "give every rank the same seed, and build the model from the same seed"
            )
        self._ranks_checked = True

    def _probe_bits(
        self, probes: range, probed: list[_ProbedParameter]
    ) -> list[tuple[list[_ProbedParameter], Tensor]]:
        """Return each batch of parameters with its random bits: one for each probe and weight.

        A probe depends only on the seed, the step and its number, not on devices or other probes.
        """
        streams = [np.random.PCG64([self.seed, self.steps, probe]) for probe in probes]
        probe_bits = []
        for batch in _batches(probed):
            word_count = sum(_padded_sizes(batch)) // 64
            words = np.stack([stream.random_raw(word_count) for stream in streams])
            probe_bits.append((batch, upload(words.view(np.uint8), batch[0].param.device)))
        return probe_bits

    def _shifted(
        self, batch: list[_ProbedParameter], originals: list[Tensor], signs: list[Tensor], side: int
    ) -> list[Tensor]:
        """Return `original + side * epsilon * sign` in float32, rounded if a format was set."""
        values = upcast_copies(originals)
        torch._foreach_add_(values, signs, alpha=side * batch[0].epsilon)
        if self._round is None:
            return values
        return [self._round(entry.param, x) for entry, x in zip(batch, values, strict=True)]

    def _shifted_uniformly(self, entry: _ProbedParameter, side: int) -> Tensor:
        """Return the parameter as it would be stored with `side * epsilon` added everywhere."""
        (values,) = self._shifted([entry], [entry.param], [torch.ones_like(entry.param)], side)
        return values.to(entry.param.dtype)

    def _one_by_one(
        self, closure: Loss, probed: list[_ProbedParameter], probes: range
    ) -> list[Tensor]:
        # Keep copies, since adding a probe and subtracting it would not restore the same bits.
        params = [entry.param for entry in probed]
        originals = dict(zip(params, contiguous_copies(params, lambda x: x.dtype), strict=True))
        losses = []
        try:
            for probe in probes:
                probe_bits = self._probe_bits(range(probe, probe + 1), probed)
                for side in (1, -1):
                    for batch, bits in probe_bits:
                        starts = [originals[entry.param] for entry in batch]
                        shifted = self._shifted(batch, starts, _split(_signs(bits)[0], batch), side)
                        copy_all([entry.param for entry in batch], shifted)
                    losses.append(closure().view(1))
        finally:
            copy_all(params, list(originals.values()))
        return losses

    def _losses_by_vmap(
        self, closure: Loss, probed: list[_ProbedParameter], probes: range
    ) -> list[Tensor]:
        names = self._names_in_model(probed)
        assert self.model is not None
        # A weight takes only two values over all the probes, so it is rounded only twice.
        shifted_values = [
            [self._shifted_uniformly(entry, side) for side in (1, -1)] for entry in probed
        ]
        losses = []
        for start in range(0, len(probes), self.batch):
            probe_bits = self._probe_bits(probes[start : start + self.batch], probed)
            directions = (
                sign for batch, bits in probe_bits for sign in _split(_signs(bits), batch)
            )
            weights = {
                name: torch.where(torch.stack([sign > 0, sign < 0], 1).flatten(0, 1), up, down)
                for name, (up, down), sign in zip(names, shifted_values, directions, strict=True)
            }
            losses.append(losses_at(self.model, closure, weights))
        return losses

    def _update(self, probed: list[_ProbedParameter], slopes: np.ndarray) -> None:
        batches = _batches(probed)
        totals = [
            batch[0].param.new_zeros(sum(_padded_sizes(batch)), dtype=upcast_dtype(batch[0].param))
            for batch in batches
        ]
        count = max(1, SIGNS_AT_ONCE // max(1, *map(len, totals)))
        for start in range(0, self.probes, count):
            probes = range(start, min(start + count, self.probes))
            for total, (_, bits) in zip(totals, self._probe_bits(probes, probed), strict=True):
                # Not a matrix product, whose precision autocast or TF32 would lower.
                weights = upload(slopes[probes, None].astype(dtype_name(total)), total.device)
                total += (weights * _signs(bits)).sum(0)
        for batch, total in zip(batches, totals, strict=True):
            first = batch[0]
            if first.lr:
                params = [entry.param for entry in batch]
                new = _split(total.mul_(-first.lr / first.epsilon), batch)
                torch._foreach_sub_(new, params, alpha=first.lr * first.weight_decay)
                torch._foreach_add_(new, params)
                copy_all(params, new)


def _batches(probed: list[_ProbedParameter]) -> list[list[_ProbedParameter]]:
    def kind(entry: _ProbedParameter) -> object:
        return entry.lr, entry.epsilon, entry.weight_decay, entry.param.dtype

    return list(in_batches(probed, lambda entry: entry.param, kind))


def _padded_sizes(batch: list[_ProbedParameter]) -> list[int]:
    """Return each parameter's size, rounded up to whole 64-bit words of random bits."""
    return [-(-entry.param.numel() // 64) * 64 for entry in batch]


def _signs(bits: Tensor) -> Tensor:
    """Unpack bits to float32 +-1, of shape (probes, the sum of the padded sizes)."""
    return _sign_table(bits.device).index_select(0, bits.view(-1).int()).view(len(bits), -1)


def _split(flat: Tensor, batch: list[_ProbedParameter]) -> list[Tensor]:
    """Split the last axis into one view for each parameter, in that parameter's shape."""
    views = []
    for piece, entry in zip(flat.split(_padded_sizes(batch), dim=-1), batch, strict=True):
        p = entry.param
        views.append(piece[..., : p.numel()].view((*flat.shape[:-1], *p.shape)))
    return views


def _checked_and_repeatable(closure: Closure, probed: list[_ProbedParameter]) -> Loss:
    """Wrap `closure` so that its result is checked, and every call has the same dropout masks."""
    state = torch.get_rng_state()
    devices = {entry.param.device for entry in probed if entry.param.is_cuda}
    cuda_states = {device: torch.cuda.get_rng_state(device) for device in devices}

    def call() -> Tensor:
        torch.set_rng_state(state)
        for device, cuda_state in cuda_states.items():
            torch.cuda.set_rng_state(cuda_state, device)
        loss = closure()
        if isinstance(loss, int | float | np.floating):
            loss = torch.tensor(loss, dtype=torch.float64)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("the closure did not return a single number: make it return the loss")
        if loss.dtype in (torch.bfloat16, torch.float16):
            warnings.warn(
                f"the closure's loss is {loss.dtype}, which is too coarse for the small "
                "differences between losses that CDRGE uses: compute it from `logits.float()`",
                stacklevel=2,
            )
        return loss.reshape(()).clone()

    return call


@cache
def _sign_table(device: torch.device) -> Tensor:
    """Return a (256, 8) table of the eight signs that each byte stands for."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return torch.tensor(2.0 * bits - 1, dtype=torch.float32, device=device)
