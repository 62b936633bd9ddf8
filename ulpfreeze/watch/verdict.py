"""The `Prediction` for a watched process, from its status and its windows."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from ulpfreeze.advice.verdict import finish
from ulpfreeze.formats import FORMATS
from ulpfreeze.kernels.quantize import quantize
from ulpfreeze.replay.audit import audit_prediction
from ulpfreeze.replay.measured_progress import (
    has_unexplained_changes,
    movements_of,
    sums_at,
    timeline,
)
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.step_changes import (
    SampledSteps,
    Window,
    main_rounding,
    measure_window,
    roundings,
)
from ulpfreeze.replay.tally import IDLE, Analysis, Sums, summarize
from ulpfreeze.report import words
from ulpfreeze.results.harm import MINOR_FROM, Harm
from ulpfreeze.results.prediction import Cause, Prediction, defer_advice
from ulpfreeze.rules import FIX_ROUNDING, rounding_in
from ulpfreeze.rules.base import Footprint
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.running_stats import RunningStats
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import LazyTensor
from ulpfreeze.watch.exchange import SampledWindow, Status
from ulpfreeze.watch.horizon import Horizon, horizon_of
from ulpfreeze.watch.setup import format_of, setup_of

_OPTIONS = Options.of("bf16")
# If nearest rounding lets this much through, the figure holds whichever rounding is used.
_ANY_ROUNDING_FROM = 0.95
_TOO_THIN = "The weights have changed too little to show whether the optimizer keeps small updates."
_UNEXPLAINED = (
    "Some tensors change far more than the others' updates would make them, and none of their "
    "weights is small enough to show why."
)
_DIVERGED = "The weights are not finite from step {:,} on, so only earlier steps are measured."


@dataclass
class WatchedRun:
    """All that is known of one process."""

    status: Status
    windows: list[Window] = field(default_factory=list)
    formats: dict[str, str] = field(default_factory=dict)  # each tensor's latest, by its key
    received: int = 0
    diverged_at: int | None = None

    def add(self, sampled: SampledWindow) -> None:
        self.received += 1
        finite = np.isfinite(sampled.weights).all(axis=1)
        weights = sampled.weights[: len(finite) if finite.all() else finite.argmin()]
        if not finite.all() and self.diverged_at is None:
            self.diverged_at = max(sampled.first_step + len(weights) - 1, 1)
        if len(weights) < 2:
            return
        parts = np.split(weights, np.cumsum(sampled.widths)[:-1], axis=1)
        in_fp32 = [x for x, dtype in zip(parts, sampled.dtypes, strict=True) if dtype == "float32"]
        emulated = _emulated_format(in_fp32)
        tensors = {}
        for i, (key, x) in enumerate(zip(sampled.keys, parts, strict=True)):
            fmt = format_of(sampled.dtypes[i])
            fmt = self.formats[key] = emulated if emulated and fmt == "fp32" else fmt
            if fmt == emulated:  # the first weights may not have been rounded yet
                x = quantize(x, fmt)
            size, has_gradient = self.status.tensors[key]["size"], sampled.has_gradient[i]
            tensors[key] = SampledSteps(
                x[:-1], x[1:], sampled.uniform[i], size, FORMATS[fmt], has_gradient
            )
        steps = sampled.first_step + np.arange(len(weights) - 1)
        lrs = np.nan_to_num(sampled.lrs[: len(steps)], nan=1.0)
        self.windows.append(measure_window(steps, lrs, tensors))
        self.windows.sort(key=lambda window: window.steps[0])


def _emulated_format(tensors: list[np.ndarray]) -> str | None:
    """Return the format that float32 tensors are rounded to between steps, if they are."""
    changed = [x[-1][x[-1] != x[0]] for x in tensors]
    return model_format([LazyTensor.of(np.concatenate(changed))]) if changed else None


def judge(run: WatchedRun, is_complete: bool, as_if_nearest: bool = False) -> Prediction | None:
    """Return None before any step has been measured.

    `is_complete` is True if the run reached its own end. `as_if_nearest` leaves out any fix.
    """
    if not run.windows:
        return None
    status, horizon = run.status, horizon_of(run.status, is_complete)
    # The windows from before a cast, or from a model that is gone, still count for their steps.
    fmt = _main_format(run)
    in_format = {key for key, name in run.formats.items() if name == fmt}
    windows = [_only(window, in_format) for window in run.windows]
    found = (
        dict.fromkeys(in_format, "kahan")
        if fmt == "fp32"
        else roundings(windows, _families(status))
    )
    if as_if_nearest:
        found = dict.fromkeys(found, "nearest")

    steps = timeline(1, horizon.steps)
    sums = sums_at(
        windows,
        steps,
        np.nan_to_num(horizon.lrs(steps), nan=1.0),
        fmt,
        {} if as_if_nearest else found,
    )
    is_blind = sums is None or not sums.trained().any()
    if sums is None or is_blind:
        sums = _all_unchanged(status, sorted(in_format, key=int), steps, fmt)
    sums, untrained = sums.without_untrained(Reason.NO_GRADIENT)
    movements = None if is_blind else movements_of(windows, sums, horizon.steps)
    measured = main_rounding(found[key] for key in sums.names if fmt != "fp32")
    rounding = measured or "nearest"

    names = _names(status)
    result = summarize(
        replace(sums, names=tuple(map(names.__getitem__, sums.names))), fmt, rounding, 0.5
    )
    for shares in (result, *result.tensors.values()):
        shares.cause = (Cause.MOVING if shares.freeze_step is None else Cause.ROUNDED).value
    left_out = {names[key]: why for key, why in untrained.items()}
    left_out |= {
        names[key]: _why_left_out(name) for key, name in run.formats.items() if name != fmt
    }
    left_out |= dict.fromkeys(status.averages, Reason.AVERAGE)
    prediction = audit_prediction(fmt, result, 0.5, left_out)
    prediction.rounding, prediction.sampled = rounding, True
    analysis = Analysis(
        prediction,
        footprint=_footprint(status),
        movements=movements and {names[key]: each for key, each in movements.items()},
        length=horizon.steps,
        running_stats=tuple(map(RunningStats.from_json, status.running_stats)),
    )
    prediction = finish(analysis, _OPTIONS, schedule=horizon.schedule(), framework=status.trainer)

    unsure = [key for key in sums.names if found[key] is None]
    doubt = _doubt(prediction, horizon, is_blind, is_thin=bool(unsure), is_fp32=fmt == "fp32")
    if unsure and not doubt and has_unexplained_changes(windows):
        doubt = _UNEXPLAINED
    if doubt:
        _leave_open(prediction, keeps_progress=not (is_blind or unsure))
    notes = [doubt, *status.notes, *_cast_notes(status), horizon.note]
    if run.diverged_at:
        notes.insert(0, _DIVERGED.format(run.diverged_at))
    return replace(
        prediction,
        kind="run",
        evidence="watched",
        setup=setup_of(
            status, prediction, None if doubt and (unsure or is_blind) else measured, in_format
        ),
        notes=[note for note in notes if note],
    )


def note_equivalent_lr(prediction: Prediction, run: WatchedRun, is_complete: bool) -> None:
    """Say how much larger `--fix` has made the steps, if it has."""
    was_applied = any(FIX_ROUNDING in each["options"] for each in run.status.optimizers.values())
    if not (was_applied and (unfixed := judge(run, is_complete, as_if_nearest=True))):
        return
    ((name, result),) = unfixed.items()
    without = "Keep --fix, or call ulpfreeze.fix."
    if result.delivered_progress is not None:
        share = words.percent(result.delivered_progress)
        without += f" Without it, {share} of the update would get through."
    advice = words.learning_rate_advice(name, result.equivalent_lr_ratio, result.equivalent_lr)
    prediction.notes.insert(0, f"{without} {advice}")


def _main_format(run: WatchedRun) -> str:
    """Return the low-precision format of the most weights, or fp32 if no tensor has one."""
    sizes: Counter[str] = Counter()
    for key, name in run.formats.items():
        sizes[name] += run.status.tensors[key]["size"]
    return next((name for name, _ in sizes.most_common() if name != "fp32"), "fp32")


def _only(window: Window, keys: set[str]) -> Window:
    return window._replace(tensors={key: t for key, t in window.tensors.items() if key in keys})


def _families(status: Status) -> dict[str, tuple[str, str]]:
    """Optimizers of one class with the same options for rounding are taken to round alike."""
    kinds = {key: (o["name"], rounding_in([o["options"]])) for key, o in status.optimizers.items()}
    return {key: kinds[tensor["optimizer"]] for key, tensor in status.tensors.items()}


def _names(status: Status) -> dict[str, str]:
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for key, tensor in status.tensors.items():
        name = tensor["name"] or f"optimizer.{key}"
        names[key] = f"{name} ({counts[name] + 1})" if counts[name] else name
        counts[name] += 1
    return names


def _why_left_out(fmt: str) -> str:
    return Reason.KEPT_IN_FP32 if fmt == "fp32" else Reason.OTHER_STORAGE.format(fmt)


def _all_unchanged(status: Status, keys: list[str], steps: np.ndarray, fmt: str) -> Sums:
    sizes = np.array([status.tensors[key]["size"] for key in keys])
    everything = np.tile(sizes.astype(float), (len(steps), 1))
    columns = {IDLE: 0 * everything, (fmt, "frozen"): 0 * everything}
    return Sums(tuple(keys), sizes, steps, columns)


def _footprint(status: Status) -> Footprint:
    largest = max(status.optimizers.values(), key=lambda optimizer: optimizer["state_values"])
    return Footprint(largest["state_values"], largest["state_dtype"] == "uint8", is_adamw=False)


def _doubt(
    prediction: Prediction, horizon: Horizon, is_blind: bool, is_thin: bool, is_fp32: bool
) -> str | None:
    """Return why the measurement does not settle the harm, if it does not."""
    (result,) = prediction.values()
    if is_fp32:
        return None
    if is_blind:
        return f"{_TOO_THIN} No weight is small enough to show an update."
    if result.harm == Harm.NONE and (result.delivered_progress or 0) > 1 - MINOR_FROM:
        return None  # even under nearest rounding
    if is_thin and (result.delivered_progress or 0) < _ANY_ROUNDING_FROM:
        share = words.percent(result.delivered_progress)
        return f"{_TOO_THIN} If it does not, {share} of the update gets through."
    return horizon.doubt


def _leave_open(prediction: Prediction, keeps_progress: bool) -> None:
    (result,) = prediction.values()
    result.harm = Harm.UNDETERMINED.value
    result.gain_lost = result.gain_lost_interval = result.loss_gap = result.loss_gap_interval = None
    result.equivalent_lr = result.equivalent_lr_interval = result.equivalent_lr_ratio = None
    defer_advice(result, None)
    for shares in (result, *result.tensors.values()):
        shares.cause = Cause.UNDETERMINED.value
        shares.freeze_step = shares.freeze_interval = None
        if not keeps_progress:
            shares.delivered_progress = shares.progress = None


def _cast_notes(status: Status) -> list[str]:
    return [
        f"Trained weights were cast from {before} to {after} before step {step:,}."
        for step, before, after in status.casts[:3]
    ]
