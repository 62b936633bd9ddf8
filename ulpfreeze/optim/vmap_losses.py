"""Evaluating CDRGE's closure at many sets of weights at once, with `torch.vmap`."""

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
# Takes W_ih x + b_ih, W_hh h + b_hh and the old state, and returns the new state.
Cell = Callable[[Tensor, Tensor, State], State]


def losses_at(
    model: nn.Module, closure: Callable[[], Tensor], weights: dict[str, Tensor]
) -> Tensor:
    """Return `closure()` for each row of `weights` as the model's weights, from one call."""
    call = partial(torch.func.functional_call, _ClosureModule(model, closure))
    prefixed = {f"model.{name}": rows for name, rows in weights.items()}
    with ExitStack() as stack:
        if any(isinstance(m, nn.RNNBase | nn.RNNCellBase) for m in model.modules()):
            # With cuDNN on, a recurrent layer would try to repack the batched weights.
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            stack.enter_context(_UnfusedRecurrence())
        try:
            return torch.vmap(call, randomness="same")(prefixed)
        except RuntimeError as error:
            error.add_note(
                "CDRGE ran the closure under torch.vmap: pass batch=1 to run it normally."
            )
            raise


class _ClosureModule(nn.Module):
    """Lets `functional_call` swap the model's weights while the user's own closure runs."""

    def __init__(self, model: nn.Module, closure: Callable[[], Tensor]) -> None:
        super().__init__()
        self.model, self.closure = model, closure

    def forward(self) -> Tensor:
        return self.closure()


class _UnfusedRecurrence(TorchFunctionMode):
    """Runs torch's recurrent layers as plain operations, since vmap cannot run the fused ones."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: StateDict | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        cell = _CELLS.get(name.removesuffix("_cell"))
        if cell is not None and not kwargs:
            if name.endswith("_cell"):
                state = _run_cell(cell, args[0], _as_state(args[1]), *args[2:])
                return state if cell is _lstm else state[0]
            if isinstance(args[3], bool):  # not a packed sequence, whose weights are args[3]
                return _run_layers(cell, *args)
        return func(*args, **kwargs or {})


def _as_state(state: Tensor | Sequence[Tensor]) -> State:
    return (state,) if isinstance(state, Tensor) else tuple(state)


def _run_cell(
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


def _run_layers(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    directions = 2 if bidirectional else 1
    time_axis = 1 if batch_first else 0
    final_states = []
    weights_per_cell = len(weights) // (layers * directions)
    for layer in range(layers):
        if layer > 0:
            x = F.dropout(x, dropout, training)
        inputs, by_direction = x.unbind(time_axis), []
        for direction in range(directions):
            index = layer * directions + direction
            order = 1 if direction == 0 else -1
            w_ih, w_hh, *rest = weights[index * weights_per_cell : (index + 1) * weights_per_cell]
            b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
            state, outputs = tuple(tensor[index] for tensor in _as_state(initial)), []
            for item in inputs[::order]:
                state = _run_cell(cell, item, state, w_ih, w_hh, b_ih, b_hh)
                if projection:
                    state = (F.linear(state[0], projection[0]), *state[1:])  # type: ignore[arg-type]
                outputs.append(state[0])
            by_direction.append(torch.stack(outputs[::order], time_axis))
            final_states.append(state)
        x = torch.cat(by_direction, -1)
    return x, *(torch.stack(tensors) for tensors in zip(*final_states, strict=True))
