"""The entries of a saved optimizer, before they are matched to tensors."""

from dataclasses import dataclass

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint
from ulpfreeze.rules import rule_for
from ulpfreeze.rules.base import SHAPED_STATE
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict


@dataclass(frozen=True)
class Slot:
    """One parameter's place in an optimizer."""

    optimizer: int
    group: int
    key: str
    shape: Shape | None
    trained: bool  # False if it has no state although others do, so it never had a gradient


Pairs = dict[Slot, str]  # the tensor that each slot belongs to


def shaped_state(state: StateDict) -> LazyTensor | None:
    return next((t for name in SHAPED_STATE if isinstance(t := state.get(name), LazyTensor)), None)


def slots_of(checkpoints: list[RawCheckpoint]) -> list[Slot]:
    """List the slots of checkpoints whose optimizers all have the same groups."""
    slots = []
    for index, optimizer in enumerate(checkpoints[-1].optimizers):
        state = {k: v for s in checkpoints for k, v in s.optimizers[index].state.items() if v}
        for group_index, group in enumerate(optimizer.groups):
            tensors = [shaped_state(state.get(key, {})) for key in group.keys]
            stateless = not any(tensors) and rule_for(group).is_stateless(group)
            for key, tensor in zip(group.keys, tensors, strict=True):
                trained = key in state or not state or stateless
                slots.append(
                    Slot(index, group_index, key, tensor.shape if tensor else None, trained)
                )
    return slots
