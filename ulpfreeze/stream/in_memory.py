"""Trajectories of weights in memory: an array, or a state dict for each step."""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.types import Updates
from ulpfreeze.stream.chunks import CHUNK, Chunk, Group, Storage, Trajectory, pack
from ulpfreeze.stream.non_weights import leave_out_non_weights, refuse_quantized
from ulpfreeze.stream.precision import MAX_TENSORS_CHECKED, model_format
from ulpfreeze.stream.tensor_names import Scope
from ulpfreeze.support.arrays import (
    Array,
    LazyTensor,
    as_floats,
    dtype_name,
    is_float,
    is_tensor,
    named_arrays,
)

Arrays = dict[str, Array]

_TOO_SHORT = "a trajectory needs the weights before and after at least one step"
# Fewer values may all fit a low-precision format only because someone typed them in.
_MIN_COORDINATES = 256


def from_memory(source: object, scope: Scope, reference: bool = True) -> Trajectory:
    """Turn an array, or a state dict for each step, into a trajectory.

    With `reference`, weights in low precision are refused. Without it, the trajectory's `storage`
    says which format they are in.
    """
    if hasattr(source, "ndim"):
        return _from_array(cast(Array, source), scope, reference)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            f"cannot predict from one {type(source).__name__}: pass paths, a recording, an array "
            "or a state dict for each step; preflight takes a single set of weights"
        )
    return _from_states(source, scope, reference)


