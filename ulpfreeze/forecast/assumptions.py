"""The notes that tell the user what a forecast assumes."""

from collections.abc import Collection

import numpy as np

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.forecast.roles import Role
from ulpfreeze.forecast.update_model import UpdateModel
from ulpfreeze.rules.base import UpdateScale
from ulpfreeze.spec.run_spec import Origin, RunSpec

_NOTABLE_GROWTH = 0.1  # the share of the weights' final variance that is modelled growth


def optimizer_notes(spec: RunSpec) -> list[str]:
    """Say how the updates are modelled, and which flag corrects each assumed value."""
    notes = [_model_note(spec)]
    if spec.adamw_lr is not None:
        others = [name for name, tensor in spec.tensors.items() if tensor.rule != spec.rule.value]
        note = (
            f"AdamW trains {abbreviate_names(others)}, at a peak learning rate of "
            f"{spec.adamw_lr.value:.2g}"
        )
        if spec.adamw_lr.is_assumed:
            note += " (give --adamw-lr if yours differs)"
        notes.append(f"{note}.")
    for rule in dict.fromkeys(tensor.rule for tensor in spec.tensors.values()):
        if not rule.is_known:
            notes.append(
                "ulpfreeze does not know this optimizer. Adam's updates stand in for its own, "
                "with a far wider interval: name the nearest with --optimizer, or use record()."
            )
        if rule.assumption and rule.assumption not in notes:
            notes.append(rule.assumption)
        if rule.scale is UpdateScale.GRADIENT:
            hint = " (give --grad-norm)" if spec.grad_norm.is_assumed else ""
            notes.append(
                f"{rule.name}'s updates follow the gradients, whose norm is assumed to stay "
                f"{spec.grad_norm.value:g}{hint}."
            )
    return notes


def _model_note(spec: RunSpec) -> str:
    if spec.adamw_lr is None:
        rules = [tensor.rule for tensor in spec.tensors.values()]
    else:
        rules = [spec.rule.value]  # the AdamW beside it has a note of its own
    names = " and ".join(dict.fromkeys(f"{rule.modelled_as.name}'s" for rule in rules))
    opening = f"Updates are modelled as {names} on noisy gradients"
    if spec.rule.origin is Origin.LIVE_OPTIMIZER:
        return f"{opening}, with the settings of the optimizer's parameter groups."

    settings, flags = [], []
    if spec.rule.is_assumed:
        flags.append("--optimizer")
    if any(rule.uses_adam_moments for rule in rules):
        beta1, beta2 = spec.betas.value
        settings.append(f"betas {beta1:g} and {beta2:g}")
        if spec.betas.is_assumed:
            flags.append("--betas")
    if spec.weight_decay.origin is Origin.CHECKPOINT:
        settings.append("the checkpoint's weight decay")
    else:
        settings.append(f"weight decay {spec.weight_decay.value:g} on matrices")
    if spec.weight_decay.is_assumed:
        flags.append("--weight-decay")
    hint = f" (give {' and '.join(flags)} if yours differ)" if flags else ""
    return f"{opening}, with {' and '.join(settings)}{hint}."


def growth_notes(models: Collection[UpdateModel], last_step: int) -> list[str]:
    end = np.array([last_step])
    grown = sum(model.sample.size * model.grown_share(end)[0] for model in models)
    if grown <= _NOTABLE_GROWTH * sum(model.sample.size for model in models):
        return []
    return [
        "The weights will grow noticeably at this learning rate, which makes this estimate less "
        "certain. For a closer one, give a checkpoint from early in the run, with --from-step."
    ]


def idle_notes(names: Collection[str], roles: dict[str, Role]) -> list[str]:
    """Warn about tensors with no second checkpoint to show which weights get no gradient."""
    notes = []
    if tables := [name for name in names if roles.get(name) is Role.INPUT]:
        notes.append(
            f"Every row of {abbreviate_names(tables)} is assumed to get a gradient. Rows of tokens "
            "that are not in the data get none, so more of it will stay unchanged."
        )
    if Role.NO_ATTENTION in map(roles.get, names):
        notes.append(
            "This does not look like a transformer. Dead ReLUs can leave half of such a network "
            "with no gradient, which the weights do not show, so the interval reaches far earlier "
            "than the freeze step. `ulpfreeze predict` on a checkpoint with optimizer state counts "
            "them."
        )
    return notes
