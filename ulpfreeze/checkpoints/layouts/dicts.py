"""State dicts, and the dicts of model, optimizer and config that scripts and Lightning save."""

import contextlib
import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint, RawOptimizer
from ulpfreeze.checkpoints.files import METADATA
from ulpfreeze.checkpoints.files.tensor import NotACheckpoint
from ulpfreeze.checkpoints.files.unpickle import StandIn
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.rules.base import ParamGroup
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.schedules.schedulers import SchedulePlan
from ulpfreeze.stream.tensor_names import Reason, unwrapped
from ulpfreeze.support.arrays import FLOATS, LazyTensor, StateDict, as_count, as_number

_MODEL_KEYS = (
    *("state_dict", "model", "model_state_dict", "model_state", "module"),
    *("net", "network", "weights", "params"),
)
_STEP_KEYS = (
    *("global_step", "global_steps", "step", "iter_num", "iteration", "iter"),
    *("num_updates", "completed_steps", "train_step"),
)
_SCALAR_KEYS = (*_STEP_KEYS, "epoch", "loss", "val_loss", "best_val_loss", "lr")
_CONFIG_KEYS = ("config", "cfg", "args", "hyper_parameters", "hparams", "train_config")
_NOT_MODEL = re.compile(r"optim|sched|scaler|rng|random|dataloader|(^|_)ema($|_)|metric|loss", re.I)
_MAX_ENTRIES = 1_000_000
_PEAK_LR_KEYS = ("learning_rate", "lr", "max_lr", "peak_lr", "base_lr")
_WARMUP_KEYS = ("warmup_iters", "warmup_steps", "num_warmup_steps", "warmup")
_TOTAL_STEPS_KEYS = (
    "max_iters",
    "max_steps",
    "total_steps",
    "num_training_steps",
    "train_steps",
    "num_steps",
)
_MIN_LR_KEYS = ("min_lr", "lr_min", "eta_min", "final_lr", "end_lr")
_SOURCE = "the saved config"


def read(path: Path, contents: object) -> RawCheckpoint:
    if isinstance(contents, LazyTensor):
        contents = {"weights": contents}
    if not isinstance(contents, dict):
        contents = {}
    saved = RawCheckpoint(path, {}, ordered=METADATA not in contents)
    model = _find_model(contents, saved)
    _collect(model, "", saved, [0])
    saved.tensors = {plain: saved.tensors[name] for name, plain in unwrapped(saved.tensors).items()}
    if not any(tensor.dtype in FLOATS for tensor in saved.tensors.values()):
        raise NotACheckpoint(
            f"{path} holds no floating-point weights that can be read as data. "
            "Save the model's state_dict(), alone or under the key 'model'."
        )
    saved.optimizers = find_optimizers(contents)
    add_schedulers(saved.optimizers, contents)
    saved.epoch = as_count(contents.get("epoch"))
    for holder in (contents, contents.get(METADATA), contents.get("train_state")):
        if saved.step is None and isinstance(holder, dict):
            steps = (as_count(holder.get(key)) for key in _STEP_KEYS)
            saved.step = next((step for step in steps if step is not None), None)
    for key in _CONFIG_KEYS:
        if isinstance(contents.get(key), dict) and not saved.plans:
            _add_config(contents[key], saved)
    return saved


def _find_model(contents: StateDict, saved: RawCheckpoint) -> StateDict:
    """Return the part of a checkpoint's dict that holds the model's tensors."""
    if "_modules" in contents:
        return contents
    if "param_groups" in contents:
        return {}
    for key in _MODEL_KEYS:
        if _has_weights(contents.get(key)):
            return _find_model(contents[key], saved)
    scalars = {key for key in _SCALAR_KEYS if getattr(contents.get(key), "size", 0) == 1}
    loose = {k: v for k, v in contents.items() if _is_tensor(v) and k not in scalars}
    models = {
        k: v for k, v in contents.items() if _has_weights(v) and not _NOT_MODEL.search(str(k))
    }
    if models:  # a scalar beside a model is a loss or a learning rate
        loose = {key: value for key, value in loose.items() if getattr(value, "shape", 1)}
    if len(models) == 1 and not loose:
        return _find_model(next(iter(models.values())), saved)
    if len(models) > 1 and not loose:
        names = abbreviate_names(models)
        saved.notes.append(f"The checkpoints hold several models ({names}); all are counted.")
        saved.ordered = False
    return loose | models


