"""The one tally: sums for each step and tensor, and the shares that they amount to."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.replay.copies import add_copy
from ulpfreeze.replay.snapshots import Snapshots
from ulpfreeze.results import freeze
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares
from ulpfreeze.rules.base import Footprint
from ulpfreeze.stream.chunks import Chunk
from ulpfreeze.stream.tensor_names import Reason

# A format's name, or None for every format, and what is summed. A format's sums are the fields of
# `Replayed`, where they are known, and `variance`: that of `frozen`, from sampling.
Column = tuple[str | None, str]
IDLE: Column = None, "idle"
INTENDED: Column = None, "intended"
LARGEST: Column = None, "largest"  # a maximum, not a sum


@dataclass(frozen=True)
class Sums:
    """Some steps of some tensors. Columns are (steps, tensors), scaled up from any sample."""

    names: tuple[str, ...]
    sizes: np.ndarray
    steps: np.ndarray
    columns: dict[Column, np.ndarray]
    lr: np.ndarray | None = None
    sweep: np.ndarray | None = None  # (steps, mantissas): frozen in all the tensors together
    sampled_progress: bool = False  # `applied` comes from a sample, though `frozen` does not

    @classmethod
    def of(cls, chunk: Chunk, by_part: dict[Column, np.ndarray]) -> Self:
        """From the kernels' sums, which are over the parts of the chunk's group."""
        group, columns = chunk.group, {}
        for column, values in by_part.items():
            if column == LARGEST:
                columns[column] = np.maximum.reduceat(values, group.first_part, axis=1)
            else:
                columns[column] = group.by_tensor(values)
            if column[1] == "frozen" and group.sampled:
                columns[column[0], "variance"] = group.sampling_variance(values)
        return cls(group.names, group.sizes, chunk.steps, columns, chunk.lr)

    @property
    def sampled(self) -> bool:
        return any(what == "variance" for _, what in self.columns)

    def active(self) -> np.ndarray:
        """Which steps are not wholly idle."""
        return self.columns[IDLE].sum(axis=1) < self.sizes.sum()

    def trained(self) -> np.ndarray:
        """Which tensors are not wholly idle at every step."""
        return np.asarray((self.columns[IDLE] < self.sizes).any(axis=0))

    def largest(self) -> dict[str, float]:
        """Each tensor's largest magnitude at any step."""
        return dict(zip(self.names, self.columns[LARGEST].max(axis=0).tolist(), strict=True))

    def take(self, tensors: list[int]) -> Self:
        if tensors == list(range(len(self.names))):
            return self
        columns = {column: values[:, tensors] for column, values in self.columns.items()}
        names = tuple(self.names[i] for i in tensors)
        return replace(self, names=names, sizes=self.sizes[tensors], columns=columns)

    def without_untrained(self, reason: Reason) -> tuple[Self, dict[str, str]]:
        """The tensors that trained, and `reason` for each of the others."""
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
        """All that it holds, as plain arrays for another tally to `merge`."""
        return [
            replace(
                parts[0],
                steps=_join([part.steps for part in parts], 0),
                columns=_join_columns(parts, 0),
                lr=_join_optional([part.lr for part in parts]),
                sweep=_join_optional([part.sweep for part in parts]),
            )
            for parts in self._groups.values()
        ]

    def totals(self, order: Iterable[str] | None = None) -> Sums:
        """Every step of every tensor, with the tensors in `order`."""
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
        """The last step of a lone group: its number, and the size and sums of what has trained."""
        ((names, parts),) = self._groups.items()
        last, trained = parts[-1], self._trained[names]
        tensors = trained if trained.any() else slice(None)
        columns = {c: float(v[-1, tensors].sum()) for c, v in last.columns.items()}
        return int(last.steps[-1]), int(last.sizes[tensors].sum()), columns


def _join(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _join_optional(arrays: list[np.ndarray | None]) -> np.ndarray | None:
    present = [array for array in arrays if array is not None]
    return _join(present, 0) if present else None


def _join_columns(parts: list[Sums], axis: int) -> dict[Column, np.ndarray]:
    return {c: _join([part.columns[c] for part in parts], axis) for c in parts[0].columns}


class Analysis(NamedTuple):
    """A result, and the samples from which its harm and its fixes are worked out, if it has any."""

    prediction: Prediction
    snapshots: dict[str, Snapshots] | None = None
    log_sigma: tuple[float, float] = (0.0, 0.0)  # of a forecast's updates: if smaller, if larger
    footprint: Footprint = Footprint()


def summarize(
    totals: Sums, name: str, rounding: str, threshold: float, margin: float = 0.0
) -> FormatResult:
    """One format's shares. `margin` is how far a real run's may lie from them; 0 if measured."""
    sums = {what: values for (fmt, what), values in totals.columns.items() if fmt in (None, name)}
    if rounding == "nearest":  # then it is `frozen`
        sums.pop("unchanged", None)
    by_tensor = {what: values.T for what, values in sums.items()}
    each = _shares(totals.steps, totals.sizes, by_tensor, threshold, margin)
    model = each[0]
    if len(each) > 1:
        model_sums = {what: values.sum(axis=1)[None] for what, values in sums.items()}
        (model,) = _shares(
            totals.steps, totals.sizes.sum(keepdims=True), model_sums, threshold, margin
        )
    tensors = dict(zip(totals.names, each, strict=True))
    return FormatResult(**vars(model), steps=totals.steps, tensors=tensors)


@np.errstate(invalid="ignore", divide="ignore")
def _shares(
    steps: np.ndarray,
    sizes: np.ndarray,
    sums: dict[str, np.ndarray],
    threshold: float,
    margin: float,
) -> list[Shares]:
    """Sums are (tensors, steps)."""
    size = sizes[:, None]
    frozen, idle = (
        np.divide(sums["frozen"], size, order="C"),
        np.divide(sums["idle"], size, order="C"),
    )
    error = np.sqrt(sums["variance"]) / size if "variance" in sums else None
    width = margin if error is None else np.hypot(margin, freeze.Z90 * error)
    curves = freeze.Curves(steps, idle < 1, threshold)
    fields: dict[str, Any] = {
        "size": sizes.tolist(),
        "freeze_step": curves.freeze_steps(frozen),
        "freeze_interval": curves.intervals(frozen - width, frozen + width),
        "moving_window": curves.windows(frozen),
        "delivered_progress": [None] * len(sizes),
        "frozen_share": frozen,
        "idle_share": idle,
    }
    fields |= {
        f"{what}_share": sums[what] / size for what in ("unchanged", "never_moved") if what in sums
    }

    def over_intended(what: str, power: float) -> list[float | None]:
        intended = sums["intended"].sum(axis=1)
        shares = (sums[what].sum(axis=1) / intended) ** power
        return [
            share if some else None for share, some in zip(shares.tolist(), intended, strict=True)
        ]

    if error is not None:
        fields["sampling_error"] = error
    if "applied" in sums:
        fields["progress"] = sums["applied"] / sums["intended"]
        fields["delivered_progress"] = over_intended("applied", 1)
    if "drift" in sums:
        fields["drift"] = np.sqrt(sums["drift"] / sums["norm"])
    if "noise" in sums:
        fields["noise_to_signal"] = over_intended("noise", 0.5)
    results = [
        Shares(**dict(zip(fields, row, strict=True))) for row in zip(*fields.values(), strict=True)
    ]
    for i, result in enumerate(results) if "changed" in sums else ():
        way = {what: sums[what][i, -1] for what in ("travel", "shown", "copy")}
        add_copy(result, sums["changed"][i] / sizes[i], None, **way)
    return results
