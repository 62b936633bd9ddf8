"""A forecast from one set of weights, with no reference run."""

import math

from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.checkpoints.trajectories import update_groups
from ulpfreeze.errors import InputError
from ulpfreeze.forecast.assemble import Forecast
from ulpfreeze.forecast.chooser import models_from_spec
from ulpfreeze.forecast.pools import pooled
from ulpfreeze.forecast.samples import CheckpointSampler, GroupSampler, TensorSample
from ulpfreeze.forecast.timeline import Timeline
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.spec.run_spec import RunSpec
from ulpfreeze.support.progress import progress_bar

_MIN_SAMPLE = 4096  # weights of each tensor
_MIN_PEAK_LR = 1e-11  # below it the forecast's float32 loses every update, and sees no harm
_MASTER_NOTE = (
    "The master weights are modelled as a random walk. Gradients that agree from step to step "
    "move them farther, which can double a low share of the change kept in the copy."
)


def forecast_from_weights(spec: RunSpec, weights: Checkpoint, options: Options) -> Analysis:
    shapes = {name: weights.weights[name].shape for name in spec.tensors}
    sampler = CheckpointSampler([weights], shapes, _MIN_SAMPLE)
    timeline = Timeline(spec.schedules, spec.first_step, spec.last_step, sampler.steps, reported=[])
    if (peak := timeline.lrs[spec.schedule].peak) < _MIN_PEAK_LR:
        raise InputError(
            f"The learning rate never exceeds {peak:g}, which is too low to move even fp32 "
            "weights. Check it, and the length of the warm-up."
        )
    taken: dict[str, TensorSample] = {}
    with progress_bar("Reading the weights", sum(map(math.prod, shapes.values()))) as advance:
        for group in update_groups([weights], shapes):
            taken |= GroupSampler(sampler, group).samples()
            advance(group.width)
    pools = pooled({name: taken[name] for name in shapes}, spec, sampler, options)
    chosen = models_from_spec(spec, pools.samples, weights.shapes, timeline)
    forecast = Forecast(
        spec, options, timeline, reported=timeline.steps, sampled=sampler.partial, kind="preflight"
    )
    return forecast.result(chosen, [*([_MASTER_NOTE] if options.master else []), *pools.notes])
