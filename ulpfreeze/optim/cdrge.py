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
from ulpfreeze.optim import dcp_state
from ulpfreeze.optim.batched import losses_at
from ulpfreeze.optim.batches import copies, in_batches
from ulpfreeze.optim.widening import wide_copies, wide_dtype
from ulpfreeze.ranks.collectives import Ranks, find_ranks
from ulpfreeze.support.arrays import StateDict, dtype_name
from ulpfreeze.support.checks import check_count, check_number
from ulpfreeze.support.frames import in_dcp_state_dict

Closure = Callable[[], Tensor | float]
Loss = Callable[[], Tensor]  # a closure whose result has been checked
STATE_VERSION = 1
STATE_KEY = "cdrge"
SIGNS_AT_ONCE = 2**20  # in one batch, while the update is formed


@dataclass(frozen=True)
class _Probed:
    param: Tensor
    lr: float
    epsilon: float
    weight_decay: float


class CDRGE(Optimizer):
    """Train from losses alone: `g = mean[(L(w + eps*p) - L(w - eps*p)) / (2*eps) * p]`.

    params, lr: as for torch's optimizers.
    epsilon: the size of a probe; None ties it to the learning rate, as that changes.
    probes: the random directions p of one step. Each costs two forward passes.
    weight_decay: decoupled, as AdamW's.
    seed: fixes the probes, with the step's number.
    batch: evaluate this many probes at once, by `torch.vmap`. Above 1, it needs `model`.
    distributed: True for the default process group if there is one, a group, or False.
    Raises InputError for an option out of range.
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
            self._names(probed)

    def set_grid(self, round_: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Probe at `round_(param, values)`. `LowPrecision` calls this with its format."""
        self._round = round_

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> float:  # type: ignore[override]
        """Step, and return the mean loss over the probes.

        `closure` returns the loss of one and the same batch at each call, and calls no backward().
        Raises InputError, with the weights as they were, if a loss is not one finite number.
        """
        if closure is None and in_dcp_state_dict():  # it steps only so that any state exists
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
        local = range(ranks.rank, self.probes, ranks.size) if ranks else range(self.probes)
        evaluate = self._many_at_once if self.batch > 1 else self._one_by_one
        losses = np.zeros((self.probes, 2))
        if evaluated := evaluate(_repeatable(closure, probed), probed, local):
            losses[local] = torch.cat(evaluated).view(-1, 2).tolist()
        losses = ranks.all_reduce_sum(losses) if ranks else losses
        if not np.isfinite(losses).all():
            raise InputError(
                f"the closure returned {losses[~np.isfinite(losses)][0]} in step {self.steps + 1}, "
                "so the weights were left as they were: check the batch, or lower epsilon or lr"
            )
        self._update(probed, (losses[:, 0] - losses[:, 1]) / (2 * self.probes))
        self.steps += 1
        return float(losses.mean())

    def state_dict(self) -> StateDict:
        counters = {"version": STATE_VERSION, "seed": self.seed, "steps": self.steps}
        dcp_state.forget(self, [STATE_KEY])
        if not in_dcp_state_dict():
            return {**super().state_dict(), STATE_KEY: counters}
        probed = (each.param for each in self._probed())
        extras = {p: {STATE_KEY: dcp_state.to_tensor(counters, p.device)} for p in probed}
        return dcp_state.attach(self, super().state_dict(), extras)

    def load_state_dict(self, state_dict: StateDict) -> None:
        inner = dict(state_dict)
        state = inner.pop(STATE_KEY, {})
        if not state and in_dcp_state_dict():
            inner, extras = dcp_state.detach(self, inner, [STATE_KEY])
            state = next((dcp_state.from_tensor(e[STATE_KEY]) for e in extras.values()), {})
        if state.get("version") != STATE_VERSION:
            raise InputError(
                f"this is not a CDRGE state of version {STATE_VERSION}: "
                "load one that CDRGE.state_dict() of this ulpfreeze saved"
            )
        super().load_state_dict(inner)
        self.seed, self.steps, self._ranks_checked = state["seed"], state["steps"], False

    def __getstate__(self) -> StateDict:
        options = "probes", "seed", "batch", "model", "distributed"
        names = (*options, "steps", "_round", "_ranks_checked")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in names}}

    def _probed(self) -> list[_Probed]:
        probed = []
        for group in self.param_groups:
            lr = check_number("lr", group["lr"])
            decay = check_number("weight_decay", group["weight_decay"])
            tied = group["epsilon"] is None
            epsilon = lr if tied else check_number("epsilon", group["epsilon"], zero=False)
            probed += [_Probed(p, lr, epsilon, decay) for p in group["params"] if p.requires_grad]
        return probed

    def _names(self, probed: list[_Probed]) -> list[str]:
        names = {} if self.model is None else {id(p): n for n, p in self.model.named_parameters()}
        if any(id(one.param) not in names for one in probed):
            raise InputError(
                f"batch={self.batch} needs the module that holds all the parameters: "
                "pass it as `model=`, or use batch=1"
            )
        return [names[id(one.param)] for one in probed]

    def _check_ranks(self, ranks: Ranks, probed: list[_Probed]) -> None:
        """Only losses are exchanged later, so ranks that start apart would never notice."""
        sums = [float(one.param.sum(dtype=torch.float64)) for one in probed]
        table = ranks.all_gather_rows([self.seed, self.steps, self.probes, *sums])
        if (table[:, :3] != table[0, :3]).any() or not np.allclose(table, table[0], 1e-9, 1e-9):
            raise InputError(
                "the ranks differ in CDRGE's seed, probes, step count or weights: "
                "give every rank the same seed, and build the model from the same seed"
            )
        self._ranks_checked = True

    def _codes(self, probes: range, probed: list[_Probed]) -> list[tuple[list[_Probed], Tensor]]:
        """Batches of parameters, each with a bit for each probe and coordinate, on its device.

        A probe depends on its seed, step and number alone: not on the device or the other probes.
        """
        streams = [np.random.PCG64([self.seed, self.steps, probe]) for probe in probes]
        codes = []
        for batch in _batches(probed):
            words = np.stack([stream.random_raw(sum(_widths(batch)) // 64) for stream in streams])
            codes.append((batch, upload(words.view(np.uint8), batch[0].param.device)))
        return codes

    def _shifted(
        self, batch: list[_Probed], origins: list[Tensor], signs: list[Tensor], side: int
    ) -> list[Tensor]:
        """`origin + side * epsilon * sign` in float32, and on the grid if there is one."""
        values = wide_copies(origins)
        torch._foreach_add_(values, signs, alpha=side * batch[0].epsilon)
        if self._round is None:
            return values
        return [self._round(one.param, x) for one, x in zip(batch, values, strict=True)]

    def _end(self, one: _Probed, side: int) -> Tensor:
        """The parameter as it would be stored with every coordinate shifted to one `side`."""
        (values,) = self._shifted([one], [one.param], [torch.ones_like(one.param)], side)
        return values.to(one.param.dtype)

    def _one_by_one(self, closure: Loss, probed: list[_Probed], probes: range) -> list[Tensor]:
        # Adding a probe and taking it off again would not give the same bits back.
        params = [one.param for one in probed]
        origins = dict(zip(params, copies(params, lambda x: x.dtype), strict=True))
        losses = []
        try:
            for probe in probes:
                codes = self._codes(range(probe, probe + 1), probed)
                for side in (1, -1):
                    for batch, bits in codes:
                        starts = [origins[one.param] for one in batch]
                        shifted = self._shifted(batch, starts, _split(_signs(bits)[0], batch), side)
                        copy_all([one.param for one in batch], shifted)
                    losses.append(closure().view(1))
        finally:
            copy_all(params, list(origins.values()))
        return losses

    def _many_at_once(self, closure: Loss, probed: list[_Probed], probes: range) -> list[Tensor]:
        names = self._names(probed)
        assert self.model is not None
        # A coordinate takes only two values in all the probes, so two roundings serve them all.
        ends = [[self._end(one, side) for side in (1, -1)] for one in probed]
        losses = []
        for start in range(0, len(probes), self.batch):
            codes = self._codes(probes[start : start + self.batch], probed)
            directions = (sign for batch, bits in codes for sign in _split(_signs(bits), batch))
            weights = {
                name: torch.where(torch.stack([sign > 0, sign < 0], 1).flatten(0, 1), up, down)
                for name, (up, down), sign in zip(names, ends, directions, strict=True)
            }
            losses.append(losses_at(self.model, closure, weights))
        return losses

    def _update(self, probed: list[_Probed], slopes: np.ndarray) -> None:
        batches = _batches(probed)
        totals = [
            batch[0].param.new_zeros(sum(_widths(batch)), dtype=wide_dtype(batch[0].param))
            for batch in batches
        ]
        count = max(1, SIGNS_AT_ONCE // max(1, *map(len, totals)))
        for start in range(0, self.probes, count):
            probes = range(start, min(start + count, self.probes))
            for total, (_, bits) in zip(totals, self._codes(probes, probed), strict=True):
                # Not a matrix product, whose precision autocast or TF32 would lower.
                weights = upload(slopes[probes, None].astype(dtype_name(total)), total.device)
                total += (weights * _signs(bits)).sum(0)
        for batch, total in zip(batches, totals, strict=True):
            if (first := batch[0]).lr:
                params = [one.param for one in batch]
                new = _split(total.mul_(-first.lr / first.epsilon), batch)
                torch._foreach_sub_(new, params, alpha=first.lr * first.weight_decay)
                torch._foreach_add_(new, params)
                copy_all(params, new)


def _batches(probed: list[_Probed]) -> list[list[_Probed]]:
    def kind(one: _Probed) -> object:
        return one.lr, one.epsilon, one.weight_decay, one.param.dtype

    return list(in_batches(probed, lambda one: one.param, kind))


def _widths(batch: list[_Probed]) -> list[int]:
    """Each parameter takes whole words of a probe's stream."""
    return [-(-one.param.numel() // 64) * 64 for one in batch]


def _signs(bits: Tensor) -> Tensor:
    """Rademacher float32 +-1, (probes, the batch's widths)."""
    return _signs_of_bytes(bits.device).index_select(0, bits.view(-1).int()).view(len(bits), -1)


def _split(flat: Tensor, batch: list[_Probed]) -> list[Tensor]:
    """Views of the last axis, in the parameters' shapes."""
    parts = zip(flat.split(_widths(batch), dim=-1), (one.param for one in batch), strict=True)
    return [part[..., : p.numel()].view((*flat.shape[:-1], *p.shape)) for part, p in parts]


def _repeatable(closure: Closure, probed: list[_Probed]) -> Loss:
    """`closure` with a checked result, and the same dropout masks at each call."""
    state = torch.get_rng_state()
    devices = {one.param.device for one in probed if one.param.is_cuda}
    cuda_states = {device: torch.cuda.get_rng_state(device) for device in devices}

    def call() -> Tensor:
        torch.set_rng_state(state)
        for device, cuda_state in cuda_states.items():
            torch.cuda.set_rng_state(cuda_state, device)
        loss = closure()
        if isinstance(loss, int | float | np.floating):
            loss = torch.tensor(loss, dtype=torch.float64)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("the closure returned no single number: make it return the loss")
        if loss.dtype in (torch.bfloat16, torch.float16):
            warnings.warn(
                f"the closure's loss is {loss.dtype}, too coarse for the difference of two probes: "
                "compute it from `logits.float()`",
                stacklevel=2,
            )
        return loss.reshape(()).clone()

    return call


@cache
def _signs_of_bytes(device: torch.device) -> Tensor:
    """The eight signs in each byte."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return torch.tensor(2.0 * bits - 1, dtype=torch.float32, device=device)
