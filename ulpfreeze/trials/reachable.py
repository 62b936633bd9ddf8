"""The objects that can be reached from a user's object, through containers and attributes."""

import argparse
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module

_SEQUENCES = (list, tuple, set, frozenset, deque)
_SCALARS = {int, float, bool, str, bytes, type(None)}
_THREAD_MODULES = {"threading", "_thread", "queue", "multiprocessing.queues"}


def reachable(roots: Iterable[object], skip_inside: Callable[[Any], bool]) -> Iterator[Any]:
    """Each object once, the nearest first. An object's attributes come as its `__dict__`."""
    queue = deque(roots)
    seen: dict[int, object] = {}  # it holds the objects, so that no id is used again
    while queue:
        value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if not skip_inside(value):
            queue.extend(child for child in _children(value) if type(child) not in _SCALARS)


def is_for_threads(value: object) -> bool:
    """True for a thread, a lock or a queue."""
    return type(value).__module__ in _THREAD_MODULES


def _children(value: Any) -> Iterator[object]:
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, _SEQUENCES):
        yield from value
    elif isinstance(value, Module):  # however many it has
        yield from (*value.children(), *value.parameters(False), *value.buffers(False))
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    if _has_own_attributes(value):
        yield vars(value)


def _has_own_attributes(value: object) -> bool:
    """False for what belongs to Python or to torch's internals, such as a logger or a compiler."""
    if isinstance(value, Module | SimpleNamespace | argparse.Namespace):
        return True
    if isinstance(value, type | ModuleType | Tensor) or not type(value).__dictoffset__:
        return False
    module = type(value).__module__
    return not module.startswith("torch._") and module.split(".")[0] not in sys.stdlib_module_names
