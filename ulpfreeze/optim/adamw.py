"""`AdamW`: torch's, for weights and moments that are stored in bf16."""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from ulpfreeze.errors import InputError
from ulpfreeze.kernels import adamw as layout
from ulpfreeze.kernels import tensors
from ulpfreeze.kernels.adamw import Stepped
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.device.tables import capture_arena, upload
from ulpfreeze.optim import widening
from ulpfreeze.optim.scaling import SkipsOverflows, capturing
from ulpfreeze.optim.widening import is_short
from ulpfreeze.ranks import shards
from ulpfreeze.rules.adam import KAHAN_KEY, VERSION_KEY
from ulpfreeze.support.arrays import StateDict, dtype_name
from ulpfreeze.support.checks import check_choice, check_fraction, check_number, check_seed
from ulpfreeze.support.frames import in_dcp_state_dict
from ulpfreeze.support.uncompiled import uncompiled

STATE_VERSION = 1
_MOMENTS = ("exp_avg", "exp_avg_sq")
_NOT_ADAMS = {"momentum", "alpha", "beta2_decay", "clip_threshold", "momentum_decay", "lr_decay"}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class AdamW(SkipsOverflows, torch.optim.AdamW):  # type: ignore[override]
    """torch's AdamW in 8 bytes a weight, without the freeze.

    For bfloat16 and float16 parameters, one pass computes in float32 and rounds the weight and
    both bfloat16 moments stochastically. Other parameters take torch's own fused step.

    params, lr, betas, eps, weight_decay, maximize: as torch's. `params` may be the `param_groups`
        of torch's AdamW.
    rounding: `stochastic`; or `kahan`, which keeps what rounding drops, in 2 more bytes.
    seed: fixes the random bits, with each tensor's place and step. Give every rank the same one,
        and every other optimizer in a process its own.
    foreach, fused, capturable: accepted, and of no effect.
    Raises InputError for amsgrad, differentiable, or an option out of range.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        rounding: str = "stochastic",
        seed: int = 0,
        *,
        amsgrad: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if isinstance(rounding, bool):
            raise InputError(
                "the sixth argument is rounding, and amsgrad is not supported: drop it"
            )
        defaults = {
            **{"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay},
            **{"amsgrad": amsgrad, "maximize": maximize, "foreach": None, "capturable": False},
            **{"differentiable": differentiable, "fused": None, "decoupled_weight_decay": True},
            # With the groups, which is all that torch.distributed.checkpoint keeps of the options.
            **{"rounding": rounding, "seed": seed, VERSION_KEY: STATE_VERSION},
        }
        _check_options(defaults)
        torch.optim.Optimizer.__init__(self, params, defaults)

    def add_param_group(self, param_group: StateDict) -> None:
        if foreign := param_group.keys() & _NOT_ADAMS:
            raise InputError(
                f"AdamW has no option {min(foreign)}: for that optimizer, use LowPrecision"
            )
        _check_options(self.defaults | param_group)
        super().add_param_group(dict(param_group))  # a copy, since it may be another optimizer's
        try:
            for p in self.param_groups[-1]["params"]:
                shards.check_layout(p, "a parameter")
                if p.dtype not in _DTYPES:
                    raise InputError(
                        f"AdamW cannot step a {dtype_name(p)} parameter: use bfloat16, float16, "
                        "float32 or float64"
                    )
        except InputError:
            self.param_groups.pop()
            raise

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Returns what `closure` does. A sparse gradient raises InputError, and changes nothing."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if (scale := self._unscaling()) is None:
            return loss
        with torch.no_grad():
            batches = self._batches()
            if not in_dcp_state_dict():  # which takes a step only so that the state exists
                for (g, _, dtype), members in batches.items():
                    step = self._step_short if dtype.itemsize == 2 else self._step_wide
                    step(self.param_groups[g], members, scale)
        return loss

    def _batches(self) -> dict[tuple[int, torch.device, torch.dtype], dict[Tensor, int]]:
        """What one launch can take: the parameters that have a gradient, each with its place."""
        batches: dict[tuple[int, torch.device, torch.dtype], dict[Tensor, int]] = defaultdict(dict)
        placed = ((g, p) for g, group in enumerate(self.param_groups) for p in group["params"])
        for place, (g, p) in enumerate(placed):
            if (grad := p.grad) is not None:
                if grad.is_sparse:
                    raise InputError(
                        f"parameter {place} has a sparse gradient, which AdamW does not support: "
                        "use sparse=False in its embedding, or torch's SparseAdam for it"
                    )
                batches[g, p.device, p.dtype][p] = place
        for (g, device, dtype), members in batches.items():
            kahan = self.param_groups[g]["rounding"] == "kahan" and dtype.itemsize == 2
            wanted = torch.bfloat16 if dtype.itemsize == 2 else dtype, device, kahan
            for p in members:  # the model may have been cast or moved since the last step
                exp_avg = (state := self.state[p]).get("exp_avg")
                if exp_avg is None or (exp_avg.dtype, exp_avg.device, KAHAN_KEY in state) != wanted:
                    _complete(state, p, kahan)
        return batches

    def _step_short(self, group: StateDict, members: dict[Tensor, int], scale: float) -> None:
        stepped, steps, written = [], [], []
        copies: list[tuple[Tensor, Tensor]] = []
        for p, place in members.items():
            state = self.state[p]
            arrays: list[Any] = [p, p.grad, state["exp_avg"], state["exp_avg_sq"]]
            arrays.append(state.get(KAHAN_KEY))
            if not _is_plain(p, arrays):
                arrays = _made_plain(p, arrays, copies)
            if arrays[0].numel():
                offset = shards.local_range(p).start if arrays[0] is not p else 0
                stepped.append(Stepped._make([*arrays, _salts(group["seed"], place), offset]))
                steps.append(state["step"])
            written.append(state["step"])
        torch._foreach_add_(written, 1)
        if stepped:
            tensors.adamw(stepped, _coefficients(group, torch.stack(steps), scale))
        for original, copy in copies:
            original.copy_(copy)
        # The kernels write through addresses, which autograd does not see.
        torch.autograd.graph.increment_version(list(members))

    def _step_wide(self, group: StateDict, members: dict[Tensor, int], scale: float) -> None:
        states = [self.state[p] for p in members]
        grads = [p.grad if scale == 1 else p.grad * scale for p in members]  # type: ignore[operator]
        adam(
            params=[shards.local(p) for p in members],
            grads=[shards.local(grad) for grad in grads],  # type: ignore[arg-type]
            exp_avgs=[shards.local(state["exp_avg"]) for state in states],
            exp_avg_sqs=[shards.local(state["exp_avg_sq"]) for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps", "maximize")},
        )

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load this class's state or torch's AdamW's, or raise InputError and change nothing."""
        widening.check_fits(self, state_dict)
        groups = [
            {key: ours[key] for key in self.defaults} | saved
            for ours, saved in zip(self.param_groups, state_dict["param_groups"], strict=True)
        ]
        for group in groups:
            _check_options(group)
        for state in filter(None, state_dict["state"].values()):
            if missing := {"step", *_MOMENTS} - state.keys():
                raise InputError(
                    f"this is no state of AdamW's: it lacks {', '.join(sorted(missing))}"
                )
        # A cast to float16, as torch's own would be, takes most second moments to 0.
        widening.load_state(
            self, {"state": state_dict["state"], "param_groups": groups}, torch.bfloat16
        )
        for group in self.param_groups:
            for p in group["params"]:
                if state := self.state.get(p):
                    _complete(state, p, group["rounding"] == "kahan" and is_short(p))


