"""The state of a user's objects, saved so that it can be put back in place.

Models, trainers and loaders keep counters, metrics and generators under any name, so whatever they
refer to is saved. They are not copied: other objects, such as the loss, refer to the originals.
"""

import random
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ulpfreeze.trials.reachable import is_for_threads, reachable

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# A data set can be reached too, and these keep it from being copied. Weights have no limit.
_MOST_ITEMS = 1_000  # in a container whose items are saved, and not only their order
_MOST_ARRAY_BYTES = 64 << 20


class SavedState:
    """`restore` may be called many times. As a context manager, it also restores on exit.

    Args:
        roots: the objects to save, with all that they refer to.
        skip: True for an object that is not to be saved.
    """

    def __init__(self, roots: Iterable[object], skip: Callable[[object], bool]) -> None:
        self._skip = skip
        self._restorers: list[Callable[[], object]] = []
        self._array_bytes = 0
        self._weights: set[Tensor] = set()
        values = [value for value in reachable(roots, self._skip_inside) if not skip(value)]
        for value in values:
            if isinstance(value, Module):
                self._weights.update(value.parameters(recurse=False), value.buffers(recurse=False))
        for value in values:
            self._save(value)

    def restore(self) -> None:
        with ExitStack() as stack:  # a second Ctrl-C then stops one restorer, and not the rest
            for restorer in self._restorers:
                stack.callback(restorer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def _skip_inside(self, value: Any) -> bool:
        # The sandbox copies an optimizer's state, and a pass that is under way cannot be rewound.
        if self._skip(value) or isinstance(value, Optimizer | _BaseDataLoaderIter):
            return True
        if isinstance(value, dict | list | tuple | set | deque):
            return len(value) > _MOST_ITEMS
        if isinstance(value, Module) or not type(value).__dictoffset__:
            return False
        # Another thread may be at work on it, as in a logger's client, and that must not be undone.
        return any(map(is_for_threads, list(vars(value).values())))

    def _save(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._save_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and self._fits(value.nbytes):
                self._restorers.append(partial(_restore_array, value, value.copy()))
        elif isinstance(value, GENERATORS):
            self._save_generator(value)
        elif isinstance(value, dict):
            self._restorers.append(partial(_restore_dict, value, dict(value.items())))
        elif isinstance(value, list | set | deque):
            self._restorers.append(partial(_restore_items, value, list(value)))

    def _save_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor) or not _is_plain(data := tensor.data):
            return
        if tensor in self._weights or self._fits(data.nbytes):
            values = data.to("cpu", copy=True)  # so that it takes none of a GPU's memory
            self._restorers.append(partial(_restore_tensor, tensor, data, values))
        if tensor in self._weights and tensor.requires_grad and tensor.is_leaf:
            self._restorers.append(partial(setattr, tensor, "grad", tensor.grad))
            if tensor.grad is not None:
                self._weights.add(tensor.grad)
                self._save_tensor(tensor.grad)

    def _save_generator(self, generator: Any) -> None:
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            self._restorers.append(partial(setattr, bits, "state", bits.state))
        elif not isinstance(generator, random.Random):
            self._restorers.append(partial(generator.set_state, generator.get_state()))
        elif not isinstance(generator, random.SystemRandom):  # which has no state
            self._restorers.append(partial(generator.setstate, generator.getstate()))

    def _fits(self, size: int) -> bool:
        if self._array_bytes + size > _MOST_ARRAY_BYTES:
            return False
        self._array_bytes += size
        return True


def _is_plain(data: Tensor) -> bool:
    """False for a sparse, quantized or sharded tensor, whose values are not one array of bytes."""
    if type(data) is not Tensor or data.layout != torch.strided:
        return False
    return not (data.is_meta or data.is_quantized or data.is_nested)


# Each writes only what has changed, since much of it is read-only or mapped from a file.


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    if tensor.dtype != data.dtype or tensor.device != data.device or not _is_view(tensor, data):
        tensor.data = data
    if not torch.equal(_as_bytes(data.cpu()), _as_bytes(values)):
        data.copy_(values)


def _is_view(tensor: Tensor, data: Tensor) -> bool:
    return tensor.data_ptr() == data.data_ptr() and tensor.shape == data.shape


def _as_bytes(tensor: Tensor) -> Tensor:
    """In which a NaN equals itself."""
    return tensor.resolve_conj().resolve_neg().unsqueeze(-1).view(torch.uint8)


def _restore_array(array: np.ndarray, values: np.ndarray) -> None:
    if array.tobytes() != values.tobytes():
        array[...] = values


def _restore_dict(mapping: dict, saved: dict) -> None:
    if _same(mapping, saved) and _same(mapping.values(), saved.values()):
        return
    mapping.clear()
    mapping.update(saved)


def _restore_items(container: list | set | deque, saved: list) -> None:
    if _same(container, saved):
        return
    container.clear()
    if isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def _same(now: Iterable[object], saved: Iterable[object]) -> bool:
    return list(map(id, now)) == list(map(id, saved))
