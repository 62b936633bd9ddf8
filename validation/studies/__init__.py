"""One study a file, found by its name.

A study defines `run(context)`; see `validation.context.Context`. One that sets `BENCHMARK = True`
is timed: it runs only when named, and never reuses a stored result. Files that start with an
underscore hold shared code.
"""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from ulpfreeze.errors import InputError


def names() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


def load(name: str) -> ModuleType:
    if name not in names():
        raise InputError(f"unknown study {name!r}: choose from {', '.join(names())}")
    return importlib.import_module(f"{__name__}.{name}")


def is_benchmark(study: ModuleType) -> bool:
    return bool(getattr(study, "BENCHMARK", False))
