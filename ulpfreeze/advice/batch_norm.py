"""Whether BatchNorm's running statistics stall. docs/checking.md gives the rule."""

import math
from collections.abc import Sequence

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.formats import FORMATS
from ulpfreeze.results.stall import BATCH_NORM, Stall
from ulpfreeze.stream.running_stats import RunningStats

_MAX_ERROR = 0.1  # in a layer's normalized output, whose standard deviation is 1
_DEFAULT_MOMENTUM = 0.1  # torch's
_LOWEST_MOMENTUM = 0.01  # in common use: Keras's default, and that of models ported from it
_FIX = """for layer in model.modules():
    if hasattr(layer, "running_mean"):
        layer.float()"""


def with_batch_norm(
    stalls: dict[str, Stall] | None, layers: Sequence[RunningStats], cast_to: str | None
) -> dict[str, Stall] | None:
    """Add the layers' entry, if they have one. An fp32 model is taken to be cast to `cast_to`."""
    is_cast = any(layer.format is None for layer in layers)
    if cast_to in ("bf16", "fp16"):
        layers = [layer._replace(format=layer.format or cast_to) for layer in layers]
    if not (layers := [layer for layer in layers if layer.format]):
        return stalls
    return (stalls or {}) | {BATCH_NORM: _stall(layers, is_cast)}


def _stall(layers: Sequence[RunningStats], is_cast: bool) -> Stall:
    fmt = layers[0].format
    subject = f"BatchNorm's running statistics, {'if cast to' if is_cast else 'kept in'} {fmt},"
    stalled = [layer.layer for layer in layers if _stalls(layer, _DEFAULT_MOMENTUM)]
    named = stalled or [layer.layer for layer in layers if _stalls(layer, _LOWEST_MOMENTUM)]
    if not named or (is_cast and not stalled):
        description = f"{subject} follow their batches closely enough at their present values."
        return Stall(stalls=False, share=0.0, description=description)

    where = f"in {len(named):,} of {len(layers):,} layers ({abbreviate_names(named)})"
    description = f"{subject} stall {where}, which spoils evaluation and not the training loss."
    if not stalled:
        description = (
            f"{subject} stall {where} if its momentum is as low as {_LOWEST_MOMENTUM:g}, which "
            f"these weights do not show. torch's default of {_DEFAULT_MOMENTUM:g} is safe."
        )
    share = len(stalled) / len(layers)
    return Stall(
        stalls=bool(stalled), share=share, description=description, tensors=named, code=_FIX
    )


def _stalls(layer: RunningStats, assumed_momentum: float) -> bool:
    """A statistic stops within half a ULP over the momentum of its target: `ema_dead_zone`."""
    momentum = assumed_momentum if layer.momentum is None else layer.momentum
    half_ulp = 2.0 ** -(FORMATS[layer.format or "fp32"].mantissa_bits + 1)
    # A relative error in the variance has half of the effect.
    return half_ulp * math.hypot(layer.mean_over_std, 0.5) > _MAX_ERROR * momentum
