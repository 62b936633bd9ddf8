"""The fixes for a freeze, and the cheapest that suffices. docs/remedies.md gives the rules."""

import glob
from collections.abc import Iterator
from typing import Any

import numpy as np

from ulpfreeze.advice import snippets
from ulpfreeze.advice.harm import NOISE_LIMIT, gain_lost, importance
from ulpfreeze.advice.sampled_updates import SampledUpdates, ratio, update_lost
from ulpfreeze.advice.stacks import as_advice
from ulpfreeze.formats import FORMATS, Format, get_format
from ulpfreeze.kernels.types import MANTISSAS, kahan_format
from ulpfreeze.replay.options import Options
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import Advice, Fix, Prediction, tensor_sizes
from ulpfreeze.rules.base import Footprint
from ulpfreeze.stream.tensor_names import family, matches

_MASTER = 4  # bytes


def advise(
    fmt: Format,
    prediction: Prediction,
    effects: SampledUpdates,
    options: Options,
    footprint: Footprint,
) -> Advice:
    return as_advice(list(_Adviser(fmt, prediction, effects, options).fixes()), fmt, footprint)


def advise_audit(fmt: Format, footprint: Footprint) -> Advice:
    """The fixes that lose no update whatever its size, which an audit does not see."""
    remedies = {
        "stochastic": ("stochastic rounding", 0.0, snippets.rounded(fmt.name, "stochastic")),
        "master": (
            "master weights from step 1",
            _MASTER,
            snippets.low_precision(fmt.name, "master_from=1"),
        ),
    }
    fixes = [
        Fix(
            kind=kind,
            description=description,
            bytes_per_parameter=fmt.bits / 8 + extra,
            delivered_progress=1.0,
            worst_tensor_progress=1.0,
            suffices=True,
            code=code["loop"],
            code_for=code,
        )
        for kind, (description, extra, code) in remedies.items()
    ]
    return as_advice(fixes, fmt, footprint)


