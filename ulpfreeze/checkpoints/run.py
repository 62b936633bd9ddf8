"""Open a run's checkpoints, in order."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import Checkpoint, RawCheckpoint, SavedRun, Saves
from ulpfreeze.checkpoints.discover import Finder, without_averages
from ulpfreeze.checkpoints.final import append_final, find_final, read_final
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
    with_final: bool = False,
) -> SavedRun:
    """Read the headers under `paths`: run folders, checkpoint folders or files.

    `schedule` serves where the files do not hold a whole one. With `skip_broken`, a checkpoint
    that cannot be read becomes a note. With `with_final`, a run's final model follows its
    checkpoints. No weights are held, and no file stays open.
    """
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    if not paths:
        raise InputError("No checkpoints were given. Give a run's folder, or its files.")
    notes: list[str] = []
    found = [Path(path) for path in paths]
    final = find_final(found[0]) if with_final and len(found) == 1 else None
    saves = _read(found, skip_broken, notes, final)
    run = run_of(saves, notes, schedule)
    if final and all(saved.path != final for saved in saves):
        try:
            append_final(run, final, saves[-1].total_steps)
        except InputError as error:
            if not skip_broken:
                raise InputError(f"{error} To go on without it, pass --skip-broken.") from error
            notes.append(f"Skipped: {error}")
    return run


def open_result(path: Path) -> SavedRun:
    """The one model that `path` ends with: its final model, else its last checkpoint.

    Optimizer state is not matched to the weights, which would import transformers.
    """
    notes: list[str] = []
    if final := find_final(path):
        saved = read_final(final)
        notes.append(
            f"The final model in {saved.path} is taken, not a checkpoint. For one of those, give "
            "its own path."
        )
    else:
        saved = _read([path], False, notes)[-1]
        if path.is_dir() and saved.path != path and saved.step is not None:
            notes.append(f"The last checkpoint is taken: {saved.path.name}.")
    return run_of([replace(saved, optimizers=[])], notes, None)


def run_of(saves: Saves, notes: list[str], schedule: Schedule | None) -> SavedRun:
    left_out, ties = non_weights(saves)
    refuse_quantized(saves[-1].path, saves[-1].tensors, left_out)
    run = SavedRun([_checkpoint(saved, left_out) for saved in saves], ties=ties, file_notes=notes)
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


def _read(
    paths: list[Path], skip_broken: bool, notes: list[str], final: Path | None = None
) -> Saves:
    """The `final` model is left to the caller, unless it says its own step."""
    finder = Finder()
    saves = finder.find(paths)
    saves = [s for s in saves if s.path != final or s.step is not None or s.optimizers] or saves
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
