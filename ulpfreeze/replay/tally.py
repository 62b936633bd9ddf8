"""Collecting sums for each step and tensor, and turning them into shares."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.replay.copies import add_copy
from ulpfreeze.replay.movement import Movement
from ulpfreeze.replay.snapshots import Snapshots
from ulpfreeze.results import freeze
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares
from ulpfreeze.rules.base import Footprint
from ulpfreeze.stream.chunks import Chunk
from ulpfreeze.stream.running_stats import RunningStats
from ulpfreeze.stream.tensor_names import Reason

# A column's key: a format's name (None if it holds for every format), and the quantity summed.
# A format's quantities are those fields of `Replayed` that are known, and `variance`, which is the
# sampling variance of `frozen`. A copy of master weights adds `changed` and the sums in `copies`.
Column = tuple[str | None, str]
IDLE: Column = None, "idle"
INTENDED: Column = None, "intended"
LARGEST: Column = None, "largest"  # a maximum, not a sum


@dataclass(frozen=True)
class Sums:
    """The sums of some tensors at some steps.

    Each column is (steps, tensors). Sums over a sample are scaled up to the whole tensor.
    """

    names: tuple[str, ...]
    sizes: np.ndarray
    steps: np.ndarray
    columns: dict[Column, np.ndarray]
    lr: np.ndarray | None = None
    sweep: np.ndarray | None = None  # (steps, mantissa lengths): the frozen count of all tensors
    sampled_progress: bool = False  # `applied` comes from a sample, though `frozen` does not

    @classmethod
    def of(cls, chunk: Chunk, by_part: dict[Column, np.ndarray]) -> Self:
        """Combine the kernels' sums, which are over each of `Group.parts`, into sums by tensor."""
        group, columns = chunk.group, {}
        for column, values in by_part.items():
            if column == LARGEST:
                columns[column] = np.maximum.reduceat(values, group.first_part, axis=1)
            else:
                columns[column] = group.by_tensor(values)
            fmt, quantity = column
            if quantity == "frozen" and group.sampled:
                columns[fmt, "variance"] = group.sampling_variance(values)
        return cls(group.names, group.sizes, chunk.steps, columns, chunk.lr)

    @property
    def sampled(self) -> bool:
        return any(quantity == "variance" for _, quantity in self.columns)

    def active(self) -> np.ndarray:
        """Return a mask of the steps at which some weight has a nonzero update."""
        return self.columns[IDLE].sum(axis=1) < self.sizes.sum()

    def trained(self) -> np.ndarray:
        """Return a mask of the tensors that have a nonzero update at some step."""
        return np.asarray((self.columns[IDLE] < self.sizes).any(axis=0))

    def largest(self) -> dict[str, float]:
        """Return each tensor's largest magnitude at any step."""
        return dict(zip(self.names, self.columns[LARGEST].max(axis=0).tolist(), strict=True))

    def take(self, tensors: list[int]) -> Self:
        if tensors == list(range(len(self.names))):
            return self
        columns = {column: values[:, tensors] for column, values in self.columns.items()}
        names = tuple(self.names[i] for i in tensors)
        return replace(self, names=names, sizes=self.sizes[tensors], columns=columns)

    def without_untrained(self, reason: Reason) -> tuple[Self, dict[str, str]]:
        """Return the sums of the trained tensors, and `reason` for the name of each other one."""
        trained = self.trained()
        if not trained.any():
            raise InputError(
                "no weight in scope changes at any step: check that the run trains, and that a "
                "list of state dicts holds copies (state_dict() shares memory with the model)"
            )
        untrained = itertools.compress(self.names, ~trained)
        return self.take(np.flatnonzero(trained).tolist()), dict.fromkeys(untrained, reason)


