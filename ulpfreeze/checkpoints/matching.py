"""Establish which tensor each entry of an optimizer's state belongs to.

Names settle it. Without names, each group lists its parameters in the model's order, so an entry is
matched when every way to fit the groups' shapes into that order gives it the same tensor. Where a
run has several checkpoints, the way the tensors moved fills gaps and can refute the order.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Order, RawCheckpoint, Saves
from ulpfreeze.rules import rule_for
from ulpfreeze.rules.base import SHAPED_STATE
from ulpfreeze.stream.precision import stored_format
from ulpfreeze.stream.tensor_names import unwrapped
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict, as_number, identical

_MOST_GAPS = 4  # between checkpoints, whose movement is compared with the momentum
_MOST_DISPUTED = 0.15  # the share of pairs by movement that may contradict an order
_SIGMAS = 6.0  # the least z-score of a pair by movement
_LEAD = 2.0  # times the runner-up: layers on one residual stream have like gradients


@dataclass(frozen=True)
class Slot:
    """One parameter's place in an optimizer."""

    optimizer: int
    group: int
    key: str
    shape: Shape | None
    live: bool  # False if it has no state where others do: it never had a gradient


Pairs = dict[Slot, str]  # the tensor that each slot belongs to


@dataclass
class Match:
    names: Pairs = field(default_factory=dict)
    untrained: set[str] = field(default_factory=set)  # tensors that no live slot can be
    buffers: set[str] = field(default_factory=set)
    remedy: str = ""
    assumed: list[str] = field(default_factory=list)  # untrained because their layers are


def _shaped_state(state: StateDict) -> LazyTensor | None:
    return next((t for name in SHAPED_STATE if isinstance(t := state.get(name), LazyTensor)), None)


def slots_of(saves: Saves) -> list[Slot]:
    """For saves whose optimizers have the same groups."""
    slots = []
    for index, optimizer in enumerate(saves[-1].optimizers):
        state = {k: v for s in saves for k, v in s.optimizers[index].state.items() if v}
        for place, group in enumerate(optimizer.groups):
            tensors = [_shaped_state(state.get(key, {})) for key in group.keys]
            stateless = not any(tensors) and rule_for(group).is_stateless(group)
            for key, tensor in zip(group.keys, tensors, strict=True):
                live = key in state or not state or stateless
                slots.append(Slot(index, place, key, tensor.shape if tensor else None, live))
    return slots


def match(saves: Saves, run: Saves, weights: list[str], ties: dict[str, str]) -> Match:
    """`saves` are those of `run` that share their groups; `ties` maps second names to first."""
    slots, last = slots_of(saves), saves[-1]
    shapes = {name: last.tensors[name].shape for name in weights}
    named = _by_name(slots, last, shapes, ties)
    if all(slot in named for slot in slots if slot.live):
        return Match(named, set(shapes) - {name for slot, name in named.items() if slot.live})
    if not any(slot.shape is not None for slot in slots):
        return Match()
    order = last.order() if last.order else Order({})
    if last.ordered and not order.shapes:
        order = Order({name: tensor.shape for name, tensor in last.tensors.items()})
    listed = (n for n in order.shapes if ties.get(n, n) in shapes or n not in last.tensors)
    order = replace(order, shapes={ties.get(name, name): order.shapes[name] for name in listed})
    hints = _by_motion(slots, saves, run, shapes)
    # A key's momentum can resemble its query's movement. So the values settle a shape only when
    # they pair off all of its entries; short of that, they can only dispute the order.
    unsettled = {slot.shape for slot in slots if slot not in hints}
    pins = {slot: name for slot, name in hints.items() if slot.shape not in unsettled} | named
    ordered = _by_order(slots, order, pins, last, run) or _by_order(slots, order, named, last, run)
    result = (ordered and _undisputed(ordered, hints)) or _by_elimination(slots, shapes, pins)
    result.names = {slot: name for slot, name in result.names.items() if name in shapes}
    result.untrained &= set(shapes)
    result.buffers, result.remedy = order.buffers, order.missing
    return result


def _by_name(
    slots: list[Slot], saved: RawCheckpoint, shapes: dict[str, Shape], ties: dict[str, str]
) -> Pairs:
    matched: Pairs = {}
    for index, optimizer in enumerate(saved.optimizers):
        plain = unwrapped(optimizer.names.values())
        names = {key: plain[name] for key, name in optimizer.names.items()}
        named = [s for s in slots if s.optimizer == index and s.key in names and s.live]
        if not named or len({names[slot.key] for slot in named}) < len(named):
            continue
        # The optimizer may have been given a submodule's parameters, under their shorter names.
        head = names[named[0].key]
        fits = []
        for prefix in {n[: -len(head)] for n in saved.tensors if f".{n}".endswith(f".{head}")}:
            full = {s: ties.get(prefix + names[s.key], prefix + names[s.key]) for s in named}
            if all(n in shapes and s.shape in (None, shapes[n]) for s, n in full.items()):
                fits.append((prefix, full))
        fits = [fit for fit in fits if not fit[0]] or fits
        if len(fits) == 1:
            matched |= fits[0][1]
    return matched if len(set(matched.values())) == len(matched) else {}


