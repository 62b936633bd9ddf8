"""A forecast from checkpoints with gaps between them, by the best evidence that they hold."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.checkpoints.trajectories import path_at, update_chunks, update_groups
from ulpfreeze.errors import InputError
from ulpfreeze.forecast.assemble import Forecast
from ulpfreeze.forecast.chooser import EvidenceChooser, untrained
from ulpfreeze.forecast.pools import pooled
from ulpfreeze.forecast.samples import (
    MAX_CHECKPOINTS,
    CheckpointSampler,
    GroupSampler,
    TensorSample,
    spread,
)
from ulpfreeze.forecast.timeline import Timeline
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay, replayed_shares
from ulpfreeze.replay.sources import describe_inputs
from ulpfreeze.replay.tally import Analysis, Sums, Tally
from ulpfreeze.results.prediction import FormatResult
from ulpfreeze.spec.from_checkpoints import SavedWeights, check_trains
from ulpfreeze.spec.run_spec import RunSpec
from ulpfreeze.stream.chunks import Group, Trajectory
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.progress import Advance, Work

# The smallest sample of a tensor, with exact counts to correct it and without.
_MIN_SAMPLE_COUNTED, _MIN_SAMPLE_MODELLED = 512, 2048
_Part = tuple[list[Sums], dict[str, TensorSample]]


def forecast_from_checkpoints(
    spec: RunSpec, weights: SavedWeights, options: Options
) -> Work[_Part, Analysis]:
    _check_options(weights, options)
    last = weights.checkpoints[-1]
    shapes = {name: last.weights[name].shape for name in spec.tensors}
    counted = {}  # the tensors whose rebuilt updates are counted exactly
    if options.rounding == "nearest" and not options.master:
        counted = {name: shape for name, shape in weights.rebuilt.items() if name in shapes}
    min_sample = _MIN_SAMPLE_COUNTED if counted else _MIN_SAMPLE_MODELLED
    sampler = CheckpointSampler(_checkpoints_to_sample(weights), shapes, min_sample)
    steps = [saved.step for saved in weights.stateful or weights.checkpoints if saved.step]
    steps = steps or [spec.first_step]

    def finish(parts: list[_Part]) -> Analysis:
        taken = {name: sample for _, part in parts for name, sample in part.items()}
        left_out = untrained(taken, spec, sampler)
        samples = {name: taken[name] for name in spec.tensors if name not in left_out}
        check_trains(samples, last)
        exact = _exact_counts(parts, counted, options)
        pools = pooled(samples, spec, sampler, options, exact)
        first_step = min(spec.first_step, steps[0])
        timeline = Timeline(spec.schedules, first_step, spec.last_step, sampler.steps, steps)
        chooser = EvidenceChooser(spec, sampler, pools.samples, not weights.low_precision)
        chosen = chooser.choose(timeline, left_out)
        forecast = Forecast(spec, options, timeline, np.array(steps), sampler.partial, exact)
        return forecast.result(chosen, [*_notes(weights, options), *pools.notes])

    tasks, costs = _tasks(weights.stateful, counted, sampler, options)
    return Work(tasks, costs, finish, describe_inputs(weights.checkpoints, shapes, options))


def _check_options(weights: SavedWeights, options: Options) -> None:
    path = weights.checkpoints[-1].path
    if options.method == "carried":
        raise InputError(
            f"{path}: a carried replay needs fp32 weights of every step, and these checkpoints "
            "have gaps or lower precision; drop --method carried, or use record()"
        )
    if weights.low_precision and options.master:
        raise InputError(
            f"{path} holds {weights.low_precision} values, and --master needs the fp32 master "
            "weights: give those, or use `ulpfreeze audit` on these checkpoints"
        )


def _notes(weights: SavedWeights, options: Options) -> list[str]:
    notes = []
    if options.master and (first := weights.checkpoints[0].step):
        notes.append(
            f"The change in the master weights is measured from step {first:,}, the first "
            "checkpoint. `ulpfreeze export BASE TUNED` measures it from the start."
        )
    if fmt := weights.low_precision:
        notes.append(
            f"The weights are saved as {fmt} values, so they are no fp32 reference and do not "
            "show lost updates. Every share here is an estimate from their magnitudes. If the run "
            f"itself was in {fmt}, `ulpfreeze audit` measures which weights stopped changing."
        )
    return notes


def _exact_counts(
    parts: list[_Part], counted: dict[str, Shape], options: Options
) -> dict[str, FormatResult] | None:
    """Merge the tasks' counts. A tensor that is idle at every counted step is left out."""
    tally = Tally()
    tally.merge(sums for state, _ in parts for sums in state)
    if not tally:
        return None
    totals = tally.totals(counted)
    if not totals.trained().any():
        return None
    trained, _ = totals.without_untrained(Reason.NOT_TRAINED)
    return replayed_shares(trained, options)


def _tasks(
    stateful: list[Checkpoint],
    counted: dict[str, Shape],
    sampler: CheckpointSampler,
    options: Options,
) -> tuple[list[Callable[[Advance], _Part]], list[int]]:
    """Return the tasks that read the files, and their costs, so that ranks can share them."""
    trajectory = Trajectory(counted, (), where=path_at(stateful))

    def count(group: Group, advance: Advance) -> _Part:
        replay, sampling = Replay(trajectory, options), GroupSampler(sampler, group)
        for chunk in update_chunks(stateful, group):
            replay.add(chunk)
            sampling.add(chunk)
            advance(group.width)
        largest = replay.tally.totals().largest()
        return replay.tally.state(), sampling.samples(list(largest.values()))

    def sample(group: Group, advance: Advance) -> _Part:
        advance(group.width)
        return [], GroupSampler(sampler, group).samples()

    tasks: list[Callable[[Advance], _Part]] = []
    costs = []
    for group in update_groups([*stateful, *sampler.checkpoints], counted):
        tasks.append(partial(count, group))
        costs.append(group.width * len(stateful))
    others = {name: shape for name, shape in sampler.shapes.items() if name not in counted}
    for group in update_groups(sampler.checkpoints, others):
        tasks.append(partial(sample, group))
        costs.append(group.width)
    return tasks, costs


def _checkpoints_to_sample(weights: SavedWeights) -> list[Checkpoint]:
    """Prefer those with optimizer state. Others add something only before or after them."""
    every, stateful = weights.checkpoints, weights.stateful
    if not stateful:
        return spread(every, MAX_CHECKPOINTS)
    first = next(i for i, saved in enumerate(every) if saved is stateful[0])
    last = next(i for i, saved in enumerate(every) if saved is stateful[-1])
    spare = max(MAX_CHECKPOINTS - len(stateful), 2)
    before = spread(every[:first][::-1], spare // 2)[::-1]
    after = spread(every[last + 1 :], spare - len(before))
    return [*before, *spread(stateful, MAX_CHECKPOINTS - len(before) - len(after)), *after]
