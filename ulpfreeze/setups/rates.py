"""A config's schedule, with what the user overrides."""

import math

from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Overrides, Schedule
from ulpfreeze.schedules.schedulers import trainer_plan
from ulpfreeze.setups.training import Training
from ulpfreeze.support.checks import MAX_STEPS, check_number, check_steps

_ASSUMED_STEPS = 1000
_KINDS = {"linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}


def schedule_of(training: Training, given: Overrides, source: str) -> Schedule:
    """It adds what it assumes to the training's notes."""
    rates, kind = dict(training.rates), training.rates["lr_scheduler_type"]
    lr = check_number(
        "the learning rate", rates["learning_rate"] if given.lr is None else given.lr, zero=False
    )
    warmup = rates.get("warmup_steps") or rates.get("warmup_ratio") or 0
    warmup = check_number(
        "the warm-up",
        warmup * (kind != "constant") if given.warmup is None else given.warmup,
        most=MAX_STEPS,
    )
    steps = training.steps if given.steps is None else given.steps
    if steps is None:
        steps = max(_ASSUMED_STEPS, 10 * int(warmup))
        training.notes.insert(
            0,
            f"The run's length depends on its data, so {steps:,} steps are assumed: give --steps.",
        )
    steps = check_steps("the run's length", steps, least=1)
    warmup = int(warmup) if warmup >= 1 else math.ceil(steps * warmup)
    if (given.kind, given.min_lr, given.decay_steps) != (None, None, None):
        shape = given.kind or _KINDS.get(kind, "wsd" if "stable" in kind else "cosine")
        return Schedule(
            lr, steps, shape, warmup, given.min_lr or 0.0, decay_steps=given.decay_steps
        )
    rates |= {"learning_rate": lr, "warmup_steps": warmup, "warmup_ratio": 0}
    rates["lr_scheduler_type"] = "constant_with_warmup" if kind == "constant" else kind
    try:
        plan = trainer_plan(rates, steps, source)
    except (TypeError, ValueError, ArithmeticError):  # options of the wrong kind
        plan = None
    if plan is None:
        raise InputError(
            f"{source}: the rates of the scheduler {kind!r} cannot be worked out from it: give the "
            "nearest with --schedule, or give --lr-file"
        )
    return plan.schedule(steps)
