"""A config's learning rate schedule, with the user's overrides."""

import math

from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Overrides, Schedule
from ulpfreeze.schedules.schedulers import trainer_plan
from ulpfreeze.setups.settings import TrainerSettings
from ulpfreeze.support.checks import MAX_STEPS, check_number, check_steps

_ASSUMED_STEPS = 1000
_KINDS = {"linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}


def schedule_of(
    settings: TrainerSettings, given: Overrides, source: str
) -> tuple[Schedule, list[str]]:
    """Return the schedule, and notes on what was assumed. `source` names the config in errors."""
    arguments = settings.schedule
    kind = arguments["lr_scheduler_type"]
    lr = arguments["learning_rate"] if given.lr is None else given.lr
    lr = check_number("the learning rate", lr, zero=False)
    warmup: float = 0
    if given.warmup is not None:
        warmup = given.warmup
    elif kind != "constant":  # Trainer ignores the warm-up of that kind
        warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    warmup = check_number("the warm-up", warmup, most=MAX_STEPS)
    steps, notes = settings.steps if given.steps is None else given.steps, []
    if steps is None:
        steps = max(_ASSUMED_STEPS, 10 * int(warmup))
        notes.append(
            f"The run's length depends on its data, so {steps:,} steps are assumed: give --steps."
        )
    steps = check_steps("the run's length", steps, least=1)
    warmup = int(warmup) if warmup >= 1 else math.ceil(steps * warmup)
    if (given.kind, given.min_lr, given.decay_steps) != (None, None, None):
        shape = given.kind or _KINDS.get(kind, "wsd" if "stable" in kind else "cosine")
        min_lr = given.min_lr or 0.0
        return Schedule(lr, steps, shape, warmup, min_lr, decay_steps=given.decay_steps), notes
    arguments = arguments | {"learning_rate": lr, "warmup_steps": warmup, "warmup_ratio": 0}
    if kind == "constant":
        arguments["lr_scheduler_type"] = "constant_with_warmup"
    try:
        plan = trainer_plan(arguments, steps, source)
    except (TypeError, ValueError, ArithmeticError):  # options of the wrong kind
        plan = None
    if plan is None:
        raise InputError(
            f"{source}: the learning rates of the scheduler {kind!r} cannot be computed from this "
            "config: give the nearest schedule with --schedule, or give --lr-file"
        )
    return plan.schedule(steps), notes
