"""The `RunSpec` of a live module or Hugging Face Trainer, from its real dtypes and optimizers."""

import copy
import glob
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.checkpoints.weights import open_weights
from ulpfreeze.live.optimizers import as_optimizers, live_groups, peak_lr, recorded_parameters
from ulpfreeze.rules import UNKNOWN, footprint_of, rule_for
from ulpfreeze.schedules.schedule import Overrides, Schedule, scaled
from ulpfreeze.setups import launchers, trl
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.settings import DTYPES, TrainerSettings
from ulpfreeze.setups.tensors import trained_tensors
from ulpfreeze.spec.flags import Flags
from ulpfreeze.spec.from_weights import spec_from_weights
from ulpfreeze.spec.optimizer import DEFAULT_BETAS, OptimizerSpec
from ulpfreeze.spec.run_spec import RunSpec, TensorSpec
from ulpfreeze.stream.chunks import Storage
from ulpfreeze.stream.tensor_names import Reason, module_weights
from ulpfreeze.support.arrays import dtype_name
from ulpfreeze.trials.trainer import trainer_schedule


def spec_from_live(
    source: Any, schedule: Schedule | Overrides, flags: Flags, optimizer: object
) -> tuple[RunSpec, Checkpoint]:
    """Return the run's spec, and the weights that it trains.

    With no optimizer, every parameter that requires a gradient is assumed to train.
    """
    is_trainer = hasattr(source, "create_optimizer")
    model = source.model if is_trainer else source
    saved = open_weights(model)
    if is_trainer and optimizer is None and flags.optimizer.rule is None:
        optimizer = _trainer_optimizer(source)
    optimizers = [] if optimizer is None else as_optimizers(optimizer)
    if optimizers:
        parameters, _, storage = recorded_parameters(model, optimizers)
    else:
        parameters, storage = module_weights(model, lambda p: p.requires_grad)[0], None
    if not isinstance(schedule, Schedule):
        schedule = trainer_schedule(source, schedule.steps)

    weights, tensors = saved.checkpoints[0], None
    if optimizers:
        tensors = _tensor_specs(parameters, optimizers, schedule)
        weights = _only_optimized(weights, tensors)
    settings = _settings(parameters, optimizers, storage)
    if is_trainer:
        _apply_generation_cast(source, settings)
        _apply_launcher(source, settings)
    has_master = bool(flags.master or settings.updates_in_fp32)
    # A bare module may yet be cast, so it is checked in bf16 unless it is known to have a master.
    all_fp32 = settings.model_format == "fp32" and not _low_precision(model)
    what_if = ["bf16"] if not is_trainer and (all_fp32 or not has_master) else []
    weights, _ = trained_tensors(settings, weights, has_master)
    return spec_from_weights(
        replace(saved, checkpoints=[weights]),
        schedule,
        flags,
        live=tensors,
        trainer=settings.to_spec(flags.master, what_if_formats=what_if),
        notes=settings.notes,
    )


def _low_precision(model: Module) -> bool:
    return any(p.element_size() < 4 for p in model.parameters())


def _trainer_optimizer(trainer: Any) -> Optimizer:
    """Have a copy of the trainer make the optimizer, so that the trainer itself is unchanged."""
    shallow = copy.copy(trainer)
    shallow.create_optimizer()
    return shallow.optimizer


def _tensor_specs(
    parameters: dict[str, Tensor], optimizers: list[Optimizer], schedule: Schedule
) -> dict[str, TensorSpec]:
    """The group with the highest lr follows the schedule. Groups with an lr of 0 are left out."""
    highest = peak_lr(optimizers)
    by_parameter: dict[Tensor, TensorSpec | None] = {}
    for group, members in live_groups(optimizers):
        rule, spec = rule_for(group), None
        decay = rule.weight_decay(group) if rule.is_known else group.number("weight_decay")
        multiple = (group.number("initial_lr") or group.number("lr")) / highest if highest else 1.0
        if multiple:
            betas = group.betas or DEFAULT_BETAS
            spec = TensorSpec(rule, scaled(schedule, multiple), betas, decay or 0.0)
        by_parameter |= dict.fromkeys(members, spec)
    return {name: spec for name, p in parameters.items() if (spec := by_parameter[p])}


def _only_optimized(weights: Checkpoint, tensors: dict[str, TensorSpec]) -> Checkpoint:
    others = [name for name in weights.weights if name not in tensors]
    return replace(
        weights,
        weights={name: tensor for name, tensor in weights.weights.items() if name in tensors},
        left_out=weights.left_out | dict.fromkeys(others, Reason.NO_OPTIMIZER),
    )


def _settings(
    parameters: dict[str, Tensor], optimizers: list[Optimizer], storage: Storage | None
) -> TrainerSettings:
    """`storage` is how the optimizers say that they round, if they do."""
    fmt, in_fp32 = "fp32", []
    if low_precision := [p for p in parameters.values() if p.element_size() < 4]:
        fmt = DTYPES.get(dtype_name(max(low_precision, key=Tensor.numel)), "bf16")
        in_fp32 = [glob.escape(name) for name, p in parameters.items() if p.element_size() >= 4]
    rounding = "nearest"
    if storage:
        fmt, rounding = storage.format, storage.rounding
    has_master, because = False, f"the parameters that train are {fmt}"
    if rounding == "master":
        has_master, because, rounding = True, "the optimizer keeps an fp32 master copy", "nearest"
    return TrainerSettings(
        trainer="module",
        model_format=fmt,
        because=[because],
        master_copy=has_master,
        optimizer=_optimizer_spec(optimizers, rounding),
        in_fp32=in_fp32,
    )


def _optimizer_spec(optimizers: list[Optimizer], rounding: str) -> OptimizerSpec:
    groups = [group for group, _ in live_groups(optimizers)]
    if not groups:
        return OptimizerSpec(rounding=rounding)
    rules = [rule_for(group) for group in groups]
    classes = dict.fromkeys(getattr(group.optimizer_type, "__name__", "") for group in groups)
    return OptimizerSpec(
        name=" and ".join(classes),
        rule=UNKNOWN if UNKNOWN in rules else rules[0],
        state_format="8-bit" if footprint_of(groups).eight_bit else None,
        rounding=rounding,
    )


def _apply_generation_cast(trainer: Any, settings: TrainerSettings) -> None:
    """Amend the settings by the cast that TRL's GRPO and RLOO make once training starts."""
    args = trainer.args
    options = [key for key in trl.CASTING_KEYS if getattr(args, key, False)]
    if options and (args.bf16 or args.fp16) and not getattr(args, "use_vllm", False):
        trl.cast_for_generation(settings, "bf16" if args.bf16 else "fp16", f"`{options[0]}=True`")


def _apply_launcher(trainer: Any, settings: TrainerSettings) -> None:
    """Amend the settings by what DeepSpeed or FSDP will do to the weights once training starts."""
    state = trainer.accelerator.state
    settings.trainer = "trainer"
    settings.mixed_precision = None if state.mixed_precision == "no" else state.mixed_precision
    settings.four_bit = getattr(trainer.model, "is_loaded_in_4bit", False)
    if trainer.is_deepspeed_enabled:
        values = state.deepspeed_plugin.deepspeed_config
        launchers.deepspeed(Config(Path("its config"), values), settings)
    elif trainer.is_fsdp_enabled:
        launchers.fsdp(settings, state.fsdp_plugin.fsdp_version, "the trainer starts FSDP")
    elif settings.mixed_precision and not settings.updates_in_fp32:
        settings.because.append(f"`{settings.mixed_precision}=True` keeps no master copy of them")
