"""One study a file, found by its name.

A study defines `run(context)`, which does its work or returns it as jobs that can run side by side;
see `validation.context.Context`. One that sets `BENCHMARK = True` has the machine to itself. Except
at the gpu scale, it runs only when named, and never reuses a stored result. Files that start with
an underscore hold shared code.
"""

from __future__ import annotations

import importlib
import pkgutil
from contextlib import suppress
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
    """A study's first job. One that was not `named` may lack the scale."""
    with suppress(*([] if named else [NoSuchScale])):
        return load(context.study).run(context)
    return None
