"""The result that `predict`, `preflight` and `audit` share, and its JSON. See docs/results.md."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.plain import SCHEMA, ByFormat, from_plain, load_result, to_plain
from ulpfreeze.results.setup import Setup
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import write_atomically

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class Cause(StrEnum):
    """What an audit finds of a tensor. `Shares.cause` holds the value."""

    MOVING = "moving"
    ROUNDED = "rounded away"
    NO_GRADIENT = "no gradient"
    UNDETERMINED = "undetermined"


@dataclass(eq=False, kw_only=True, repr=False)
class Shares:
    """What happens to one tensor, or to the model. Arrays have one value for each shown step.

    Fields that default to None are left out of the JSON where they do not apply.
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
    changed_share: np.ndarray | None = None  # of the short copy of a master
    mean_changed_share: float | None = None
    shown_share: float | None = None
    cause: str | None = None
    unchanged_since: int | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(size={self.size}, freeze_step={self.freeze_step})"


@dataclass(kw_only=True)
class Fix:
    """One way to prevent a freeze, with its cost and its predicted effect."""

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
    """The fixes, cheapest first, and the `kind` of the one recommended."""

    recommended: str | None
    fixes: list[Fix]
    current_bytes_per_parameter: float | None = None


@dataclass(kw_only=True)
class Stall:
    """Whether something beside the weights' own update is lost to rounding."""

    stalls: bool
    share: float
    description: str


@dataclass(eq=False, kw_only=True, repr=False)
class FormatResult(Shares):
    """The model's result in one format, and each tensor's."""

    steps: np.ndarray
    tensors: dict[str, Shares]
    harm: str = Harm.UNDETERMINED.value
    gain_lost: float | None = None
    gain_lost_interval: tuple[float, float] | None = None
    progress_interval: tuple[float, float] | None = None
    likely_freeze_step: int | None = None
    movement_in_ulps: float | None = None
    sync_bytes: float | None = None
    stalls: dict[str, Stall] | None = None
    _advise: Callable[[], Advice] | None = None

    @functools.cached_property
    def advice(self) -> Advice | None:
        """Worked out on first use, so that a sweep over formats does not pay for it."""
        return self._advise() if self._advise else None


def tensor_sizes(result: FormatResult) -> dict[str, int]:
    return {name: shares.size for name, shares in result.tensors.items()}


def defer_advice(result: FormatResult, advise: Callable[[], Advice]) -> None:
    result._advise = advise


@dataclass(eq=False, kw_only=True, repr=False)
class Prediction(ByFormat[FormatResult]):
    """A result for each format: `prediction["bf16"].freeze_step`. docs/results.md has the fields.

    A format that it does not hold raises KeyError.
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
    lr: np.ndarray | None = None  # at each shown step
    forecast_steps: np.ndarray | None = None
    forecast_lr: np.ndarray | None = None
    master: bool | None = None  # True if the formats are those of a master's short copy
    setup: Setup | None = None
    trainer: str | None = None  # `trainer` or `lightning`, where the input shows which ran it
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.left_out = {name: str(reason) for name, reason in self.left_out.items()}  # no enums

    def __repr__(self) -> str:
        steps = {name: result.freeze_step for name, result in self.formats.items()}
        return f"Prediction(evidence={self.evidence!r}, freeze_steps={steps})"

    def to_text(self, verbose: bool = False) -> str:
        """What the terminal shows: one screen, or with `verbose` each table and note."""
        from ulpfreeze.report import screen, terminal

        return screen.as_text(lambda out: terminal.show(self, out, verbose))

    def _repr_html_(self) -> str:
        from ulpfreeze.report.html import as_html

        return as_html(self)

    def to_dict(self, short: bool = False) -> StateDict:
        """What `--json` prints; or with `short`, `--short-json`: no tensor has its curves."""
        formats = {
            name: _without_curves(result) if short else result for name, result in self.items()
        }
        plain = {"schema": SCHEMA, **to_plain(replace(self, formats=formats))}
        for name, result in self.formats.items():
            if result.advice:
                plain["formats"][name]["advice"] = to_plain(result.advice)
        return plain | ({"short": True} if short else {})

    def to_frame(self, per_step: bool = False) -> "pandas.DataFrame":
        """A pandas frame with a row for each format and tensor, or with `per_step` for each step.

        Raises ImportError without pandas.
        """
        from ulpfreeze.report.rows import as_frame

        return as_frame(self, per_step)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A matplotlib figure, also saved to any `path`. Raises InputError if that cannot be."""
        from ulpfreeze.report.plot import plot

        return plot(self, path)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page to `path`. Raises InputError if that cannot be."""
        from ulpfreeze.report.page import as_page

        write_atomically(path, as_page(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The result that `save` or `--json` wrote to `path`. Raises InputError if it is none."""

        def build(plain: StateDict) -> Any:
            if plain.get("short"):
                raise InputError(
                    f"{path} is a short JSON, which lacks the curves: write it with --json"
                )
            prediction = from_plain(cls, plain)
            for name, result in prediction.formats.items():
                result.advice = from_plain(Advice, plain["formats"][name].get("advice"))
                _check_lengths(prediction, result)
            return prediction

        return load_result(path, build, "Prediction")


def _without_curves(result: FormatResult) -> FormatResult:
    figures: dict[str, Any] = {
        name: {
            key: value
            for key, value in vars(shares).items()
            if not isinstance(value, np.ndarray) and (value is not None or not hasattr(Shares, key))
        }
        for name, shares in result.tensors.items()
    }
    return replace(result, tensors=figures)


def _check_lengths(prediction: Prediction, result: FormatResult) -> None:
    """Each curve has a value for each of its steps."""
    lengths = (
        len(result.steps),
        0 if prediction.forecast_steps is None else len(prediction.forecast_steps),
    )
    for holder in (prediction, result, *result.tensors.values()):
        for name, curve in vars(holder).items():
            wanted = lengths[name.startswith("forecast_")]
            if isinstance(curve, np.ndarray) and (curve.shape != (wanted,) or not wanted):
                raise ValueError(f"{name} has {curve.size} values for {wanted} steps")
