"""The `RunSpec` of a trainer's config."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.checkpoints.weights import is_model_id, open_weights
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Overrides, Schedule
from ulpfreeze.setups import axolotl, launchers, llama_factory, torchtune, trainer, trl
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.schedule import schedule_of
from ulpfreeze.setups.settings import AS_SAVED, DTYPES, TrainerSettings
from ulpfreeze.setups.tensors import trained_tensors
from ulpfreeze.spec.flags import Flags
from ulpfreeze.spec.from_weights import spec_from_weights
from ulpfreeze.spec.run_spec import ConfigEdit, RunSpec
from ulpfreeze.support.checks import check_choice

# The first that recognizes a config reads it. The later ones' keys are among the earlier ones'.
_READERS = {
    "torchtune": torchtune,
    "axolotl": axolotl,
    "llama-factory": llama_factory,
    "trl": trl,
    "trainer": trainer,
}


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
    settings = read_settings(config, launcher, trainer_name, AS_SAVED)
    notes: list[str] = []
    if not isinstance(schedule, Schedule):
        schedule, notes = schedule_of(settings, schedule, path.name)
    saved = _open_model(config, settings, model, revision)

    # What the trainer does may depend on the model's saved format, which is only known now.
    read = partial(
        read_settings, launcher=launcher, name=trainer_name, saved_format=_saved_format(saved)
    )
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
    config: Config, launcher: str | None, name: str | None, saved_format: str
) -> TrainerSettings:
    """Apply the trainer's rules, then its launcher's. `name` is the user's --trainer."""
    reader = _recognize(config) if name is None else check_choice("trainer", name, tuple(_READERS))
    settings: TrainerSettings = _READERS[reader].read(config, saved_format)
    if reader == "trainer" and name is None:
        trainer.allow_for_trl(config, settings)
    if reader != "torchtune":
        launchers.apply(config, settings, launcher)
    elif launcher not in (None, launchers.PLAIN):
        raise InputError("a launcher does not affect the precision in torchtune: drop --launcher")
    return settings


def _recognize(config: Config) -> str:
    for name, reader in _READERS.items():
        if reader.owns(config):
            return name
    if launchers.owns(config):
        raise InputError(
            f"{config.path} is a launcher's file: give it with --launcher, after the config"
        )
    raise InputError(
        f"{config.path} is not recognized as a config of {', '.join(_READERS)}: say which it is "
        "with --trainer, or give the weights and a schedule in its place"
    )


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
        message = (
            f"{str(error).rstrip('.')}. Give a copy, or a pretrained model of the same family, "
            "with --weights."
        )
        if settings.trained_format != AS_SAVED:
            message += f" From the config alone: {'; '.join(settings.because)}."
        raise InputError(message) from error


def _saved_format(saved: SavedRun) -> str:
    """from_pretrained goes by config.json, and else by the weights."""
    named = saved.model_config.get("dtype") or saved.model_config.get("torch_dtype")
    largest = max(saved.checkpoints[-1].weights.values(), key=lambda tensor: tensor.size)
    return DTYPES.get(str(named)) or DTYPES.get(largest.dtype, "bf16")


def _working_edits(
    config: Config, settings: TrainerSettings, read: Callable[[Config], TrainerSettings]
) -> list[ConfigEdit]:
    """Read the config with each edit, and drop those that fail to bring the fp32 they promise."""
    edits = []
    for values, fix_kind in settings.edits:
        edited = read(config.edited(values))
        if fix_kind is not None or edited.updates_in_fp32:
            edits.append(ConfigEdit(values, fix_kind, edited.bytes_per_parameter))
    return edits
