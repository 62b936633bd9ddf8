"""The model that a run saved at its end, beside its numbered checkpoints."""

import re
from dataclasses import replace
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint, SavedRun
from ulpfreeze.checkpoints.discover import SIDE_FILE, is_numbered, named_steps
from ulpfreeze.checkpoints.files import SUFFIXES
from ulpfreeze.checkpoints.layouts import read_file, read_folder
from ulpfreeze.checkpoints.layouts.folder import SHARD, weights_file
from ulpfreeze.errors import InputError
from ulpfreeze.stream.non_weights import AVERAGE
from ulpfreeze.support.arrays import as_count, identical
from ulpfreeze.support.files import as_input_error, read_json

_FINAL = re.compile(r"(?i)(.*[^a-z])?final(?![a-z])")


def find_final(run: Path) -> Path | None:
    """The weights in the run's own folder, as Trainer saves them, or the one save named `final`.

    None also if `run` has no numbered checkpoints, or if one of them is known to be newer.
    """
    if not run.is_dir() or is_numbered(run):
        return None
    with as_input_error(run):
        entries = [p for p in sorted(run.iterdir()) if p.is_dir() or p.name.endswith(SUFFIXES)]
        # DeepSpeed's global_stepN holds the masters of the very weights that lie beside it.
        entries = [p for p in entries if not p.name.startswith((".", "global_step"))]
        entries = [p for p in entries if not _is_part_or_average(p.name)]
        steps = [step for step in named_steps(entries) if step is not None]
        if not steps:
            return None
        named = [p for p in entries if _FINAL.match(p.name) and (p.is_file() or weights_file(p))]
        final = weights_file(run) or (named[0] if len(named) == 1 else None)
    if final is None:
        return None
    step = _ended_at(final)
    return None if step is not None and step < max(steps) else final


def _is_part_or_average(name: str) -> bool:
    return bool(SHARD.search(name) or SIDE_FILE.fullmatch(name) or AVERAGE.search(name))


def _ended_at(final: Path) -> int | None:
    state = (final if final.is_dir() else final.parent) / "trainer_state.json"
    return as_count(read_json(state).get("global_step")) if state.exists() else None


def read_final(final: Path) -> RawCheckpoint:
    if not final.is_dir():
        return read_file(final)
    if (saved := read_folder(final)) is None:
        raise InputError(f"{final} holds no weights: its save was cut short. Copy it again.")
    return saved


def append_final(run: SavedRun, final: Path, planned_steps: int | None) -> None:
    """Make it the run's last checkpoint where it continues them. A note says what it is."""
    saved, last = read_final(final), run.checkpoints[-1]
    passed_over = f"The final model, {final}, is passed over"
    for name, weight in last.weights.items():
        own = saved.tensors.get(name)
        if own is None or (own.shape, own.dtype) != (weight.shape, weight.dtype):
            run.file_notes.append(f"{passed_over}: it stores {name} unlike the checkpoints.")
            return
    weights = {name: saved.tensors[name] for name in last.weights}
    for checkpoint in reversed(run.checkpoints):  # load_best_model_at_end saves an earlier one
        if all(identical(weights[name], checkpoint.weights[name]) for name in weights):
            run.file_notes.append(f"The final model is a copy of {checkpoint.path.name}.")
            return
    step = _ended_at(final) or planned_steps
    if step is None or step <= (last.step or 0):
        run.file_notes.append(
            f"{passed_over}: no file gives it a later step than {last.path.name}. "
            "`ulpfreeze audit BASE RUN` compares it with its base."
        )
        return
    # It has no optimizer state, so the last checkpoint's tells which weights have a gradient.
    run.checkpoints.append(
        replace(last, path=final, step=step, weights=weights, tensors=saved.tensors)
    )
    run.file_notes.append(f"The final model, {final}, is taken to be of step {step:,}.")
