"""Work out which tensor each entry of a saved optimizer's state belongs to.

Parameter names settle it. Without names, each group lists its parameters in the model's order, so
an entry is matched if every assignment that fits the groups' shapes into that order gives it the
same tensor. If the run has several checkpoints, each entry's momentum is also compared with how the
tensors moved, which fills gaps and can refute the order.
"""

import itertools
import re
from dataclasses import dataclass, field, replace

import numpy as np

from ulpfreeze.checkpoints.checkpoint import ParameterOrder, RawCheckpoint
from ulpfreeze.checkpoints.momentum import clear_pairs
from ulpfreeze.checkpoints.order import default_split, extreme_assignments, only_groups, prune
from ulpfreeze.checkpoints.slots import Pairs, Slot, shaped_state, slots_of
from ulpfreeze.stream.precision import stored_format
from ulpfreeze.stream.tensor_names import unwrapped
from ulpfreeze.support.arrays import LazyTensor, Shape, identical

_MAX_GAPS = 4  # gaps between checkpoints over which movement is compared with the momentum
_MAX_DISPUTED = 0.15  # the share of the pairs found by movement that may contradict an order
# With more slots than this, comparing each with each tensor is a last resort: it is quadratic.
_MANY_SLOTS = 1024
_SAMPLED_SLOTS = 64  # of each shape; their movement then checks the order


@dataclass
class Match:
    """Which tensor each slot belongs to, for the slots where that is certain."""

    names: Pairs = field(default_factory=dict)
    untrained: set[str] = field(default_factory=set)  # tensors that fit no trained slot
    buffers: set[str] = field(default_factory=set)
    advice: str = ""  # for the user: how the remaining slots could be matched
    # Tensors that are assumed to be untrained because the rest of their layer is.
    assumed: list[str] = field(default_factory=list)


def match(
    checkpoints: list[RawCheckpoint],
    run: list[RawCheckpoint],
    weights: list[str],
    ties: dict[str, str],
) -> Match:
    """Match optimizer state to `weights`.

    `checkpoints` are those of `run` that have the same parameter groups. `ties` maps each tied name
    to the name that is counted.
    """
    slots, last = slots_of(checkpoints), checkpoints[-1]
    shapes = {name: last.tensors[name].shape for name in weights}
    named = _by_name(slots, last, shapes, ties)
    if all(slot in named for slot in slots if slot.trained):
        return Match(named, set(shapes) - {name for slot, name in named.items() if slot.trained})
    if not any(slot.shape is not None for slot in slots):
        return Match()
    order = last.order() if last.order else ParameterOrder({})
    if last.ordered and not order.shapes:
        order = ParameterOrder({name: tensor.shape for name, tensor in last.tensors.items()})
    listed = (n for n in order.shapes if ties.get(n, n) in shapes or n not in last.tensors)
    order = replace(order, shapes={ties.get(name, name): order.shapes[name] for name in listed})
    result = None
    if len(slots) > _MANY_SLOTS and not named:
        result = _by_forced_order(slots, order, checkpoints, run, shapes)
    result = result or _by_all_evidence(slots, order, named, checkpoints, run, shapes)
    result.names = {slot: name for slot, name in result.names.items() if name in shapes}
    result.untrained &= set(shapes)
    result.buffers, result.advice = order.buffers, order.advice
    return result


def _by_all_evidence(
    slots: list[Slot],
    order: ParameterOrder,
    named: Pairs,
    checkpoints: list[RawCheckpoint],
    run: list[RawCheckpoint],
    shapes: dict[str, Shape],
) -> Match:
    by_movement, last = _by_movement(slots, checkpoints, run, shapes), checkpoints[-1]
    # The momentum of a key projection can resemble the movement of its query projection. So
    # movement settles a shape only if it pairs off all its slots; otherwise it can only dispute the
    # order.
    unsettled = {slot.shape for slot in slots if slot not in by_movement}
    pinned = {
        slot: name for slot, name in by_movement.items() if slot.shape not in unsettled
    } | named
    result = _by_order(slots, order, pinned, last, run)
    if result is None:
        result = _by_order(slots, order, named, last, run)
    if result is not None:
        result = _undisputed(result, by_movement)
    return result or _by_elimination(slots, shapes, pinned)


