"""Replaying a run's tensors on several ranks, to the very sums that one process gets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ulpfreeze.distributed.job import Job
from ulpfreeze.prediction.mantissas import Runs
from ulpfreeze.prediction.options import Options
from ulpfreeze.prediction.replay import Replay
from ulpfreeze.prediction.tally import _GroupSums
from ulpfreeze.trajectory import dense
from ulpfreeze.trajectory.checkpoint import Run
from ulpfreeze.trajectory.stream import Chunk, Group, Scope, Trajectory, pack

_SUMS = ("steps", "lr", "largest", "sweep", "trained")


def replay_run(job: Job, run: Run, trajectory: Trajectory, options: Options) -> Replay:
    """`Replay.of(trajectory, options)`, where `trajectory` is `dense.from_run(run, ...)`."""
    *earlier, last = run.checkpoints

    def chunks(group: Group) -> Iterable[Chunk]:
        only = replace(last, weights={name: last.weights[name] for name in group.names})
        return dense.from_run(replace(run, checkpoints=[*earlier, only]), Scope()).chunks

    groups = pack(trajectory.shapes, lambda name: last.weights[name].dtype == "float64")
    steps = [checkpoint.step for checkpoint in run.checkpoints]
    return replay_groups(job, trajectory, groups, chunks, options, steps)


def replay_groups(
    job: Job,
    trajectory: Trajectory,
    groups: Sequence[Group],
    chunks: Callable[[Group], Iterable[Chunk]],
    options: Options,
    plan: Any,
) -> Replay:
    """The ranks take whole groups, in one process's order: a group's place keys its random bits."""
    replay = Replay(trajectory, options)
    tally = replay.tally
    tally._groups = {group: _GroupSums(group, Runs.of(group, trajectory.size)) for group in groups}

    def work(i: int) -> dict[str, Any]:
        for chunk in chunks(groups[i]):
            job.check()
            replay.add(replace(chunk, group=groups[i]))
        sums = tally._groups[groups[i]]
        kept = {"columns": sums.columns, "snapshots": sums.snapshots._kept, "notes": tally.notes}
        return kept | {name: getattr(sums, name) for name in _SUMS}

    agreed = [plan, trajectory.shapes, replace(options, device="")]
    results = job.divide([group.width for group in groups], work, agreed)
    for sums, result in zip(tally._groups.values(), results, strict=True):
        sums.snapshots._kept = result.pop("snapshots")
        tally.notes = result.pop("notes") or tally.notes
        vars(sums).update(result)
    return replay
