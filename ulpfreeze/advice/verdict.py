"""From an analysis to the result that users get: with its harm, and its advice."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ulpfreeze.advice import harm
from ulpfreeze.advice.fixes import advise, advise_audit
from ulpfreeze.advice.sampled_updates import SampledUpdates
from ulpfreeze.errors import InputError
from ulpfreeze.formats import get_format
from ulpfreeze.replay.copies import sync_bytes
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import Cause, Prediction, defer_advice


def with_verdict(analysis: Analysis, options: Options) -> Prediction:
    """Each format's `advice` is worked out on first use."""
    prediction, snapshots = analysis.prediction, analysis.snapshots
    if prediction.kind == "audit":
        harm.estimate_audit(prediction)
        if options.master:
            prediction.notes.append("This run keeps no fp32 master, so it is audited instead.")
        for name, result in prediction.items():
            stopped = any(tensor.cause == Cause.ROUNDED for tensor in result.tensors.values())
            if stopped or result.harm in (Harm.MINOR, Harm.SEVERE):
                with suppress(InputError):  # a user's own `Format` has no name that code can use
                    result.advice = advise_audit(get_format(name), analysis.footprint)
    if not snapshots:
        return prediction
    tensors = next(iter(prediction.values())).tensors
    sizes = np.array([shares.size for shares in tensors.values()])
    effects = SampledUpdates([snapshots[name] for name in tensors], sizes)
    for fmt in options.formats:
        result = prediction[fmt.name]
        result.movement_in_ulps = effects.movement_in_ulps(fmt)
        if options.master:
            prediction.master, result.sync_bytes = True, sync_bytes(result, fmt)
            harm.set_harmless(result)
            continue
        steps = result.steps if prediction.forecast_steps is None else prediction.forecast_steps
        harm.estimate(result, fmt, options.rounding, effects, analysis.log_sigma, np.ptp(steps) + 1)
        if options.rounding == "nearest":
            # Copies, since a result that referred to itself would hold the samples until a gc pass.
            copied = replace(prediction, formats={fmt.name: replace(result)})
            defer_advice(result, partial(advise, fmt, copied, effects, options, analysis.footprint))
    return prediction
