"""`preflight`: a forecast from one set of weights and a recipe, with no reference run."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ulpfreeze.api.setups import Question, of_config, of_live
from ulpfreeze.checkpoints.weights import open_weights
from ulpfreeze.errors import InputError
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.rules import NAMED
from ulpfreeze.schedules.schedule import Overrides, Schedule, check_trains
from ulpfreeze.setups.config import is_config
from ulpfreeze.spec.flags import OptimizerFlags
from ulpfreeze.stream.tensor_names import Scope
from ulpfreeze.support.checks import check_choice


def preflight(
    weights: object,
    schedule: Schedule | None = None,
    formats: object = None,
    *,
    threshold: float = 0.5,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    betas: tuple[float, float] | None = None,
    weight_decay: float | None = None,
    ema_decay: float | None = None,
    from_step: int = 0,
    budget: float | str | None = None,
    optimizer: Any = None,
    adamw_lr: float | None = None,
    grad_norm: float | None = None,
    master: bool = False,
    revision: str | None = None,
    steps: int | None = None,
    launcher: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    trainer: str | None = None,
) -> Prediction:
    """Forecast whether a run's weights will freeze, and when.

    weights: a trainer's YAML or JSON config, or a Hugging Face Trainer; or with a `schedule`, a
        path, a Hugging Face model id, a torch module or a state dict.
    schedule: the run's rates. It overrides a config's or a Trainer's.
    formats: by default the run's own, and bf16 where that is not known.
    threshold, include, exclude, master: as for `predict`.
    betas, weight_decay: by default the run's own, else torch's. The decay applies to matrices.
    ema_decay: also check a moving average of the weights, kept in the same format.
    from_step: how many of the schedule's steps the weights have had. At 0, a checkpoint's own
        step is taken if its saved rate is the schedule's at that step.
    budget: extra bytes, or a size such as "200MB", for the advice to spend on fp32 tensors.
    optimizer: a name, by default `adamw`; or a module's live optimizer, or a list of them, whose
        group with the highest lr follows the schedule.
    adamw_lr, grad_norm: the peak rate of the AdamW beside a Muon; the gradients' norm, for SGD.
    revision: of a model id.
    steps: the run's length, where a config or a Trainer leaves that to the data.
    launcher, model, trainer: for a config: its Accelerate or DeepSpeed file, or "none"; weights in
        place of the model that it names; and whose config it is.
    Returns a `Prediction`. Raises InputError for unreadable weights, or an impossible recipe.
    """
    named = isinstance(optimizer, str)
    rule = NAMED[check_choice("optimizer", optimizer.lower(), tuple(NAMED))] if named else None
    question = Question(
        Options.of(
            "bf16" if formats is None else formats,
            threshold=threshold,
            budget=budget,
            master=master,
        ),
        formats is not None,
        Scope.of(include, exclude),
        OptimizerFlags(betas, weight_decay, ema_decay, rule, adamw_lr, grad_norm).checked(),
        from_step,
    )
    is_live = hasattr(weights, "named_parameters") or hasattr(weights, "create_optimizer")
    if optimizer is not None and not (named or is_live):
        raise InputError(
            "a live optimizer needs its model: pass the module, or the optimizer's name"
        )
    if is_config(weights):
        # The command line overrides a config's schedule in parts.
        rates = schedule if isinstance(schedule, Overrides) else _whole(schedule, steps)
        launcher, model = (None if path is None else os.fspath(path) for path in (launcher, model))
        return of_config(Path(str(weights)), question, rates, launcher, model, trainer, revision)
    if any(each is not None for each in (launcher, model, trainer)):
        raise InputError("a launcher, a trainer and other weights go with a YAML or JSON config")
    if hasattr(weights, "create_optimizer"):
        return of_live(weights, question, _whole(schedule, steps), None if named else optimizer)
    if steps is not None:
        raise InputError("steps is for a config or a Trainer: give the length in the schedule")
    schedule = check_trains(schedule)
    if is_live:
        return of_live(weights, question, schedule, None if named else optimizer)
    return question.answer(open_weights(weights, schedule, revision), schedule)


def _whole(schedule: Schedule | None, steps: int | None) -> Schedule | Overrides:
    if schedule is not None and steps is not None:
        raise InputError("a schedule has its own length: drop steps")
    return Overrides(steps=steps) if schedule is None else check_trains(schedule)
