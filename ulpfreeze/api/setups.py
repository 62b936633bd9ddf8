"""`preflight` for a config or a live trainer: the forecast of what it will really do."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from ulpfreeze.advice.verdict import with_verdict
from ulpfreeze.checkpoints.checkpoint import SavedRun
from ulpfreeze.checkpoints.weights import is_model_id, open_weights
from ulpfreeze.errors import InputError
from ulpfreeze.forecast.from_recipe import from_recipe
from ulpfreeze.forecast.stepping import Steppings
from ulpfreeze.formats import get_format
from ulpfreeze.replay.options import Options
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.results.setup import Setup
from ulpfreeze.rules import UNKNOWN
from ulpfreeze.schedules.schedule import Overrides, Schedule
from ulpfreeze.setups import read_training
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.rates import schedule_of
from ulpfreeze.setups.tensors import settle_saved, trained_tensors
from ulpfreeze.setups.training import SAVED, Training
from ulpfreeze.spec.flags import OptimizerFlags
from ulpfreeze.stream.tensor_names import Reason, Scope


class Question(NamedTuple):
    """`preflight`'s arguments, checked."""

    options: Options
    asked: bool  # whether the user named the formats
    scope: Scope
    recipe: OptimizerFlags
    from_step: int

    def answer(
        self,
        run: SavedRun,
        schedule: Schedule,
        live: Steppings | None = None,
        eight_bit: bool = False,
    ) -> Prediction:
        step = self.from_step
        if isinstance(step, bool) or not (
            isinstance(step, Integral) and 0 <= step <= schedule.steps
        ):
            raise InputError(
                f"from_step must be a whole number from 0 to the schedule's {schedule.steps:,} "
                f"steps, not {step!r}"
            )
        analysis = from_recipe(
            run, schedule, int(step), self.options, self.scope, self.recipe, live
        )
        footprint = replace(analysis.footprint, eight_bit=eight_bit)
        return with_verdict(analysis._replace(footprint=footprint), self.options)


def of_config(
    path: Path,
    question: Question,
    rates: Schedule | Overrides,
    launcher: str | None,
    model: str | None,
    trainer: str | None,
    revision: str | None,
) -> Prediction:
    config = Config.load(path)
    training = read_training(config, launcher, trainer)
    schedule = rates if isinstance(rates, Schedule) else schedule_of(training, rates, path.name)
    run = _open_model(config, training, model, revision)
    settle_saved(training, run)
    given = question.recipe
    if given.rule is not None:
        training.optimizer = training.optimizer._replace(rule=given.rule)
    usual = OptimizerFlags(
        training.betas,
        training.weight_decay,
        None,
        training.optimizer.rule,
        schedule.lr,
        training.grad_norm,
    )
    recipe = OptimizerFlags._make(
        own if flag is None else flag for flag, own in zip(given, usual, strict=True)
    )
    prediction = _answer(training, question._replace(recipe=recipe.checked()), run, schedule, None)

    def read_edited(values: dict[str, object]) -> Training:
        edited = read_training(config.edited(values), launcher, trainer)
        settle_saved(edited, run)
        return edited

    assert prediction.setup is not None
    prediction.setup.model = model or training.model
    if prediction.setup.harm != Harm.NONE:
        _add_edit(prediction.setup, training, next(iter(prediction.values())), read_edited)
    return prediction


def _open_model(
    config: Config, training: Training, model: str | None, revision: str | None
) -> SavedRun:
    if model is not None:
        return open_weights(model, revision=revision)
    try:
        if (named := training.model) is None:
            raise InputError(f"{config.path} names no model")
        if (beside := config.path.parent / named).exists() and not Path(named).exists():
            return open_weights(beside)
        return open_weights(
            named, revision=revision or (training.revision if is_model_id(named) else None)
        )
    except InputError as error:
        found = "" if training.shortest == SAVED else f" So far: {'; '.join(training.because)}."
        remedy = "Give a copy, or a model like it, with --weights."
        raise InputError(f"{str(error).rstrip('.')}. {remedy}{found}") from error


