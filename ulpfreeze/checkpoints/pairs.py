"""Open a base model and a model fine-tuned from it as the start and the end of a run."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.checkpoints.discover import named_steps
from ulpfreeze.checkpoints.final import find_final
from ulpfreeze.checkpoints.run import open_result
from ulpfreeze.checkpoints.weights import open_weights
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.formats import get_format
from ulpfreeze.kernels import cpu
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import mapped


def base_names(names: Collection[str], base: Collection[str]) -> dict[str, str]:
    """Map each name to its name in the base model. Either may have a prefix such as `model.`."""

    def prefixes(of: Collection[str]) -> list[str]:
        return sorted({name.partition(".")[0] + "." for name in of})[:16]

    mappings = [{name: name for name in names}]
    for prefix in prefixes(names):
        mappings.append({name: name.removeprefix(prefix) for name in names})
    for prefix in prefixes(base):
        mappings.append({name: name if name in base else prefix + name for name in names})
    return max(mappings, key=lambda mapping: sum(name in base for name in set(mapping.values())))


def _check_same_weights(base: Checkpoint, tuned: Checkpoint) -> None:
    names = base_names(tuned.tensors.keys() | tuned.left_out.keys(), base.tensors)
    tensors = {names[name]: tensor for name, tensor in tuned.tensors.items()}
    for name, why in base.left_out.items():  # of two tied names, each file may keep a different one
        owner = next((n for n in base.weights if why == Reason.TIED.format(n)), None)
        if owner and name in tensors:
            tensors.setdefault(owner, tensors[name])
    untrained = {names[name] for name, why in tuned.left_out.items() if why == Reason.NOT_TRAINED}
    advice = "give the model that it was tuned from"
    if missing := [name for name in base.weights if name not in tensors and name not in untrained]:
        raise InputError(f"{tuned.path} lacks {abbreviate_names(missing)} of {base.path}: {advice}")
    if extra := [name for name in tuned.weights if names[name] not in base.tensors]:
        raise InputError(f"{base.path} lacks {abbreviate_names(extra)} of {tuned.path}: {advice}")
    for name, weight in base.weights.items():
        if tensors.get(name, weight).shape != weight.shape:
            raise InputError(
                f"{name!r} has shape {tensors[name].shape} in {tuned.path}, but {weight.shape} in "
                f"{base.path}: {advice}"
            )


def _open_one_model(path: Path) -> SavedRun:
    return open_result(path) if find_final(path) else open_weights(str(path), whole=True)


def open_pair(paths: list[Path]) -> SavedRun | None:
    """Open two models as the start and the end of a run.

    Returns None unless `paths` are exactly two models and the first has no step.
    """
    if len(paths) != 2 or named_steps(paths)[0] is not None:
        return None
    start, run = map(_open_one_model, paths)
    if len(start.checkpoints) + len(run.checkpoints) > 2 or start.checkpoints[0].step is not None:
        return None
    (base,), (tuned,) = start.checkpoints, run.checkpoints
    _check_same_weights(base, tuned)
    names = base_names(tuned.tensors, base.tensors)
    weights = {name: base.tensors[names[name]] for name in tuned.weights}
    tuned_format = model_format(tuned.weights.values())
    if tuned_format and tuned_format != model_format(weights.values()):
        # The run began by casting the base model to the format that it trained in.
        cast = partial(cpu.round_array, fmt=get_format(tuned_format))
        weights = {name: mapped(weight, cast) for name, weight in weights.items()}
    run.checkpoints = [replace(base, step=0, weights=weights), replace(tuned, step=tuned.step or 1)]
    run.steps_known = tuned.step is not None
    if not run.steps_known:
        run.file_notes.append(
            "The two models do not record their steps, so they are shown as steps 0 and 1."
        )
    return run
