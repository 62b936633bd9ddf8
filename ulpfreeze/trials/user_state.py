"""Protecting a user's objects from a trial: saving and restoring their state, and copying batches.

Models, trainers and loaders keep counters, metrics and generators under any name, so everything
that they refer to is saved. They are restored in place, and not copied, because other objects such
as the loss function refer to the originals.
"""

import argparse
import copy
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.data import Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ulpfreeze.errors import InputError

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_SCALARS = {int, float, bool, str, bytes, type(None)}
_THREAD_MODULES = {"threading", "_thread", "queue", "multiprocessing.queues"}
# A data set is reachable too, and these limits keep it from being copied. Weights have no limit.
_MAX_ITEMS = 1_000  # of a longer container, the order is saved but not the items' own state
_MAX_ARRAY_BYTES = 64 << 20


class SavedState:
    """The state of `roots` and of all that they refer to, except objects for which `skip` is true.

    `restore` may be called many times. As a context manager, it restores on exit.
    """

    def __init__(self, roots: Iterable[object], skip: Callable[[object], bool]) -> None:
        self._skip = skip
        self._restorers: list[Callable[[], object]] = []
        self._array_bytes = 0
        self._weights: set[Tensor] = set()
        values = [value for value in _reachable(roots, self._skip_inside) if not skip(value)]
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
        # The sandbox copies an optimizer's state, and a loader's iterator cannot be rewound.
        if self._skip(value) or isinstance(value, Optimizer | _BaseDataLoaderIter):
            return True
        if isinstance(value, dict | list | tuple | set | deque):
            return len(value) > _MAX_ITEMS
        if isinstance(value, Module) or not type(value).__dictoffset__:
            return False
        # Another thread may be changing it, as in a logger's client, and that must not be undone.
        return any(map(_is_thread_object, list(vars(value).values())))

    def _save(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._save_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and self._reserve(value.nbytes):
                self._restorers.append(partial(_restore_array, value, value.copy()))
        elif isinstance(value, GENERATORS):
            self._save_generator(value)
        elif isinstance(value, dict):
            self._restorers.append(partial(_restore_dict, value, dict(value.items())))
        elif isinstance(value, list | set | deque):
            self._restorers.append(partial(_restore_items, value, list(value)))

    def _save_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            return
        data = tensor.data
        if not _is_plain_tensor(data):
            return
        if tensor in self._weights or self._reserve(data.nbytes):
            values = data.to("cpu", copy=True)  # so that it takes no GPU memory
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

    def _reserve(self, size: int) -> bool:
        """Take `size` bytes from the budget for arrays. Return False if they do not fit."""
        if self._array_bytes + size > _MAX_ARRAY_BYTES:
            return False
        self._array_bytes += size
        return True


def _is_plain_tensor(data: Tensor) -> bool:
    """False for a sparse, quantized or sharded tensor, whose values are not one array of bytes."""
    if type(data) is not Tensor or data.layout != torch.strided:
        return False
    return not (data.is_meta or data.is_quantized or data.is_nested)


# The restorers write only what has changed, since many objects are read-only or memory-mapped.


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    if (
        tensor.dtype != data.dtype
        or tensor.device != data.device
        or not _has_same_memory(tensor, data)
    ):
        tensor.data = data
    if not torch.equal(_as_bytes(data.cpu()), _as_bytes(values)):
        data.copy_(values)


def _has_same_memory(tensor: Tensor, data: Tensor) -> bool:
    return tensor.data_ptr() == data.data_ptr() and tensor.shape == data.shape


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return the raw bytes, in which a NaN equals itself."""
    return tensor.resolve_conj().resolve_neg().unsqueeze(-1).view(torch.uint8)


def _restore_array(array: np.ndarray, values: np.ndarray) -> None:
    if array.tobytes() != values.tobytes():
        array[...] = values


def _restore_dict(mapping: dict, saved: dict) -> None:
    if _same_objects(mapping, saved) and _same_objects(mapping.values(), saved.values()):
        return
    mapping.clear()
    mapping.update(saved)


def _restore_items(container: list | set | deque, saved: list) -> None:
    if _same_objects(container, saved):
        return
    container.clear()
    if isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def _same_objects(current: Iterable[object], saved: Iterable[object]) -> bool:
    return list(map(id, current)) == list(map(id, saved))


def copy_batch(batch: Any) -> Any:
    """Return a deep copy of a batch of any nesting, which the loss function is free to change."""
    memo: dict[int, object] = {}
    for value in _reachable([batch], _is_shared_by_batches):
        if _is_shared_by_batches(value):
            memo[id(value)] = value
        elif isinstance(value, Tensor):
            # deepcopy would copy the whole data set of which the batch is a slice.
            memo[id(value)] = value.detach().clone().requires_grad_(value.requires_grad)
    try:
        return copy.deepcopy(batch, memo)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(
            f"a batch cannot be copied ({error}). The loss function gets a copy of each batch, so "
            "that every run sees the same data: leave that object out of the batches"
        ) from None


def _is_shared_by_batches(value: object) -> bool:
    """True for an object that a batch may refer to, but that is not its data."""
    shared = Module | Parameter | Dataset | Iterator | ModuleType  # an open file is an iterator
    return isinstance(value, shared) or _is_thread_object(value)


def _reachable(roots: Iterable[object], skip_inside: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield each object that `roots` lead to through containers and attributes, breadth first.

    Each is yielded once. An object's attributes are yielded as its `__dict__`.
    """
    queue = deque(roots)
    seen: dict[int, object] = {}  # keeps the objects alive, so that no id is reused
    while queue:
        value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if not skip_inside(value):
            queue.extend(child for child in _children(value) if type(child) not in _SCALARS)


def _children(value: Any) -> Iterator[object]:
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, _SEQUENCES):
        yield from value
    elif isinstance(value, Module):  # listed here, so that `_MAX_ITEMS` does not apply to them
        yield from value.children()
        yield from value.parameters(recurse=False)
        yield from value.buffers(recurse=False)
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    if _has_user_attributes(value):
        yield vars(value)


def _has_user_attributes(value: object) -> bool:
    """False for an object of Python's or torch's internals, such as a logger or a compiler."""
    if isinstance(value, Module | SimpleNamespace | argparse.Namespace):
        return True
    if isinstance(value, type | ModuleType | Tensor) or not type(value).__dictoffset__:
        return False
    module = type(value).__module__
    return not module.startswith("torch._") and module.split(".")[0] not in sys.stdlib_module_names


def _is_thread_object(value: object) -> bool:
    """True for a thread, a lock or a queue."""
    return type(value).__module__ in _THREAD_MODULES