def _check_options(group: StateDict) -> None:
    for option in ("amsgrad", "differentiable"):
        if group[option]:
            raise InputError(f"AdamW does not support {option}: drop it, or use optim.LowPrecision")
    if group["weight_decay"] and not group["decoupled_weight_decay"]:
        raise InputError("this is Adam's coupled weight_decay, not AdamW's: use optim.LowPrecision")
    if group[VERSION_KEY] > STATE_VERSION:
        raise InputError(
            f"the state has version {group[VERSION_KEY]}: upgrade ulpfreeze to load it"
        )
    for option in ("lr", "eps", "weight_decay"):
        check_number(option, group[option])
    if len(group["betas"]) != 2:
        raise InputError(f"betas must be two numbers, such as (0.9, 0.999), not {group['betas']!r}")
    for beta in group["betas"]:
        check_fraction("each of betas", beta.item() if torch.is_tensor(beta) else beta, "0.9")
    check_choice("rounding", group["rounding"], ("stochastic", "kahan"))
    check_seed(group["seed"])


def _complete(state: StateDict, p: Tensor, kahan: bool) -> None:
    """Make what the state lacks, and put what it has in the dtype and place of the step."""
    if capturing(p):
        raise InputError("each replay would reset AdamW's state: take a step before the capture")
    if p.is_cuda:
        capture_arena()
    state["step"] = torch.full(
        (), float(state.get("step", 0)), dtype=torch.float32, device=p.device
    )
    dtype = torch.bfloat16 if is_short(p) else p.dtype
    if not kahan:
        state.pop(KAHAN_KEY, None)
    for key in (*_MOMENTS, *[KAHAN_KEY] * kahan):
        state[key] = (
            state[key].to(p.device, dtype) if key in state else torch.zeros_like(p, dtype=dtype)
        )


