"""Open a run's checkpoints, in order."""

import os
from collections.abc import Sequence
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import Checkpoint, RawCheckpoint, Run, Saves
from ulpfreeze.checkpoints.discover import Finder, without_averages
from ulpfreeze.checkpoints.one_run import non_weights, one_run
from ulpfreeze.checkpoints.optimizer_state import add_recipe
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream.non_weights import refuse_quantized
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import FLOATS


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
    return run_of(_read([Path(path) for path in paths], skip_broken, notes), notes, schedule)


def run_of(saves: Saves, notes: list[str], schedule: Schedule | None) -> Run:
    left_out, ties = non_weights(saves)
    refuse_quantized(saves[-1].path, saves[-1].tensors, left_out)
    run = Run([_checkpoint(saved, left_out) for saved in saves], ties=ties, file_notes=notes)
    if not run.checkpoints[-1].weights:
        kinds = {Reason.AVERAGE: "an average", Reason.OPTIMIZER_STATE: "optimizer state"}
        what = next((kinds[why] for why in kinds if why in left_out.values()), "buffers")
        raise InputError(f"{saves[-1].path} holds only {what}. Give the model's state dict.")
    if unread := [name for name, why in left_out.items() if why is Reason.NOT_PLAIN]:
        names = abbreviate_names(unread)
        notes.append(f"Sparse, quantized or sharded tensors are left out: {names}.")
    notes += [note for saved in saves for note in saved.notes]
    add_recipe(run, saves, schedule)
    return run


def _read(paths: list[Path], skip_broken: bool, notes: list[str]) -> Saves:
    finder = Finder()
    saves = finder.find(paths)
    if saves and (skip_broken or not finder.broken):
        saves = one_run(without_averages(saves, notes), finder.broken, notes)
    if not saves:
        raise finder.broken[0]
    if finder.broken and not skip_broken:
        cause = finder.broken[0]
        raise InputError(f"{cause} To go on without it, pass --skip-broken.") from cause
    notes += [f"Skipped: {error}" for error in finder.broken]
    if finder.skipped:
        names = abbreviate_names(path.name for path in finder.skipped)
        notes.append(f"Passed over, holding none of the weights: {names}.")
    return saves


def _checkpoint(saved: RawCheckpoint, left_out: dict[str, str]) -> Checkpoint:
    weights = {n: t for n, t in saved.tensors.items() if n not in left_out and t.dtype in FLOATS}
    return Checkpoint(
        saved.path, saved.step, weights, left_out=dict(left_out), tensors=saved.tensors
    )
