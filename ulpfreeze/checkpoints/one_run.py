"""Put checkpoints in step order, and check that they all belong to one run."""

import itertools
from collections import Counter
from collections.abc import Container

import numpy as np

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint
from ulpfreeze.checkpoints.discover import (
    EPOCH,
    is_numbered,
    labelled_step,
    name_pattern,
    named_steps,
    stem,
)
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.stream.non_weights import leave_out_non_weights
from ulpfreeze.support.arrays import FLOATS, Shape, as_number

_MAX_SKIPPED_SHARE = 0.1  # a larger share of the steps than a gradient scaler would skip


def one_run(
    checkpoints: list[RawCheckpoint], broken: list[InputError], notes: list[str]
) -> list[RawCheckpoint]:
    """Return the checkpoints in step order.

    A checkpoint of another model is added to `broken`. Two branches of a run raise InputError.
    """
    checkpoints = _of_one_model(_in_step_order(checkpoints, notes), broken)
    _check_counts(checkpoints, notes)
    _check_one_branch(checkpoints)
    return checkpoints


def _optimizer_steps(saved: RawCheckpoint) -> int:
    return max((optimizer.count() for optimizer in saved.optimizers), default=0)


def _check_counts(checkpoints: list[RawCheckpoint], notes: list[str]) -> None:
    """Compare the saved steps with the optimizer's own count, and correct them if need be.

    A script's "step" may count micro-batches or epochs.
    """
    pairs = [(c.step, count) for c in checkpoints if c.step and (count := _optimizer_steps(c))]
    if not pairs or checkpoints[-1].trainer:
        return
    step, count = pairs[-1]
    batches_per_step = max(round(step / count), 1)
    steps_per_epoch = max(round(count / step), 1)
    # A batch's index is one less than the number of batches taken.
    proportional = all(0 <= c * batches_per_step - s * steps_per_epoch <= 1 for s, c in pairs)
    if proportional and batches_per_step * steps_per_epoch > 1:
        unit, offset = ("micro-batches", 1) if batches_per_step > 1 else ("epochs", 0)
        notes.append(
            f"{checkpoints[-1].path.name} says step {step:,}, but its optimizer has taken "
            f"{count:,} steps. The saved step is assumed to count {unit}, so the optimizer's steps "
            "are used."
        )
        for saved in checkpoints:
            saved.step = ((saved.step or 0) + offset) * steps_per_epoch // batches_per_step
            saved.total_steps, saved.plans = None, []
        return
    for (earlier_step, earlier_count), (step, count) in itertools.pairwise(pairs):
        if count - earlier_count > step - earlier_step:
            raise InputError(
                f"Between the checkpoints of steps {earlier_step:,} and {step:,}, the optimizer "
                f"took {count - earlier_count:,} steps. So the saved steps are not optimizer "
                "steps, or the checkpoints are not from one run. Save the optimizer's step count "
                "under the key 'step'."
            )
    if count < (1 - _MAX_SKIPPED_SHARE) * step - 1:
        notes.append(
            f"The optimizer counts only {count:,} steps at step {step:,}. It is assumed to have "
            "skipped the others, or to have been reset. If the saved step counts batches, save the "
            "optimizer's step count instead."
        )


def _check_one_branch(checkpoints: list[RawCheckpoint]) -> None:
    """Refuse a run that was rolled back, and still has the abandoned branch's later checkpoints."""

    def length_and_peak(saved: RawCheckpoint) -> tuple[object, ...]:
        groups = (group for optimizer in saved.optimizers[:1] for group in optimizer.groups[:1])
        return saved.total_steps, *(as_number(group.options.get("initial_lr")) for group in groups)

    described = [saved for saved in checkpoints if saved.optimizers or saved.trainer]
    abandoned: set[object] = set()
    for before, after in itertools.pairwise(described):
        cause = None
        if length_and_peak(before) != length_and_peak(after):
            abandoned.add(length_and_peak(before))
            if length_and_peak(after) in abandoned:
                cause = "it goes back to an earlier run length or peak learning rate"
        for step in sorted(before.history.keys() & after.history.keys()):
            if before.history[step] != after.history[step]:
                cause = f"their training logs differ from step {step:,}"
                break
        if cause:
            stale = [c.path.name for c in checkpoints if (c.step or 0) >= (after.step or 0)]
            raise InputError(
                f"{after.path} does not continue {before.path.name}: {cause}. If the run was "
                f"rolled back, these are stale: {abbreviate_names(stale, 8)}. Give the checkpoints "
                "of one branch."
            )