def of_live(
    source: Any, question: Question, rates: Schedule | Overrides, optimizer: object
) -> Prediction:
    """`source` is a module or a Trainer."""
    from ulpfreeze.live.optimizers import as_optimizers
    from ulpfreeze.setups import live
    from ulpfreeze.trials.trainer import trainer_schedule

    is_trainer = hasattr(source, "create_optimizer")
    model = source.model if is_trainer else source
    run = open_weights(model)
    if is_trainer and optimizer is None and question.recipe.rule is None:
        optimizer = live.trainer_optimizer(source)
    training, steppings = live.of_module(
        model, [] if optimizer is None else as_optimizers(optimizer)
    )
    saved = run.checkpoints[0]
    if steppings is not None:
        saved.left_out |= dict.fromkeys(saved.weights.keys() - steppings, Reason.NO_OPTIMIZER)
        saved.weights = {name: t for name, t in saved.weights.items() if name in steppings}
    if is_trainer:
        live.add_trainer(source, training)
    elif not any(p.element_size() < 4 for p in model.parameters()) and training.stored == "fp32":
        question = question._replace(asked=True)  # it may yet be cast, so bf16 is the question
    schedule = rates if isinstance(rates, Schedule) else trainer_schedule(source, rates.steps)
    prediction = _answer(training, question, run, schedule, steppings)
    prediction.trainer = "trainer" if is_trainer else None
    return prediction


def _answer(
    training: Training,
    question: Question,
    run: SavedRun,
    schedule: Schedule,
    live: Steppings | None,
) -> Prediction:
    options, stored = question.options, training.shortest
    master = True if stored == "fp32" or options.master else training.master
    if not master:
        # A module's result has always had bf16, whatever its dtype.
        asked = options.formats if question.asked or training.trainer == "module" else ()
        formats = tuple(dict.fromkeys([get_format(stored), *asked]))
        options = replace(options, formats=formats, rounding=training.optimizer.rounding)  # type: ignore[arg-type]
    elif not question.asked:
        options = replace(
            options, formats=(get_format("fp16" if stored == "fp16" else "bf16"),), master=True
        )
    run = replace(run, checkpoints=[trained_tensors(training, run.checkpoints[-1], not master)])
    prediction = question._replace(options=options).answer(
        run, schedule, live, training.optimizer.eight_bit
    )
    prediction.notes[:0] = training.notes
    prediction.trainer = "trainer" if training.trainer in ("trainer", "trl") else None
    prediction.setup = setup = Setup(
        trainer=training.trainer,
        stored=stored,
        master_weights=master,
        optimizer=training.optimizer.name or None,
        because=["a master copy was asked for"] if question.options.master else training.because,
        edit=None,
        harm=Harm.NONE.value,
        what_if=[name for name in prediction if not options.master and (master or name != stored)],
        trained="all" if training.lora is None else "adapters",
        moments=training.moments,
        bytes_per_parameter=training.bytes_per_parameter,
        read_in=training.read_in,
    )
    for result in prediction.values() if setup.moments != "bf16" else ():
        (result.stalls or {}).pop("second_moment", None)
    if not master:
        _judge(setup, training, prediction[stored])
    return prediction


def _judge(setup: Setup, training: Training, result: FormatResult) -> None:
    """The forecast is for short weights with no master. What is left open can only do better."""
    setup.harm, unknown = result.harm, training.optimizer.rule is UNKNOWN
    if result.harm == Harm.NONE or not (training.master is None or unknown):
        return
    result.advice  # noqa: B018 (it is worked out from the harm as estimated)
    setup.harm_without_master, setup.settled_by = result.harm, training.settled_by
    if unknown:
        setup.master_weights, setup.settled_by = None, setup.settled_by or "--optimizer"
        setup.because.append(f"the optimizer {setup.optimizer} is unknown, and may keep a master")
    setup.harm = result.harm = Harm.UNDETERMINED.value
    if result.gain_lost_interval:
        result.gain_lost_interval = 0.0, result.gain_lost_interval[1]


def _add_edit(
    setup: Setup,
    training: Training,
    result: FormatResult,
    read: Callable[[dict[str, object]], Training],
) -> None:
    """The first that the forecast finds enough, and that the reader finds to do what it should."""
    enough = {fix.kind for fix in result.advice.fixes if fix.suffices} if result.advice else set()
    for values, like in training.edits:
        edited = read(values)
        if like in enough or (like is None and (edited.shortest == "fp32" or edited.master)):
            setup.edit, setup.edit_bytes_per_parameter = values, edited.bytes_per_parameter
            return
