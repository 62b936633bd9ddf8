"""Open a run's checkpoints, in order."""

import os
from collections import Counter
from collections.abc import Container, Sequence
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import Checkpoint, RawCheckpoint, Run, Saves
from ulpfreeze.checkpoints.discover import Finder, in_step_order
from ulpfreeze.checkpoints.optimizer_state import add_recipe
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream.tensor_names import Reason, leave_out_non_weights
from ulpfreeze.support.arrays import FLOATS, Shape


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
    left_out, ties = _non_weights(saves)
    run = Run([_checkpoint(saved, left_out) for saved in saves], ties=ties, file_notes=notes)
    if not run.checkpoints[-1].weights:
        raise InputError(f"{saves[-1].path} holds only buffers. Give the model's state dict.")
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
        saves = _agreeing(in_step_order(saves, notes), finder.broken)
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


def _non_weights(saves: Saves) -> tuple[dict[str, str], dict[str, str]]:
    """Why each tensor that is no weight is left out, and the ties. The last save decides."""
    left_out = {name: reason for saved in saves for name, reason in saved.left_out.items()}
    dropped = {name: t for name, t in saves[0].tensors.items() if name not in saves[-1].tensors}
    leave_out_non_weights(dropped, left_out)
    return left_out, leave_out_non_weights(saves[-1].tensors, left_out)


def _checkpoint(saved: RawCheckpoint, left_out: dict[str, str]) -> Checkpoint:
    weights = {n: t for n, t in saved.tensors.items() if n not in left_out and t.dtype in FLOATS}
    return Checkpoint(
        saved.path, saved.step, weights, left_out=dict(left_out), tensors=saved.tensors
    )


def _agreeing(saves: Saves, broken: list[InputError]) -> Saves:
    """The saves with the most common names and shapes. Each other one adds to `broken`."""
    forms = [frozenset(_shapes(saved).items()) for saved in saves]
    usual = Counter(forms).most_common(1)[0][0]
    model = saves[forms.index(usual)]
    agreeing = []
    for saved, form in zip(saves, forms, strict=True):
        if form != usual and (difference := _difference(saved, model)):
            broken.append(InputError(f"{difference}. Give the checkpoints of one model only."))
        else:
            agreeing.append(saved)
    return agreeing


def _shapes(saved: RawCheckpoint, ignored: Container[str] = ()) -> dict[str, Shape]:
    return {n: t.shape for n, t in saved.tensors.items() if t.dtype in FLOATS and n not in ignored}


def _difference(saved: RawCheckpoint, model: RawCheckpoint) -> str | None:
    # A weight that one of them holds as integers is a difference; a buffer or a tied name is none.
    ignored: set[str] = set()
    for raw in (saved, model):
        integers = raw.tensors.keys() - _shapes(raw).keys()
        ignored |= _non_weights([raw])[0].keys() - integers
    ours, theirs = _shapes(saved, ignored), _shapes(model, ignored)
    if missing := [repr(name) for name in theirs if name not in ours]:
        names = abbreviate_names(missing)
        return f"{saved.path} lacks the floating-point {names}, which {model.path} has"
    if extra := [repr(name) for name in ours if name not in theirs]:
        return f"{saved.path} has {abbreviate_names(extra)}, which {model.path} lacks"
    for name, shape in ours.items():
        if shape != theirs[name]:
            return f"{saved.path} has {name!r} with shape {shape}, but {model.path} {theirs[name]}"
    return None
