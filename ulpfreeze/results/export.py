"""The result of `export`, and its JSON. See docs/files.md."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from ulpfreeze.results.serialization import ByFormat, from_json_value, load_result
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of

# The reason in `left_out` for a tensor that the base model lacks, or in which only added rows
# changed.
NEW = "new"

# Nearest rounding is recommended only if it keeps both of these shares. Then stochastic rounding
# would only add noise.
MIN_KEPT_OVERALL = 0.99  # of the whole model's change
MIN_KEPT_ON_AVERAGE = 0.9  # of `mean_kept`: one embedding that moved far can hide all the others


@dataclass(kw_only=True)
class Survival:
    """How much of the change from the base model survives a cast under one rounding.

    Attributes:
        size: The number of weights.
        unchanged_share: The share of the weights that equal the base model's after the cast.
        changed_share: The share of the weights that differ from it.
        delivered_progress: The share of the change that is kept.
        noise_to_signal: The norm of the rounding noise divided by that of the change.
    """

    size: int
    unchanged_share: float
    changed_share: float
    delivered_progress: float | None
    noise_to_signal: float | None


@dataclass(kw_only=True)
class TensorCast(Survival):
    """The result for one tensor. The inherited fields are for the rounding that was asked for.

    Attributes:
        nearest: The result under round-to-nearest.
        stochastic: The result under stochastic rounding.
    """

    nearest: Survival
    stochastic: Survival


@dataclass(kw_only=True)
class Cast(TensorCast):
    """The result for one format. The inherited fields describe the whole model.

    Attributes:
        recommended: The rounding to use: `nearest` or `stochastic`.
        tensors: The result for each tensor, by name.
    """

    recommended: str
    tensors: dict[str, TensorCast] = field(repr=False)


@dataclass(eq=False, kw_only=True, repr=False)
class Export(ByFormat[Cast]):
    """The result of `export`: a `Cast` for each format.

    Index it by format, as in `export["bf16"].delivered_progress`. A format that it does not hold
    raises KeyError. docs/files.md lists every field.

    Attributes:
        rounding: The rounding that was asked for, and that was used for any written model.
        formats: The result for each format, by name.
        out: The folder that the model was written to, or None if nothing was written.
        source: The path or model id that the fine-tuned weights were read from.
        files: For each written file other than the weights, its origin: `tuned` or `base`.
        left_out: The tensors that were not measured, each with the reason.
        notes: Sentences on what was assumed or ignored.
    """

    kind: str = "export"
    rounding: str
    formats: dict[str, Cast]
    out: str | None = None
    source: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        progress = {name: cast.delivered_progress for name, cast in self.formats.items()}
        return f"Export(rounding={self.rounding!r}, delivered_progress={progress})"

    def to_text(self, verbose: bool = False) -> str:
        """Format the result as the command prints it.

        Args:
            verbose: If True, list every tensor. Otherwise the text fits one screen.

        Returns:
            The text, which is also what `print` shows.
        """
        from ulpfreeze.report import export, screen

        return screen.as_text(lambda out: export.show(self, out, verbose))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a result that `save` or `--json` wrote.

        Args:
            path: The JSON file.

        Returns:
            The `Export`.

        Raises:
            InputError: If the file cannot be read, does not hold an `Export`, or was written by
                a release with a newer schema.
        """
        return load_result(path, lambda saved: from_json_value(cls, saved), "Export")


class KindAverage(NamedTuple):
    """The results under nearest rounding for one kind of tensor, averaged by tensor size."""

    size: int
    unchanged_share: float
    delivered_progress: float


def mean_kept(tensors: Collection[TensorCast]) -> float:
    """Return the share of each tensor's change that nearest rounding keeps, averaged by size.

    The model's `delivered_progress` weights each tensor by the size of its change instead.
    """
    kept = sum(tensor.size * (tensor.nearest.delivered_progress or 0) for tensor in tensors)
    return kept / sum(tensor.size for tensor in tensors)


def mean_kept_if_far_below_total(cast: Cast) -> float | None:
    """Return `mean_kept` if it is so far below the model's total that the total misleads."""
    if cast.recommended == "nearest":
        return None
    mean = mean_kept(cast.tensors.values())
    tolerated_gap = MIN_KEPT_OVERALL - MIN_KEPT_ON_AVERAGE
    if mean > (cast.nearest.delivered_progress or 0) - tolerated_gap:
        return None
    return mean


def change_lost(survival: Survival) -> float:
    return 1 - (survival.delivered_progress or 0)


def rounding_suffices(export: Export, cast: Cast) -> bool:
    """True if the rounding that was asked for keeps enough of the change."""
    return cast.recommended in ("nearest", export.rounding)


def nearest_by_kind(cast: Cast) -> dict[Kind, KindAverage]:
    kinds = kinds_of({name: tensor.size for name, tensor in cast.tensors.items()})
    groups: dict[Kind, list[Survival]] = {}
    for name, kind in kinds.items():
        groups.setdefault(kind, []).append(cast.tensors[name].nearest)
    averages = {}
    for kind, group in groups.items():
        sizes = [tensor.size for tensor in group]
        shares = [(tensor.unchanged_share, tensor.delivered_progress or 0) for tensor in group]
        unchanged, kept = np.average(shares, axis=0, weights=sizes)
        averages[kind] = KindAverage(sum(sizes), unchanged, kept)
    return averages