def _is_plain(p: Tensor, arrays: list[Any]) -> bool:
    """Whether the kernels can walk them by their addresses."""
    if hasattr(p, "placements") or arrays[1].dtype != p.dtype:
        return False
    size = p.numel()
    return all(x is None or (x.is_contiguous() and x.numel() == size) for x in arrays)


def _made_plain(p: Tensor, arrays: list[Any], copies: list[tuple[Tensor, Tensor]]) -> list[Any]:
    """This rank's parts, or contiguous copies of them. `copies` gets those to be written back."""
    if any(x is not None and x.shape != p.shape for x in arrays):
        raise InputError("a parameter has changed its shape since its state was made: start anew")
    if getattr(arrays[1], "placements", None) != getattr(p, "placements", None):
        raise InputError("a gradient is not placed as its parameter is: redistribute it first")
    parts: list[Any] = [None if x is None else shards.local(x).detach() for x in arrays]
    plain: list[Any] = [None if part is None else part.contiguous() for part in parts]
    pairs = enumerate(zip(parts, plain, strict=True))
    copies += [pair for i, pair in pairs if i != layout.GRAD and pair[0] is not pair[1]]
    plain[layout.GRAD] = plain[layout.GRAD].to(p.dtype)
    return plain


@functools.lru_cache(maxsize=1 << 16)
def _salts(seed: int, place: int) -> tuple[int, int]:
    digest = hashlib.blake2b(f"{seed} {place}".encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4]) >> 1, int.from_bytes(digest[4:]) >> 1


def _coefficients(group: StateDict, steps: Tensor, scale: float) -> Tensor:
    """`layout`'s rows, worked out on the device: a CUDA graph must read the step and lr there."""
    device = steps.device
    real = torch.float64 if sums_device(device) == device else torch.float32
    beta1, beta2 = map(float, group["betas"])
    lr, decay = group["lr"], group["weight_decay"]
    scale = -scale if group["maximize"] else scale
    logs = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    known = [scale, beta1, 1 - beta1, beta2, 1 - beta2, 1.0, group["eps"], *logs]
    on_device = torch.is_tensor(lr) and lr.device == device
    known += [0.0 if on_device else float(lr)]
    row = upload(torch.tensor(known, dtype=real, device="cpu").numpy(), device)
    rate = lr.reshape(()).to(real) if on_device else row[-1]
    table = row.repeat(len(steps), 1)
    unbiased = table[:, layout.STEP_SIZE : layout.STEP].mul_(steps[:, None]).expm1_().neg_()
    table[:, layout.KEEP].sub_(rate, alpha=decay)
    torch.div(rate, unbiased[:, 0], out=unbiased[:, 0])
    unbiased[:, 1].rsqrt_()
    table[:, layout.STEP] = steps
    return table.float()
