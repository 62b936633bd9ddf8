"""Which optimizer a saved parameter group belongs to, and whether its step can be rebuilt."""

from __future__ import annotations

import json
import re
from typing import Any

from ulpfreeze.checkpoints.checkpoint import LastUpdate
from ulpfreeze.checkpoints.raw import Group, Kind, SavedOptimizer
from ulpfreeze.support.lazy import FLOATS, LazyTensor, as_count, as_number

_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
# Options of optimizers that keep Adam's or SGD's state but step differently.
_VARIANT = re.compile(r"trust|rectif|caution|momentum_decay|^eta$|ns_steps|lars|clip_thr|^delta$")
_SHAPED = ("exp_avg", "momentum_buffer", "exp_avg_sq", "square_avg", "sum", "state1")


def kind_of(optimizer: SavedOptimizer, group: Group) -> Kind:
    if group.kind is None:  # it reads the state of every tensor, and is asked for each
        group.kind = _kind_of(optimizer, group)
    return group.kind


def _kind_of(optimizer: SavedOptimizer, group: Group) -> Kind:
    options = group.options
    kept = {name for key in group.keys for name in optimizer.state.get(key, ())}
    kept = {name for name in kept if not str(name).startswith("low_precision")}
    if any(_VARIANT.search(str(name)) and value for name, value in options.items()):
        return "other"
    # RAdam and LAMB save just what Adam does; only Adam has the option amsgrad.
    if {"amsgrad", "betas", "eps"} <= options.keys() and kept <= _ADAM_STATE:
        return "adam" if options.get("bias_correction", True) and betas_of(group) else "other"
    if {"momentum", "dampening", "nesterov"} <= options.keys() and kept <= {"momentum_buffer"}:
        return "sgd"
    return "other"


def obstacle(optimizer: SavedOptimizer, group: Group) -> str | None:
    """Why this group's last update cannot be rebuilt from its state."""
    kind = kind_of(optimizer, group)
    if kind == "other":
        return "the optimizer is not torch's Adam, AdamW or SGD"
    if kind == "sgd" and group.options["nesterov"]:
        return "Nesterov's update needs the gradient, which is not saved"
    if kind == "sgd" and not as_number(group.options["momentum"]):
        return "SGD without momentum saves no state"
    if decay_of(optimizer, group) is None:
        return "the files do not say whether the weight decay is Adam's or AdamW's"
    return None


def betas_of(group: Group) -> tuple[float, float] | None:
    betas = group.options.get("betas")
    values = [
        as_number(beta) for beta in (betas.values() if isinstance(betas, dict) else betas or ())
    ]
    valid = [beta for beta in values if beta is not None and 0 <= beta < 1]
    return (valid[0], valid[1]) if len(valid) == len(values) == 2 else None


def decay_of(optimizer: SavedOptimizer, group: Group) -> float | None:
    """The decoupled weight decay, or None if it may be the coupled kind."""
    options = group.options
    decay = as_number(options.get("weight_decay")) or 0.0
    if not decay or kind_of(optimizer, group) != "adam":
        return 0.0
    decoupled = options.get("decoupled_weight_decay", optimizer.decoupled)
    if decoupled is None and {"foreach", "maximize"} <= options.keys():
        # Before that flag, torch's AdamW listed these two in one order and its Adam in the other.
        names = list(options)
        decoupled = names.index("foreach") < names.index("maximize")
    return None if decoupled is None else decay * bool(decoupled)


def shaped_state(state: dict[str, Any]) -> LazyTensor | None:
    """A state tensor that has its parameter's shape."""
    return next((state[name] for name in _SHAPED if isinstance(state.get(name), LazyTensor)), None)


def storage(optimizer: SavedOptimizer) -> dict[str, Any]:
    """LowPrecision's settings, if it saved this state."""
    return optimizer.storage or next(filter(None, map(_note, optimizer.state.values())), {})


def is_mastered(optimizer: SavedOptimizer, key: str) -> bool:
    own = _note(optimizer.state.get(key, {}))
    return bool(own.get("mastered")) or key in map(str, optimizer.storage.get("masters", ()))


def _note(state: dict[str, Any]) -> dict[str, Any]:
    """Under torch.distributed.checkpoint, LowPrecision leaves JSON with each parameter."""
    note = state.get("low_precision")
    return dict(json.loads(note.read().tobytes())) if isinstance(note, LazyTensor) else {}


def moments(state: dict[str, Any]) -> tuple[LazyTensor, LazyTensor | None] | None:
    """The running mean of the gradient, and that of its square where there is one."""
    first, second = state.get("exp_avg", state.get("momentum_buffer")), state.get("exp_avg_sq")
    if not isinstance(first, LazyTensor) or first.dtype not in FLOATS:
        return None
    return first, second if isinstance(second, LazyTensor) and second.shape == first.shape else None


def last_step(
    optimizer: SavedOptimizer, group: Group, key: str, lr: float, momentum: float | None, step: int
) -> LastUpdate | None:
    """`momentum` replaces the saved beta1 where a scheduler has already moved that on.

    `maximize` needs nothing: torch negates the gradient before it enters the state.
    """
    state, options = optimizer.state[key], group.options
    if kind_of(optimizer, group) == "sgd":
        buffer, beta = (
            state.get("momentum_buffer"),
            momentum or as_number(options["momentum"]) or 0.0,
        )
        if not isinstance(buffer, LazyTensor):
            return None
        return LastUpdate("sgd", buffer, None, step, lr, (beta, 0.0))
    first = state.get("exp_avg")
    second = state.get("max_exp_avg_sq" if options["amsgrad"] else "exp_avg_sq")
    count, betas, eps = as_count(state.get("step")), betas_of(group), as_number(options["eps"])
    if not (isinstance(first, LazyTensor) and isinstance(second, LazyTensor) and count and betas):
        return None
    if eps is None or first.shape != second.shape:
        return None
    betas = momentum or betas[0], betas[1]
    return LastUpdate(
        "adam", first, second, count, lr, betas, eps, decay_of(optimizer, group) or 0.0
    )
