"""Hooks around an optimizer's steps, and copying the sampled weights out without a GPU sync."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.gather import Gather, layout_of
from ulpfreeze.optim.wrapper import chain
from ulpfreeze.ranks.shards import local
from ulpfreeze.stream.frames import Frame
from ulpfreeze.stream.trace import Header
from ulpfreeze.support.frames import call_depth, in_dcp_state_dict
from ulpfreeze.support.step_hooks import HOOK_DISPATCHER

_LARGEST_EVERY = 64  # steps between reading whole tensors for their largest magnitude


class StepHooks:
    """Calls `before_step` and `after_step` once for each training step.

    With several optimizers, a training step ends when all of them have stepped, or when one steps
    again. `before_each_optimizer` is called before every optimizer's own `step()`, and `on_save` at
    every `state_dict()`.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        before_step: Callable[[], None],
        before_each_optimizer: Callable[[], None],
        after_step: Callable[[], None],
        on_save: Callable[[], None],
    ) -> None:
        self._before_step, self._after_step = before_step, after_step
        self._before_each_optimizer = before_each_optimizer
        self._optimizer_count = len(optimizers)
        self._depth = 0  # of nested calls of step()
        self._stepped: set[int] = set()  # the ids of the optimizers that are done with this step
        self._handles = []
        for optimizer in optimizers:
            self._handles += [
                optimizer.register_step_pre_hook(torch.compiler.disable(self._enter)),
                optimizer.register_step_post_hook(torch.compiler.disable(self._leave)),
                chain(optimizer)[-1].register_state_dict_pre_hook(lambda _: on_save()),
            ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._end_step()

    def _enter(self, optimizer: Optimizer, *_: object) -> None:
        if in_dcp_state_dict():
            self._depth = 0
            return
        # A subclass that calls super().step() enters twice, and a step that raised never left.
        self._depth = max(call_depth(HOOK_DISPATCHER, optimizer), 1) if self._depth else 1
        if self._depth == 1:
            if id(optimizer) in self._stepped:
                self._end_step()
            if not self._stepped:
                self._before_step()
            self._before_each_optimizer()

    def _leave(self, optimizer: Optimizer, *_: object) -> None:
        depth, self._depth = self._depth, max(self._depth - 1, 0)
        if depth == 1:
            self._stepped.add(id(optimizer))
            if len(self._stepped) == self._optimizer_count:
                self._end_step()

    def _end_step(self) -> None:
        if self._stepped:
            self._stepped = set()
            self._after_step()


class Gatherer:
    """Reads the sampled weights before and after each step, and yields each step as a `Frame`.

    `positions` are flat indices into this rank's shard of each parameter. None means all of it.
    """

    @torch.no_grad()
    def __init__(
        self, parameters: Sequence[Tensor], positions: Sequence[np.ndarray | None], header: Header
    ) -> None:
        self._parameters, self._needs_gradients = parameters, header.storage is not None
        self._positions, self._dtype = positions, getattr(torch, header.dtype)
        self._shapes = [p.shape for p in parameters]
        self._is_wrapped = any(local(p) is not p for p in parameters)
        self._gathers: dict[str, Gather] = {}
        self._pending: deque[tuple[list[Tensor], torch.cuda.Event | None, int]] = deque()
        self._before = self._largest = torch.empty(0)
        self._taken = 0  # steps
        self._has_gradient: Tensor | None = None

    def _gather(
        self, kind: str, tensors: Sequence[Tensor | None], like: Sequence[Tensor]
    ) -> Tensor:
        gather = self._gathers.get(kind)
        if gather is None or gather.layout != layout_of(like):
            if self._shapes != [p.shape for p in self._parameters]:
                raise InputError("a parameter has changed its shape")
            gather = self._gathers[kind] = Gather(like, self._positions, self._dtype)
        return gather(tensors)

    def _weights(self) -> Tensor:
        weights = list(map(local, self._parameters)) if self._is_wrapped else self._parameters
        return self._gather("weights", weights, weights)

    @torch.no_grad()
    def before(self) -> Tensor:
        self._before = self._weights()
        return self._before

    @torch.no_grad()
    def note_gradients(self) -> Tensor:
        """Return which sampled weights had a nonzero gradient at any call during this step."""
        grads = [None if p.grad is None else local(p.grad) for p in self._parameters]
        grads = [g if g is None or g.layout == torch.strided else g.to_dense() for g in grads]
        like = [local(p) if g is None else g for p, g in zip(self._parameters, grads, strict=True)]
        nonzero = self._gather("gradients", grads, like) != 0
        self._has_gradient = nonzero if self._has_gradient is None else nonzero | self._has_gradient
        return self._has_gradient

    @torch.no_grad()
    def after(self, optimizer: Optimizer, step: int) -> None:
        after = self._weights()
        if self._taken % _LARGEST_EVERY == 0:
            self._largest = _largest(list(map(local, self._parameters))).to(after)
        self._taken += 1
        # A fused optimizer runs its hooks even for a step that the gradient scaler skips.
        scalars = (optimizer.param_groups[0].get("lr"), getattr(optimizer, "found_inf", None))
        tensors = [self._before, after, self._largest, *map(_scalar, scalars)]
        if self._needs_gradients:
            tensors.append(self.note_gradients())
            self._has_gradient = None
        event = None
        if after.is_cuda:
            tensors = [x.to("cpu", non_blocking=True) for x in tensors]
            event = torch.cuda.current_stream(after.device).record_event()
        self._pending.append((tensors, event, step))

    def arrived(self, wait: bool) -> Iterator[Frame]:
        """Yield the frames whose copy to the host has finished, or with `wait` all of them."""
        while self._pending:
            tensors, event, step = self._pending[0]
            if not wait and event is not None and not event.query():
                return
            self._pending.popleft()
            if event is not None:
                event.synchronize()
            before, after, largest, lr, skipped, *rest = (x.numpy(force=True) for x in tensors)
            has_gradient = rest[0] if rest else None
            if not skipped > 0:  # it is NaN without a gradient scaler
                yield Frame(step, float(lr), before, after, largest, has_gradient)


def _largest(tensors: list[Tensor]) -> Tensor:
    """Return the largest magnitude in each tensor."""
    tensors = [x if x.numel() else x.new_zeros(1) for x in tensors]
    if all(x.is_cpu for x in tensors):  # on a CPU, a norm is far slower than aminmax
        return torch.stack([torch.stack(x.aminmax()) for x in tensors]).abs().amax(dim=1)
    return torch.stack([x.to(tensors[0].device) for x in torch._foreach_norm(tensors, np.inf)])


def _scalar(value: Tensor | float | None) -> Tensor:
    if isinstance(value, Tensor):
        return local(value).detach().reshape(()).clone()
    return torch.tensor(np.nan if value is None else value, dtype=torch.float64, device="cpu")
