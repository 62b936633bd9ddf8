"""A closure evaluated at many sets of weights at once."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ulpfreeze.support.arrays import StateDict

State = tuple[Tensor, ...]
Bias = Tensor | None
Cell = Callable[[Tensor, Tensor, State], State]  # W_ih x + b_ih, W_hh h + b_hh and the old state


def losses_at(
    model: nn.Module, closure: Callable[[], Tensor], weights: dict[str, Tensor]
) -> Tensor:
    """`closure()` with `model` holding each row of `weights` in turn, in one pass."""
    call = partial(torch.func.functional_call, _Holder(model, closure))
    prefixed = {f"model.{name}": rows for name, rows in weights.items()}
    with ExitStack() as stack:
        if any(isinstance(m, nn.RNNBase | nn.RNNCellBase) for m in model.modules()):
            # With cuDNN on, a recurrent layer would try to repack the batched weights.
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            stack.enter_context(_PlainRecurrence())
        try:
            return torch.vmap(call, randomness="same")(prefixed)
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

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: StateDict | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        if (cell := _CELLS.get(name.removesuffix("_cell"))) and not kwargs:
            if name.endswith("_cell"):
                state = _advance(cell, args[0], _as_state(args[1]), *args[2:])
                return state if cell is _lstm else state[0]
            if isinstance(args[3], bool):  # a packed sequence has its weights here
                return _layers(cell, *args)
        return func(*args, **kwargs or {})


def _as_state(state: Tensor | Sequence[Tensor]) -> State:
    return (state,) if isinstance(state, Tensor) else tuple(state)


def _advance(
    cell: Cell, x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, b_ih: Bias, b_hh: Bias
) -> State:
    return cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    i, f, g, o = (from_input + from_hidden).chunk(4, -1)
    cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    return ((1 - z) * (x_n + r * h_n).tanh() + z * state[0],)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, _: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, _: ((from_input + from_hidden).relu(),),
}


def _layers(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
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
            w_ih, w_hh, *rest = weights[index * each : (index + 1) * each]
            b_ih, b_hh, *projection = rest if biased else (None, None, *rest)
            state, outputs = tuple(part[index] for part in _as_state(initial)), []
            for item in inputs[::order]:
                state = _advance(cell, item, state, w_ih, w_hh, b_ih, b_hh)
                if projection:
                    state = (F.linear(state[0], projection[0]), *state[1:])  # type: ignore[arg-type]
                outputs.append(state[0])
            sides.append(torch.stack(outputs[::order], time))
            finals.append(state)
        x = torch.cat(sides, -1)
    return x, *(torch.stack(parts) for parts in zip(*finals, strict=True))
