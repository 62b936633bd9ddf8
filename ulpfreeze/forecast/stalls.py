"""Whether rounding also loses weight decay, Adam's second moment, or a moving average."""

from dataclasses import dataclass, replace

import numpy as np

from ulpfreeze.analytic.stalls import decay_limits, decay_stalls, ema_stalls
from ulpfreeze.forecast.update_model import UpdateModel, magnitude_ranks, normal_draws
from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels.reference import tensor_scale
from ulpfreeze.results.stall import EMA, Stall
from ulpfreeze.spec.run_spec import RunSpec

_SAMPLE = 512  # weights of each tensor
_STALLS_FROM = 0.5  # the stalled share that counts as a stall
_EMA_FIX = "average = AveragedModel(model, multi_avg_fn=ulpfreeze.optim.ema({}))"


@dataclass
class _Count:
    stalled: int = 0
    total: int = 0

    def add(self, size: int, sample_stalls: np.ndarray) -> None:
        self.stalled += round(size * sample_stalls.mean())
        self.total += size


class StallCounter:
    """Counts over the tensors, in one format.

    Unless the optimizer rounds to `nearest`, only the moving average is counted: it is updated
    outside the optimizer.
    """

    def __init__(self, fmt: Format, spec: RunSpec, beta2: float | None, nearest: bool) -> None:
        self._fmt, self._ema_decay, self._nearest = fmt, spec.ema_decay, nearest
        self._beta2 = beta2 if nearest else None
        self._maybe_bf16_state = not spec.trainer or spec.trainer.precision.state_format == "bf16"
        self._decay, self._ema = _Count(), _Count()
        self._largest_shrink = 0.0  # lr * weight decay

    def add(self, model: UpdateModel) -> None:
        # A block's scale follows its values, so they keep the whole of their mantissa.
        fmt = get_format(f"m{self._fmt.mantissa_bits}") if self._fmt.block else self._fmt
        grid, scale = replace(fmt, scaled=False), tensor_scale(model.sample.largest, fmt)
        stride = max(1, model.weights.shape[1] // _SAMPLE)
        scaled = model.weights[-1, ::stride] / np.float64(scale)
        weights = np.clip(scaled, -grid.largest, grid.largest)
        lrs, size = model.lrs, model.sample.size
        if self._nearest and (shrink := min(lrs.peak * model.weight_decay, 1.0)):
            self._largest_shrink = max(self._largest_shrink, shrink)
            self._decay.add(size, decay_stalls(weights, shrink, grid))
        if self._ema_decay is not None:
            # The average lags by as far as a weight moves within its window, most at the peak lr.
            window = min(1 / (1 - self._ema_decay), lrs.at[-1])
            start = min(lrs.at[lrs.lr.argmax()], lrs.at[-1] - window)
            draws = normal_draws(magnitude_ranks(weights))[0]
            lag = draws * model.rms_distance(start, start + window) / scale
            self._ema.add(size, ema_stalls(weights, weights + lag, self._ema_decay, grid))

    def result(self) -> dict[str, Stall] | None:
        """Return None for a run that has no weight decay, no second moment and no average."""
        if not (self._decay.total or self._ema.total) and self._beta2 is None:
            return None
        stalls, name = {}, self._fmt.name
        if self._decay.total:
            share = self._decay.stalled / self._decay.total
            text = f"Weight decay shrinks a weight by at most {self._largest_shrink:.2g} of itself"
            stalls["weight_decay"] = _stall(
                share,
                f"{text} per step. {name} loses that for {share:.0%} of the weights if the decay "
                "is rounded separately, as in torch's AdamW unless fused=True.",
                f"{text} per step. {name} keeps that for {1 - share:.0%} of the weights at the "
                "peak learning rate.",
            )
        if self._beta2 is not None and self._maybe_bf16_state:
            share = float(decay_stalls(1 + np.arange(128) / 128, 1 - self._beta2, "bf16").mean())
            text = f"Adam's second moment, if kept in bf16 with beta2 {self._beta2:g},"
            stalls["second_moment"] = _stall(
                share,
                f"{text} can rise but not decay for {share:.0%} of its values: keep it in fp32, or "
                f"use a beta2 below {1 - decay_limits('bf16').none_stall:.3f}.",
                f"{text} still decays for {1 - share:.0%} of its values.",
            )
        if self._ema.total:
            share = self._ema.stalled / self._ema.total
            text = f"An EMA kept in {name}, at decay {self._ema_decay:g},"
            stall = stalls[EMA] = _stall(
                share,
                f"{text} stops following {share:.0%} of the weights.",
                f"{text} follows {1 - share:.0%} of the weights at the peak learning rate.",
            )
            if stall.stalls and name in ("bf16", "fp16"):
                stall.code = _EMA_FIX.format(self._ema_decay)
        return stalls


def _stall(share: float, if_stalled: str, otherwise: str) -> Stall:
    stalls = share >= _STALLS_FROM
    return Stall(stalls=stalls, share=share, description=if_stalled if stalls else otherwise)
