"""The results that `python -m validation` stored at one scale."""

from __future__ import annotations

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from ulpfreeze.errors import InputError

SCHEMA = 1  # validation.results.SCHEMA; importing it would load torch
Record = dict[str, Any]


class Unfinished(InputError):
    """A study lacks a run that its section needs."""


@dataclass(frozen=True)
class Stored:
    """One study's runs by name. A record holds `config`, `data`, `hardware` and `result`."""

    folder: Path

    @property
    def scale(self) -> str:
        return self.folder.parent.name

    @cached_property
    def records(self) -> dict[str, Record]:
        loaded = map(_load, sorted(self.folder.glob("*.json")))
        return {record["run"]: record for record in loaded}

    def record(self, name: str) -> Record:
        if name not in self.records:
            raise Unfinished(
                f"it has no run `{name}`. "
                f"`python -m validation {self.folder.name} --scale {self.scale}` resumes the study."
            )
        return self.records[name]

    def __getitem__(self, name: str) -> Record:
        """A run's result."""
        return self.record(name)["result"]

    def names(self, pattern: str) -> list[str]:
        return [name for name in self.records if fnmatchcase(name, pattern)]

    def other_study(self, study: str) -> Stored:
        """Another study at the same scale."""
        return Stored(self.folder.with_name(study))


def _load(path: Path) -> Record:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        record = None
    if not isinstance(record, dict) or record.get("schema") != SCHEMA:
        raise InputError(f"{path} is not a result of schema {SCHEMA}: delete it and run it again")
    return record
