"""Copying the followed coordinates out of a live model, without waiting for its device."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpfreeze.errors import InputError
from ulpfreeze.formats import get_format
from ulpfreeze.kernels.device.tables import upload
from ulpfreeze.optim.low_precision import LowPrecision
from ulpfreeze.ranks.shards import local
from ulpfreeze.rules.rounding import rounding_in
from ulpfreeze.stream.sampler import BLOCK, Frame
from ulpfreeze.stream.tensor_names import TIED
from ulpfreeze.stream.trace import Header
from ulpfreeze.support.arrays import dtype_name

_MEASURE_EVERY = 64  # steps between readings of a whole tensor, for its scale


def trained_parameters(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The optimizer's parameters by the model's names, and why each other tensor is left out."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"expected a torch module, not {type(model).__name__}: pass the model first"
        )
    held = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    parameters: dict[str, torch.Tensor] = {}
    first: dict[int, str] = {}
    left_out = {plain_name(name): "buffer" for name, _ in model.named_buffers()}
    for wrapped, p in model.named_parameters(remove_duplicate=False):
        name = plain_name(wrapped, model)
        if id(p) in first:
            left_out[name] = TIED + first[id(p)]
        elif id(p) not in held:
            left_out[name] = "not trained"
        elif not p.is_floating_point():
            left_out[name] = f"{dtype_name(p)}, not floating-point"
        else:
            parameters[name] = p
        first.setdefault(id(p), name)
    if not parameters:
        raise InputError(
            "the optimizer holds none of the model's parameters: pass the model that it trains"
        )
    if own := low_precision_in(optimizer):
        kept = [name for name, p in parameters.items() if p in own._kept]
        for name in kept if len(kept) < len(parameters) else ():  # a rounded copy would look frozen
            left_out[name] = "kept in fp32"
            del parameters[name]
    others = {f"optimizer.{i}": p for i, (key, p) in enumerate(held.items()) if key not in first}
    return parameters | others, left_out


def plain_name(name: str, model: torch.nn.Module | None = None) -> str:
    """A tensor's name without what torch.compile, checkpointing and DDP put in it."""
    name = name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
    parallel = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    wrapped = isinstance(getattr(model, "_orig_mod", model), parallel)
    return name.removeprefix("module.") if wrapped else name


