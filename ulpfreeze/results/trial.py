"""The result of `trial`, and its JSON. See docs/results.md."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from ulpfreeze.results.plain import ByFormat, from_plain, load_result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(eq=False, kw_only=True, repr=False)
class Cost:
    """What one way of storing the weights costs in loss. The figures are None if it diverged."""

    harm: str
    loss_gap: float | None
    loss_gap_interval: tuple[float, float] | None
    gain_lost: float | None
    gain_lost_interval: tuple[float, float] | None
    short_gap: float | None  # at the end of the short runs
    training_loss: np.ndarray  # at each step of its short run
    held_out_loss: np.ndarray  # at each of `Trial.evaluated_steps`
    fixes: "dict[str, Cost] | None" = None

    def __repr__(self) -> str:
        return f"Cost(harm={self.harm!r}, loss_gap={self.loss_gap})"


@dataclass(eq=False, kw_only=True, repr=False)
class Trial(ByFormat[Cost]):
    """A cost for each format: `trial["bf16"].loss_gap`. docs/results.md has the fields.

    A format that it does not hold raises KeyError.
    """

    kind: str = "trial"
    formats: dict[str, Cost]
    steps: int  # of the real run
    trial_steps: int  # of each short run
    steps_taken: int  # in all
    fair: bool  # whether the short runs are a fair model of the real one
    shortfall: float  # how many times farther the real run's weights travel
    gain: float  # the fp32 short run's fall in held-out loss
    real_steps: np.ndarray  # that each step of a short run ends at
    evaluated_steps: np.ndarray  # of a short run
    training_loss: np.ndarray  # of the fp32 short run, as is the next
    held_out_loss: np.ndarray
    notes: list[str] = field(default_factory=list)
    trainer: str | None = None  # `trainer` or `loop`, where the input shows which makes the run
    is_adamw: bool | None = None  # True if `optim.AdamW` can take the optimizer's place

    def __repr__(self) -> str:
        return f"Trial(loss_gaps={ {name: cost.loss_gap for name, cost in self.items()} })"

    def to_text(self, verbose: bool = False) -> str:
        """What the terminal shows: one screen, or with `verbose` each table and note."""
        from ulpfreeze.report import screen, trial

        return screen.as_text(lambda out: trial.show(self, out, verbose))

    def _repr_html_(self) -> str:
        from ulpfreeze.report.trial import as_html

        return as_html(self)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """The paired curves, also saved to any `path`. Raises InputError if that cannot be."""
        from ulpfreeze.report.plot import plot_trial

        return plot_trial(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The result that `save` or `--json` wrote to `path`. Raises InputError if it is none."""
        return load_result(path, lambda plain: from_plain(cls, plain), "Trial")
