"""One kernel launch of AdamW, for the parameters that share a group, a device and a dtype.

Our kernels and torch's fused one read memory by address. So every step compares its tensors'
layout with the last one that was checked, and a non-contiguous tensor is updated through a copy.
"""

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
from ulpfreeze.kernels.downcast import salts
from ulpfreeze.kernels.tensors import AdamWLaunch, adamw_coefficients, has_memory
from ulpfreeze.optim.scaling import is_capturing_cuda_graph
from ulpfreeze.optim.widening import is_low_precision
from ulpfreeze.ranks import shards
from ulpfreeze.rules.adam import KAHAN_KEY
from ulpfreeze.support.arrays import StateDict

MOMENTS = ("exp_avg", "exp_avg_sq")
_ARRAY_NAMES = ("data", "gradient", *MOMENTS, KAHAN_KEY)


@dataclass
class Plan:
    """How to update a batch, reused while the layout of its tensors stays the same.

    It holds no reference to a moment, so that the moments can be offloaded.
    """

    signature: list[object] | None
    copied: list[int]  # the parameters that are updated through contiguous copies
    step_counts: Tensor | None  # a view of them all, if they are consecutive in memory
    launch: AdamWLaunch | None  # None for torch's own kernel
    launched: bool = False  # if so, `launch` has the addresses that are in the signature


class Batch:
    """One step of a batch. The constructor checks the tensors, and only `step` changes weights."""

    def __init__(
        self,
        group: StateDict,
        indices: dict[Tensor, int],
        optimizer_state: Mapping[Tensor, StateDict],
        plan: Plan | None,
    ) -> None:
        self._group, self._params, self._indices = group, list(indices), list(indices.values())
        self._states = [optimizer_state[p] for p in self._params]
        self._keys = _state_keys(group, self._params[0])
        self._arrays = self._collect()
        if plan is None or plan.signature is None or plan.signature != self._signature():
            plan = self._make_plan()
        for i in plan.copied:  # the signature leaves out their shapes and strides
            row = [array[i] for array in self._arrays]
            _check_shapes(self._indices[i], row)
            _check_writable(self._indices[i], row)
        self.plan: Plan = plan

    def _collect(self) -> list[list[Any]]:
        """Return a list of the weights, of the gradients and of each buffer, in that order."""
        buffers = [[state.get(key) for state in self._states] for key in self._keys]
        return [list(self._params), [p.grad for p in self._params], *buffers]

    def _signature(self) -> list[object] | None:
        """Return everything that the checks depend on, or None if that cannot be read quickly.

        A gradient is allocated anew at each step, so its address is left out. For the other
        tensors, an unchanged address implies an unchanged device.
        """
        weights, grads, *buffers = self._arrays
        step_counts: list[Any] = [state.get("step") for state in self._states]
        tensors = list(chain(weights, grads, *buffers))
        if not set(map(type, chain(tensors, step_counts))) <= {Tensor, torch.nn.Parameter}:
            return None  # state is missing, or it is sharded
        return [
            self._group["seed"],
            self._indices,
            list(map(Tensor.data_ptr, chain(weights, *buffers, step_counts))),
            list(map(Tensor.data_ptr, grads)).count(0),  # freed or empty gradients
            list(map(Tensor.get_device, grads)),
            list(map(Tensor.numel, tensors)),
            list(map(attrgetter("dtype"), tensors)),
            list(map(Tensor.is_contiguous, tensors)),
        ]

    def _make_plan(self) -> Plan:
        for index, row in zip(self._indices, zip(*self._arrays, strict=True), strict=True):
            _check_shapes(index, row)
            _check_memory(index, row)
        complete_states(self._group, dict(zip(self._params, self._states, strict=True)))
        self._arrays = self._collect()
        signature = self._signature()
        if signature is None:
            self._arrays = [list(map(shards.local, array)) for array in self._arrays]
        rows = zip(*self._arrays, strict=True)
        copied = [i for i, row in enumerate(rows) if not _can_update_in_place(row)]
        launch = None
        if is_low_precision(self._params[0]):
            launch = AdamWLaunch(
                [x.numel() for x in self._arrays[WEIGHTS]],
                [salts(self._group["seed"], index) for index in self._indices],
                [shards.local_range(p).start for p in self._params],
            )
        step_counts = _as_vector([state["step"] for state in self._states])
        return Plan(signature, copied, step_counts, launch)

    def step(self, gradient_factor: float) -> None:
        """Update the batch, from its gradients multiplied by `gradient_factor`."""
        plan, arrays = self.plan, self._arrays
        copies = []
        for i in plan.copied:
            if plan.launch is None and _has_one_dense_layout([array[i] for array in arrays]):
                continue  # torch's kernel takes these as they are
            for column, array in enumerate(arrays):
                original = array[i]
                if column == GRAD:
                    array[i] = original.to(arrays[WEIGHTS][i]).contiguous()
                elif not original.is_contiguous():
                    array[i] = original.contiguous()
                    copies.append((original, array[i]))
        if plan.launch is None:
            self._step_with_torch(gradient_factor)
        else:
            self._step_with_kernel(plan.launch, gradient_factor)
        for original, copy in copies:
            original.copy_(copy)
        # The kernels write through addresses, which autograd does not see.
        torch.autograd.graph.increment_version(self._params)

    def _step_with_kernel(self, launch: AdamWLaunch, gradient_factor: float) -> None:
        group, step_counts = self._group, self.plan.step_counts
        options = Options(
            -gradient_factor if group["maximize"] else gradient_factor,
            *map(float, (*group["betas"], group["eps"], group["weight_decay"])),
        )
        if step_counts is None:
            separate = [state["step"] for state in self._states]
            step_counts = torch.stack(separate)
            torch._foreach_add_(separate, 1)
        moved = [GRAD] if self.plan.launched and not self.plan.copied else range(len(self._arrays))
        launch(self._arrays, adamw_coefficients(step_counts, group["lr"], options), moved)
        self.plan.launched = True

    def _step_with_torch(self, gradient_factor: float) -> None:
        group = self._group
        weights, grads, exp_avgs, exp_avg_sqs = self._arrays
        adam(
            params=weights,
            grads=grads if gradient_factor == 1 else [grad * gradient_factor for grad in grads],
            exp_avgs=exp_avgs,
            exp_avg_sqs=exp_avg_sqs,
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in self._states],
            fused=True,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=group["maximize"],
        )