def _is_tensor(value: object) -> bool:
    unreadable = isinstance(value, StandIn) and value.name.startswith("torch._utils._rebuild")
    return unreadable or isinstance(value, LazyTensor)


def _has_weights(value: object, depth: int = 3) -> bool:
    if not isinstance(value, dict) or "param_groups" in value:
        return False
    return "_modules" in value or any(
        (isinstance(item, LazyTensor) and item.dtype in FLOATS and item.shape != ())
        or (depth > 1 and _has_weights(item, depth - 1))
        for item in value.values()
    )


def _collect(tree: StateDict, prefix: str, saved: RawCheckpoint, visits: list[int]) -> None:
    """Add the tensors of nested dicts to `saved`. `visits[0]` counts the entries seen so far."""
    if "_modules" in tree:  # a pickled module, whose attributes are all that is needed
        saved.left_out |= {f"{prefix}{name}": Reason.BUFFER for name in tree.get("_buffers", ())}
        tree = {**tree.get("_parameters", {}), **tree["_modules"]}
    visits[0] += len(tree)
    if visits[0] > _MAX_ENTRIES:
        raise InputError(
            f"{saved.path} has more than {_MAX_ENTRIES:,} entries. Save the state dict alone."
        )
    for key, value in tree.items():
        if isinstance(value, LazyTensor):
            saved.tensors[f"{prefix}{key}"] = value
        elif _is_tensor(value):
            saved.left_out[f"{prefix}{key}"] = Reason.NOT_PLAIN
        elif isinstance(value, dict) and (type(value) is dict or "_modules" in value):
            _collect(value, f"{prefix}{key}.", saved, visits)


def _items(value: object) -> list[Any]:
    """Return a list's items. Distributed checkpoints store lists as dicts keyed by position."""
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def find_optimizers(tree: object, depth: int = 3) -> list[RawOptimizer]:
    if isinstance(tree, dict) and "param_groups" in tree and not isinstance(tree, StandIn):
        return [_optimizer(tree)]
    if not depth or isinstance(tree, StandIn):
        return []
    nested = (item for item in _items(tree) if isinstance(item, dict | list | tuple))
    return [optimizer for item in nested for optimizer in find_optimizers(item, depth - 1)]


def _optimizer(tree: StateDict) -> RawOptimizer:
    state = {str(key): v for key, v in tree.get("state", {}).items() if isinstance(v, dict)}
    groups, param_names = [], {}
    for options in _items(tree["param_groups"]):
        params = _items(options.get("params"))
        keys = [str(param) for param in params]
        groups.append(ParamGroup(options, keys))
        names = _items(options.get("param_names")) or params
        if len(names) == len(keys) and all(isinstance(name, str) for name in names):
            param_names.update(dict(zip(keys, names, strict=True)))
    settings = tree["low_precision"] if isinstance(tree.get("low_precision"), dict) else {}
    return RawOptimizer(groups, state, param_names, low_precision=settings)


def find_schedulers(tree: object, depth: int = 3) -> list[StateDict]:
    if isinstance(tree, dict) and ("last_epoch" in tree or "_schedulers" in tree):
        return [tree]
    nested = (item for item in _items(tree) if depth and isinstance(item, dict | list | tuple))
    return [scheduler for item in nested for scheduler in find_schedulers(item, depth - 1)]


def add_schedulers(optimizers: list[RawOptimizer], tree: object) -> None:
    """Give each optimizer the scheduler in `tree` that has its lrs. Ties go by position."""
    schedulers = find_schedulers(tree)
    for index, optimizer in enumerate(optimizers):
        lrs = {as_number(group.options.get("lr")) for group in optimizer.groups}
        fits = [s for s in schedulers if set(map(as_number, _items(s.get("_last_lr")))) == lrs]
        fits = schedulers if len(optimizers) == 1 else fits
        if len(fits) == len(optimizers):
            fits = [fits[index]]
        optimizer.scheduler = fits[0] if len(fits) == 1 else None


