"""The fixes for a freeze, and the cheapest that suffices. docs/remedies.md gives the rules."""

import glob
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np

from ulpfreeze.formats import FORMATS, Format, get_format
from ulpfreeze.kernels import cpu, reference
from ulpfreeze.kernels.types import MANTISSAS, RANDOM_BITS, Counts, Segments, Updates, kahan_format
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.snapshots import Snapshots
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.results.prediction import Advice, Fix, Prediction, defer_advice
from ulpfreeze.stream.tensor_names import matches

_MOST = 1 << 20  # sampled updates; beyond that, steps are thinned
_FEWEST_STEPS = 8
MODEL_PROGRESS = 0.99  # a fix suffices if the model gets this much of its progress,
TENSOR_PROGRESS = 0.9  # and every tensor this much
NOISE_LIMIT = 0.6  # stochastic rounding's summed noise, against the weights' own size
_MASTER = 4  # bytes


class Effects:
    """Sums are (steps, tensors), scaled up to the whole tensors."""

    def __init__(self, snapshots: list[Snapshots], sizes: np.ndarray) -> None:
        widths = np.array([s.after.shape[1] for s in snapshots])
        steps = snapshots[0].steps
        stride = max(1, min(len(steps) * widths.sum() // _MOST, len(steps) // _FEWEST_STEPS))
        self.steps, self._scale = steps[::stride], sizes / widths
        self._before = np.concatenate([s.before[::stride] for s in snapshots], axis=1)
        self._after = np.concatenate([s.after[::stride] for s in snapshots], axis=1)
        self._segments = Segments.packed(widths, [s.row for s in snapshots])
        self.largest = np.array([s.largest for s in snapshots])

    def _sum(self, values: np.ndarray) -> np.ndarray:
        finite = np.where(np.isfinite(values), values, 0).astype(float)
        return np.add.reduceat(finite, self._segments.start, axis=1) * self._scale

    @cached_property
    def intended(self) -> np.ndarray:
        return self._sum((self._after - self._before).astype(float) ** 2)

    @property
    def norm(self) -> np.ndarray:
        return self._sum(self._after.astype(float) ** 2)

    def nearest(self, formats: list[Format], stretch: np.ndarray | None = None) -> Counts:
        """Projected replay, with each step's updates multiplied by `stretch`."""
        before, after = self._before, self._after
        if stretch is not None:
            after = (before + (after - before) * stretch[:, None]).astype(after.dtype)
        known = np.broadcast_to(self.largest, (len(after), len(self.largest)))
        counts = cpu.count(Updates(before, after, self._segments, known), formats)
        counts.intended = counts.intended * self._scale
        counts.applied = counts.applied * self._scale[:, None]
        counts.frozen = counts.frozen * self._scale[:, None]
        return counts

    def remedies(self, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
        """Stochastic rounding's variance, and sum(applied * d) under Kahan summation."""
        d = self._after - self._before
        total = self._round(self._before, fmt, None) + d
        near = self._round(total, fmt, 0.0)
        far = self._round(total, fmt, 1 - 2.0**-RANDOM_BITS)
        with np.errstate(invalid="ignore"):
            variance = np.abs((total - near).astype(float) * (far - total))
            # A buffer must pass half the gap to move its weight, so its last binade decides.
            buffer = cpu.round_array(np.copysign(0.375 * np.abs(far - near), d), kahan_format(fmt))
            applied = cpu.round_array(buffer + d, kahan_format(fmt)) - buffer
            return self._sum(variance), self._sum(applied.astype(float) * d)

    def _round(self, x: np.ndarray, fmt: Format, random: float | None) -> np.ndarray:
        def rounded(part: np.ndarray, row: int, largest: float) -> np.ndarray:
            fractions = None if random is None else np.full(part.size, random)
            rows = reference.round_to(part.reshape(-1, row), fmt, fractions, largest)
            return rows.reshape(part.shape)

        if not (fmt.scaled or fmt.block):
            return rounded(x, 1, 0.0)
        parts = np.split(x, self._segments.start[1:], axis=1)
        return np.concatenate(list(map(rounded, parts, self._segments.row, self.largest)), axis=1)


def with_advice(analysis: Analysis, options: Options) -> Prediction:
    """The result, with each format's `advice` to be worked out from the snapshots on first use."""
    prediction, snapshots = analysis
    for fmt in options.formats if snapshots else ():
        result = prediction[fmt.name]
        # Copies, since a result that referred to itself would hold the snapshots until a gc pass.
        copied = Analysis(replace(prediction, formats={fmt.name: replace(result)}), snapshots)
        defer_advice(result, partial(_advise, fmt, copied, options))
    return prediction


def _advise(fmt: Format, analysis: Analysis, options: Options) -> Advice:
    # Sorting is stable, so among equals the earlier in `fixes` wins.
    fixes = sorted(_Adviser(fmt, analysis, options).fixes(), key=attrgetter("bytes_per_parameter"))
    return Advice(recommended=next((fix.kind for fix in fixes if fix.suffices), None), fixes=fixes)


def _ratio(applied: np.ndarray, intended: np.ndarray) -> np.ndarray:
    return np.divide(applied, intended, np.ones_like(applied, float), where=intended > 0)


class _Adviser:
    def __init__(self, fmt: Format, analysis: Analysis, options: Options) -> None:
        prediction, snapshots = analysis
        assert snapshots is not None
        result = prediction[fmt.name]
        self.fmt, self.names, self.options = fmt, list(result.tensors), options
        self.delivered, self.bytes = result.delivered_progress, fmt.bits / 8
        self.steps, self.rates = result.steps, prediction.lr
        if prediction.forecast_steps is not None:
            self.steps, self.rates = prediction.forecast_steps, prediction.forecast_lr
        self.sizes = sizes = np.array([shares.size for shares in result.tensors.values()])
        progress = (shares.delivered_progress for shares in result.tensors.values())
        self.progress = np.array([1.0 if p is None else p for p in progress])
        self.effects = Effects([snapshots[name] for name in self.names], self.sizes)
        self.intended = self.effects.intended.sum(axis=0)
        self.weight = _ratio(self.intended * len(sizes), self.intended.sum()) / len(sizes)
        self.shortfall = self.weight * np.maximum(1 - self.progress, 0)
        self.overflows = (self.effects.largest > fmt.largest) & (not (fmt.scaled or fmt.block))

    def fixes(self) -> Iterator[Fix]:
        nothing = self._fix("none", "change nothing", self.bytes, self.progress, "", self.delivered)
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
        code: str,
        overall: float | None = None,
        viable: bool | None = None,
        **details: Any,
    ) -> Fix:
        overall = float(self.weight @ progress) if overall is None else overall
        viable = not self.overflows.any() if viable is None else viable
        worst = float(progress.min())
        return Fix(
            kind=kind,
            description=description,
            bytes_per_parameter=float(cost),
            delivered_progress=overall,
            worst_tensor_progress=worst,
            suffices=bool(viable and overall >= MODEL_PROGRESS and worst >= TENSOR_PROGRESS),
            code=code,
            **details,
        )

    def _code(self, *arguments: str, fmt: Format | None = None) -> str:
        listed = ", ".join(["optimizer", f'"{(fmt or self.fmt).name}"', *arguments])
        return f"optimizer = ulpfreeze.optim.LowPrecision({listed})"

    def _by_tensor(self, applied: np.ndarray) -> np.ndarray:
        return _ratio(applied.sum(axis=0), self.intended)

    def _roundings(self) -> Iterator[Fix]:
        variance, kahan = self.effects.remedies(self.fmt)
        length = self.steps[-1] - self.steps[0] + 1
        summed_variance = variance.sum(axis=1).mean() * length
        noise = float(np.sqrt(_ratio(summed_variance, self.effects.norm[-1].sum())))
        amount = f"{noise * 100:.2g}%" if noise < 0.1 else f"{noise:.0%}"
        yield self._fix(
            "stochastic",
            f"stochastic rounding (its noise sums to {amount} of the weights)",
            self.bytes,
            np.ones_like(self.progress),
            self._code('rounding="stochastic"'),
            viable=noise <= NOISE_LIMIT and not self.overflows.any(),
            noise_to_signal=float(np.sqrt(_ratio(variance.sum(), self.intended.sum()))),
        )
        cost = self.bytes + kahan_format(self.fmt).bits / 8
        code = self._code('rounding="kahan"')
        yield self._fix("kahan", "Kahan summation", cost, self._by_tensor(kahan), code)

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
                self._code(fmt=fmt) if fmt in halves else "model.float()",
                viable=self.effects.largest.max() <= fmt.largest,
                format=fmt.name,
            )
            if fix.suffices:
                break
        return fix

    def _enough_tensors(self) -> np.ndarray:
        """Those that fall short, then those that win back the most for each byte."""
        in_fp32 = (self.progress < TENSOR_PROGRESS) | self.overflows
        for i in np.argsort(-self.shortfall / self.sizes):
            if self.weight @ np.where(in_fp32, 1, self.progress) >= MODEL_PROGRESS:
                break
            in_fp32[i] = True
        return in_fp32

    def _within_budget(self, budget: float) -> np.ndarray:
        """The tensors that win back the most progress within `budget` bytes: a knapsack."""
        from scipy.optimize import Bounds, LinearConstraint, milp

        gain, room = self.shortfall, budget // _MASTER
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
        which = "within the budget, " if kind == "fp32-budget" else ""
        return self._fix(
            kind,
            f"{which}{len(names):,} of {len(in_fp32):,} tensors in fp32",
            self.bytes + extra / self.sizes.sum(),
            np.where(in_fp32, 1, self.progress),
            self._code(f"keep_fp32={_patterns(names, self.names)!r}", "model=model"),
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
            raised = np.maximum(_ratio(np.full_like(rates, floor), rates), 1)
            counts = self.effects.nearest([self.fmt], stretch=np.where(decaying, raised, 1))
            if counts.frozen[last].sum() < self.options.threshold * self.sizes.sum():
                break
        applied, intended = counts.applied[..., 0].sum(axis=0), counts.intended.sum(axis=0)
        yield self._fix(
            "lr-floor",
            f"an lr floor of {floor:.2g}, which changes the recipe",
            self.bytes,
            _ratio(applied, intended),
            f"for group in optimizer.param_groups:  # after warm-up, before each step\n"
            f'    group["lr"] = max(group["lr"], {floor:.2g})',
            float(_ratio(applied.sum(), intended.sum())),
            min_lr=float(f"{floor:.2g}"),
        )

    def _masters(self) -> Fix:
        """Master weights from the latest step that suffices."""
        applied, intended = self.effects.nearest([self.fmt]).applied[..., 0], self.effects.intended
        for k in reversed(range(len(applied))):
            step = int(self.effects.steps[k]) if k else 1
            progress = self._by_tensor(np.concatenate([applied[:k], intended[k:]]))
            description = f"master weights from step {step:,}"
            code = self._code(f"master_from={step}")
            fix = self._fix("master", description, self.bytes + _MASTER, progress, code, step=step)
            if fix.suffices:
                break
        return fix


def _patterns(chosen: list[str], everything: list[str]) -> list[str]:
    """Glob patterns for exactly the chosen names, with * for a layer's number where that holds."""
    others = set(everything) - set(chosen)
    if not others:
        return ["*"]
    families: dict[str, list[str]] = {}
    for name in chosen:
        families.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", glob.escape(name)), []).append(name)
    patterns: list[str] = []
    for pattern, names in families.items():
        exact = len(names) > 1 and not any(matches(other, [pattern]) for other in others)
        patterns += [pattern] if exact else map(glob.escape, names)
    return patterns
