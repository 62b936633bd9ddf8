"""The studies, one in each file. A study's name is that of its file.

A study defines `run(context)`, which does its work or returns it as jobs that can run in parallel;
see `validation.context.Context`. A study that sets `BENCHMARK = True` runs with no other job beside
it. Except at the gpu scale, it runs only when named, and never reuses a stored result. Files that
start with an underscore hold shared code.
"""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from ulpfreeze.errors import InputError
from validation.context import Context, NoSuchScale
from validation.jobs import Job

# The studies of the gpu scale, the most valuable first.
ON_GPU = (
    "kernel_bits",
    "speed",
    "native_storage",
    "paper_gpt",
    "gaf_freeze",
    "gpt2",
    "gaf_label_noise",
)


def names() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


def load(name: str) -> ModuleType:
    if name not in names():
        raise InputError(f"unknown study {name!r}: choose from {', '.join(names())}")
    return importlib.import_module(f"{__name__}.{name}")


def is_benchmark(study: ModuleType) -> bool:
    return bool(getattr(study, "BENCHMARK", False))


def start(context: Context, named: bool) -> list[Job] | None:
    """Run a study's first job. It is skipped if it lacks the scale, unless the user `named` it."""
    try:
        return load(context.study).run(context)
    except NoSuchScale:
        if named:
            raise
        return None
