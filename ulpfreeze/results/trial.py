"""The result of `trial`, and its JSON. See docs/files.md."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from ulpfreeze.results.serialization import ByFormat, from_json_value, load_result
from ulpfreeze.results.stall import Stall

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AT_EQUIVALENT_LR = "+equivalent-lr"  # the end of a name in `Cost.fixes`


@dataclass(eq=False, kw_only=True, repr=False)
class Cost:
    """What storing the weights in one format costs in held-out loss.

    The gaps, `gain_lost` and their intervals are None if the proxy run diverged.

    Attributes:
        loss_gap: The forecast held-out loss at the end of the real run, minus that of fp32.
        loss_gap_interval: The 90% interval of `loss_gap`.
        gain_lost: `loss_gap` as a share of the fp32 run's improvement in held-out loss. Both are
            negative if this format does better than fp32.
        gain_lost_interval: The 90% interval of `gain_lost`.
        harm: `none` if `gain_lost` is under 0.5%, `minor` if under 5%, and otherwise `severe`;
            or `undetermined` if the trial cannot tell.
        short_gap: The loss gap that was measured at the end of the proxy runs.
        training_loss: The loss at each step of this format's proxy run.
        held_out_loss: The held-out loss at each of `Trial.evaluated_steps`.
        fixes: The `Cost` that remains under each fix that was tried. The name of one that was tried
            at `equivalent_lr` ends in `+equivalent-lr`.
        lr: The peak learning rate that this cost is for.
        equivalent_lr: The estimated peak learning rate at which fp32 weights would train like
            this format with no fix. It is None for a fix.
        stalls: Whether BatchNorm's running statistics stall. The proxy runs keep them in fp32.
    """

    harm: str
    loss_gap: float | None
    loss_gap_interval: tuple[float, float] | None
    gain_lost: float | None
    gain_lost_interval: tuple[float, float] | None
    short_gap: float | None
    training_loss: np.ndarray
    held_out_loss: np.ndarray
    fixes: "dict[str, Cost] | None" = None
    lr: float | None = None
    equivalent_lr: float | None = None
    stalls: dict[str, Stall] | None = None

    def __repr__(self) -> str:
        return f"Cost(harm={self.harm!r}, loss_gap={self.loss_gap})"


@dataclass(eq=False, kw_only=True, repr=False)
class Trial(ByFormat[Cost]):
    """The result of `trial`: a `Cost` for each format.

    A trial trains proxy runs, which are short stand-ins for the real run, in fp32 and in each
    format. Index it by format, as in `trial["bf16"].loss_gap`. A format that it does not hold
    raises KeyError. docs/files.md lists every field.

    Attributes:
        formats: The cost of each format, by name.
        steps: The length of the real run.
        trial_steps: The length of each proxy run.
        steps_taken: The number of training steps that the whole trial took.
        fair: Whether the proxy runs are a fair model of the real run. If not, `notes` says why.
        shortfall: The real run's weight displacement divided by that of a proxy run.
        gain: The improvement in held-out loss over the fp32 proxy run.
        real_steps: For each proxy step, the last real step that it stands for.
        evaluated_steps: The proxy steps after which the held-out loss was measured.
        training_loss: The loss at each step of the fp32 proxy run.
        held_out_loss: The fp32 proxy run's held-out loss at each of `evaluated_steps`.
        trainer: `trainer` or `loop`, if the input shows which one trains the real run.
        is_adamw: True if `optim.AdamW` can replace the run's optimizer.
        what_if: The formats that the real run does not use, if it is known to train fp32 weights.
    """

    kind: str = "trial"
    formats: dict[str, Cost]
    steps: int
    trial_steps: int
    steps_taken: int
    fair: bool
    shortfall: float
    gain: float
    real_steps: np.ndarray
    evaluated_steps: np.ndarray
    training_loss: np.ndarray
    held_out_loss: np.ndarray
    notes: list[str] = field(default_factory=list)
    trainer: str | None = None
    is_adamw: bool | None = None
    what_if: list[str] | None = None

    def __repr__(self) -> str:
        loss_gaps = {name: cost.loss_gap for name, cost in self.items()}
        return f"Trial(loss_gaps={loss_gaps})"

    def to_text(self, verbose: bool = False) -> str:
        """Format the result as the command prints it.

        Args:
            verbose: If True, include every table and note. Otherwise the text fits one screen.

        Returns:
            The text, which is also what `print` shows.
        """
        from ulpfreeze.report import screen, trial

        return screen.as_text(lambda out: trial.show(self, out, verbose))

    def _repr_html_(self) -> str:
        from ulpfreeze.report.trial import as_html

        return as_html(self)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot each proxy run's held-out loss, and its gap to fp32 with the forecast.

        Args:
            path: If given, the figure is also saved there, as .png, .svg, .pdf or .jpg.

        Returns:
            The matplotlib figure.

        Raises:
            InputError: If `path` has another extension, or cannot be written.
        """
        from ulpfreeze.report.plot import plot_trial

        return plot_trial(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a result that `save` or `--json` wrote.

        Args:
            path: The JSON file.

        Returns:
            The `Trial`.

        Raises:
            InputError: If the file cannot be read, does not hold a `Trial`, or was written by
                a release with a newer schema.
        """
        return load_result(path, lambda saved: from_json_value(cls, saved), "Trial")


def evaluated_real_steps(trial: Trial) -> np.ndarray:
    """Return the real step that each of `trial.evaluated_steps` stands for."""
    return np.append(0, trial.real_steps)[trial.evaluated_steps]


def training_loss_gap(trial: Trial, cost: Cost) -> np.ndarray:
    """Return a proxy run's training loss minus fp32's. It ends early if the run diverged."""
    return cost.training_loss - trial.training_loss[: len(cost.training_loss)]