def read_lightning(path: Path, contents: object) -> RawCheckpoint | None:
    if not isinstance(contents, dict) or "pytorch-lightning_version" not in contents:
        return None
    saved = read(path, contents)
    saved.optimizers = find_optimizers(contents.get("optimizer_states"))
    saved.every_optimizer, saved.trainer = True, "lightning"
    if len(saved.optimizers) > 1 and saved.step is not None:  # global_step sums their steps
        counts = [optimizer.count() for optimizer in saved.optimizers]
        saved.step = max(counts) or saved.step // len(counts)
    schedulers = list(contents.get("lr_schedulers") or ())
    add_schedulers(saved.optimizers, schedulers)
    for optimizer in saved.optimizers:
        optimizer.unscheduled = not schedulers
        optimizer.periods = _periods(contents) if len(saved.optimizers) == 1 else None
    return saved


def _periods(contents: StateDict) -> list[int] | None:
    """Return the possible scheduler periods, one step and one epoch: the file does not say."""
    try:
        loop = contents["loops"]["fit_loop"]
        steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        total, current = steps["total"]["completed"], steps["current"]["completed"]
        batches = loop["epoch_loop.batch_progress"]
        epochs = as_count(loop["epoch_progress"]["total"]["started"])
    except (KeyError, TypeError):
        return None
    if not total or not epochs:  # manual optimization counts elsewhere
        return None
    if epochs == 1:
        return [1, total] if batches.get("is_last_batch") else None
    length, rest = divmod(total - current, epochs - 1)
    return [1, length] if length and not rest else None


def _add_config(config: StateDict, saved: RawCheckpoint) -> None:
    """Read the betas, the run's length and candidate schedules from a script's saved config."""

    def setting(keys: tuple[str, ...]) -> object:
        return next((config[key] for key in keys if as_number(config.get(key)) is not None), None)

    peak, total = as_number(setting(_PEAK_LR_KEYS)), as_count(setting(_TOTAL_STEPS_KEYS))
    warmup, floor = as_count(setting(_WARMUP_KEYS)) or 0, as_number(setting(_MIN_LR_KEYS)) or 0.0
    betas = as_number(config.get("beta1")), as_number(config.get("beta2"))
    if betas[0] is not None and betas[1] is not None:
        saved.betas = betas[0], betas[1]
    saved.total_steps = total or saved.total_steps
    decay_length = as_count(config.get("lr_decay_iters"))
    is_nanogpt = bool(decay_length)
    if is_nanogpt:
        for optimizer in saved.optimizers:
            for group in optimizer.groups:
                group.decoupled = True
    length = decay_length or total
    if not peak or not length:
        return
    kinds = ["cosine"] if is_nanogpt else ["cosine", "linear"]
    # Scripts warm up by i/W, (i+1)/(W+1) or (i+1)/W; nanoGPT has used the first two. `Schedule` has
    # the first, and these are the divisors of the others.
    if not warmup:
        divisors = []
    elif is_nanogpt:
        divisors = [warmup + 1]
    else:
        divisors = [warmup + 1, warmup]
    with contextlib.suppress(InputError):  # invalid settings suggest no schedule
        if is_nanogpt and config.get("decay_lr") is False:
            constant = Schedule(peak, total or length, "constant", source=_SOURCE)
            saved.plans = [SchedulePlan.of(constant, declared=True)]
            return
        for kind in kinds:
            schedule = Schedule(peak, length, kind, warmup, floor, source=_SOURCE)
            plan = SchedulePlan(schedule.rates, peak, total or length, _SOURCE, declared=is_nanogpt)
            saved.plans.append(replace(plan, named=schedule) if plan.steps == length else plan)
            for divisor in divisors:
                curve = functools.partial(_with_other_warmup, schedule, divisor)
                saved.plans.append(replace(plan, rates=curve))


def _with_other_warmup(schedule: Schedule, divisor: int, steps: np.ndarray) -> np.ndarray:
    return np.where(steps <= schedule.warmup, schedule.lr * steps / divisor, schedule.rates(steps))
