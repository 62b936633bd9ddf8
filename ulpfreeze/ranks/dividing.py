"""Reading a run's tensors on several ranks, to the very sums that one process gets."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Run
from ulpfreeze.checkpoints.trajectories import from_state
from ulpfreeze.ranks.job import Job
from ulpfreeze.replay.mantissas import Runs
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay
from ulpfreeze.replay.tally import _GroupSums
from ulpfreeze.stream.chunks import Chunk, Group, Scope, Trajectory, pack
from ulpfreeze.stream.in_memory import from_run
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.lazy import LazyTensor

if TYPE_CHECKING:
    from ulpfreeze.forecast.samples import Sampler

_SUMS = ("columns", "steps", "lr", "largest", "sweep", "trained")


def replay_run(job: Job, run: Run, trajectory: Trajectory, options: Options) -> Replay:
    """`Replay.of(trajectory, options)`, where `trajectory` is `dense.from_run(run, ...)`."""
    *earlier, last = run.checkpoints
    groups = pack(trajectory.shapes, lambda name: last.weights[name].dtype == "float64")
    replay = _prepare(trajectory, groups, options)

    def work(i: int) -> dict[str, Any]:
        only = replace(last, weights={name: last.weights[name] for name in groups[i].names})
        chunks = from_run(replace(run, checkpoints=[*earlier, only]), Scope()).chunks
        return _count(job, replay, groups[i], chunks)

    plan = _plan(run.checkpoints, trajectory.shapes, options)
    results = job.divide([group.width for group in groups], work, plan)
    for group, result in zip(groups, results, strict=True):
        _take(replay, group, result)
    return replay


def read_checkpoints(
    job: Job, shown: list[Checkpoint], counted: dict[str, Shape], sampler: Sampler, options: Options
) -> Replay | None:
    """Replay the last steps of the `counted` tensors, and give `sampler` all that it would read.

    What is left to rank 0, the forecast, does not grow with the tensors' sizes.
    """
    # With a reader that reads nothing, the chunks tell only how one process groups the tensors.
    trajectory = from_state(shown, counted, _blank)
    groups = list(dict.fromkeys(chunk.group for chunk in trajectory.chunks))
    replay = _prepare(trajectory, groups, options) if groups else None
    items = [group.names for group in groups]
    items += [(name,) for name in sampler.shapes if name not in counted]

    def work(i: int) -> tuple[Any, dict[str, float], list[np.ndarray]]:
        sums, largest = None, {}
        if replay and i < len(groups):
            own = from_state(shown, {name: counted[name] for name in items[i]}, sampler.read)
            sums = _count(job, replay, groups[i], own.chunks)
        else:
            largest = {name: sampler.largest(name) for name in items[i]}
        return sums, largest, [sampler.sample(*which) for which in _sampled(sampler, items[i])]

    costs = [sum(math.prod(sampler.shapes[name]) for name in names) for names in items]
    plan = _plan([*shown, *sampler.checkpoints], sampler.shapes, options)
    for i, (sums, largest, samples) in enumerate(job.divide(costs, work, plan)):
        if replay and sums:
            _take(replay, groups[i], sums)
        sampler.know_largest(largest)
        for (_, tensor, _), values in zip(_sampled(sampler, items[i]), samples, strict=True):
            sampler._taken[id(tensor)] = values
    return replay


def _blank(tensor: LazyTensor) -> np.ndarray:
    return np.zeros(tensor.shape, np.float64 if tensor.dtype == "float64" else np.float32)


def _sampled(
    sampler: Sampler, names: Iterable[str]
) -> Iterable[tuple[str, LazyTensor, Checkpoint]]:
    for name in names:
        for saved in sampler.checkpoints:
            last = saved.last_step.get(name)
            for tensor in (saved.weights[name], *((last.first, last.second) if last else ())):
                if tensor is not None:
                    yield name, tensor, saved


def _plan(checkpoints: Iterable[Checkpoint], shapes: dict[str, Shape], options: Options) -> Any:
    return [saved.step for saved in checkpoints], shapes, repr(replace(options, device=""))


def _prepare(trajectory: Trajectory, groups: Sequence[Group], options: Options) -> Replay:
    """Each rank knows all the groups, in order, since a group's place keys its random bits."""
    replay, size = Replay(trajectory, options), trajectory.size
    replay.tally._groups = {group: _GroupSums(group, Runs.of(group, size)) for group in groups}
    return replay


def _count(job: Job, replay: Replay, group: Group, chunks: Iterable[Chunk]) -> dict[str, Any]:
    for chunk in chunks:
        job.check()
        replay.add(replace(chunk, group=group))
    sums = replay.tally._groups[group]
    kept = {"snapshots": sums.snapshots._kept, "notes": replay.tally.notes}
    return kept | {name: getattr(sums, name) for name in _SUMS}


def _take(replay: Replay, group: Group, counted: dict[str, Any]) -> None:
    sums = replay.tally._groups[group]
    vars(sums).update({name: counted[name] for name in _SUMS})
    sums.snapshots._kept = counted["snapshots"]
    replay.tally.notes = counted["notes"] or replay.tally.notes
