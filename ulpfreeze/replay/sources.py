"""Replaying or auditing a whole run, in one process or as tasks that ranks can share."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.checkpoints.trajectories import from_weights, weight_chunks, weight_groups
from ulpfreeze.errors import InputError
from ulpfreeze.replay.audit import Audit
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay
from ulpfreeze.replay.snapshots import GroupSnapshots
from ulpfreeze.replay.tally import Analysis, Sums
from ulpfreeze.stream.chunks import Group, Trajectory, feed
from ulpfreeze.stream.tensor_names import Scope
from ulpfreeze.stream.trace import Trace
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.progress import Advance, Work

ReplayPart = tuple[list[Sums], list[GroupSnapshots]]


def counter_for(trajectory: Trajectory, options: Options) -> Replay | Audit:
    """Return a replay for an fp32 run, and an audit for one whose weights are in low precision."""
    return Audit(trajectory) if trajectory.storage else Replay(trajectory, options)


def analyse(trajectory: Trajectory, options: Options) -> Analysis:
    counter = counter_for(trajectory, options)
    trajectory.feed(counter.add)
    return counter.result(options)


def analyse_trace(path: Path, options: Options, scope: Scope) -> Analysis:
    try:
        file = open(path, "rb", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}; run predict on the machine where the trace "
            "was written"
        ) from None
    with file:
        trace = Trace(file, str(path))
        analysis = analyse(trace.trajectory(scope), options)
    return analysis._replace(running_stats=trace.header.running_stats)


def replay_run(run: SavedRun, options: Options, scope: Scope) -> Work[ReplayPart, Analysis]:
    """Replay a run that has a checkpoint at every step, with one task for each group of tensors."""
    trajectory = from_weights(run, scope)
    groups = weight_groups(run.checkpoints[-1], trajectory.shapes)

    def count(group: Group, advance: Advance) -> ReplayPart:
        replay = Replay(trajectory, options)
        feed(weight_chunks(run, [group]), replay.add, advance)
        return replay.tally.state(), replay.snapshots()

    def finish(parts: list[ReplayPart]) -> Analysis:
        replay = Replay(trajectory, options)
        for sums, snapshots in parts:
            replay.tally.merge(sums)
            replay.merge_snapshots(snapshots)
        return replay.result(options)

    costs = [group.width * (len(run.checkpoints) - 1) for group in groups]
    tasks = [functools.partial(count, group) for group in groups]
    return Work(tasks, costs, finish, describe_inputs(run.checkpoints, trajectory.shapes, options))


def describe_inputs(
    checkpoints: Sequence[Checkpoint], shapes: dict[str, Shape], options: Options
) -> str:
    """Describe everything that decides a task's result, so that ranks can compare their inputs.

    Paths and devices are left out, since they may differ from rank to rank.
    """
    steps = [(checkpoint.step, len(checkpoint.last_updates)) for checkpoint in checkpoints]
    return repr((steps, shapes, replace(options, device="")))