def _by_motion(slots: list[Slot], saves: Saves, run: Saves, shapes: dict[str, Shape]) -> Pairs:
    ours = {id(saved) for saved in saves}
    gaps = [gap for gap in itertools.pairwise(run) if id(gap[1]) in ours]
    ends = [saved for gap in gaps[:: max(1, len(gaps) // _MOST_GAPS)][:_MOST_GAPS] for saved in gap]

    def momentum(slot: Slot, saved: RawCheckpoint) -> LazyTensor | None:
        state = saved.optimizers[slot.optimizer].state if id(saved) in ours else {}
        tensor = _shaped_state(state.get(slot.key, {}))
        return tensor if tensor and tensor.shape == slot.shape else None

    pins: Pairs = {}
    for shape in {slot.shape for slot in slots} if ends else ():
        rows = [slot for slot in slots if slot.shape == shape]
        names = [n for n in shapes if shapes[n] == shape and all(n in s.tensors for s in ends)]
        if len(names) > 1:
            momenta = [[momentum(slot, saved) for saved in ends] for slot in rows]
            pairs = clear_pairs(momenta, [[s.tensors[name] for s in ends] for name in names])
            pins |= {rows[row]: names[column] for row, column in pairs}
    return pins


def _by_order(
    slots: list[Slot], order: Order, pins: Pairs, last: RawCheckpoint, run: Saves
) -> Match | None:
    if not (names := list(order.shapes)):
        return None
    column = {name: i for i, name in enumerate(names)}
    shapes = list(order.shapes.values())
    classes = {shape: i for i, shape in enumerate({*shapes, *(slot.shape for slot in slots)})}
    wanted = np.array([-1 if s.shape is None else classes[s.shape] for s in slots])[:, None]
    allowed = (wanted == np.array([classes[shape] for shape in shapes])) | (wanted < 0)
    for row, slot in enumerate(slots):
        if slot in pins:
            allowed[row] &= np.arange(len(names)) == column.get(pins[slot], -1)
    live = np.array([slot.live for slot in slots])
    groups = last.optimizers[0].groups if len(last.optimizers) == 1 else []

    def solve(allowed: np.ndarray) -> np.ndarray | None:
        split = order.groups
        decays = [bool(as_number(group.options.get("weight_decay"))) for group in groups]
        biases = {name for name in names if name.endswith("bias")}
        if split is None and decays == [True, False] and len(biases) == len(groups[1].keys):
            split = [set(names) - biases, biases]
        if split and len(split) == len(groups):
            member = np.array([[name in part for name in names] for part in split])
            usual = _narrow(allowed & member[[slot.group for slot in slots]], slots)
            if usual is not None:
                return usual
        fits = [_narrow(allowed.copy(), slots)]
        if len(groups) > 1:  # some scripts sort the names as they split them into groups
            by_name = np.argsort(names)
            fit = _narrow(allowed[:, by_name], slots)
            fits.append(None if fit is None else fit[:, np.argsort(by_name)])
        possible = [fit for fit in fits if fit is not None]
        return np.any(possible, axis=0) if possible else None

    fit = solve(allowed)
    if fit is not None and (fit[live].sum(axis=1) > 1).any() and len(run) > 1:
        still = np.array([never_moves(name, run) for name in names])
        narrower = solve(allowed & ~(live[:, None] & still))
        fit = fit if narrower is None else narrower
    if fit is None:
        return None
    assumed = []
    if (fit[live].sum(axis=1) > 1).any():
        frozen = _in_frozen_layers(names, fit[live].any(axis=0), last, run)
        narrower = solve(fit & ~(live[:, None] & frozen)) if frozen.any() else None
        if narrower is not None and (narrower[live].sum(axis=1) == 1).all():
            fit, assumed = narrower, [names[i] for i in np.flatnonzero(frozen)]
    settled = {s: names[row.argmax()] for s, row in zip(slots, fit, strict=True) if row.sum() == 1}
    untrained = {names[i] for i in np.flatnonzero(~fit[live].any(axis=0))}
    return Match(settled, untrained, assumed=assumed)


def _in_frozen_layers(
    names: list[str], candidate: np.ndarray, last: RawCheckpoint, run: Saves
) -> np.ndarray:
    """Short-format vectors that never changed, in numbered layers with no trained matrix.

    Standing still does not tell those from vectors whose updates are rounded away.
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


def _narrow(fit: np.ndarray, slots: list[Slot]) -> np.ndarray | None:
    """Strike out each (slot, tensor) that no assignment in order can hold; None if none is left."""
    runs: dict[tuple[int, int], list[int]] = {}
    alike: dict[Shape | None, list[int]] = {None: list(range(len(slots)))}
    for row, slot in enumerate(slots):
        runs.setdefault((slot.optimizer, slot.group), []).append(row)
        if slot.shape is not None:
            alike.setdefault(slot.shape, []).append(row)
    before = -1
    while before != (before := int(fit.sum())):
        for rows in runs.values():
            for view, walk in ((fit, rows), (fit[:, ::-1], rows[::-1])):
                earliest = 0
                for row in walk:
                    view[row, :earliest] = False
                    earliest = int(view[row].argmax()) + 1
        if not fit.any(axis=1).all():
            return None
        for rows in alike.values():
            takers = fit[rows].sum(axis=0)
            if np.count_nonzero(takers) < len(rows):
                return None
            if np.count_nonzero(takers) == len(rows):  # so each of these tensors must be taken
                for row in rows:
                    if (only := fit[row] & (takers == 1)).any():
                        fit[row] = only
        single = fit.sum(axis=1) == 1
        taken = fit[single].sum(axis=0)
        if (taken > 1).any():
            return None
        fit[~single] &= taken == 0
    return fit


def _undisputed(ordered: Match, pins: Pairs) -> Match | None:
    """The match without the few pairs that movement contradicts; None if those are many."""
    owners = {name: slot for slot, name in ordered.names.items()}
    disputed = {
        slot: name
        for slot, name in pins.items()
        if ordered.names.get(slot, name) != name or owners.get(name, slot) != slot
    }
    if len(disputed) > _MOST_DISPUTED * len(pins):
        return None
    taken = set(disputed.values())
    names = {s: n for s, n in ordered.names.items() if s not in disputed and n not in taken}
    return replace(ordered, names=names, untrained=ordered.untrained - taken)


def _by_elimination(slots: list[Slot], shapes: dict[str, Shape], pins: Pairs) -> Match:
    names = dict(pins)
    for shape in {slot.shape for slot in slots}:
        open_slots = [slot for slot in slots if slot.shape == shape and slot not in pins]
        free = [name for name in shapes if shapes[name] == shape and name not in pins.values()]
        if len(open_slots) == len(free) == 1:
            names[open_slots[0]] = free[0]
    complete = all(slot in names for slot in slots if slot.live)
    return Match(names, set(shapes) - set(names.values()) if complete else set())


def never_moves(name: str, run: Saves) -> bool:
    """In full precision, that is: a short format can hold a trained tensor still."""
    oldest, newest = run[0].tensors.get(name), run[-1].tensors.get(name)
    return bool(oldest and newest and stored_format(newest) is None and identical(oldest, newest))


def clear_pairs(
    momenta: Sequence[Sequence[LazyTensor | None]], weights: Sequence[Sequence[LazyTensor]]
) -> list[tuple[int, int]]:
    """(state, tensor) pairs that are each other's best match by far.

    All have one shape. Each is given at the two ends of some gaps: start, end, start, end, ...
    """
    size = weights[0][0].peek().size

    def signs(tensor: LazyTensor | None) -> np.ndarray:
        return np.zeros(size) if tensor is None else np.sign(np.nan_to_num(tensor.peek()))

    ends = range(len(weights[0]))
    descents = _centred([[-signs(m[i]) for i in ends] for m in momenta])
    with np.errstate(invalid="ignore", over="ignore"):
        changes = [[np.sign(w[i + 1].peek() - w[i].peek()) for i in ends[::2]] for w in weights]
    moves = _centred(changes)
    # The momentum at each end of a gap is separate evidence: (end, state, tensor).
    sums = np.array([descents[:, i] @ moves[:, i // 2].T for i in ends])
    variance = sum(descents[:, i] ** 2 @ (moves[:, i // 2] ** 2).T for i in ends)
    scores = sums.sum(axis=0) / np.sqrt(np.maximum(variance, 1))
    pairs = []
    for row, column in enumerate(scores.argmax(axis=1)):
        rivals = np.concatenate([np.delete(scores[row], column), np.delete(scores[:, column], row)])
        # One low-rank gradient can favour a neighbour, as a key's does its query's.
        votes = (sums[:, row].argmax(axis=1) == column) & (sums[:, :, column].argmax(axis=1) == row)
        clear = scores[row, column] >= max(_SIGMAS, _LEAD * rivals.max(initial=0))
        if clear and 2 * (votes & (sums[:, row, column] > 0)).sum() > len(ends):
            pairs.append((row, int(column)))
    return pairs


def _centred(parts: list[list[np.ndarray]]) -> np.ndarray:
    """Weight decay moves every norm's gain the same way, which tells nothing."""
    values = np.nan_to_num(np.array(parts, np.float32))
    return values - values.mean(axis=2, keepdims=True)