def _from_array(source: Array, scope: Scope, reference: bool) -> Trajectory:
    """Read an array or tensor of shape (steps + 1, coordinates...)."""
    if not is_float(source):
        raise InputError(f"the array holds {dtype_name(source)}: pass float32 or float64 weights")
    if source.ndim < 1 or len(source) < 2:
        raise InputError(
            f"the array has shape {tuple(source.shape)}, not (steps + 1, coordinates): {_TOO_SHORT}"
        )
    shapes = scope.select({"weights": tuple(source.shape[1:])}, {})
    storage = _storage({"weights": source[0]}, {"weights": source[-1]}, reference)
    group, steps = Group.whole(shapes), len(source) - 1

    def chunks() -> Iterator[Chunk]:
        # Rows that need no conversion can go in longer chunks, which share more of their reads.
        is_view = isinstance(source, np.ndarray) and source.flags.c_contiguous
        rows = max(1, min((256 if is_view else 4) * CHUNK // group.width, 1 << 15))
        for start in range(0, steps, rows):
            w = np.require(as_floats(source[start : start + rows + 1]), requirements=["C", "A"])
            step_numbers, last = start + np.arange(1, len(w)), start + rows >= steps
            yield _chunk(group, step_numbers, w.reshape(len(w), -1), last)

    return Trajectory(shapes, chunks(), steps, storage=storage, where="row {} of the array".format)


def _from_states(source: Iterable[object], scope: Scope, reference: bool) -> Trajectory:
    """Read state dicts or bare arrays: the initial weights, and then those after each step."""
    states = map(_as_state, source, itertools.count())
    initial = next(states, None)
    if initial is None:
        raise InputError(f"the source is empty: {_TOO_SHORT}")
    weights, left_out = state_weights(initial)
    shapes = scope.select({name: tuple(x.shape) for name, x in weights.items()}, left_out)
    initial_names, expected_shapes = set(initial), list(shapes.values())
    groups = pack(shapes, lambda name: dtype_name(initial[name]) == "float64")

    def checked(state: Arrays, i: int) -> Arrays:
        if new := sorted(name for name in state.keys() - initial_names if is_float(state[name])):
            raise InputError(f"state dict {i} has {new[0]!r}, which the first lacks: use one model")
        if list(state) == list(shapes) and [x.shape for x in state.values()] == expected_shapes:
            return state
        for name, shape in shapes.items():
            if name not in state or state[name].shape != shape:
                actual = f"shape {tuple(state[name].shape)}" if name in state else "no such tensor"
                raise InputError(
                    f"{name!r} has shape {shape} at first, but state dict {i} has {actual}: "
                    "use the states of one model"
                )
        return {name: state[name] for name in shapes}

    rest = map(checked, states, itertools.count(1))
    start = checked(initial, 0)
    where = "state dict {}".format
    if not isinstance(source, list | tuple):
        chunks = _step_by_step(groups, start, rest, reference)
        storage = None if reference else _storage(start, start, reference)
        return Trajectory(shapes, chunks, None, left_out, storage=storage, where=where)
    all_states = [start, *rest]
    if len(all_states) < 2:
        raise InputError(f"the source has one state dict: {_TOO_SHORT}")
    storage, steps = _storage(all_states[0], all_states[-1], reference), np.arange(len(all_states))
    chunks = group_chunks(
        groups,
        lambda i, name: as_floats(all_states[i][name]),
        lambda i, names, row: _fill(all_states[i], names, row),
        steps,
    )
    return Trajectory(shapes, chunks, len(all_states) - 1, left_out, storage=storage, where=where)


def _fill(state: Arrays, names: Sequence[str], row: np.ndarray) -> None:
    """Copy the named tensors side by side into `row`."""
    arrays = [x if type(x) is np.ndarray else as_floats(x) for x in map(state.__getitem__, names)]
    np.concatenate(arrays, axis=None, out=row)


def _chunk(group: Group, steps: np.ndarray, w: np.ndarray, last: bool = False) -> Chunk:
    return Chunk(group, steps, Updates(w[:-1], w[1:], group.parts), last=last)


def group_chunks(
    groups: Sequence[Group],
    read: Callable[[int, str], np.ndarray],
    fill: Callable[[int, Sequence[str], np.ndarray], object],
    step_numbers: np.ndarray,
) -> Iterator[Chunk]:
    """Yield chunks from weights that can be read in any order, with one group in memory at a time.

    `read(i, name)` returns one tensor of the i-th state, and `fill(i, names, row)` copies several
    side by side into `row`. `step_numbers` holds the step of each state.
    """
    steps = len(step_numbers) - 1
    for group in groups:
        if len(group.names) == 1 and group.width > CHUNK // 16:
            rows = (
                np.require(read(i, group.names[0]), requirements=["C", "A"]).reshape(1, -1)
                for i in range(steps + 1)
            )
            for i, pair in enumerate(itertools.pairwise(rows), 1):
                before, after = (row.astype(np.result_type(*pair), copy=False) for row in pair)
                updates = Updates(before, after, group.parts)
                yield Chunk(group, step_numbers[i : i + 1], updates, last=i == steps)
            continue
        steps_per_chunk = min(steps, max(1, CHUNK // group.width))
        w = np.empty((steps_per_chunk + 1, group.width), read(steps, group.names[0]).dtype)
        fill(0, group.names, w[0])
        for done in range(0, steps, steps_per_chunk):
            count = min(steps_per_chunk, steps - done)
            for i in range(1, count + 1):
                fill(done + i, group.names, w[i])
            end = done + count
            yield _chunk(group, step_numbers[done + 1 : end + 1], w[: count + 1], last=end == steps)
            w[0] = w[count]


def _step_by_step(
    groups: Sequence[Group], initial: Arrays, rest: Iterator[Arrays], reference: bool
) -> Iterator[Chunk]:
    """Yield chunks from an iterator. States are copied at once: they may be a live model's."""
    steps_per_chunk = max(1, min(CHUNK // sum(group.width for group in groups), 1 << 12))
    dtypes = {group: as_floats(initial[group.names[0]]).dtype for group in groups}
    buffers = {
        group: np.empty((steps_per_chunk + 1, group.width), dtypes[group]) for group in groups
    }

    def fill(row: int, state: Arrays) -> None:
        for group, w in buffers.items():
            _fill(state, group.names, w[row])

    fill(0, initial)
    initial_format, done, state = _low_precision_format(initial), 0, initial
    while True:
        count = 0
        for count, state in enumerate(itertools.islice(rest, steps_per_chunk), 1):
            fill(count, state)
        if not count:
            break
        for group, w in buffers.items():
            yield _chunk(group, done + np.arange(1, count + 1), w[: count + 1])
            w[0] = w[count]
        done += count
    if not done:
        raise InputError(f"the source has one state dict: {_TOO_SHORT}")
    if reference and initial_format and initial_format == _low_precision_format(state):
        raise _not_a_reference_error(initial_format)


def _as_state(item: object, index: int) -> Arrays:
    if isinstance(item, Mapping):
        state = named_arrays(item)
    else:
        state = {"weights": cast(Array, item) if hasattr(item, "dtype") else np.asarray(item)}
    if not any(map(is_float, state.values())):
        raise InputError(
            f"item {index} of the source ({type(item).__name__}) holds no floating-point tensors: "
            "pass model.state_dict(), or an array, for each step"
        )
    return state


def state_weights(state: Arrays) -> tuple[Arrays, dict[str, str]]:
    """Return a state dict's weights, and the reason why each other tensor is left out."""
    left_out: dict[str, str] = {}
    tensors = {name: LazyTensor.of(x, _memory_key(x)) for name, x in state.items()}
    leave_out_non_weights(tensors, left_out)
    refuse_quantized("the state dict", tensors, left_out)
    return {name: x for name, x in state.items() if name not in left_out}, left_out


def _memory_key(x: Array) -> Hashable | None:
    """Return a key that is equal for arrays that share their memory; None for a scalar."""
    address: Hashable
    if is_tensor(x):
        address = x.device, x.data_ptr(), x.stride()
    elif isinstance(x, np.ndarray):
        address = x.ctypes.data
    else:  # NumPy may copy another library's array, and give the next copy the same address
        address = id(x)
    return (address, tuple(x.shape)) if x.shape else None


def _low_precision_format(state: Arrays) -> str | None:
    """Return the low-precision format that the weights are in, or None for full precision."""
    largest = heapq.nlargest(MAX_TENSORS_CHECKED, state.values(), lambda x: math.prod(x.shape))
    weights = [LazyTensor.of(x) for x in largest]
    has_low_precision_dtype = any(w.dtype not in ("float32", "float64") for w in weights)
    if not has_low_precision_dtype and sum(w.size for w in weights) < _MIN_COORDINATES:
        return None
    return model_format(weights)


def _storage(initial: Arrays, last: Arrays, reference: bool) -> Storage | None:
    fmt = _low_precision_format(last)
    if not reference:
        return Storage(fmt or "fp32")
    # An fp32 run may start from bf16 weights, so refuse only if the last weights are bf16 too.
    if fmt and fmt == _low_precision_format(initial):
        raise _not_a_reference_error(fmt)
    return None


def _not_a_reference_error(fmt: str) -> InputError:
    return InputError(
        f"the source holds {fmt} values, so the updates that rounding lost are already gone and it "
        "cannot serve as an fp32 reference run: use audit to see which weights did not change, or "
        "preflight to forecast from the weights and a schedule"
    )
