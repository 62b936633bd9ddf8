"""What `export` returns, and its JSON. See docs/results.md."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ulpfreeze.results.plain import SCHEMA, by_format, from_plain, load_result, to_plain
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import write_atomically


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


@dataclass(eq=False, kw_only=True, repr=False)
class Export(Mapping[str, Cast]):
    """A cast for each format: `export["bf16"].delivered_progress`. docs/results.md has the fields.

    A format that it does not hold raises KeyError.
    """

    kind: str = "export"
    rounding: str
    formats: dict[str, Cast]
    out: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, name: Any) -> Cast:
        return by_format(self.formats, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.formats)

    def __len__(self) -> int:
        return len(self.formats)

    def __repr__(self) -> str:
        progress = {name: cast.delivered_progress for name, cast in self.formats.items()}
        return f"Export(rounding={self.rounding!r}, delivered_progress={progress})"

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, verbose: bool = False) -> str:
        """What the terminal shows: one screen, or with `verbose` each tensor."""
        from ulpfreeze.report import export, screen

        return screen.as_text(lambda out: export.show(self, out, verbose))

    def to_dict(self) -> StateDict:
        """What `--json` prints."""
        return {"schema": SCHEMA, **to_plain(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to `path` the JSON that `load` reads. Raises InputError if that cannot be."""
        write_atomically(path, json.dumps(self.to_dict()))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The result that `save` or `--json` wrote to `path`. Raises InputError if it is none."""
        return load_result(path, lambda plain: from_plain(cls, plain), "Export")
