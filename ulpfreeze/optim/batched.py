"""A closure evaluated at many sets of weights at once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

State = tuple[Tensor, ...]


def losses_at(
    model: nn.Module, closure: Callable[[], Tensor], weights: dict[str, Tensor]
) -> Tensor:
    """`closure()` with `model` holding each row of `weights` in turn, in one pass."""
    call = partial(torch.func.functional_call, _Holder(model, closure))
    with ExitStack() as stack:
        if any(isinstance(m, nn.RNNBase | nn.RNNCellBase) for m in model.modules()):
            # With cuDNN on, a recurrent layer would try to repack the batched weights.
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            stack.enter_context(_PlainRecurrence())
        try:
            return torch.vmap(call, randomness="same")(
                {f"model.{n}": w for n, w in weights.items()}
            )
        except RuntimeError as error:
            error.add_note("CDRGE ran the closure under torch.vmap; batch=1 does not.")
            raise


class _Holder(nn.Module):
    """Lets `functional_call` swap the model's weights while the user's own closure runs."""

    def __init__(self, model: nn.Module, closure: Callable[[], Tensor]) -> None:
        super().__init__()
        self.model, self.closure = model, closure

    def forward(self) -> Tensor:
        return self.closure()


class _PlainRecurrence(TorchFunctionMode):
    """torch's recurrent layers in plain operations, since vmap has no rule for the fused ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (cell := _CELLS.get(name.removesuffix("_cell"))) and not kwargs:
            if name.endswith("_cell"):
                state = cell(args[0], _as_state(args[1]), *args[2:])
                return state if cell is _lstm else state[0]
            if isinstance(args[3], bool):  # a packed sequence has its weights here
                return _layers(cell, *args)
        return func(*args, **kwargs or {})


def _as_state(state: Any) -> State:
    return (state,) if isinstance(state, Tensor) else tuple(state)


def _lstm(x: Tensor, state: State, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any) -> State:
    write, keep, new, show = (F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h)).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru(x: Tensor, state: State, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any) -> State:
    seen, held = F.linear(x, w_x, b_x).chunk(3, -1), F.linear(state[0], w_h, b_h).chunk(3, -1)
    reset, keep = (seen[0] + held[0]).sigmoid(), (seen[1] + held[1]).sigmoid()
    return ((1 - keep) * (seen[2] + reset * held[2]).tanh() + keep * state[0],)


def _elman(
    activation: Any, x: Tensor, state: State, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any
) -> State:
    return (activation(F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h)),)


_CELLS: dict[str, Callable[..., State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_elman, torch.tanh),
    "rnn_relu": partial(_elman, torch.relu),
}


def _layers(
    cell: Callable[..., State],
    x: Tensor,
    initial: Any,
    weights: list[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    directions, time, finals = 1 + bidirectional, int(batch_first), []
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        inputs, sides = (F.dropout(x, dropout, training) if layer else x).unbind(time), []
        for direction in range(directions):
            index, order = layer * directions + direction, -1 if direction else 1
            w_x, w_h, *rest = weights[index * each : (index + 1) * each]
            b_x, b_h, *projection = rest if biased else (None, None, *rest)
            state, outputs = tuple(part[index] for part in _as_state(initial)), []
            for item in inputs[::order]:
                state = cell(item, state, w_x, w_h, b_x, b_h)
                if projection:
                    state = (F.linear(state[0], projection[0]), *state[1:])  # type: ignore[arg-type]
                outputs.append(state[0])
            sides.append(torch.stack(outputs[::order], time))
            finals.append(state)
        x = torch.cat(sides, -1)
    return x, *(torch.stack(parts) for parts in zip(*finals, strict=True))
