"""Trajectories with every step: an array, state dicts, or consecutive checkpoints."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Run
from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.errors import InputError
from ulpfreeze.kernels.types import Updates
from ulpfreeze.stream.chunks import CHUNK, Chunk, Group, Scope, Trajectory, pack
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.tensor_names import TIED, left_out
from ulpfreeze.support.arrays import as_floats, dtype_name, is_float, is_tensor
from ulpfreeze.support.lazy import LazyTensor

_TOO_SHORT = "a trajectory needs the weights before and after at least one step"
_TELLING = 256  # coordinates; fewer may lie on a short grid because someone typed them


def from_memory(source: Any, scope: Scope, reference: bool = True) -> Trajectory:
    """A `reference` must be in full precision. Otherwise the result says what it is stored in."""
    if hasattr(source, "ndim"):
        return _from_array(source, scope, reference)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            f"cannot predict from one {type(source).__name__}: pass paths, a recording, an array "
            "or a state dict for each step; preflight takes a single set of weights"
        )
    return _from_states(source, scope, reference)


def _from_array(source: Any, scope: Scope, reference: bool) -> Trajectory:
    """From an array or tensor of shape (steps + 1, coordinates...)."""
    if not is_float(source):
        raise InputError(f"the array holds {dtype_name(source)}: pass float32 or float64 weights")
    if source.ndim < 1 or len(source) < 2:
        raise InputError(
            f"the array has shape {tuple(source.shape)}, not (steps + 1, coordinates): {_TOO_SHORT}"
        )
    shapes = scope.select({"weights": tuple(source.shape[1:])}, {})
    stored = _storage({"weights": source[0]}, {"weights": source[-1]}, reference)
    group, steps = Group.whole(shapes), len(source) - 1

    def chunks() -> Iterator[Chunk]:
        # Rows that need no conversion can go in longer chunks, which share more of their reads.
        view = isinstance(source, np.ndarray) and source.flags.c_contiguous
        rows = max(1, min((256 if view else 4) * CHUNK // group.width, 1 << 15))
        for start in range(0, steps, rows):
            w = np.require(as_floats(source[start : start + rows + 1]), requirements=["C", "A"])
            yield _chunk(group, start + np.arange(1, len(w)), w.reshape(len(w), -1))

    return Trajectory(shapes, chunks(), steps, stored=stored, where="row {} of the array".format)


def _from_states(source: Iterable[Any], scope: Scope, reference: bool) -> Trajectory:
    """From state dicts, or bare arrays, one for each step after the first weights."""
    states = map(_as_state, source, itertools.count())
    first = next(states, None)
    if first is None:
        raise InputError(f"the source is empty: {_TOO_SHORT}")
    reasons = non_weights(first)
    shapes = scope.select(
        {n: tuple(x.shape) for n, x in first.items() if n not in reasons}, reasons
    )
    known = set(first)
    groups = pack(shapes, lambda name: dtype_name(first[name]) == "float64")

    def checked(state: dict[str, Any], i: int) -> dict[str, Any]:
        if new := [name for name in state if name not in known and is_float(state[name])]:
            raise InputError(f"state dict {i} has {new[0]!r}, which the first lacks: use one model")
        for name, shape in shapes.items():
            if name not in state or state[name].shape != shape:
                found = f"shape {tuple(state[name].shape)}" if name in state else "no such tensor"
                raise InputError(
                    f"{name!r} has shape {shape} at first, but state dict {i} has {found}: "
                    "use the states of one model"
                )
        return {name: state[name] for name in shapes}

    rest = map(checked, states, itertools.count(1))
    start = checked(first, 0)
    where = "state dict {}".format
    if not isinstance(source, list | tuple):
        chunks = _step_by_step(groups, start, rest, reference)
        stored = None if reference else _storage(start, start, reference)
        return Trajectory(shapes, chunks, None, reasons, stored=stored, where=where)
    held = [start, *rest]
    if len(held) < 2:
        raise InputError(f"the source has one state dict: {_TOO_SHORT}")
    stored, steps = _storage(held[0], held[-1], reference), np.arange(len(held))
    chunks = _group_by_group(groups, lambda i, name: as_floats(held[i][name]), steps)
    return Trajectory(shapes, chunks, len(held) - 1, reasons, stored=stored, where=where)


def has_every_step(run: Run) -> bool:
    steps = [checkpoint.step for checkpoint in run.checkpoints]
    return (
        len(steps) > 1
        and steps[0] is not None
        and steps == [*range(steps[0], steps[0] + len(steps))]
    )


def from_run(run: Run, scope: Scope) -> Trajectory:
    """From each checkpoint to the next. Only if `has_every_step` are those single updates."""
    saved, last = run.checkpoints, run.checkpoints[-1]
    reasons, steps = dict(last.left_out), np.array([checkpoint.step for checkpoint in saved])
    shapes = scope.select({name: tensor.shape for name, tensor in last.weights.items()}, reasons)
    groups = pack(shapes, lambda name: last.weights[name].dtype == "float64")
    chunks = _group_by_group(groups, lambda i, n: saved[i].weights[n].read(), steps)
    return Trajectory(
        shapes,
        chunks,
        len(saved) - 1,
        reasons,
        list(run.notes),
        where=lambda step: str(saved[np.searchsorted(steps, step, "right") - 1].path),
    )


def _chunk(group: Group, steps: np.ndarray, w: np.ndarray, last: bool = False) -> Chunk:
    return Chunk(group, steps, Updates(w[:-1], w[1:], group.parts), last=last)


def _group_by_group(
    groups: Sequence[Group], read: Callable[[int, str], np.ndarray], numbers: np.ndarray
) -> Iterator[Chunk]:
    """For weights that can be read in any order. Only one group is ever in memory."""
    steps = len(numbers) - 1
    for group in groups:
        if len(group.names) == 1 and group.width > CHUNK // 16:
            rows = (
                np.require(read(i, group.names[0]), requirements=["C", "A"]).reshape(1, -1)
                for i in range(steps + 1)
            )
            for i, pair in enumerate(itertools.pairwise(rows), 1):
                before, after = (row.astype(np.result_type(*pair), copy=False) for row in pair)
                updates = Updates(before, after, group.parts)
                yield Chunk(group, numbers[i : i + 1], updates, last=i == steps)
            continue
        height = min(steps, max(1, CHUNK // group.width))
        w = np.empty((height + 1, group.width), read(steps, group.names[0]).dtype)
        np.concatenate([read(0, name) for name in group.names], axis=None, out=w[0])
        for done in range(0, steps, height):
            count = min(height, steps - done)
            for i in range(1, count + 1):
                np.concatenate([read(done + i, name) for name in group.names], axis=None, out=w[i])
            yield _chunk(
                group,
                numbers[done + 1 : done + count + 1],
                w[: count + 1],
                last=done + count == steps,
            )
            w[0] = w[count]


def _step_by_step(
    groups: Sequence[Group], first: dict[str, Any], rest: Iterator[dict[str, Any]], reference: bool
) -> Iterator[Chunk]:
    """For states that come once. Each is copied at once: it may be the live model's memory."""
    height = max(1, min(CHUNK // sum(group.width for group in groups), 1 << 12))
    buffers = [np.empty((height + 1, g.width), as_floats(first[g.names[0]]).dtype) for g in groups]

    def fill(row: int, state: dict[str, Any]) -> None:
        for group, w in zip(groups, buffers, strict=True):
            np.concatenate([as_floats(state[name]) for name in group.names], axis=None, out=w[row])

    fill(0, first)
    began, done, state = _grid_of(first), 0, first
    while True:
        count = 0
        for count, state in enumerate(itertools.islice(rest, height), 1):
            fill(count, state)
        if not count:
            break
        for group, w in zip(groups, buffers, strict=True):
            yield _chunk(group, done + np.arange(1, count + 1), w[: count + 1])
            w[0] = w[count]
        done += count
    if not done:
        raise InputError(f"the source has one state dict: {_TOO_SHORT}")
    if reference and began and began == _grid_of(state):
        raise _no_reference(began)


def _as_state(item: Any, index: int) -> dict[str, Any]:
    if isinstance(item, Mapping):
        state = {str(k): v for k, v in item.items() if is_tensor(v) or hasattr(v, "dtype")}
    else:
        state = {"weights": item if hasattr(item, "dtype") else np.asarray(item)}
    if not any(map(is_float, state.values())):
        raise InputError(
            f"item {index} of the source ({type(item).__name__}) holds no floating-point tensors: "
            "pass model.state_dict(), or an array, for each step"
        )
    return state


def lazy_tensors(state: dict[str, Any]) -> dict[str, LazyTensor]:
    return {
        name: LazyTensor(tuple(x.shape), dtype_name(x), lambda x=x: as_floats(x))  # type: ignore[misc]
        for name, x in state.items()
    }


def non_weights(state: dict[str, Any]) -> dict[str, str]:
    owners: dict[object, str] = {}
    ties = {}
    for name, x in state.items():
        place = (
            (x.device, x.data_ptr(), x.stride()) if is_tensor(x) else x.__array_interface__["data"]
        )
        if x.shape and owners.setdefault((place, tuple(x.shape)), name) != name:
            ties[name] = TIED + owners[place, tuple(x.shape)]
    untied = lazy_tensors({name: x for name, x in state.items() if name not in ties})
    return ties | left_out([RawCheckpoint(path=Path(), layout="memory", tensors=untied)])


def _grid_of(state: dict[str, Any]) -> str | None:
    weights = lazy_tensors(state)
    declared = any(w.dtype not in ("float32", "float64") for w in weights.values())
    if not declared and sum(w.size for w in weights.values()) < _TELLING:
        return None
    return model_format(weights.values())


def _storage(
    first: dict[str, Any], last: dict[str, Any], reference: bool
) -> tuple[str, str] | None:
    fmt = _grid_of(last)
    if not reference:
        return fmt or "fp32", "nearest"
    # A reference may well start from bf16 weights, so both ends must be on the grid.
    if fmt and fmt == _grid_of(first):
        raise _no_reference(fmt)
    return None


def _no_reference(fmt: str) -> InputError:
    return InputError(
        f"the source holds {fmt} values, so the updates that rounding lost are already gone and it "
        "is no fp32 reference: audit tells which weights stopped, and preflight forecasts from "
        "the weights and a schedule"
    )