def chain(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and each one that it wraps."""
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)


def low_precision_in(optimizer: Any) -> LowPrecision | None:
    return next((link for link in chain(optimizer) if isinstance(link, LowPrecision)), None)


def storage_of(optimizer: Any, parameters: Sequence[torch.Tensor]) -> tuple[str, str] | None:
    """The format and rounding of a run that stores its weights short; None for a reference."""
    if own := low_precision_in(optimizer):
        late = own._master_from is not None and own.rounding == "nearest"
        return own.format.name, "master" if late else own.rounding
    short = [p for p in parameters if p.requires_grad and p.element_size() < 4]
    options = [*map(vars, chain(optimizer)), *optimizer.param_groups]
    return (get_format(short[0].dtype).name, rounding_in(options)) if short else None


class Gatherer:
    """Takes the sample before and after each step, and hands over frames as they reach the host.

    `positions` are flat, within this rank's part of each parameter; None stands for all of it.
    """

    @torch.no_grad()
    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        positions: Sequence[np.ndarray | None],
        header: Header,
    ) -> None:
        self._parameters, self._gradients = parameters, header.stored is not None
        held = list(zip(map(local, parameters), positions, strict=True))
        lengths = [p.numel() if at is None else len(at) for p, at in held]
        dtype = getattr(torch, header.dtype)
        self._row = torch.empty(sum(lengths), dtype=dtype, device=parameters[0].device)
        self._targets = self._row.split(lengths)
        self._plans = [_plan(p, at) for p, at in held]
        self._pending: deque[tuple[list[torch.Tensor], Any, int]] = deque()
        self._places: list[int] = []
        self._from_weights: list[Callable[[], object]] = []
        self._before, self._largest, self._taken = self._row, self._row, 0

    def _copies(self, tensors: Sequence[torch.Tensor | None]) -> list[Callable[[], object]]:
        return list(map(_copy, map(local, tensors), self._targets, self._plans))

    def _gather(self, copies: list[Callable[[], object]]) -> torch.Tensor:
        for copy in copies:
            copy()
        return self._row.clone()

    def _weights(self) -> torch.Tensor:
        # Making the views costs more than copying through them, so they last while the memory does.
        places = [local(p).data_ptr() for p in self._parameters]
        if places != self._places:
            self._places, self._from_weights = places, self._copies(self._parameters)
        return self._gather(self._from_weights)

    @torch.no_grad()
    def before(self) -> torch.Tensor:
        self._before = self._weights()
        return self._before

    @torch.no_grad()
    def after(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        after = self._weights()
        if self._taken % _MEASURE_EVERY == 0:
            own = (p if p.numel() else p.new_zeros(1) for p in map(local, self._parameters))
            ranges = [torch.stack(p.aminmax()).to(after) for p in own]
            self._largest = torch.stack(ranges).abs().amax(dim=1)
        self._taken += 1
        # A fused optimizer runs its hooks even for a step that the gradient scaler skips.
        scalars = (optimizer.param_groups[0].get("lr"), getattr(optimizer, "found_inf", None))
        parts = [self._before, after, self._largest, *map(_scalar, scalars)]
        if self._gradients:
            gradients = [local(p.grad) for p in self._parameters]
            dense = [g if g is None else g.to_dense() for g in gradients]
            parts.append(self._gather(self._copies(dense)) != 0)
        event = None
        if after.is_cuda:
            parts = [part.to("cpu", non_blocking=True) for part in parts]
            event = torch.cuda.current_stream(after.device).record_event()
        self._pending.append((parts, event, step))

    def arrived(self, wait: bool) -> Iterator[Frame]:
        """The frames that are on the host."""
        while self._pending and (wait or (event := self._pending[0][1]) is None or event.query()):
            parts, event, step = self._pending.popleft()
            if event is not None:
                event.synchronize()
            before, after, largest, lr, skipped, *rest = (p.numpy(force=True) for p in parts)
            if not skipped > 0:
                yield Frame(step, float(lr), before, after, largest, *rest)


def _copy(tensor: Any, target: torch.Tensor, plan: tuple[Any, Any]) -> Callable[[], object]:
    """What puts the followed coordinates of `tensor` in `target`."""
    index, rows = plan
    if tensor is None or not len(target):
        return target.zero_
    if index is None:
        return partial(target.view(tensor.shape).copy_, tensor, target.is_cuda)
    if (tensor.dtype, tensor.device) != (target.dtype, target.device):
        return lambda: target.copy_(tensor.take(index), non_blocking=target.is_cuda)
    if rows is not None and tensor.is_contiguous():
        blocks = tensor.detach().view(-1, BLOCK)
        return partial(torch.index_select, blocks, 0, rows, out=target.view(-1, BLOCK))
    return partial(torch.take, tensor, index, out=target)


def _scalar(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return local(value).detach().reshape(()).clone()
    return torch.tensor(np.nan if value is None else value, dtype=torch.float64, device="cpu")


def _plan(p: torch.Tensor, positions: np.ndarray | None) -> tuple[Any, Any]:
    """The flat index, and the index of whole blocks where those are quicker to copy."""
    if positions is None:
        return None, None
    index = upload(positions, p.device)
    # A shard of a vector can begin within a block, and then its blocks are not the sample's.
    blocks = positions[::BLOCK, None] // BLOCK * BLOCK + np.arange(BLOCK)
    whole = p.shape[-1] % BLOCK == 0 and np.array_equal(positions, blocks.ravel())
    return index, index[::BLOCK] // BLOCK if whole else None
