"""A copy of a batch of any nesting, which a loss may change as it likes."""

import copy
import pickle
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.data import Dataset

from ulpfreeze.errors import InputError
from ulpfreeze.trials.reachable import is_for_threads, reachable


def copy_batch(batch: Any) -> Any:
    copies: dict[int, object] = {}
    for value in reachable([batch], _is_shared):
        if _is_shared(value):
            copies[id(value)] = value
        elif isinstance(value, Tensor):
            # deepcopy would copy the whole data set of which the batch is a slice.
            copies[id(value)] = value.detach().clone().requires_grad_(value.requires_grad)
    try:
        return copy.deepcopy(batch, copies)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(
            f"a batch cannot be copied ({error}), and the loss gets a copy so that every run sees "
            "the same data: leave that object out of the batches"
        ) from None


def _is_shared(value: object) -> bool:
    """True for what a batch may refer to, but is not its data. An open file is an iterator."""
    shared = Module | Parameter | Dataset | Iterator | ModuleType
    return isinstance(value, shared) or is_for_threads(value)