class _Adviser:
    def __init__(
        self, fmt: Format, prediction: Prediction, effects: SampledUpdates, options: Options
    ) -> None:
        self.result = result = prediction[fmt.name]
        self.fmt, self.names, self.effects, self.options = (
            fmt,
            list(result.tensors),
            effects,
            options,
        )
        self.bytes, self.overflows = fmt.bits / 8, effects.overflows(fmt)
        self.steps, self.rates = result.steps, prediction.lr
        if prediction.forecast_steps is not None:
            self.steps, self.rates = prediction.forecast_steps, prediction.forecast_lr
        self.sizes = sizes = np.array([shares.size for shares in result.tensors.values()])
        progress = (shares.delivered_progress for shares in result.tensors.values())
        self.progress = np.array([1.0 if p is None else p for p in progress])
        self.intended = effects.intended.sum(axis=0)
        self.weight = ratio(self.intended * len(sizes), self.intended.sum()) / len(sizes)
        self.importance = importance(tensor_sizes(result))
        self.losses = effects.losses(fmt) * self.importance  # of the model's way
        self.shortfall = self.losses.sum(axis=0)

    def fixes(self) -> Iterator[Fix]:
        way_lost, delivered = self.shortfall.sum(), self.result.delivered_progress
        nothing = self._fix(
            "none", "change nothing", self.bytes, self.progress, way_lost, None, delivered
        )
        nothing.harm, nothing.gain_lost = self.result.harm, self.result.gain_lost
        nothing.suffices = nothing.harm == Harm.NONE
        yield nothing
        if nothing.suffices:
            return
        yield from self._roundings()
        yield self._longer_mantissa()
        yield self._keep_fp32("fp32-tensors", self._enough_tensors())
        if self.options.budget is not None:
            yield self._keep_fp32("fp32-budget", self._within_budget(self.options.budget))
        yield from self._lr_floor()
        yield self._masters()

    def _fix(
        self,
        kind: str,
        description: str,
        cost: float,
        progress: np.ndarray,
        way_lost: float,
        code: dict[str, str] | None,
        overall: float | None = None,
        viable: bool | None = None,
        **details: Any,
    ) -> Fix:
        overall = float(self.weight @ progress) if overall is None else overall
        viable = not self.overflows.any() if viable is None else viable
        lost = gain_lost(way_lost) if viable else None
        harm = Harm.UNDETERMINED if lost is None else Harm.of(lost)
        return Fix(
            kind=kind,
            description=description,
            bytes_per_parameter=float(cost),
            delivered_progress=overall,
            worst_tensor_progress=float(progress.min()),
            suffices=harm is Harm.NONE,
            harm=harm.value,
            gain_lost=lost,
            code=code["loop"] if code else "",
            code_for=code,
            **details,
        )

    def _by_tensor(self, applied: np.ndarray) -> np.ndarray:
        return ratio(applied.sum(axis=0), self.intended)

    def _way_lost(self, fmt: Format, stretch: np.ndarray | None = None) -> float:
        return float(self.effects.losses(fmt, stretch).sum(axis=0) @ self.importance)

    def _roundings(self) -> Iterator[Fix]:
        variance, kahan = self.effects.remedies(self.fmt)
        noise = self.effects.summed_noise(variance, np.ptp(self.steps) + 1)
        amount = f"{noise * 100:.2g}%" if noise < 0.1 else f"{noise:.0%}"
        yield self._fix(
            "stochastic",
            f"stochastic rounding (its noise sums to {amount} of the weights)",
            self.bytes,
            np.ones_like(self.progress),
            0.0,
            snippets.rounded(self.fmt.name, "stochastic"),
            viable=noise <= NOISE_LIMIT and not self.overflows.any(),
            noise_to_signal=float(np.sqrt(ratio(variance.sum(), self.intended.sum()))),
        )
        cost = self.bytes + kahan_format(self.fmt).bits / 8
        code = snippets.rounded(self.fmt.name, "kahan")
        way_lost = update_lost(kahan, self.effects.intended).sum(axis=0) @ self.importance
        yield self._fix("kahan", "Kahan summation", cost, self._by_tensor(kahan), way_lost, code)

    def _longer_mantissa(self) -> Fix:
        lengths = range(min(self.fmt.mantissa_bits + 1, MANTISSAS), MANTISSAS + 1)
        halves = [f for f in (FORMATS["bf16"], FORMATS["fp16"]) if f.mantissa_bits in lengths]
        formats = [*halves, *(get_format(f"m{m}") for m in lengths)]
        applied = self.effects.nearest(formats).applied
        for i, fmt in enumerate(formats):
            # Hardware has nothing between 16 bits and 32.
            stored = fmt if fmt in halves else FORMATS["fp32"]
            fix = self._fix(
                "mantissa",
                f"a longer mantissa: {fmt.mantissa_bits} bits, stored as {stored.name}",
                stored.bits / 8,
                self._by_tensor(applied[..., i]),
                way_lost := self._way_lost(fmt),
                snippets.cast(stored),
                viable=self.effects.largest.max() <= fmt.largest,
                format=fmt.name,
            )
            if fix.suffices and _safely_none(way_lost):
                break
        return fix

    def _enough_tensors(self) -> np.ndarray:
        """Those that overflow, then those that win back the most for each byte."""
        in_fp32 = self.overflows.copy()
        left = self.shortfall[~in_fp32].sum()
        for i in np.argsort(-self.shortfall / self.sizes):
            if _safely_none(left):
                break
            left -= self.shortfall[i] * (not in_fp32[i])
            in_fp32[i] = True
        return in_fp32

    def _within_budget(self, budget: float) -> np.ndarray:
        """The tensors that win back the most progress within `budget` bytes: a knapsack."""
        from scipy.optimize import Bounds, LinearConstraint, milp

        gain, room = self.weight * np.maximum(1 - self.progress, 0), budget // _MASTER
        useful = (gain > 0) & (self.sizes <= room)
        if self.sizes[useful].sum() <= room:
            return useful
        solution = milp(
            -gain[useful] / gain[useful].max() * 1e3,
            integrality=1,
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(self.sizes[useful][None], 0, room),
            options={"time_limit": 10, "mip_rel_gap": 1e-6},
        )
        in_fp32 = np.zeros_like(useful)
        in_fp32[useful] = solution.x > 0.5
        while self.sizes[in_fp32].sum() > room:  # the solver's tolerance is not the user's
            in_fp32[np.flatnonzero(in_fp32)[gain[in_fp32].argmin()]] = False
        return in_fp32

    def _keep_fp32(self, kind: str, in_fp32: np.ndarray) -> Fix:
        names = [name for name, keep in zip(self.names, in_fp32, strict=True) if keep]
        extra = _MASTER * self.sizes[in_fp32].sum()
        option = f"keep_fp32={_patterns(names, self.names)!r}"
        which = "within the budget, " if kind == "fp32-budget" else ""
        return self._fix(
            kind,
            f"{which}{len(names):,} of {len(in_fp32):,} tensors in fp32",
            self.bytes + extra / self.sizes.sum(),
            np.where(in_fp32, 1, self.progress),
            self.shortfall[~in_fp32].sum(),
            snippets.low_precision(self.fmt.name, option, names_tensors=True),
            viable=not (self.overflows & ~in_fp32).any(),
            tensors=names,
        )

    def _lr_floor(self) -> Iterator[Fix]:
        """The lowest floor under which the model does not freeze, if it now does."""
        if self.rates is None or not np.isfinite(self.rates).all():
            return
        peak, shown = self.rates.max(), self.effects.steps
        rates = np.interp(shown, self.steps, self.rates)
        decaying = (shown > self.steps[self.rates.argmax()]) & (rates > 0)
        if not decaying.any() or self.rates[-1] >= peak:
            return
        last = np.flatnonzero(decaying)[-1]
        for floor in np.geomspace(max(self.rates[-1], peak / 100), peak, 13)[1:]:
            raised = np.maximum(ratio(np.full_like(rates, floor), rates), 1)
            stretch = np.where(decaying, raised, 1)
            counts = self.effects.nearest([self.fmt], stretch)
            if counts.frozen[last].sum() < self.options.threshold * self.sizes.sum():
                break
        applied, intended = counts.applied[..., 0].sum(axis=0), counts.intended.sum(axis=0)
        yield self._fix(
            "lr-floor",
            f"an lr floor of {floor:.2g}, which changes the recipe",
            self.bytes,
            ratio(applied, intended),
            self._way_lost(self.fmt, stretch),
            snippets.lr_floor(floor),
            float(ratio(applied.sum(), intended.sum())),
            min_lr=float(f"{floor:.2g}"),
        )

    def _masters(self) -> Fix:
        """Master weights from the latest step that suffices."""
        before = np.cumsum([0, *self.losses.sum(axis=1)[:-1]])
        k = int(np.argmin([*map(_safely_none, before), False])) - 1
        step = int(self.effects.steps[k]) if k else 1
        # The sample tells what part of each tensor's loss comes before the step, and no more.
        applied = self.effects.nearest([self.fmt]).applied[..., 0]
        lost = np.maximum(self.effects.intended - applied, 0)
        progress = 1 - (1 - self.progress) * ratio(lost[:k].sum(axis=0), lost.sum(axis=0)) * (k > 0)
        description = f"master weights from step {step:,}"
        code = snippets.low_precision(self.fmt.name, f"master_from={step}")
        cost = self.bytes + _MASTER
        return self._fix("master", description, cost, progress, before[k], code, step=step)


def _safely_none(way_lost: float) -> bool:
    """Even if no other weight made up for the loss. A search finds the calibration's weak spots."""
    return Harm.of(way_lost) is Harm.NONE


def _patterns(chosen: list[str], everything: list[str]) -> list[str]:
    """Glob patterns for exactly the chosen names, with * for a layer's number where that holds."""
    others = set(everything) - set(chosen)
    if not others:
        return ["*"]
    families: dict[str, list[str]] = {}
    for name in chosen:
        families.setdefault(family(glob.escape(name), "*"), []).append(name)
    patterns: list[str] = []
    for pattern, names in families.items():
        exact = len(names) > 1 and not any(matches(other, [pattern]) for other in others)
        patterns += [pattern] if exact else map(glob.escape, names)
    return patterns
