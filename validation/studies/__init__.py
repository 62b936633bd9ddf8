"""The studies, one in each file. A study's name is that of its file.

A study defines `run(context)`, which does its work or returns it as jobs that can run in parallel;
see `validation.context.Context`. A study that sets `BENCHMARK = True` runs with no other job beside
it. Except at the gpu scale, it runs only when named, and never reuses a stored result. Files that
start with an underscore hold shared code.
"""

from __future__ import annotations

import hashlib
import importlib
import pkgutil
from types import ModuleType

from ulpfreeze.errors import InputError
from validation.commands import CHECKOUT
from validation.context import Context, NoSuchScale
from validation.jobs import Job

_KERNELS = ("ulpfreeze/kernels", "ulpfreeze/formats.py")
_OPTIMIZERS = (*_KERNELS, "ulpfreeze/optim")
_RECORDING = (*_KERNELS, "ulpfreeze/live", "ulpfreeze/replay", "ulpfreeze/stream")
_TRAINING = (*_OPTIMIZERS, *_RECORDING, "validation/loop.py", "validation/models.py")
# The studies of the gpu scale, with what is missing most first, and the code that each depends on.
ON_GPU = {
    "speed": (*_RECORDING, "validation/speed"),
    "native_storage": (*_OPTIMIZERS, "validation/speed"),
    "watching": (*_RECORDING, "ulpfreeze/watch", "validation/speed"),
    "kernel_bits": _KERNELS,
    "paper_gpt": _TRAINING,
    "gaf_freeze": _TRAINING,
    "gpt2": (*_TRAINING, "validation/gpt2.py", "validation/movement.py"),
    "gaf_label_noise": ("ulpfreeze/optim/gaf.py", "validation/loop.py", "validation/models.py"),
}


def code_digest(name: str) -> str:
    """Return a digest of the source files that a study's results at the gpu scale depend on."""
    digest = hashlib.sha256()
    for path in (CHECKOUT / each for each in ON_GPU.get(name, ("ulpfreeze",))):
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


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
