"""One step of any optimizer on 16-bit weights: widen a few, let it step, and round them back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ulpfreeze.kernels.downcast import Downcast, salts
from ulpfreeze.kernels.tensors import downcast_all
from ulpfreeze.optim.fixable import is_elementwise
from ulpfreeze.optim.tensor_batches import in_batches, widened_at_a_time
from ulpfreeze.optim.twin import low_precision_keys
from ulpfreeze.optim.widening import (
    Float32Stepper,
    StandIn,
    copy_marks,
    is_bitsandbytes,
    is_low_precision,
    upcast_copies,
    upcast_gradients,
    widen,
)
from ulpfreeze.ranks.shards import local, local_range
from ulpfreeze.rules.adam import KAHAN_KEY
from ulpfreeze.support.arrays import StateDict


@dataclass
class _Piece:
    """A whole parameter or, for an elementwise optimizer, a span of its flattened local shard."""

    index: int
    parameter: Any
    span: slice | None
    state: StateDict  # the whole parameter's before this step, without its Kahan buffer

    def __post_init__(self) -> None:
        self.weights = self.of(self.parameter)
        # The other entries, such as a step count, must advance once and not once for each span.
        self.own_state = {
            key: self.of(value) if self.is_per_weight(value) else self._unshared(value)
            for key, value in self.state.items()
        }

    def of(self, x: Tensor) -> Tensor:
        return x if self.span is None else local(x).view(-1)[self.span]

    def is_per_weight(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape == self.parameter.shape

    def _unshared(self, value: object) -> object:
        return value.clone() if self.span is not None and isinstance(value, Tensor) else value

    def offset_in(self, whole: Tensor) -> int:
        start = local_range(whole).start if whole.ndim else 0
        return start if self.span is None else start + self.span.start


@dataclass
class WidenedStep:
    """`own_step` is the step of the optimizer's own class, `kind`. Call `take` under `no_grad`."""

    stepper: Float32Stepper
    kind: type
    own_step: Callable[[], object]
    kahan: bool
    seed: int
    count: int  # of this step, from 1
    is_16_bit: dict[str, bool]  # by the keys of the state; it is kept from step to step

    def take(self, parameters: Mapping[Tensor, int]) -> None:
        """Update the parameters, which are given with their indices in the optimizer."""
        pieces = (piece for p, index in parameters.items() for piece in self._pieces(p, index))
        for batch in in_batches(
            pieces, lambda piece: piece.weights, lambda piece: piece.span is None, widened_at_a_time
        ):
            self._step(batch)

    def _pieces(self, p: Any, index: int) -> Iterator[_Piece]:
        state = dict(self.stepper.optimizer.state.get(p, {}))
        buffer = state.pop(KAHAN_KEY, None)
        shaped = [x for x in state.values() if isinstance(x, Tensor) and x.shape == p.shape]
        alike = [p, p.grad, *shaped, *([] if buffer is None else [buffer])]
        if not (is_elementwise(self.kind) and p.ndim and all(_is_flat_like(x, p) for x in alike)):
            yield _Piece(index, p, None, state)
            return
        size = widened_at_a_time(p)
        for start in range(0, local(p).numel() or 1, size):  # an empty shard needs its state too
            yield _Piece(index, p, slice(start, start + size), state)

    def _step(self, batch: list[_Piece]) -> None:
        stand_ins = self._widen(batch)
        self.stepper.run(self.own_step, stand_ins)
        jobs: list[Downcast] = []
        for piece, (_, weights, state) in zip(batch, stand_ins, strict=True):
            self._learn_dtypes(piece, state)
            jobs += self._store_state(piece, state)
            jobs.append(self._store_weights(piece, weights))
        downcast_all(jobs, self.count)

    def _widen(self, batch: list[_Piece]) -> list[StandIn]:
        states: list[StateDict] = [dict(piece.own_state) for piece in batch]
        narrow = [(s, key) for s in states for key in s if _is_plain(s[key], is_low_precision)]
        copies = upcast_copies([piece.weights for piece in batch] + [s[key] for s, key in narrow])
        for (state, key), copy in zip(narrow, copies[len(batch) :], strict=True):
            state[key] = copy
        grads = [piece.of(piece.parameter.grad) for piece in batch]
        grads = upcast_gradients(grads, self.stepper.gradient_factor)
        stand_ins = []
        for piece, weights, grad, state in zip(batch, copies, grads, states, strict=False):
            buffer = self.stepper.optimizer.state.get(piece.parameter, {}).get(KAHAN_KEY)
            if self.kahan and buffer is not None:
                weights.add_(piece.of(buffer))
            weights.requires_grad_().grad = grad
            for key, value in state.items():  # these stay in float32
                if isinstance(value, list | tuple | dict) or getattr(value, "is_sparse", False):
                    state[key] = tree_map_only(Tensor, widen, value)
            stand_ins.append(StandIn(piece.parameter, weights, state))
        return stand_ins

    def _learn_dtypes(self, piece: _Piece, state: StateDict) -> None:
        """State that was made for a float32 copy does not show if it would have had 16 bits."""
        new = [key for key in state if not isinstance(piece.state.get(key), Tensor)]
        unknown = [k for k in new if k not in self.is_16_bit and _is_plain(state[k], _is_fp32)]
        if not unknown:
            return
        optimizer, p, keys = self.stepper.optimizer, piece.parameter, set()
        if not is_bitsandbytes(optimizer):  # it has no such state, and never frees paged state
            weights = piece.weights.detach().clone()
            copy_marks(p, weights)
            weights.requires_grad_().grad = piece.of(p.grad).to(p.dtype, copy=True)
            group = self.stepper.group_of(p)
            keys = low_precision_keys(optimizer, self.kind, group, weights, piece.own_state)
        self.is_16_bit.update({key: key in keys for key in unknown})

    def _store_state(self, piece: _Piece, stepped: StateDict) -> Iterator[Downcast]:
        p, states = piece.parameter, self.stepper.optimizer.state
        for key in piece.state.keys() - stepped.keys():
            states[p].pop(key, None)
        for key, value in stepped.items():
            before = piece.state.get(key)
            was_16_bit = is_low_precision(before) if isinstance(before, Tensor) else None
            rounded = _is_plain(value, _is_fp32) and (
                self.is_16_bit[key] if was_16_bit is None else was_16_bit
            )
            in_span = (
                piece.span is not None and getattr(value, "shape", None) == piece.weights.shape
            )
            if not (rounded or in_span):
                states[p][key] = value
                continue
            # float16 would flush most second moments to 0, so bfloat16 takes its place.
            dtype = torch.bfloat16 if rounded else value.dtype
            whole = _like(states[p].get(key), p if in_span else value, dtype)
            target = piece.of(whole) if in_span else whole
            states[p][key] = whole
            if rounded:
                offset = piece.offset_in(whole) if in_span or piece.span is None else 0
                keys = salts(self.seed, piece.index, key)
                yield Downcast(local(value), local(target), None, keys, offset)
            elif target.data_ptr() != value.data_ptr():
                target.copy_(value)

    def _store_weights(self, piece: _Piece, weights: Tensor) -> Downcast:
        p, states, buffer = piece.parameter, self.stepper.optimizer.state, None
        if self.kahan:
            if not _fits(states[p].get(KAHAN_KEY), p, torch.bfloat16):
                states[p][KAHAN_KEY] = torch.zeros_like(p, dtype=torch.bfloat16)
            buffer = local(piece.of(states[p][KAHAN_KEY]))
        elif p in states:
            states[p].pop(KAHAN_KEY, None)
        keys = salts(self.seed, piece.index)
        source, target = widen(local(weights)), local(piece.weights)
        return Downcast(source, target, buffer, keys, piece.offset_in(p))


def _is_fp32(x: Tensor) -> bool:
    return x.dtype == torch.float32


def _is_plain(value: object, has_dtype: Callable[[Tensor], bool]) -> bool:
    """Return False for a sparse tensor, and for a subclass such as torchao's quantized state."""
    if not (isinstance(value, Tensor) and has_dtype(value)):
        return False
    return value.layout == torch.strided and type(local(value)) is Tensor


def _is_flat_like(x: Tensor, p: Tensor) -> bool:
    """Return True if a span of `x`'s flattened local shard belongs to the same span of `p`'s."""
    if x.layout != torch.strided or _placements(x) != _placements(p):
        return False
    return local(x).is_contiguous()


def _placements(x: Tensor) -> object:
    return getattr(x, "placements", None)


def _fits(x: object, model: Tensor, dtype: torch.dtype) -> bool:
    if not (isinstance(x, Tensor) and _placements(x) == _placements(model)):
        return False
    return (x.dtype, x.shape, x.device) == (dtype, model.shape, model.device)


def _like(existing: Any, model: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `existing` if it can hold a tensor like `model` in `dtype`, or else a new tensor."""
    return existing if _fits(existing, model, dtype) else torch.empty_like(model, dtype=dtype)