def _state_keys(group: StateDict, p: Tensor) -> tuple[str, ...]:
    if group["rounding"] == "kahan" and is_low_precision(p):
        return (*MOMENTS, KAHAN_KEY)
    return MOMENTS


def complete_states(group: StateDict, states: dict[Tensor, StateDict]) -> None:
    """Create a batch's missing state, and move its existing state to the right dtype and device.

    The model may have been cast or moved since the last step.
    """
    first = next(iter(states))
    keys, device = _state_keys(group, first), first.device
    dtype = torch.bfloat16 if is_low_precision(first) else first.dtype
    incomplete = {
        p: state
        for p, state in states.items()
        if not _has_device_and_dtype(state.get("step"), device, torch.float32)
        or state["step"]._base is None  # a count of torch's own, or one that was loaded
        or not all(_has_device_and_dtype(state.get(key), device, dtype) for key in keys)
        or (KAHAN_KEY in state and KAHAN_KEY not in keys)
    }
    if not incomplete:
        return
    if is_capturing_cuda_graph(first):
        raise InputError(
            "AdamW's state would be created inside the CUDA graph, and reset by every replay: "
            "take one step before the capture"
        )
    if first.is_cuda:
        capture_arena()
    # The step counts are views of one vector, so that one addition increments them all.
    counts = [float(state.get("step", 0)) for state in incomplete.values()]
    views = upload(np.array(counts, np.float32), device).unbind()
    for (p, state), count in zip(incomplete.items(), views, strict=True):
        state["step"] = count
        if KAHAN_KEY not in keys:
            state.pop(KAHAN_KEY, None)
        for key in keys:
            if key in state:
                state[key] = state[key].to(device, dtype)
            else:
                state[key] = torch.zeros_like(p, dtype=dtype)


def _has_device_and_dtype(x: object, device: torch.device, dtype: torch.dtype) -> bool:
    return isinstance(x, Tensor) and x.dtype == dtype and x.device == device


def _as_vector(step_counts: list[Tensor]) -> Tensor | None:
    """Return one view of all the scalars, or None if they are not consecutive in memory."""
    start, size = step_counts[0].data_ptr(), step_counts[0].itemsize
    consecutive = range(start, start + size * len(step_counts), size)
    if [x.data_ptr() for x in step_counts] != list(consecutive):
        return None
    return step_counts[0].as_strided((len(step_counts),), (1,))


def _check_shapes(index: int, row: Sequence[Any]) -> None:
    shape = row[WEIGHTS].shape
    for name, x in zip(_ARRAY_NAMES, row, strict=False):
        if x is not None and x.shape != shape:
            raise InputError(
                f"parameter {index} has changed its shape: it is {tuple(shape)}, but its {name} "
                f"is {tuple(x.shape)}. Create a new optimizer after resizing a model"
            )


def _check_memory(index: int, row: Sequence[Any]) -> None:
    p = row[WEIGHTS]
    placements, local_shape = getattr(p, "placements", None), shards.local(p).shape
    for name, x in zip(_ARRAY_NAMES, row, strict=False):
        if x is None:
            continue
        shard = shards.local(x)
        if getattr(x, "placements", None) != placements or shard.shape != local_shape:
            raise InputError(f"parameter {index} and its {name} are sharded differently")
        if not has_memory(shard):
            raise InputError(
                f"parameter {index}'s {name} has no memory of its own: if it is offloaded, load "
                "it back before step(), and use plain tensors"
            )


def _check_writable(index: int, row: Sequence[Tensor]) -> None:
    for column, (name, x) in enumerate(zip(_ARRAY_NAMES, row, strict=False)):
        expanded = any(n > 1 and stride == 0 for n, stride in zip(x.shape, x.stride(), strict=True))
        if expanded and column != GRAD and x.numel():
            raise InputError(
                f"parameter {index}'s {name} is an expanded tensor, whose elements share memory: "
                "clone it"
            )


def _can_update_in_place(row: Sequence[Tensor]) -> bool:
    weights = row[WEIGHTS]
    if not _has_device_and_dtype(row[GRAD], weights.device, weights.dtype):
        return False
    return all(x.is_contiguous() for x in row)


def _has_one_dense_layout(row: Sequence[Tensor]) -> bool:
    """Return True if all the tensors have the same strides and no gaps, as under channels_last."""
    weights = row[WEIGHTS]
    if not _has_device_and_dtype(row[GRAD], weights.device, weights.dtype):
        return False
    dense = torch.empty_like(weights, device="meta").stride()
    return all(x.stride() == dense for x in row)
