"""The fixes for a freeze, each with its cost and its effect. docs/fixing.md gives the rules."""

import glob
from collections.abc import Iterator
from typing import Any

import numpy as np

from ulpfreeze.advice import snippets
from ulpfreeze.advice.equivalent_lr import UpdateLost
from ulpfreeze.advice.harm import NOISE_LIMIT, HarmEstimate, HarmModel, importance
from ulpfreeze.advice.ranking import rank_fixes
from ulpfreeze.advice.sampled_updates import Factor, SampledUpdates, ratio, update_lost
from ulpfreeze.formats import FORMATS, Format, get_format
from ulpfreeze.kernels.types import MANTISSAS, kahan_format
from ulpfreeze.replay.options import Options
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import Advice, Fix, FormatResult, tensor_sizes
from ulpfreeze.rules.base import Footprint
from ulpfreeze.stream.tensor_names import family, matches

_MASTER_BYTES = 4


def advise(
    fmt: Format,
    result: FormatResult,
    steps: np.ndarray,
    lrs: np.ndarray | None,
    updates: SampledUpdates,
    model: HarmModel,
    options: Options,
    footprint: Footprint,
) -> Advice:
    """`lrs` are the learning rates at `steps`, which cover the run, if they are known."""
    fixes = _Adviser(fmt, result, steps, lrs, updates, model, options).fixes()
    return rank_fixes(list(fixes), fmt, footprint)


def advise_audit(fmt: Format, footprint: Footprint) -> Advice:
    """An audit sees no update's size, so offer the fixes that lose no update of any size."""
    fixes_by_kind = {
        "stochastic": ("stochastic rounding", 0.0, snippets.rounded(fmt.name, "stochastic")),
        "master": (
            "master weights from step 1",
            _MASTER_BYTES,
            snippets.low_precision(fmt.name, "master_from=1"),
        ),
    }
    if fmt.name in snippets.TORCH_DTYPES:  # `ulpfreeze.fix` rounds its buffer stochastically
        fixes_by_kind["kahan"] = "Kahan summation", 2.0, snippets.in_place("kahan")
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
        for kind, (description, extra, code) in fixes_by_kind.items()
    ]
    return rank_fixes(fixes, fmt, footprint)


