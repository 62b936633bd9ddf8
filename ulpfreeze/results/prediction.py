"""The result of `predict`, `preflight` and `audit`, and its JSON. See docs/files.md."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.serialization import (
    SCHEMA,
    ByFormat,
    from_json_value,
    load_result,
    to_json_value,
)
from ulpfreeze.results.setup import Setup
from ulpfreeze.results.stall import Stall
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import write_atomically

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class Cause(StrEnum):
    """Whether an audited tensor still changes, and if not, why. `Shares.cause` holds the value."""

    MOVING = "moving"
    ROUNDED = "rounded away"
    NO_GRADIENT = "no gradient"
    UNDETERMINED = "undetermined"


@dataclass(eq=False, kw_only=True, repr=False)
class Shares:
    """How rounding affects one tensor, or the whole model.

    A share is a fraction from 0 to 1. Arrays have one value for each reported step
    (`FormatResult.steps`). Fields that default to None are omitted from the JSON when not set.

    Attributes:
        size: The number of weights.
        frozen_share: The share of the weights that lose their whole update at that step.
        idle_share: The share whose update is exactly zero. They count as frozen too.
        freeze_step: The first step from which `frozen_share` stays at or above the threshold
            until the run ends, or None if there is no such step.
        freeze_interval: The earliest and the latest plausible freeze step of a real run.
        moving_window: The first and the last step with `frozen_share` below the threshold.
        delivered_progress: The share of the update that gets through, over the whole run.
        progress: The share of the update that gets through at each step.
        unchanged_share: Under stochastic rounding or Kahan summation, the share that keeps its
            value at that step. Those updates are not lost, since they add up over time.
        never_moved_share: The share that has not changed at any step so far.
        critical_lr: The learning rate below which the weights are frozen.
        equivalent_lr: For a model, the peak learning rate at which fp32 weights would train alike.
            For one tensor, its peak learning rate times its `delivered_progress`.
        shown_share: The share of the fp32 master weights' displacement that reaches their
            low-precision copy.
        cause: In an audit, the value of a `Cause`.
        unchanged_since: In an audit, the step since which no weight has changed.
    """

    size: int
    freeze_step: int | None
    freeze_interval: tuple[int, int] | None
    moving_window: tuple[int, int] | None
    delivered_progress: float | None
    frozen_share: np.ndarray
    idle_share: np.ndarray | None = None
    progress: np.ndarray | None = None
    sampling_error: np.ndarray | None = None
    unchanged_share: np.ndarray | None = None
    never_moved_share: np.ndarray | None = None
    drift: np.ndarray | None = None
    noise_to_signal: float | None = None
    forecast_share: np.ndarray | None = None  # one for each of `Prediction.forecast_steps`
    critical_lr: float | None = None
    equivalent_lr: float | None = None
    changed_share: np.ndarray | None = None  # of the low-precision copy of master weights
    mean_changed_share: float | None = None
    shown_share: float | None = None
    cause: str | None = None
    unchanged_since: int | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(size={self.size}, freeze_step={self.freeze_step})"


@dataclass(kw_only=True)
class Fix:
    """A change that prevents a freeze, with its cost in memory and its predicted effect.

    Attributes:
        kind: An identifier, such as `stochastic`, `kahan` or `master`.
        description: The fix in words, as a noun phrase.
        bytes_per_parameter: The memory for one weight under this fix.
        total_bytes_per_parameter: The memory for one weight, its gradient and its optimizer state.
        delivered_progress: The share of the update that gets through under this fix.
        harm: The harm that remains under this fix.
        suffices: True if no harm is expected to remain.
        code: The Python code that applies the fix in a plain training loop.
        code_for: The code for each place where it can go: `loop`, `trainer`, `lightning` and
            `backward`.
    """

    kind: str
    description: str
    bytes_per_parameter: float
    delivered_progress: float
    worst_tensor_progress: float
    suffices: bool
    code: str
    code_for: dict[str, str] | None = None
    total_bytes_per_parameter: float | None = None
    harm: str | None = None
    gain_lost: float | None = None
    noise_to_signal: float | None = None
    tensors: list[str] | None = None
    format: str | None = None
    min_lr: float | None = None
    step: int | None = None


@dataclass(kw_only=True)
class Advice:
    """The possible fixes for one format.

    Attributes:
        recommended: The `kind` of the recommended fix, or None if no fix suffices.
        fixes: The fixes, in order of increasing memory.
        current_bytes_per_parameter: The memory for one weight, its gradient and its optimizer
            state, without a fix.
    """

    recommended: str | None
    fixes: list[Fix]
    current_bytes_per_parameter: float | None = None


@dataclass(eq=False, kw_only=True, repr=False)
class FormatResult(Shares):
    """The result for one format. The fields inherited from `Shares` describe the whole model.

    Attributes:
        steps: The reported steps, which are those that the input has data for.
        tensors: The `Shares` of each tensor, by name.
        gain_lost: The estimated share of the fp32 run's held-out loss improvement that is lost.
            It is negative if the run is expected to do better than in fp32.
        gain_lost_interval: The likely range of `gain_lost`.
        loss_gap: For a language model trained from scratch, `gain_lost` in nats per token.
        loss_gap_interval: The likely range of `loss_gap`.
        equivalent_lr_interval: The likely range of `equivalent_lr`.
        equivalent_lr_ratio: `equivalent_lr` over the run's own peak learning rate. It is given
            even where that rate is not known.
        harm: `none` if `gain_lost` is under 0.5%, `minor` if under 5%, and otherwise `severe`;
            or `undetermined` if the input cannot tell.
        progress_interval: The likely range of a real run's `delivered_progress`. An audit has it
            only in place of that, if the weights moved too far to show more than an upper bound.
        likely_freeze_step: The best guess for a real run's freeze step.
        movement_in_ulps: How far the median weight moves over the whole run, in units of the gap
            between adjacent values of the format.
        sync_bytes: The bytes per step that keep a low-precision copy in sync with its master.
        stalls: Other changes that rounding may lose, by name.
    """

    steps: np.ndarray
    tensors: dict[str, Shares]
    harm: str = Harm.UNDETERMINED.value
    gain_lost: float | None = None
    gain_lost_interval: tuple[float, float] | None = None
    loss_gap: float | None = None
    loss_gap_interval: tuple[float, float] | None = None
    progress_interval: tuple[float, float] | None = None
    equivalent_lr_interval: tuple[float, float] | None = None
    equivalent_lr_ratio: float | None = None
    likely_freeze_step: int | None = None
    movement_in_ulps: float | None = None
    sync_bytes: float | None = None
    stalls: dict[str, Stall] | None = None
    _advise: Callable[[], Advice] | None = None

    @functools.cached_property
    def advice(self) -> Advice | None:
        """The fixes for this format, or None if the result has none.

        They are computed on first use, so that a sweep over many formats does not pay for them.
        """
        return self._advise() if self._advise else None


def tensor_sizes(result: FormatResult) -> dict[str, int]:
    return {name: shares.size for name, shares in result.tensors.items()}


def defer_advice(result: FormatResult, advise: Callable[[], Advice] | None) -> None:
    """Set the function that computes `result.advice` on first use."""
    result._advise = advise


@dataclass(eq=False, kw_only=True, repr=False)
class Prediction(ByFormat[FormatResult]):
    """The result of `predict`, `preflight` or `audit`: a `FormatResult` for each format.

    Index it by format, as in `prediction["bf16"].freeze_step`. A format that it does not hold
    raises KeyError. docs/files.md lists every field.

    Attributes:
        kind: `predict`, `preflight` or `audit`.
        evidence: The data that the result is based on. From best to worst: `every-step`,
            `optimizer-state`, `optimizer-model`, `schedule` and `weights-only`.
        threshold: The share of frozen weights that counts as a freeze.
        parameters: The number of weights in the result, without those in `left_out`.
        formats: The result for each format, by name.
        shortest_mantissa: The fewest mantissa bits from which the model does not freeze.
        setup: How the run stores its weights, if a config, a Trainer or a module was read.
        left_out: The tensors that are not in the result, each with the reason.
        notes: Sentences on what was assumed or ignored.
    """

    kind: str = "predict"
    evidence: str
    method: str
    rounding: str = "nearest"
    threshold: float
    parameters: int
    formats: dict[str, FormatResult]
    shortest_mantissa: int | None
    mantissa_freeze_steps: list[int | None] | None = None  # under m1 to m23
    sampled: bool = False
    mantissa_sampled: bool = False
    lr: np.ndarray | None = None  # at each reported step
    forecast_steps: np.ndarray | None = None
    forecast_lr: np.ndarray | None = None
    master: bool | None = None  # True if the results are for a copy of fp32 master weights
    setup: Setup | None = None
    trainer: str | None = None  # `trainer` or `lightning`, if the input shows which was used
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        # A reason may be an enum member, and the result holds plain strings.
        self.left_out = {name: str(reason) for name, reason in self.left_out.items()}

    def __repr__(self) -> str:
        steps = {name: result.freeze_step for name, result in self.formats.items()}
        return f"Prediction(evidence={self.evidence!r}, freeze_steps={steps})"

    def to_text(self, verbose: bool = False) -> str:
        """Format the result as the command prints it.

        Args:
            verbose: If True, include every table and note. Otherwise the text fits one screen.

        Returns:
            The text, which is also what `print` shows.
        """
        from ulpfreeze.report import screen, terminal

        return screen.as_text(lambda out: terminal.show(self, out, verbose))

    def _repr_html_(self) -> str:
        from ulpfreeze.report.html import as_html

        return as_html(self)

    def to_dict(self, short: bool = False) -> StateDict:
        """Convert the result to plain Python values.

        Args:
            short: If True, omit each tensor's per-step arrays, as `--short-json` does. `load`
                cannot read that form.

        Returns:
            The dict that `--json` prints.
        """
        formats = self.formats
        if short:
            formats = {name: _without_tensor_curves(result) for name, result in self.items()}
        converted = {"schema": SCHEMA, **to_json_value(replace(self, formats=formats))}
        for name, result in self.formats.items():
            if result.advice:
                converted["formats"][name]["advice"] = to_json_value(result.advice)
        if short:
            converted["short"] = True
        return converted

    def to_frame(self, per_step: bool = False) -> "pandas.DataFrame":
        """Convert the per-tensor results to a pandas DataFrame.

        Args:
            per_step: If True, give each step its own row.

        Returns:
            A frame with one row for each format and tensor, and with `per_step` for each step too.

        Raises:
            ImportError: If pandas is not installed.
        """
        from ulpfreeze.report.rows import as_frame

        return as_frame(self, per_step)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot the share of frozen weights at each step, above the learning rate if known.

        Args:
            path: If given, the figure is also saved there, as .png, .svg, .pdf or .jpg.

        Returns:
            The matplotlib figure.

        Raises:
            InputError: If `path` has another extension, or cannot be written.
        """
        from ulpfreeze.report.plot import plot

        return plot(self, path)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the result as one self-contained HTML page.

        Args:
            path: The file to write. An existing file is replaced atomically.

        Raises:
            InputError: If the file cannot be written.
        """
        from ulpfreeze.report.page import as_page

        write_atomically(path, as_page(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a result that `save` or `--json` wrote.

        Args:
            path: The JSON file.

        Returns:
            The `Prediction`.

        Raises:
            InputError: If the file cannot be read, does not hold a `Prediction`, or was written by
                `--short-json` or by a release with a newer schema.
        """

        def build(saved: StateDict) -> Any:
            if saved.get("short"):
                raise InputError(
                    f"{path} is a short JSON (--short-json), which omits each tensor's per-step "
                    "values: write it with --json"
                )
            prediction = from_json_value(cls, saved)
            for name, result in prediction.formats.items():
                result.advice = from_json_value(Advice, saved["formats"][name].get("advice"))
                _check_curve_lengths(prediction, result)
            return prediction

        return load_result(path, build, "Prediction")


def _without_tensor_curves(result: FormatResult) -> FormatResult:
    """Return a copy in which each tensor is a dict of its fields, without the arrays."""
    tensors: dict[str, Any] = {}
    for name, shares in result.tensors.items():
        tensors[name] = {}
        for key, value in vars(shares).items():
            # Only a field with a default is a class attribute.
            is_unset = value is None and hasattr(Shares, key)
            if not isinstance(value, np.ndarray) and not is_unset:
                tensors[name][key] = value
    return replace(result, tensors=tensors)


def _check_curve_lengths(prediction: Prediction, result: FormatResult) -> None:
    """Raise ValueError unless each array has one value for each of its steps."""
    reported_length = len(result.steps)
    forecast_length = 0 if prediction.forecast_steps is None else len(prediction.forecast_steps)
    for owner in (prediction, result, *result.tensors.values()):
        for name, curve in vars(owner).items():
            length = forecast_length if name.startswith("forecast_") else reported_length
            if isinstance(curve, np.ndarray) and (curve.shape != (length,) or length == 0):
                raise ValueError(f"{name} has {curve.size} values for {length} steps")
