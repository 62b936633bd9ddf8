"""Whether weight decay, Adam's second moment and a moving average would be lost too."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from ulpfreeze.analytic.stalls import decay_limits, decay_stalls, ema_stalls
from ulpfreeze.forecast.update_model import UpdateModel, magnitude_ranks, normal_draws
from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels.reference import tensor_scale
from ulpfreeze.results.prediction import Stall

_ENOUGH = 512  # coordinates of a tensor


@dataclass
class Stalls:
    """Counts over the tensors, in one format."""

    fmt: Format
    beta2: float | None
    ema_decay: float | None
    counts: Counter[str] = field(default_factory=Counter)
    decay_rate: float = 0.0  # the largest lr * weight decay

    def add(self, motion: UpdateModel) -> None:
        # A block's scale follows its values, so they keep the whole of their mantissa.
        fmt = get_format(f"m{self.fmt.mantissa_bits}") if self.fmt.block else self.fmt
        grid, scale = replace(fmt, scaled=False), tensor_scale(motion.sample.largest, fmt)
        every = max(1, motion.weights.shape[1] // _ENOUGH)
        scaled = motion.weights[-1, ::every] / np.float64(scale)
        weights = np.clip(scaled, -grid.largest, grid.largest)
        rates, size = motion.rates, motion.sample.size
        if rate := min(rates.peak * motion.decay, 1.0):
            self.decay_rate = max(self.decay_rate, rate)
            self._count("decay", size, decay_stalls(weights, rate, grid))
        if self.ema_decay is not None:
            # The average trails by as far as a weight goes in its memory: at most, at the peak.
            memory = min(1 / (1 - self.ema_decay), rates.at[-1])
            start = min(rates.at[rates.lr.argmax()], rates.at[-1] - memory)
            draws = normal_draws(magnitude_ranks(weights))[0]
            lag = draws * motion.reach(start, start + memory) / scale
            self._count("ema", size, ema_stalls(weights, weights + lag, self.ema_decay, grid))

    def result(self) -> dict[str, Stall]:
        stalls, name = {}, self.fmt.name
        if self.counts["decay of"]:
            share = self.counts["decay"] / self.counts["decay of"]
            text = (
                f"Weight decay shrinks a weight by at most {self.decay_rate:.2g} of itself a step"
            )
            stalls["weight_decay"] = _stall(
                share,
                f"{text}, which {name} loses for {share:.0%} of them wherever it is rounded by "
                "itself, as in torch's AdamW unless fused=True.",
                f"{text}, which {name} keeps for {1 - share:.0%} of them at the peak rate.",
            )
        if self.beta2 is not None:
            share = float(decay_stalls(1 + np.arange(128) / 128, 1 - self.beta2, "bf16").mean())
            text = f"A second moment kept in bf16, at beta2 {self.beta2:g},"
            stalls["second_moment"] = _stall(
                share,
                f"{text} can rise but not decay for {share:.0%} of its values: keep it in fp32, or "
                f"use a beta2 below {1 - decay_limits('bf16').none_stall:.3f}.",
                f"{text} still decays for {1 - share:.0%} of its values.",
            )
        if self.counts["ema of"]:
            share = self.counts["ema"] / self.counts["ema of"]
            text = f"An EMA kept in {name}, at decay {self.ema_decay:g},"
            stalls["ema"] = _stall(
                share,
                f"{text} stops following {share:.0%} of the weights: keep it in fp32.",
                f"{text} follows {1 - share:.0%} of the weights at the peak rate.",
            )
        return stalls

    def _count(self, what: str, size: int, stalled: np.ndarray) -> None:
        self.counts.update({what: round(size * stalled.mean()), f"{what} of": size})


def _stall(share: float, if_so: str, if_not: str) -> Stall:
    return Stall(stalls=share >= 0.5, share=share, description=if_so if share >= 0.5 else if_not)