class _Adviser:
    """Tries each fix on the sampled updates. Its arrays have one value for each tensor."""

    def __init__(
        self,
        fmt: Format,
        result: FormatResult,
        steps: np.ndarray,
        lrs: np.ndarray | None,
        updates: SampledUpdates,
        model: HarmModel,
        options: Options,
    ) -> None:
        self.fmt, self.result, self.updates, self.options = fmt, result, updates, options
        self.steps, self.lrs, self.model = steps, lrs, model
        self.names = list(result.tensors)
        self.bytes, self.overflows = fmt.bits / 8, updates.overflows(fmt)
        self.sizes = sizes = np.array([shares.size for shares in result.tensors.values()])
        progress = (shares.delivered_progress for shares in result.tensors.values())
        self.progress = np.array([1.0 if p is None else p for p in progress])
        self.intended = updates.intended.sum(axis=0)
        self.update_share = ratio(self.intended * len(sizes), self.intended.sum()) / len(sizes)
        self.importance = importance(tensor_sizes(result))
        self.losses = updates.losses(fmt) * self.importance  # by step, of the model's update
        self.shortfall = self.losses.sum(axis=0)

    def fixes(self) -> Iterator[Fix]:
        lost, delivered = self.shortfall.sum(), self.result.delivered_progress
        nothing = self._fix(
            "none", "change nothing", self.bytes, self.progress, lost, None, delivered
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
        lost: float,
        code: dict[str, str] | None,
        overall: float | None = None,
        viable: bool | None = None,
        **details: Any,
    ) -> Fix:
        """`progress` is each tensor's with the fix, and `lost` the model's share of the update."""
        overall = float(self.update_share @ progress) if overall is None else overall
        viable = not self.overflows.any() if viable is None else viable
        left = (
            self.model.in_replay(UpdateLost.exactly(lost), self.fmt) if viable else HarmEstimate()
        )
        return Fix(
            kind=kind,
            description=description,
            bytes_per_parameter=float(cost),
            delivered_progress=overall,
            worst_tensor_progress=float(progress.min()),
            suffices=left.harm == Harm.NONE,
            harm=left.harm,
            gain_lost=left.gain_lost,
            code=code["loop"] if code else "",
            code_for=code,
            **details,
        )

    def _by_tensor(self, applied: np.ndarray) -> np.ndarray:
        return ratio(applied.sum(axis=0), self.intended)

    def _update_lost(self, fmt: Format, factor: Factor = 1.0) -> float:
        return float(self.updates.losses(fmt, factor).sum(axis=0) @ self.importance)

    def _roundings(self) -> Iterator[Fix]:
        variance, kahan = self.updates.stochastic_and_kahan(self.fmt)
        noise = self.updates.accumulated_noise(variance, np.ptp(self.steps) + 1)
        amount = f"{noise * 100:.2g}%" if noise < 0.1 else f"{noise:.0%}"
        yield self._fix(
            "stochastic",
            f"stochastic rounding (its noise adds up to {amount} of a typical weight)",
            self.bytes,
            np.ones_like(self.progress),
            0.0,
            snippets.rounded(self.fmt.name, "stochastic"),
            viable=noise <= NOISE_LIMIT and not self.overflows.any(),
            noise_to_signal=float(np.sqrt(ratio(variance.sum(), self.intended.sum()))),
        )
        cost = self.bytes + kahan_format(self.fmt).bits / 8
        code = snippets.rounded(self.fmt.name, "kahan")
        lost = update_lost(kahan, self.updates.intended).sum(axis=0) @ self.importance
        yield self._fix("kahan", "Kahan summation", cost, self._by_tensor(kahan), lost, code)

    def _longer_mantissa(self) -> Fix:
        lengths = range(min(self.fmt.mantissa_bits + 1, MANTISSAS), MANTISSAS + 1)
        sixteen_bit = [f for f in (FORMATS["bf16"], FORMATS["fp16"]) if f.mantissa_bits in lengths]
        formats = [*sixteen_bit, *(get_format(f"m{m}") for m in lengths)]
        for fmt in formats:
            # Hardware has nothing between 16 bits and 32.
            stored = fmt if fmt in sixteen_bit else FORMATS["fp32"]
            lost = self._update_lost(fmt)
            fix = self._fix(
                "mantissa",
                f"a longer mantissa: {fmt.mantissa_bits} bits, stored as {stored.name}",
                stored.bits / 8,
                self._by_tensor(self.updates.nearest(fmt).applied),
                lost,
                snippets.cast(stored),
                viable=self.updates.largest.max() <= fmt.largest,
                format=fmt.name,
            )
            if fix.suffices and _is_safely_harmless(lost):
                break
        return fix

    def _enough_tensors(self) -> np.ndarray:
        """Choose the tensors that overflow, then those that recover the most for each byte."""
        in_fp32 = self.overflows.copy()
        left = self.shortfall[~in_fp32].sum()
        for i in np.argsort(-self.shortfall / self.sizes):
            if _is_safely_harmless(left):
                break
            if not in_fp32[i]:
                left -= self.shortfall[i]
                in_fp32[i] = True
        return in_fp32

    def _within_budget(self, budget: float) -> np.ndarray:
        """Choose the tensors that recover the most within `budget` bytes: a knapsack."""
        from scipy.optimize import Bounds, LinearConstraint, milp

        gain, capacity = (
            self.update_share * np.maximum(1 - self.progress, 0),
            budget // _MASTER_BYTES,
        )
        useful = (gain > 0) & (self.sizes <= capacity)
        if self.sizes[useful].sum() <= capacity:
            return useful
        solution = milp(
            -gain[useful] / gain[useful].max() * 1e3,
            integrality=1,
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(self.sizes[useful][None], 0, capacity),
            options={"time_limit": 10, "mip_rel_gap": 1e-6},
        )
        in_fp32 = np.zeros_like(useful)
        in_fp32[useful] = solution.x > 0.5
        while self.sizes[in_fp32].sum() > capacity:  # the solver may overshoot a little
            in_fp32[np.flatnonzero(in_fp32)[gain[in_fp32].argmin()]] = False
        return in_fp32

    def _keep_fp32(self, kind: str, in_fp32: np.ndarray) -> Fix:
        names = [name for name, keep in zip(self.names, in_fp32, strict=True) if keep]
        extra = _MASTER_BYTES * self.sizes[in_fp32].sum()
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
        """Find the lowest minimum learning rate with which the model does not freeze."""
        if self.lrs is None or not np.isfinite(self.lrs).all():
            return
        peak, sampled_steps = self.lrs.max(), self.updates.steps
        lrs = np.interp(sampled_steps, self.steps, self.lrs)
        decaying = (sampled_steps > self.steps[self.lrs.argmax()]) & (lrs > 0)
        if not decaying.any() or self.lrs[-1] >= peak:
            return
        last = np.flatnonzero(decaying)[-1]
        for floor in np.geomspace(max(self.lrs[-1], peak / 100), peak, 13)[1:]:
            raised = np.maximum(ratio(np.full_like(lrs, floor), lrs), 1)
            factor = np.where(decaying, raised, 1)
            counts = self.updates.nearest(self.fmt, factor)
            if counts.frozen[last].sum() < self.options.threshold * self.sizes.sum():
                break
        applied, intended = counts.applied.sum(axis=0), counts.intended.sum(axis=0)
        yield self._fix(
            "lr-floor",
            f"a minimum learning rate of {floor:.2g}, which changes the schedule",
            self.bytes,
            ratio(applied, intended),
            self._update_lost(self.fmt, factor),
            snippets.lr_floor(floor),
            float(ratio(applied.sum(), intended.sum())),
            min_lr=float(f"{floor:.2g}"),
        )

    def _masters(self) -> Fix:
        """Start an fp32 master copy at the latest step that still does no harm."""
        before = np.cumsum([0, *self.losses.sum(axis=1)[:-1]])
        # The last sampled step before which too little is lost to matter.
        k = int(np.argmin([*map(_is_safely_harmless, before), False])) - 1
        step = int(self.updates.steps[k]) if k else 1
        # The sample tells what part of each tensor's loss comes before the step, and no more.
        applied = self.updates.nearest(self.fmt).applied
        lost = np.maximum(self.updates.intended - applied, 0)
        progress = np.ones_like(self.progress)
        if k > 0:
            progress = 1 - (1 - self.progress) * ratio(lost[:k].sum(axis=0), lost.sum(axis=0))
        description = f"master weights from step {step:,}"
        code = snippets.low_precision(self.fmt.name, f"master_from={step}")
        cost = self.bytes + _MASTER_BYTES
        return self._fix("master", description, cost, progress, before[k], code, step=step)


def _is_safely_harmless(lost: float) -> bool:
    """True if there is no harm even if no other weight makes up for the lost updates.

    A search for the cheapest fix would otherwise find the calibration's weak spots.
    """
    return Harm.of(lost) is Harm.NONE


def _patterns(chosen: list[str], everything: list[str]) -> list[str]:
    """Return globs that match exactly the chosen names, with * for layer numbers if possible."""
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
