"""The ways in which an optimizer's slots fit into the order of a model's parameters."""

import itertools

import numpy as np

from ulpfreeze.checkpoints.checkpoint import ParameterOrder, RawCheckpoint
from ulpfreeze.checkpoints.slots import Pairs, Slot
from ulpfreeze.rules.base import ParamGroup
from ulpfreeze.support.arrays import Shape, as_number


def extreme_assignments(
    slots: list[Slot], names_by_group: list[list[str]], shapes: dict[str, Shape]
) -> list[Pairs]:
    """Give each slot the earliest tensor that fits it, and the latest. Return [] if none does."""
    assignments: list[Pairs] = []
    for direction in (1, -1):
        assignments.append({})
        for (_, group), members in itertools.groupby(slots, lambda s: (s.optimizer, s.group)):
            remaining = iter(names_by_group[group][::direction])
            for slot in list(members)[::direction]:
                fitting = (name for name in remaining if slot.shape in (None, shapes[name]))
                if (name := next(fitting, None)) is None:
                    return []
                assignments[-1][slot] = name
    return assignments


def only_groups(saved: RawCheckpoint) -> list[ParamGroup]:
    """Return the parameter groups if there is one optimizer, and else none."""
    return saved.optimizers[0].groups if len(saved.optimizers) == 1 else []


def default_split(order: ParameterOrder, groups: list[ParamGroup]) -> list[set[str]] | None:
    """Return the names that each group is expected to hold, if that is known."""
    split = order.groups
    decays = [bool(as_number(group.options.get("weight_decay"))) for group in groups]
    biases = {name for name in order.shapes if name.endswith("bias")}
    if split is None and decays == [True, False] and len(biases) == len(groups[1].keys):
        split = [set(order.shapes) - biases, biases]  # no weight decay on biases
    return split if split and len(split) == len(groups) else None


def prune(fit: np.ndarray, slots: list[Slot]) -> np.ndarray | None:
    """Clear each (slot, tensor) that no order-preserving assignment has; None if there is none."""
    rows_by_group: dict[tuple[int, int], list[int]] = {}
    rows_by_shape: dict[Shape | None, list[int]] = {None: list(range(len(slots)))}
    for row, slot in enumerate(slots):
        rows_by_group.setdefault((slot.optimizer, slot.group), []).append(row)
        if slot.shape is not None:
            rows_by_shape.setdefault(slot.shape, []).append(row)
    previous_count = -1
    while fit.sum() != previous_count:
        previous_count = int(fit.sum())
        # Within a group, each slot's tensor comes after the previous slot's and before the next's.
        for rows in rows_by_group.values():
            for view, walk in ((fit, rows), (fit[:, ::-1], rows[::-1])):
                earliest = 0
                for row in walk:
                    view[row, :earliest] = False
                    earliest = int(view[row].argmax()) + 1
        if not fit.any(axis=1).all():
            return None
        for rows in rows_by_shape.values():
            takers = fit[rows].sum(axis=0)
            if np.count_nonzero(takers) < len(rows):
                return None
            if np.count_nonzero(takers) == len(rows):  # so each of these tensors must be taken
                for row in rows:
                    if (only := fit[row] & (takers == 1)).any():
                        fit[row] = only
        # A tensor that is one slot's only choice is no choice for the others.
        single = fit.sum(axis=1) == 1
        taken = fit[single].sum(axis=0)
        if (taken > 1).any():
            return None
        fit[~single] &= taken == 0
    return fit
