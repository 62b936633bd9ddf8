"""`preflight`: a forecast from one set of weights and a run's settings, with no reference run."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ulpfreeze.advice.verdict import finish
from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.checkpoints.weights import open_weights
from ulpfreeze.errors import InputError
from ulpfreeze.forecast.from_weights import forecast_from_weights
from ulpfreeze.formats import FORMATS, get_format
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.rules import NAMED
from ulpfreeze.schedules.schedule import Overrides, Schedule, check_trains
from ulpfreeze.setups.config import is_config, refuse_script
from ulpfreeze.setups.from_config import spec_from_config
from ulpfreeze.spec.flags import Flags
from ulpfreeze.spec.from_weights import spec_from_weights
from ulpfreeze.spec.optimizer import OptimizerSpec
from ulpfreeze.spec.run_spec import RunSpec, TrainerSpec
from ulpfreeze.stream.tensor_names import Scope
from ulpfreeze.support.checks import check_choice, check_fraction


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
    """Forecast, before a run, whether its weights will freeze, when, and at what cost.

    Args:
        weights: A trainer's YAML or JSON config, or a Hugging Face Trainer. With a `schedule`,
            also a path, a Hugging Face model id, a torch module or a state dict.
        schedule: The run's learning rate schedule. It overrides a config's or a Trainer's.
        formats: The formats to check. By default the run's own, or bf16 if that is not known.
        threshold: The share of frozen weights that counts as a freeze.
        include: Glob patterns of the tensor names to check. By default all.
        exclude: Glob patterns of tensor names to leave out.
        betas: Adam's betas. By default the run's own, or else torch's.
        weight_decay: The weight decay of matrices. By default the run's own, or else torch's.
        ema_decay: Also check a moving average of the weights, kept in the same format.
        from_step: How many of the schedule's steps the weights have had. At 0, a checkpoint's own
            step is used if its saved learning rate matches the schedule at that step.
        budget: Extra memory for the advice to spend on fp32 tensors: bytes, or such as "200MB".
        optimizer: An optimizer's name, by default `adamw`. For a module, also its live optimizer
            or a list of them; the group with the highest learning rate follows the schedule.
        adamw_lr: The peak learning rate of the AdamW that trains beside Muon.
        grad_norm: The typical norm of the gradients, for SGD.
        master: True if the run keeps fp32 master weights. `formats` are then those of a
            low-precision copy of them.
        revision: The revision of a Hugging Face model id.
        steps: The run's length, where a config or a Trainer leaves that to the data.
        launcher: For a config: its Accelerate or DeepSpeed file, or "none" for python or torchrun.
        model: For a config: weights to use in place of the model that it names.
        trainer: For a config: which trainer it is for, if its keys fit more than one.

    Returns:
        A `Prediction`. For a config or a live object, its `setup` says how the weights are stored.

    Raises:
        InputError: The weights or the config cannot be read, or a setting is out of range.
    """
    refuse_script(weights)
    rule = None
    if isinstance(optimizer, str):
        rule, optimizer = NAMED[check_choice("optimizer", optimizer.lower(), tuple(NAMED))], None
    options = Options.of(
        "bf16" if formats is None else formats, threshold=threshold, budget=budget, master=master
    )
    flags = Flags(
        optimizer=OptimizerSpec(betas, weight_decay, rule, adamw_lr, grad_norm).checked(),
        scope=Scope.of(include, exclude),
        from_step=from_step,
        ema_decay=None if ema_decay is None else check_fraction("ema_decay", ema_decay, "0.999"),
        master=options.master,
    )
    is_trainer = hasattr(weights, "create_optimizer")
    is_live = is_trainer or hasattr(weights, "named_parameters")
    if optimizer is not None and not is_live:
        raise InputError(
            "a live optimizer needs its model: pass the module, or the optimizer's name"
        )
    if not is_config(weights):
        if any(argument is not None for argument in (launcher, model, trainer)):
            raise InputError(
                "a launcher, a trainer and other weights go with a YAML or JSON config"
            )
        if steps is not None and not is_trainer:
            raise InputError("steps is for a config or a Trainer: give the length in the schedule")

    if is_config(weights):
        spec, start = spec_from_config(
            Path(str(weights)),
            # The command line overrides a config's schedule in parts.
            schedule if isinstance(schedule, Overrides) else _schedule_or_length(schedule, steps),
            flags,
            launcher=None if launcher is None else os.fspath(launcher),
            model=None if model is None else os.fspath(model),
            trainer_name=trainer,
            revision=revision,
        )
    elif is_live:
        from ulpfreeze.setups.from_live import spec_from_live  # it imports torch

        given = _schedule_or_length(schedule, steps) if is_trainer else check_trains(schedule)
        spec, start = spec_from_live(weights, given, flags, optimizer)
    else:
        schedule = check_trains(schedule)
        spec, start = spec_from_weights(open_weights(weights, schedule, revision), schedule, flags)
    return predict_run(spec, start, options, formats_given=formats is not None)


def predict_run(
    spec: RunSpec, weights: Checkpoint, options: Options, formats_given: bool
) -> Prediction:
    """Turn a run's spec and its starting weights into the finished `Prediction`."""
    if spec.trainer is not None:
        options = _options_for(spec.trainer, options, formats_given)
    return finish(forecast_from_weights(spec, weights, options), options, trainer=spec.trainer)


def _options_for(trainer: TrainerSpec, options: Options, formats_given: bool) -> Options:
    """Forecast the trainer's own format and rounding, and any other format as a what-if."""
    precision = trainer.precision
    what_if = options.formats if formats_given else tuple(map(get_format, trainer.what_if_formats))
    if not precision.master_copy:
        formats = tuple(dict.fromkeys([get_format(precision.format), *what_if]))
        return replace(options, formats=formats, rounding=precision.rounding)  # type: ignore[arg-type]
    if what_if:
        return replace(options, formats=what_if)
    # The training loses nothing, so what is left to check is the master's low-precision copy.
    copy = FORMATS["fp16" if precision.format == "fp16" else "bf16"]
    return replace(options, formats=(copy,), master=True)


def _schedule_or_length(schedule: Schedule | None, steps: int | None) -> Schedule | Overrides:
    if schedule is None:
        return Overrides(steps=steps)
    if steps is not None:
        raise InputError("a schedule has its own length: drop steps")
    return check_trains(schedule)
