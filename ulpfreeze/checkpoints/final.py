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
    """Find the final model: weights in the run's own folder (Trainer), or one entry named `final`.

    Returns None if there is none, if `run` has no numbered checkpoints, or if one of those is known
    to be newer.
    """
    if not run.is_dir() or is_numbered(run):
        return None
    with as_input_error(run):
        entries = [p for p in sorted(run.iterdir()) if p.is_dir() or p.name.endswith(SUFFIXES)]
        # DeepSpeed's global_stepN holds the fp32 master copy of the weights beside it.
        entries = [p for p in entries if not p.name.startswith((".", "global_step"))]
        entries = [p for p in entries if not _is_shard_side_file_or_average(p.name)]
        steps = [step for step in named_steps(entries) if step is not None]
        if not steps:
            return None
        named = [p for p in entries if _FINAL.match(p.name) and (p.is_file() or weights_file(p))]
        final = weights_file(run) or (named[0] if len(named) == 1 else None)
    if final is None:
        return None
    step = _recorded_step(final)
    return None if step is not None and step < max(steps) else final


def _is_shard_side_file_or_average(name: str) -> bool:
    return bool(SHARD.search(name) or SIDE_FILE.fullmatch(name) or AVERAGE.search(name))


def _recorded_step(final: Path) -> int | None:
    state = (final if final.is_dir() else final.parent) / "trainer_state.json"
    return as_count(read_json(state).get("global_step")) if state.exists() else None


def read_final(final: Path) -> RawCheckpoint:
    if not final.is_dir():
        return read_file(final)
    if (saved := read_folder(final)) is None:
        raise InputError(f"{final} holds no weights: its save was cut short. Copy it again.")
    return saved


def append_final(run: SavedRun, final: Path, planned_steps: int | None) -> None:
    """Append the final model to the run if it comes after the checkpoints, and say so in a note."""
    saved, last = read_final(final), run.checkpoints[-1]
    skipped = f"The final model, {final}, is skipped"
    for name, weight in last.weights.items():
        final_weight = saved.tensors.get(name)
        if final_weight is None or (final_weight.shape, final_weight.dtype) != (
            weight.shape,
            weight.dtype,
        ):
            run.file_notes.append(
                f"{skipped}: its {name} is missing, or has another shape or dtype than in the "
                "checkpoints."
            )
            return
    weights = {name: saved.tensors[name] for name in last.weights}
    for checkpoint in reversed(run.checkpoints):  # load_best_model_at_end saves an earlier one
        if all(identical(weights[name], checkpoint.weights[name]) for name in weights):
            run.file_notes.append(f"The final model is a copy of {checkpoint.path.name}.")
            return
    step = _recorded_step(final) or planned_steps
    if step is None or step <= (last.step or 0):
        run.file_notes.append(
            f"{skipped}: no file shows that it is from a later step than {last.path.name}. "
            "`ulpfreeze audit BASE RUN` compares it with its base model."
        )
        return
    # The final model has no optimizer state, so it keeps the last checkpoint's gradient masks.
    run.checkpoints.append(
        replace(last, path=final, step=step, weights=weights, tensors=saved.tensors)
    )
    run.file_notes.append(f"The final model, {final}, is assumed to be from step {step:,}.")