def _in_step_order(checkpoints: list[RawCheckpoint], notes: list[str]) -> list[RawCheckpoint]:
    """Set each checkpoint's step and sort by it. Skip duplicates, and those with no step."""
    for saved, named in zip(checkpoints, named_steps([s.path for s in checkpoints]), strict=True):
        saved.step = _resolve_step(saved, named)
    if len(checkpoints) == 1:
        return checkpoints
    with_step = [saved for saved in checkpoints if saved.step is not None]
    without_step = [saved.path for saved in checkpoints if saved.step is None]
    patterns = [name_pattern(path) for path in without_step]
    if not with_step or len(set(patterns)) < len(patterns):
        by_epoch = any(EPOCH.search(stem(s.path)) or s.epoch is not None for s in checkpoints)
        cause = "count epochs, not optimizer steps" if by_epoch else "have no step number"
        raise InputError(
            f"{abbreviate_names(without_step)} {cause}. If a trainer saved each in its own folder, "
            "give the folders. Otherwise name each by its optimizer step, such as step_1000, or "
            "save that under the key 'step'."
        )
    if without_step:
        names = abbreviate_names(without_step)
        notes.append(f"Skipped files whose step is in neither name nor contents: {names}.")
    by_step: dict[int, RawCheckpoint] = {}
    duplicates = []
    # Of two checkpoints of one step, prefer the one with optimizer state, then the numbered one.
    for saved in sorted(with_step, key=lambda s: (not s.optimizers, not is_numbered(s.path))):
        original = by_step.setdefault(saved.step or 0, saved)
        if original is not saved:
            if not _same_weights(original, saved):
                raise InputError(
                    f"{original.path} and {saved.path} are both from step {saved.step}, but their "
                    "weights differ. Give the checkpoints of one run only."
                )
            duplicates.append(saved.path.name)
    if duplicates:
        names = abbreviate_names(duplicates)
        notes.append(f"Skipped as duplicates of another checkpoint: {names}.")
    return [by_step[step] for step in sorted(by_step)]


def _resolve_step(saved: RawCheckpoint, named: int | None) -> int | None:
    """Choose among the saved step, the optimizer's count and the number in the name."""
    count = _optimizer_steps(saved)
    if saved.step is not None:
        # A loop's index, saved after its step, is one less than the number of steps taken.
        return count if count == saved.step + 1 else saved.step
    if count:
        return count
    if saved.epoch is not None and labelled_step(saved.path) is None:
        # A number in the name that is within 1 of the epoch counts epochs.
        return None if named in (saved.epoch - 1, saved.epoch, saved.epoch + 1) else named
    return named


def _same_weights(a: RawCheckpoint, b: RawCheckpoint) -> bool:
    shared = [name for name in a.tensors if name in b.tensors and a.tensors[name].dtype in FLOATS]
    return bool(shared) and all(
        np.array_equal(a.tensors[name].peek(), b.tensors[name].peek(), equal_nan=True)
        for name in shared
    )


def _of_one_model(
    checkpoints: list[RawCheckpoint], broken: list[InputError]
) -> list[RawCheckpoint]:
    """Keep the checkpoints with the most common names and shapes. Add the others to `broken`."""
    signatures = [frozenset(_float_shapes(saved).items()) for saved in checkpoints]
    typical = Counter(signatures).most_common(1)[0][0]
    model = checkpoints[signatures.index(typical)]
    agreeing = []
    for saved, signature in zip(checkpoints, signatures, strict=True):
        if signature != typical and (difference := _difference(saved, model)):
            broken.append(InputError(f"{difference}. Give the checkpoints of one model only."))
        else:
            agreeing.append(saved)
    return agreeing


def _float_shapes(saved: RawCheckpoint, ignored: Container[str] = ()) -> dict[str, Shape]:
    return {n: t.shape for n, t in saved.tensors.items() if t.dtype in FLOATS and n not in ignored}


def _difference(saved: RawCheckpoint, model: RawCheckpoint) -> str | None:
    """Describe how the weights of two checkpoints differ in names or shapes, if they do."""
    # A weight that one of them holds as integers counts; a buffer or a tied name does not.
    ignored: set[str] = set()
    for raw in (saved, model):
        integers = raw.tensors.keys() - _float_shapes(raw).keys()
        ignored |= non_weights([raw])[0].keys() - integers
    shapes, expected = _float_shapes(saved, ignored), _float_shapes(model, ignored)
    if missing := [repr(name) for name in expected if name not in shapes]:
        names = abbreviate_names(missing)
        return f"{saved.path} lacks the floating-point tensors {names}, which {model.path} has"
    if extra := [repr(name) for name in shapes if name not in expected]:
        return f"{saved.path} has {abbreviate_names(extra)}, which {model.path} lacks"
    for name, shape in shapes.items():
        if shape != expected[name]:
            return (
                f"{saved.path} has {name!r} with shape {shape}, but {model.path} has shape "
                f"{expected[name]}"
            )
    return None


def non_weights(checkpoints: list[RawCheckpoint]) -> tuple[dict[str, str], dict[str, str]]:
    """Return why each tensor that is not a weight is left out, and the ties.

    The last checkpoint decides, except for tensors that only the first one has.
    """
    left_out = {name: reason for saved in checkpoints for name, reason in saved.left_out.items()}
    dropped = {
        name: t for name, t in checkpoints[0].tensors.items() if name not in checkpoints[-1].tensors
    }
    leave_out_non_weights(dropped, left_out)
    return left_out, leave_out_non_weights(checkpoints[-1].tensors, left_out)
