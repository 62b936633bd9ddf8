"""One launch of AdamW: the parameters of one group, device and dtype.

Our kernels and torch's fused one walk memory by address. So every step compares its tensors'
layout with the one that was last checked, and what is not contiguous is stepped in a copy.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.adamw import GRAD, WEIGHTS, Options
from ulpfreeze.kernels.device.tables import capture_arena, upload
from ulpfreeze.kernels.tensors import AdamWLaunch, adamw_coefficients, has_memory
from ulpfreeze.optim.scaling import capturing
from ulpfreeze.optim.widening import is_low_precision
from ulpfreeze.ranks import shards
from ulpfreeze.rules.adam import KAHAN_KEY
from ulpfreeze.support.arrays import StateDict

MOMENTS = ("exp_avg", "exp_avg_sq")
_ARRAY_NAMES = ("data", "gradient", *MOMENTS, KAHAN_KEY)


@dataclass(frozen=True)
class Plan:
    """What holds while the layout does. It keeps no moment alive, so they can be offloaded."""

    signature: list[object] | None
    copied: list[int]  # the parameters that are stepped in contiguous copies
    counts: Tensor | None  # the step counts, if they are one vector's consecutive elements
    launch: AdamWLaunch | None  # None for torch's own kernel


class Batch:
    """Making one checks the tensors, or raises InputError. It changes no weight."""

    def __init__(
        self,
        group: StateDict,
        places: dict[Tensor, int],
        state: Mapping[Tensor, StateDict],
        plan: Plan | None,
    ) -> None:
        self._group, self._params, self._places = group, list(places), list(places.values())
        self._states = [state[p] for p in self._params]
        self._keys = _state_keys(group, self._params[0])
        self._arrays = self._collect()
        if plan is None or plan.signature is None or plan.signature != self._signature():
            plan = self._make_plan()
        for i in plan.copied:  # the signature leaves out their shapes and strides
            row = [array[i] for array in self._arrays]
            _check_shapes(self._places[i], row)
            _check_writable(self._places[i], row)
        self.plan: Plan = plan

    def _collect(self) -> list[list[Any]]:
        """The weights, the gradients and each kind of state, in the kernels' order."""
        state = [[each.get(key) for each in self._states] for key in self._keys]
        return [list(self._params), [p.grad for p in self._params], *state]

    def _signature(self) -> list[object] | None:
        """All that the checks depend on. None if there is no quick way to tell.

        A gradient is allocated anew at each step, so its address is left out. The others'
        addresses stand for their devices.
        """
        weights, grads, *state = self._arrays
        counts: list[Any] = [each.get("step") for each in self._states]
        tensors = list(chain(weights, grads, *state))
        if not set(map(type, chain(tensors, counts))) <= {Tensor, torch.nn.Parameter}:
            return None  # state is missing, or it is sharded
        return [
            self._group["seed"],
            self._places,
            list(map(Tensor.data_ptr, chain(weights, *state, counts))),
            list(map(Tensor.data_ptr, grads)).count(0),  # freed or empty ones
            list(map(Tensor.get_device, grads)),
            list(map(Tensor.numel, tensors)),
            list(map(attrgetter("dtype"), tensors)),
            list(map(Tensor.is_contiguous, tensors)),
        ]

    def _make_plan(self) -> Plan:
        for place, row in zip(self._places, zip(*self._arrays, strict=True), strict=True):
            _check_shapes(place, row)
            _check_memory(place, row)
        complete_states(self._group, dict(zip(self._params, self._states, strict=True)))
        self._arrays = self._collect()
        signature = self._signature()
        if signature is None:
            self._arrays = [list(map(shards.local, array)) for array in self._arrays]
        copied = [i for i, row in enumerate(zip(*self._arrays, strict=True)) if not _is_plain(row)]
        launch = None
        if is_low_precision(self._params[0]):
            launch = AdamWLaunch(
                [x.numel() for x in self._arrays[WEIGHTS]],
                [_salts(self._group["seed"], place) for place in self._places],
                [shards.local_range(p).start for p in self._params],
            )
        return Plan(signature, copied, _as_vector([each["step"] for each in self._states]), launch)

    def step(self, scale: float) -> None:
        """`scale` multiplies the gradients."""
        plan, arrays = self.plan, self._arrays
        copies = []
        for i in plan.copied:
            if plan.launch is None and _is_dense_alike([array[i] for array in arrays]):
                continue  # torch's kernel takes these as they are
            for column, array in enumerate(arrays):
                original = array[i]
                if column == GRAD:
                    array[i] = original.to(arrays[WEIGHTS][i]).contiguous()
                elif not original.is_contiguous():
                    array[i] = original.contiguous()
                    copies.append((original, array[i]))
        if plan.launch is None:
            self._step_by_torch(scale)
        else:
            self._step_by_kernel(plan.launch, scale)
        for original, copy in copies:
            original.copy_(copy)
        # The kernels write through addresses, which autograd does not see.
        torch.autograd.graph.increment_version(self._params)

    def _step_by_kernel(self, launch: AdamWLaunch, scale: float) -> None:
        group, counts = self._group, self.plan.counts
        options = Options(
            -scale if group["maximize"] else scale,
            *map(float, (*group["betas"], group["eps"], group["weight_decay"])),
        )
        if counts is None:
            separate = [each["step"] for each in self._states]
            counts = torch.stack(separate)
            torch._foreach_add_(separate, 1)
        launch(self._arrays, adamw_coefficients(counts, group["lr"], options))

    def _step_by_torch(self, scale: float) -> None:
        group, (weights, grads, exp_avgs, exp_avg_sqs) = self._group, self._arrays
        adam(
            params=weights,
            grads=grads if scale == 1 else [grad * scale for grad in grads],
            exp_avgs=exp_avgs,
            exp_avg_sqs=exp_avg_sqs,
            max_exp_avg_sqs=[],
            state_steps=[each["step"] for each in self._states],
            fused=True,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps", "maximize")},
        )