def _by_forced_order(
    slots: list[Slot],
    order: ParameterOrder,
    checkpoints: list[RawCheckpoint],
    run: list[RawCheckpoint],
    shapes: dict[str, Shape],
) -> Match | None:
    """Match in linear time, if one assignment fits the order and a sample of movement allows it."""
    groups, names = only_groups(checkpoints[-1]), list(order.shapes)
    assignments = []
    if split := default_split(order, groups):
        by_group = [[name for name in names if name in members] for members in split]
        assignments = extreme_assignments(slots, by_group, order.shapes)
    if not assignments:
        count = 1 + max(slot.group for slot in slots)
        for listed in [names, sorted(names)] if len(groups) > 1 else [names]:
            assignments += extreme_assignments(slots, [listed] * count, order.shapes)
    earliest, latest = assignments[::2], assignments[1::2]
    if earliest != latest or any(len(set(pairs.values())) < len(slots) for pairs in earliest):
        return None
    by_shape: dict[Shape | None, list[Slot]] = {}
    for slot in slots:
        by_shape.setdefault(slot.shape, []).append(slot)
    sample = [s for each in by_shape.values() for s in each[:: -(-len(each) // _SAMPLED_SLOTS)]]
    by_movement = _by_movement(sample, checkpoints, run, shapes)
    matches = [
        Match(pairs, set(names) - {name for slot, name in pairs.items() if slot.trained})
        for pairs in earliest
    ]
    allowed = [each for each in matches if _undisputed(each, by_movement)]
    if not allowed or allowed[0] != allowed[-1]:
        return None
    # Where the sample disputes a pair, it takes all slots of that shape to find the others.
    disputed = {slot.shape for slot, name in by_movement.items() if allowed[0].names[slot] != name}
    unsure = [slot for slot in slots if slot.shape in disputed]
    return _undisputed(allowed[0], by_movement | _by_movement(unsure, checkpoints, run, shapes))


def _by_name(
    slots: list[Slot], saved: RawCheckpoint, shapes: dict[str, Shape], ties: dict[str, str]
) -> Pairs:
    """Match the slots whose parameter names were saved."""
    matched: Pairs = {}
    for index, optimizer in enumerate(saved.optimizers):
        plain = unwrapped(optimizer.names.values())
        names = {key: plain[name] for key, name in optimizer.names.items()}
        named = [s for s in slots if s.optimizer == index and s.key in names and s.trained]
        if not named or len({names[slot.key] for slot in named}) < len(named):
            continue
        # The optimizer may have been given a submodule's parameters, under their shorter names.
        first_name = names[named[0].key]
        fits = []
        for prefix in {
            n[: -len(first_name)] for n in saved.tensors if f".{n}".endswith(f".{first_name}")
        }:
            full = {s: ties.get(prefix + names[s.key], prefix + names[s.key]) for s in named}
            if all(n in shapes and s.shape in (None, shapes[n]) for s, n in full.items()):
                fits.append((prefix, full))
        fits = [fit for fit in fits if not fit[0]] or fits
        if len(fits) == 1:
            matched |= fits[0][1]
    return matched if len(set(matched.values())) == len(matched) else {}


def _by_movement(
    slots: list[Slot],
    checkpoints: list[RawCheckpoint],
    run: list[RawCheckpoint],
    shapes: dict[str, Shape],
) -> Pairs:
    """Match the slots whose momentum points clearly along one tensor's movement."""
    with_state = {id(saved) for saved in checkpoints}
    gaps = [gap for gap in itertools.pairwise(run) if id(gap[1]) in with_state]
    ends = [saved for gap in gaps[:: max(1, len(gaps) // _MAX_GAPS)][:_MAX_GAPS] for saved in gap]

    def momentum(slot: Slot, saved: RawCheckpoint) -> LazyTensor | None:
        state = saved.optimizers[slot.optimizer].state if id(saved) in with_state else {}
        tensor = shaped_state(state.get(slot.key, {}))
        return tensor if tensor and tensor.shape == slot.shape else None

    if not ends:
        return {}
    pinned: Pairs = {}
    for shape in {slot.shape for slot in slots}:
        rows = [slot for slot in slots if slot.shape == shape]
        names = [n for n in shapes if shapes[n] == shape and all(n in s.tensors for s in ends)]
        if len(names) > 1:
            momenta = [[momentum(slot, saved) for saved in ends] for slot in rows]
            pairs = clear_pairs(momenta, [[s.tensors[name] for s in ends] for name in names])
            pinned |= {rows[row]: names[column] for row, column in pairs}
    return pinned


def _by_order(
    slots: list[Slot],
    order: ParameterOrder,
    pinned: Pairs,
    last: RawCheckpoint,
    run: list[RawCheckpoint],
) -> Match | None:
    """Match slots by the order of the model's parameters; None if no assignment fits that order.

    `pinned` are pairs that are already known. The arrays `allowed` and `fit` have a row for each
    slot and a column for each tensor, and are True where the two may belong together.
    """
    if not (names := list(order.shapes)):
        return None
    column = {name: i for i, name in enumerate(names)}
    shapes = list(order.shapes.values())
    shape_ids = {shape: i for i, shape in enumerate({*shapes, *(slot.shape for slot in slots)})}
    slot_shapes = np.array([-1 if s.shape is None else shape_ids[s.shape] for s in slots])[:, None]
    allowed = (slot_shapes == np.array([shape_ids[shape] for shape in shapes])) | (slot_shapes < 0)
    for row, slot in enumerate(slots):
        if slot in pinned:
            allowed[row] &= np.arange(len(names)) == column.get(pinned[slot], -1)
    trained = np.array([slot.trained for slot in slots])
    groups = only_groups(last)

    def solve(allowed: np.ndarray) -> np.ndarray | None:
        if split := default_split(order, groups):
            member = np.array([[name in members for name in names] for members in split])
            default_fit = prune(allowed & member[[slot.group for slot in slots]], slots)
            if default_fit is not None:
                return default_fit
        fits = [prune(allowed.copy(), slots)]
        if len(groups) > 1:  # some scripts sort the names as they split them into groups
            by_name = np.argsort(names)
            fit = prune(allowed[:, by_name], slots)
            fits.append(None if fit is None else fit[:, np.argsort(by_name)])
        possible = [fit for fit in fits if fit is not None]
        return np.any(possible, axis=0) if possible else None

    fit = solve(allowed)
    if fit is not None and (fit[trained].sum(axis=1) > 1).any() and len(run) > 1:
        unmoved = np.array([never_moves(name, run) for name in names])
        narrower = solve(allowed & ~(trained[:, None] & unmoved))
        fit = fit if narrower is None else narrower
    if fit is None:
        return None
    assumed = []
    if (fit[trained].sum(axis=1) > 1).any():
        frozen = _in_frozen_layers(names, fit[trained].any(axis=0), last, run)
        narrower = solve(fit & ~(trained[:, None] & frozen)) if frozen.any() else None
        if narrower is not None and (narrower[trained].sum(axis=1) == 1).all():
            fit, assumed = narrower, [names[i] for i in np.flatnonzero(frozen)]
    settled = {s: names[row.argmax()] for s, row in zip(slots, fit, strict=True) if row.sum() == 1}
    untrained = {names[i] for i in np.flatnonzero(~fit[trained].any(axis=0))}
    return Match(settled, untrained, assumed=assumed)


def _in_frozen_layers(
    names: list[str], candidate: np.ndarray, last: RawCheckpoint, run: list[RawCheckpoint]
) -> np.ndarray:
    """Mark low-precision vectors that never changed, in numbered layers with no trained matrix.

    Not changing is not enough to tell frozen vectors from those whose updates are rounded away.
    """
    layers = [prefix[0] if (prefix := re.match(r".*\.\d+\.", name)) else None for name in names]
    tensors = [last.tensors.get(name) for name in names]
    matrices = [i for i, tensor in enumerate(tensors) if tensor and len(tensor.shape) > 1]
    frozen = {layers[i] for i in matrices} - {layers[i] for i in matrices if candidate[i]} - {None}
    unchanged = np.zeros(len(names), bool)
    for i, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        if tensor and candidate[i] and layers[i] in frozen and stored_format(tensor):
            unchanged[i] = identical(run[0].tensors.get(name, tensor), tensor)
    return unchanged


def _undisputed(ordered: Match, pinned: Pairs) -> Match | None:
    """Drop the few pairs that movement contradicts; None if it contradicts too many."""
    owners = {name: slot for slot, name in ordered.names.items()}
    disputed = {
        slot: name
        for slot, name in pinned.items()
        if ordered.names.get(slot, name) != name or owners.get(name, slot) != slot
    }
    if len(disputed) > _MAX_DISPUTED * len(pinned):
        return None
    taken = set(disputed.values())
    names = {s: n for s, n in ordered.names.items() if s not in disputed and n not in taken}
    return replace(ordered, names=names, untrained=ordered.untrained - taken)


def _by_elimination(slots: list[Slot], shapes: dict[str, Shape], pinned: Pairs) -> Match:
    """Match the pinned pairs, and each slot that is the last one open with its shape."""
    names, taken = dict(pinned), set(pinned.values())
    for shape in {slot.shape for slot in slots}:
        open_slots = [slot for slot in slots if slot.shape == shape and slot not in pinned]
        free = [name for name in shapes if shapes[name] == shape and name not in taken]
        if len(open_slots) == len(free) == 1:
            names[open_slots[0]] = free[0]
    complete = all(slot in names for slot in slots if slot.trained)
    return Match(names, set(shapes) - set(names.values()) if complete else set())


def never_moves(name: str, run: list[RawCheckpoint]) -> bool:
    """Return True if a full-precision tensor is equal in the first and the last checkpoint.

    A low-precision tensor never counts, since rounding can keep a trained one from changing.
    """
    oldest, newest = run[0].tensors.get(name), run[-1].tensors.get(name)
    if oldest is None or newest is None:
        return False
    return stored_format(newest) is None and identical(oldest, newest)
