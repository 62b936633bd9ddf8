"""Open a run: its checkpoints in order, and what their files say of its recipe."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Run
from ulpfreeze.checkpoints.discover import Finder, in_step_order
from ulpfreeze.checkpoints.optimizer_state import add_recipe
from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream.tensor_names import agreeing, left_out
from ulpfreeze.support.lazy import FLOATS
from ulpfreeze.support.text import abbreviate_names

__all__ = ["open_run"]


def open_run(
    paths: Sequence[str | os.PathLike[str]],
    *,
    schedule: Schedule | None = None,
    skip_broken: bool = False,
) -> Run:
    """Read the headers under `paths`: run folders, checkpoint folders or files.

    `schedule` serves where the files do not hold a whole one. With `skip_broken`, a checkpoint
    that cannot be read becomes a note. No weights are held, and no file stays open.
    """
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    if not paths:
        raise InputError("No checkpoints were given. Give a run's folder, or its files.")
    notes: list[str] = []
    saves = _read([Path(path) for path in paths], skip_broken, notes)
    reasons = left_out(saves)
    run = Run([_checkpoint(saved, reasons) for saved in saves], notes=notes)
    if not run.checkpoints[-1].weights:
        raise InputError(f"{saves[-1].path} holds only buffers. Give the model's state dict.")
    if unread := [name for name, why in reasons.items() if why == "not a plain tensor"]:
        notes.append(
            f"Sparse, quantized or sharded tensors are left out: {abbreviate_names(unread)}."
        )
    notes += [note for saved in saves for note in saved.notes]
    on_files = len(notes)
    add_recipe(run, saves, schedule)
    run.recipe_notes = run.notes[on_files:]
    run.notes = list(dict.fromkeys(run.notes))
    return run


def _read(paths: list[Path], skip_broken: bool, notes: list[str]) -> list[RawCheckpoint]:
    finder = Finder()
    saves = finder.find(paths)
    if saves and (skip_broken or not finder.broken):
        saves = agreeing(in_step_order(saves, notes), finder.broken)
    if not saves:
        raise finder.broken[0]
    if finder.broken and not skip_broken:
        first = finder.broken[0]
        raise InputError(f"{first} To go on without it, pass --skip-broken.") from first
    notes += [f"Skipped: {error}" for error in finder.broken]
    if finder.strays:
        names = abbreviate_names(path.name for path in finder.strays)
        notes.append(f"Passed over, holding none of the weights: {names}.")
    return saves


def _checkpoint(saved: RawCheckpoint, reasons: dict[str, str]) -> Checkpoint:
    weights = {
        name: tensor
        for name, tensor in saved.tensors.items()
        if name not in reasons and tensor.dtype in FLOATS
    }
    return Checkpoint(saved.path, saved.step, saved.layout, weights, left_out=dict(reasons))