def _state_keys(group: StateDict, p: Tensor) -> tuple[str, ...]:
    return (
        (*MOMENTS, KAHAN_KEY) if group["rounding"] == "kahan" and is_low_precision(p) else MOMENTS
    )


def complete_states(group: StateDict, states: dict[Tensor, StateDict]) -> None:
    """Make what a batch's states lack, and put what they have in the step's dtype and device.

    The model may have been cast or moved since the last step.
    """
    first = next(iter(states))
    keys, device = _state_keys(group, first), first.device
    dtype = torch.bfloat16 if is_low_precision(first) else first.dtype
    unready = {
        p: state
        for p, state in states.items()
        if not _is_on(state.get("step"), device, torch.float32)
        or not all(_is_on(state.get(key), device, dtype) for key in keys)
        or (KAHAN_KEY in state and KAHAN_KEY not in keys)
    }
    if not unready:
        return
    if capturing(first):
        raise InputError("each replay would reset AdamW's state: take a step before the capture")
    if first.is_cuda:
        capture_arena()
    # Views of one vector, so that one addition counts a step for all of them.
    counts = np.array([float(state.get("step", 0)) for state in unready.values()], np.float32)
    for (p, state), count in zip(unready.items(), upload(counts, device).unbind(), strict=True):
        state["step"] = count
        if KAHAN_KEY not in keys:
            state.pop(KAHAN_KEY, None)
        for key in keys:
            if key in state:
                state[key] = state[key].to(device, dtype)
            else:
                state[key] = torch.zeros_like(p, dtype=dtype)


def _is_on(x: object, device: torch.device, dtype: torch.dtype) -> bool:
    return isinstance(x, Tensor) and x.dtype == dtype and x.device == device


def _as_vector(counts: list[Tensor]) -> Tensor | None:
    start, size = counts[0].data_ptr(), counts[0].itemsize
    if [x.data_ptr() for x in counts] != list(range(start, start + size * len(counts), size)):
        return None
    return counts[0].as_strided((len(counts),), (1,))


def _check_shapes(place: int, row: Sequence[Any]) -> None:
    shape = row[WEIGHTS].shape
    for name, x in zip(_ARRAY_NAMES, row, strict=False):
        if x is not None and x.shape != shape:
            raise InputError(
                f"parameter {place} has changed its shape: it is {tuple(shape)}, and its {name} "
                f"{tuple(x.shape)}. Make a new optimizer after resizing a model"
            )


def _check_memory(place: int, row: Sequence[Any]) -> None:
    p = row[WEIGHTS]
    placements, local_shape = getattr(p, "placements", None), shards.local(p).shape
    for name, x in zip(_ARRAY_NAMES, row, strict=False):
        if x is None:
            continue
        part = shards.local(x)
        if getattr(x, "placements", None) != placements or part.shape != local_shape:
            raise InputError(f"parameter {place} and its {name} are not sharded alike")
        if not has_memory(part):
            raise InputError(
                f"parameter {place}'s {name} has no memory of its own: bring it back if it is "
                "offloaded, and use plain tensors"
            )


def _check_writable(place: int, row: Sequence[Tensor]) -> None:
    for column, (name, x) in enumerate(zip(_ARRAY_NAMES, row, strict=False)):
        expanded = any(n > 1 and stride == 0 for n, stride in zip(x.shape, x.stride(), strict=True))
        if expanded and column != GRAD and x.numel():
            raise InputError(
                f"parameter {place}'s {name} is an expanded tensor, whose elements share memory: "
                "clone it"
            )


def _is_plain(row: Sequence[Tensor]) -> bool:
    weights = row[WEIGHTS]
    return _is_on(row[GRAD], weights.device, weights.dtype) and all(x.is_contiguous() for x in row)


def _is_dense_alike(row: Sequence[Tensor]) -> bool:
    """True if all are in one order with no gaps, as under channels_last."""
    weights = row[WEIGHTS]
    dense = torch.empty_like(weights, device="meta").stride()
    return _is_on(row[GRAD], weights.device, weights.dtype) and all(
        x.stride() == dense for x in row
    )


@functools.lru_cache(maxsize=1 << 16)
def _salts(seed: int, place: int) -> tuple[int, int]:
    digest = hashlib.blake2b(f"{seed} {place}".encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4]) >> 1, int.from_bytes(digest[4:]) >> 1
