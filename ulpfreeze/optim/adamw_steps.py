"""Dividing AdamW's parameters into kernel launches, and keeping those plans between steps."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor

from ulpfreeze.errors import InputError
from ulpfreeze.optim.adamw_batch import Batch, Plan, complete_states
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.frames import in_dcp_state_dict

_BatchKey = tuple[int, torch.device, torch.dtype]  # the int is the index of the parameter group
_Members = dict[_BatchKey, dict[Tensor, int]]  # each batch's parameters, with their overall indices
_Filter = Callable[[StateDict, Tensor], object]  # takes a group and one of its parameters


class FusedSteps:
    """Takes AdamW's steps, for the parameters that `is_included` accepts.

    That choice may depend on a parameter's dtype, and on options that no scheduler changes.
    """

    def __init__(self, is_included: _Filter = lambda group, p: True) -> None:
        self._is_included = is_included
        self._plans: dict[_BatchKey, Plan] = {}
        self._grouping: tuple[list[object], _Members] = [], {}  # a signature, and its batches

    @torch.no_grad()
    def step(
        self, groups: Sequence[StateDict], state: Mapping[Tensor, StateDict], gradient_factor: float
    ) -> None:
        batches = {
            key: Batch(groups[key[0]], indices, state, self._plans.get(key))
            for key, indices in self._batches_with_gradients(groups).items()
        }
        self._plans = {key: batch.plan for key, batch in batches.items()}
        if not in_dcp_state_dict():  # DCP calls step() only to create the state
            for batch in batches.values():
                batch.step(gradient_factor)

    def _batches_with_gradients(self, groups: Sequence[StateDict]) -> _Members:
        """Reuse the last step's batches, unless a parameter or its kind of gradient has changed."""
        by_group = [group["params"] for group in groups]
        params = list(chain.from_iterable(by_group))
        signature: list[object] = [
            list(map(len, by_group)),
            list(map(id, params)),
            list(map(attrgetter("device", "dtype"), params)),
            [getattr(p.grad, "layout", None) for p in params],
        ]
        if signature != self._grouping[0]:
            batches = _into_batches(
                groups, lambda group, p: p.grad is not None and self._is_included(group, p)
            )
            for p, index in chain.from_iterable(map(dict.items, batches.values())):
                _check_dense(p, index)
            self._grouping = signature, batches
        return self._grouping[1]


def complete_loaded_states(groups: Sequence[StateDict], state: Mapping[Tensor, StateDict]) -> None:
    for (g, _, _), indices in _into_batches(groups, lambda _, p: state.get(p)).items():
        complete_states(groups[g], {p: state[p] for p in indices})


def _into_batches(groups: Sequence[StateDict], is_included: _Filter) -> _Members:
    """Group the parameters that one kernel launch can update."""
    batches: _Members = defaultdict(dict)
    first = 0
    for g, group in enumerate(groups):
        for index, p in enumerate(group["params"], first):
            if is_included(group, p):
                batches[g, p.device, p.dtype][p] = index
        first += len(group["params"])
    return batches


def _check_dense(p: Tensor, index: int) -> None:
    if p.grad is not None and p.grad.layout is not torch.strided:
        raise InputError(
            f"parameter {index} has a sparse gradient, which AdamW does not support: "
            "use sparse=False in its embedding, or torch's SparseAdam for it"
        )
