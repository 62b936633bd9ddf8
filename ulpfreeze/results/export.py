"""What `export` returns, and its JSON. See docs/results.md."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from ulpfreeze.results.plain import ByFormat, from_plain, load_result

NEW = "new"  # in `left_out`: a tensor, or its only changed rows, that the base does not have


@dataclass(kw_only=True)
class Survival:
    """What a cast leaves of the change from the base."""

    size: int
    unchanged_share: float
    changed_share: float
    delivered_progress: float | None
    noise_to_signal: float | None


@dataclass(kw_only=True)
class TensorCast(Survival):
    """Under the rounding that was asked for, and under each."""

    nearest: Survival
    stochastic: Survival


@dataclass(kw_only=True)
class Cast(TensorCast):
    """The model's result in one format, and each tensor's."""

    recommended: str
    tensors: dict[str, TensorCast] = field(repr=False)


def mean_kept(tensors: Collection[TensorCast]) -> float:
    """What nearest keeps of each tensor's change, averaged by size and not by change."""
    kept = sum(tensor.size * (tensor.nearest.delivered_progress or 0) for tensor in tensors)
    return kept / sum(tensor.size for tensor in tensors)


@dataclass(eq=False, kw_only=True, repr=False)
class Export(ByFormat[Cast]):
    """A cast for each format: `export["bf16"].delivered_progress`. docs/results.md has the fields.

    A format that it does not hold raises KeyError.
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
        """What the terminal shows: one screen, or with `verbose` each tensor."""
        from ulpfreeze.report import export, screen

        return screen.as_text(lambda out: export.show(self, out, verbose))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The result that `save` or `--json` wrote to `path`. Raises InputError if it is none."""
        return load_result(path, lambda plain: from_plain(cls, plain), "Export")
