"""The `RunSpec` of a trainer's config."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.checkpoints.weights import is_model_id, open_weights
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Overrides, Schedule
from ulpfreeze.setups import launchers, optimizers, saved_model, trainer
from ulpfreeze.setups.config import MEASURE_IT, Config
from ulpfreeze.setups.recognize import READERS, choose_reader, doubts_about_keys
from ulpfreeze.setups.saved_model import SavedModel
from ulpfreeze.setups.schedule import schedule_of
from ulpfreeze.setups.settings import AS_SAVED, TrainerSettings
from ulpfreeze.setups.tensors import trained_tensors
from ulpfreeze.spec.flags import Flags
from ulpfreeze.spec.from_weights import spec_from_weights
from ulpfreeze.spec.run_spec import ConfigEdit, RunSpec

_LR_KEYS = ("learning_rate", "optimizer.lr")
_LENGTH_KEYS = ("max_steps", "max_steps_per_epoch", "epochs")


def spec_from_config(
    path: Path,
    schedule: Schedule | Overrides,
    flags: Flags,
    *,
    launcher: str | None,
    model: str | None,
    trainer_name: str | None,
    revision: str | None,
) -> tuple[RunSpec, Checkpoint]:
    """Return the run's spec, and the weights that it trains. The keywords are `preflight`'s."""
    config = Config.load(path)
    read = partial(
        read_settings, launcher=launcher, name=trainer_name, overridden=_overridden(schedule)
    )
    settings = read(config, saved=SavedModel())
    notes: list[str] = []
    if not isinstance(schedule, Schedule):
        schedule, notes = schedule_of(settings, schedule, path.name)
    saved = _open_model(config, settings, model, revision)

    # What the trainer does may depend on how the model was saved, which is only known now.
    if model is None:
        read = partial(read, saved=saved_model.describe(saved))
    else:
        read = partial(read, saved=saved_model.describe_replaced(config, settings, saved))
    settings = read(config)
    if flags.optimizer.rule is not None:
        settings.optimizer = replace(settings.optimizer, rule=flags.optimizer.rule)
    has_master = bool(flags.master or settings.updates_in_fp32)
    edits = [] if has_master else _working_edits(config, settings, read)
    weights, tensor_notes = trained_tensors(settings, saved.checkpoints[-1], has_master)
    return spec_from_weights(
        replace(saved, checkpoints=[weights]),
        schedule,
        flags,
        # These trainers give Muon and the AdamW beside it one learning rate.
        config=replace(settings.optimizer, adamw_lr=schedule.lr),
        trainer=settings.to_spec(flags.master, model or settings.model, edits),
        notes=[*notes, *settings.notes, *tensor_notes],
    )


def read_settings(
    config: Config,
    launcher: str | None,
    name: str | None,
    saved: SavedModel,
    overridden: tuple[str, ...],
) -> TrainerSettings:
    """Apply the trainer's rules, then its launcher's.

    `name` is the user's --trainer, and `overridden` has the keys that other flags replace.
    """
    reader = choose_reader(config, name)
    doubts = doubts_about_keys(config, reader)
    try:
        settings: TrainerSettings = READERS[reader].read(config, saved)
    except InputError as error:
        if not doubts:
            raise
        raise InputError(f"{error}. Besides, {doubts[0]}. {MEASURE_IT}") from None
    if reader == "trainer" and name is None:
        trainer.allow_for_trl(config, settings)
    if reader != "torchtune":
        launchers.apply(config, settings, launcher)
    elif launcher not in (None, launchers.PLAIN):
        raise InputError("a launcher does not affect the precision in torchtune: drop --launcher")
    settings.doubts += doubts
    if unresolved := [key for key in config.unresolved if key not in overridden]:
        settings.doubts.append(f"`{unresolved[0]}` refers to a value that is not in the file")
    if settings.doubts:
        settings.assume_the_worst()
    settings.optimizer = optimizers.for_weights_in(settings.trained_format, settings.optimizer)
    return settings


def _overridden(schedule: Schedule | Overrides) -> tuple[str, ...]:
    lr_keys = () if schedule.lr is None else _LR_KEYS
    return lr_keys if schedule.steps is None else (*lr_keys, *_LENGTH_KEYS)


def _open_model(
    config: Config, settings: TrainerSettings, model: str | None, revision: str | None
) -> SavedRun:
    if model is not None:
        return open_weights(model, revision=revision)
    try:
        if settings.model is None:
            raise InputError(f"{config.path} names no model")
        beside_config = config.path.parent / settings.model
        if beside_config.exists() and not Path(settings.model).exists():
            return open_weights(beside_config)
        if not revision and is_model_id(settings.model):
            revision = settings.revision
        return open_weights(settings.model, revision=revision or None)
    except InputError as error:
        is_quantized = "is a quantized model" in str(error)  # which the config alone does not show
        message = (
            f"{str(error).rstrip('.')}. Give a copy, or a pretrained model of the same family, "
            "with --weights."
        )
        if settings.doubts:
            message += f" The config cannot decide it, though: {settings.doubts[0]}. {MEASURE_IT}"
        elif settings.trained_format != AS_SAVED and not is_quantized:
            message += f" From the config alone: {'; '.join(settings.because)}."
        raise InputError(message) from error


def _working_edits(
    config: Config, settings: TrainerSettings, read: Callable[[Config], TrainerSettings]
) -> list[ConfigEdit]:
    """Read the config with each edit, and drop those that fail to bring what they promise."""
    edits = []
    for values, fix_kind in settings.edits:
        edited = read(config.edited(values))
        if fix_kind is None:
            works = bool(edited.updates_in_fp32)
        else:
            works = edited.optimizer.rounding != "nearest"
        if works:
            edits.append(ConfigEdit(values, fix_kind, edited.bytes_per_parameter))
    return edits
