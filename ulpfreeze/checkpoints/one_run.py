"""Establish that some checkpoints are one run, from what they say of themselves."""

import itertools
from collections import Counter
from collections.abc import Container

import numpy as np

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint, Saves
from ulpfreeze.checkpoints.discover import (
    EPOCH,
    family,
    is_numbered,
    labelled_step,
    named_steps,
    stem,
)
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.stream.non_weights import leave_out_non_weights
from ulpfreeze.support.arrays import FLOATS, Shape, as_number

_SKIPPED = 0.1  # of the steps: more than a gradient scaler withholds from an optimizer


def one_run(saves: Saves, broken: list[InputError], notes: list[str]) -> Saves:
    """In step order. One of another model adds to `broken`; two branches raise InputError."""
    saves = _agreeing(_in_step_order(saves, notes), broken)
    _check_counts(saves, notes)
    _check_one_branch(saves)
    return saves


def _count(saved: RawCheckpoint) -> int:
    return max((optimizer.count() for optimizer in saved.optimizers), default=0)


def _check_counts(saves: Saves, notes: list[str]) -> None:
    """The saved step against the optimizer's own count. A script's may count something else."""
    pairs = [(saved.step, count) for saved in saves if saved.step and (count := _count(saved))]
    if not pairs or saves[-1].trainer:
        return
    step, count = pairs[-1]
    per, every = max(round(step / count), 1), max(round(count / step), 1)
    # A batch's index is one short of the batches taken.
    if per * every > 1 and all(0 <= c * per - s * every <= 1 for s, c in pairs):
        notes.append(
            f"{saves[-1].path.name} is of step {step:,}, and its optimizer counts {count:,}. The "
            f"first is taken to count {'micro-batches' if per > 1 else 'epochs'}, so the "
            "optimizer's steps are used."
        )
        for saved in saves:
            saved.step = ((saved.step or 0) + (per > 1)) * every // per
            saved.total_steps, saved.plans = None, []
        return
    for (before, counted), (step, count) in itertools.pairwise(pairs):
        if count - counted > step - before:
            raise InputError(
                f"From step {before:,} to {step:,} the checkpoints' optimizer takes "
                f"{count - counted:,} steps, so those are no optimizer steps, or no one run. "
                "Save the optimizer's own count under the key 'step'."
            )
    if count < (1 - _SKIPPED) * step - 1:
        notes.append(
            f"The optimizer counts {count:,} steps at step {step:,}. It is taken to have skipped "
            "the others, or been made anew. If the saved step counts batches, save its own."
        )


def _check_one_branch(saves: Saves) -> None:
    """After a rollback, the abandoned branch's later checkpoints are still there."""

    def plan(saved: RawCheckpoint) -> tuple[object, ...]:
        groups = (group for optimizer in saved.optimizers[:1] for group in optimizer.groups[:1])
        return saved.total_steps, *(as_number(group.options.get("initial_lr")) for group in groups)

    described = [saved for saved in saves if saved.optimizers or saved.trainer]
    ended: set[object] = set()
    for before, after in itertools.pairwise(described):
        why = None
        if plan(before) != plan(after):
            ended.add(plan(before))
            why = "goes back to an earlier length or peak rate" * (plan(after) in ended)
        for step in sorted(before.history.keys() & after.history.keys(), reverse=True):
            if before.history[step] != after.history[step]:
                why = f"has another log from step {step:,}"
        if why:
            later = abbreviate_names(
                (s.path.name for s in saves if (s.step or 0) >= (after.step or 0)), 8
            )
            raise InputError(
                f"{after.path} does not continue {before.path.name}: it {why}. If the run was "
                f"rolled back, these are stale: {later}. Give the checkpoints of one branch."
            )


def _in_step_order(saves: Saves, notes: list[str]) -> Saves:
    """Set each save's step, and pass over what has none or repeats another."""
    for saved, named in zip(saves, named_steps([s.path for s in saves]), strict=True):
        saved.step = _step(saved, named)
    if len(saves) == 1:
        return saves
    placed = [saved for saved in saves if saved.step is not None]
    unplaced = [saved.path for saved in saves if saved.step is None]
    families = [family(path) for path in unplaced]
    if not placed or len(set(families)) < len(families):
        by_epoch = any(EPOCH.search(stem(s.path)) or s.epoch is not None for s in saves)
        cause = "count epochs, not optimizer steps" if by_epoch else "do not say their step"
        raise InputError(
            f"{abbreviate_names(unplaced)} {cause}. Name each by its optimizer step, such as "
            "step_1000, or save that under the key 'step'."
        )
    if unplaced:
        names = abbreviate_names(unplaced)
        notes.append(f"Passed over, since neither name nor contents give a step: {names}.")
    by_step: dict[int, RawCheckpoint] = {}
    repeats = []
    # Of two saves of one step, keep the one with optimizer state, then the one named for it.
    for saved in sorted(placed, key=lambda s: (not s.optimizers, not is_numbered(s.path))):
        original = by_step.setdefault(saved.step or 0, saved)
        if original is not saved:
            if not _same_weights(original, saved):
                raise InputError(
                    f"{original.path} and {saved.path} are both of step {saved.step}, but their "
                    "weights differ. Give the checkpoints of one run only."
                )
            repeats.append(saved.path.name)
    if repeats:
        names = abbreviate_names(repeats)
        notes.append(f"Passed over as duplicates of another checkpoint: {names}.")
    return [by_step[step] for step in sorted(by_step)]


def _step(saved: RawCheckpoint, named: int | None) -> int | None:
    count = _count(saved)
    if saved.step is not None:
        # A loop's index, saved after its step, is one short of the steps taken.
        return count if count == saved.step + 1 else saved.step
    if count:
        return count
    if saved.epoch is not None and labelled_step(saved.path) is None:
        return None if named in (saved.epoch - 1, saved.epoch, saved.epoch + 1) else named
    return named


def _same_weights(a: RawCheckpoint, b: RawCheckpoint) -> bool:
    shared = [name for name in a.tensors if name in b.tensors and a.tensors[name].dtype in FLOATS]
    return bool(shared) and all(
        np.array_equal(a.tensors[name].peek(), b.tensors[name].peek(), equal_nan=True)
        for name in shared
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
        ignored |= non_weights([raw])[0].keys() - integers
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


def non_weights(saves: Saves) -> tuple[dict[str, str], dict[str, str]]:
    """Why each tensor that is no weight is left out, and the ties. The last save decides."""
    left_out = {name: reason for saved in saves for name, reason in saved.left_out.items()}
    dropped = {name: t for name, t in saves[0].tensors.items() if name not in saves[-1].tensors}
    leave_out_non_weights(dropped, left_out)
    return left_out, leave_out_non_weights(saves[-1].tensors, left_out)