class Tally:
    """The sums of one run so far. Each group of tensors must get the same steps, in order."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, ...], list[Sums]] = {}
        self._trained: dict[tuple[str, ...], np.ndarray] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def merge(self, state: Iterable[Sums]) -> None:
        """Add other tensors, or later steps of the same ones."""
        for sums in state:
            self._groups.setdefault(sums.names, []).append(sums)
            self._trained[sums.names] = sums.trained() | self._trained.get(sums.names, False)

    def state(self) -> list[Sums]:
        """Return all the sums as plain arrays, which another tally can `merge`."""
        return [
            replace(
                pieces[0],
                steps=_join([piece.steps for piece in pieces], 0),
                columns=_join_columns(pieces, 0),
                lr=_join_optional([piece.lr for piece in pieces]),
                sweep=_join_optional([piece.sweep for piece in pieces]),
            )
            for pieces in self._groups.values()
        ]

    def totals(self, order: Iterable[str] | None = None) -> Sums:
        """Return the sums of every step and tensor, with the tensors in `order`."""
        groups = self.state()
        sweeps = [group.sweep for group in groups if group.sweep is not None]
        totals = replace(
            groups[0],
            names=tuple(name for group in groups for name in group.names),
            sizes=_join([group.sizes for group in groups], 0),
            columns=_join_columns(groups, 1),
            sweep=functools.reduce(np.add, sweeps) if sweeps else None,
        )
        position = {name: i for i, name in enumerate(totals.names)}
        return totals if order is None else totals.take([position[name] for name in order])

    def latest(self) -> tuple[int, int, dict[Column, float]]:
        """Return the last step, and the size and the sums of the tensors trained so far.

        The tally must hold exactly one group.
        """
        ((names, pieces),) = self._groups.items()
        last, trained = pieces[-1], self._trained[names]
        tensors = trained if trained.any() else slice(None)
        columns = {c: float(v[-1, tensors].sum()) for c, v in last.columns.items()}
        return int(last.steps[-1]), int(last.sizes[tensors].sum()), columns


def _join(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _join_optional(arrays: list[np.ndarray | None]) -> np.ndarray | None:
    present = [array for array in arrays if array is not None]
    return _join(present, 0) if present else None


def _join_columns(pieces: list[Sums], axis: int) -> dict[Column, np.ndarray]:
    return {c: _join([piece.columns[c] for piece in pieces], axis) for c in pieces[0].columns}


class Analysis(NamedTuple):
    """A prediction, with what is needed to estimate its harm and choose its fixes."""

    prediction: Prediction
    snapshots: dict[str, Snapshots] | None = None
    # The standard deviation of the log of a forecast's update size: downward, and upward.
    log_sigma: tuple[float, float] = (0.0, 0.0)
    footprint: Footprint = Footprint()
    # From an audit, which has no snapshots: each tensor's movement, and over how many steps.
    movements: dict[str, Movement] | None = None
    length: int | None = None
    running_stats: tuple[RunningStats, ...] = ()


def summarize(
    totals: Sums, name: str, rounding: str, threshold: float, margin: float = 0.0
) -> FormatResult:
    """Return the shares of the format `name`, for the model and for each tensor.

    `margin` is how far a real run's frozen share may be from these; 0 if they were measured.
    """
    sums = {
        quantity: values
        for (fmt, quantity), values in totals.columns.items()
        if fmt in (None, name)
    }
    if rounding == "nearest":  # then it equals `frozen`
        sums.pop("unchanged", None)
    by_tensor = {quantity: values.T for quantity, values in sums.items()}
    tensor_shares = _shares(totals.steps, totals.sizes, by_tensor, threshold, margin)
    model = tensor_shares[0]
    if len(tensor_shares) > 1:
        model_sums = {quantity: values.sum(axis=1)[None] for quantity, values in sums.items()}
        (model,) = _shares(
            totals.steps, totals.sizes.sum(keepdims=True), model_sums, threshold, margin
        )
    tensors = dict(zip(totals.names, tensor_shares, strict=True))
    return FormatResult(**vars(model), steps=totals.steps, tensors=tensors)


@np.errstate(invalid="ignore", divide="ignore")
def _shares(
    steps: np.ndarray,
    sizes: np.ndarray,
    sums: dict[str, np.ndarray],
    threshold: float,
    margin: float,
) -> list[Shares]:
    """Return each tensor's shares. Each of `sums` is (tensors, steps)."""
    size = sizes[:, None]
    frozen = np.divide(sums["frozen"], size, order="C")
    idle = np.divide(sums["idle"], size, order="C")
    error = np.sqrt(sums["variance"]) / size if "variance" in sums else None
    width = margin if error is None else np.hypot(margin, freeze.Z90 * error)
    curves = freeze.Curves(steps, idle < 1, threshold)
    fields: dict[str, Any] = {  # each has one entry for each tensor
        "size": sizes.tolist(),
        "freeze_step": curves.freeze_steps(frozen),
        "freeze_interval": curves.intervals(frozen - width, frozen + width),
        "moving_window": curves.windows(frozen),
        "delivered_progress": [None] * len(sizes),
        "frozen_share": frozen,
        "idle_share": idle,
    }
    for quantity in ("unchanged", "never_moved"):
        if quantity in sums:
            fields[f"{quantity}_share"] = sums[quantity] / size

    def ratio_to_intended(quantity: str, power: float) -> list[float | None]:
        intended = sums["intended"].sum(axis=1)
        shares = (sums[quantity].sum(axis=1) / intended) ** power
        return [
            share if total else None for share, total in zip(shares.tolist(), intended, strict=True)
        ]

    if error is not None:
        fields["sampling_error"] = error
    if "applied" in sums:
        fields["progress"] = sums["applied"] / sums["intended"]
        fields["delivered_progress"] = ratio_to_intended("applied", 1)
    if "drift" in sums:
        fields["drift"] = np.sqrt(sums["drift"] / sums["norm"])
    if "noise" in sums:
        fields["noise_to_signal"] = ratio_to_intended("noise", 0.5)
    results = [
        Shares(**dict(zip(fields, row, strict=True))) for row in zip(*fields.values(), strict=True)
    ]
    if "changed" in sums:
        for i, result in enumerate(results):
            at_end = {quantity: sums[quantity][i, -1] for quantity in ("travel", "shown", "copy")}
            add_copy(result, sums["changed"][i] / sizes[i], None, **at_end)
    return results
