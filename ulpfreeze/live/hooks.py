"""Watching an optimizer's steps, and copying the sample out without waiting for the device."""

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

# The function of torch's that runs an optimizer's hooks around its step.
_DISPATCHER = torch.optim.Optimizer.profile_hook_step(len).__code__  # type: ignore[attr-defined]
_MEASURE_EVERY = 64  # steps between readings of a whole tensor, for its scale


def steps_taken(optimizer: Optimizer) -> int | None:
    """The optimizer's own count of its steps, if it keeps one."""
    states = [*optimizer.state.values(), *optimizer.param_groups]
    counts = [int(s["step"]) for s in states if isinstance(s, dict) and "step" in s]
    return max(counts, default=None)


class StepHooks:
    """Calls `before` and `after` once around each step, and `saving` at each `state_dict()`.

    A step of several optimizers ends when each has stepped, or when one steps again. `entering` is
    called ahead of each one's own.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        before: Callable[[], None],
        entering: Callable[[], None],
        after: Callable[[], None],
        saving: Callable[[], None],
    ) -> None:
        self._before, self._entering, self._after = before, entering, after
        self._depth, self._count = 0, len(optimizers)
        self._stepped: set[int] = set()
        self._handles = []
        for optimizer in optimizers:
            self._handles += [
                optimizer.register_step_pre_hook(torch.compiler.disable(self._enter)),
                optimizer.register_step_post_hook(torch.compiler.disable(self._leave)),
                chain(optimizer)[-1].register_state_dict_pre_hook(lambda _: saving()),
            ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._end_step()

    def _enter(self, optimizer: Optimizer, *_: object) -> None:
        if in_dcp_state_dict():
            self._depth = 0
            return
        # A subclass that calls super().step() enters twice; a step that raised never left.
        self._depth = max(call_depth(_DISPATCHER, optimizer), 1) if self._depth else 1
        if self._depth == 1:
            if id(optimizer) in self._stepped:
                self._end_step()
            if not self._stepped:
                self._before()
            self._entering()

    def _leave(self, optimizer: Optimizer, *_: object) -> None:
        depth, self._depth = self._depth, max(self._depth - 1, 0)
        if depth == 1:
            self._stepped.add(id(optimizer))
            if len(self._stepped) == self._count:
                self._end_step()

    def _end_step(self) -> None:
        if self._stepped:
            self._stepped = set()
            self._after()


class Gatherer:
    """Takes the sample before and after each step, and hands over frames as they reach the host.

    `positions` are flat, within this rank's part of each parameter; None stands for all of it.
    """

    @torch.no_grad()
    def __init__(
        self, parameters: Sequence[Tensor], positions: Sequence[np.ndarray | None], header: Header
    ) -> None:
        self._parameters, self._gradients = parameters, header.storage is not None
        self._positions, self._dtype = positions, getattr(torch, header.dtype)
        self._shapes = [p.shape for p in parameters]
        self._gathers: dict[str, Gather] = {}
        self._pending: deque[tuple[list[Tensor], torch.cuda.Event | None, int]] = deque()
        self._before = self._largest = torch.empty(0)
        self._taken = 0
        self._has_gradient: Tensor | None = None

    def _gather(
        self, what: str, tensors: Sequence[Tensor | None], like: Sequence[Tensor]
    ) -> Tensor:
        if (gather := self._gathers.get(what)) is None or gather.layout != layout_of(like):
            if self._shapes != [p.shape for p in self._parameters]:
                raise InputError("a parameter has changed its shape")
            gather = self._gathers[what] = Gather(like, self._positions, self._dtype)
        return gather(tensors)

    def _weights(self) -> Tensor:
        weights = list(map(local, self._parameters))
        return self._gather("weights", weights, weights)

    @torch.no_grad()
    def before(self) -> Tensor:
        self._before = self._weights()
        return self._before

    @torch.no_grad()
    def note_gradients(self) -> Tensor:
        """Where there has been one, at any call within this step."""
        grads = [None if p.grad is None else local(p.grad) for p in self._parameters]
        grads = [g if g is None or g.layout == torch.strided else g.to_dense() for g in grads]
        like = [local(p) if g is None else g for p, g in zip(self._parameters, grads, strict=True)]
        now = self._gather("gradients", grads, like) != 0
        self._has_gradient = now if self._has_gradient is None else now | self._has_gradient
        return self._has_gradient

    @torch.no_grad()
    def after(self, optimizer: Optimizer, step: int) -> None:
        after = self._weights()
        if self._taken % _MEASURE_EVERY == 0:
            self._largest = _largest(list(map(local, self._parameters))).to(after)
        self._taken += 1
        # A fused optimizer runs its hooks even for a step that the gradient scaler skips.
        scalars = (optimizer.param_groups[0].get("lr"), getattr(optimizer, "found_inf", None))
        parts = [self._before, after, self._largest, *map(_scalar, scalars)]
        if self._gradients:
            parts.append(self.note_gradients())
            self._has_gradient = None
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
                yield Frame(step, float(lr), before, after, largest, next(iter(rest), None))


def _largest(tensors: list[Tensor]) -> Tensor:
    """Each one's largest magnitude."""
    tensors = [x if x.numel() else x.new_zeros(1) for x in tensors]
    if all(x.is_cpu for x in tensors):  # where a norm is far slower
        return torch.stack([torch.stack(x.aminmax()) for x in tensors]).abs().amax(dim=1)
    return torch.stack([x.to(tensors[0].device) for x in torch._foreach_norm(tensors, np.inf)])


def _scalar(value: Tensor | float | None) -> Tensor:
    if isinstance(value, Tensor):
        return local(value).detach().reshape(()).clone()
    return torch.tensor(np.nan if value is None else value, dtype=torch.float64, device="cpu")
