"""Plain state dicts, and the dicts of model, optimizer and step that training scripts save."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ulpfreeze.checkpoints.files import METADATA
from ulpfreeze.checkpoints.files.tensor import NotACheckpoint
from ulpfreeze.checkpoints.files.unpickle import StandIn
from ulpfreeze.checkpoints.layouts import configs
from ulpfreeze.checkpoints.raw import RawCheckpoint, RawOptimizer
from ulpfreeze.errors import InputError
from ulpfreeze.rules.base import ParamGroup
from ulpfreeze.stream.tensor_names import Reason, unwrapped
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.lazy import FLOATS, LazyTensor, as_count
from ulpfreeze.support.text import abbreviate_names

_MODELS = (
    *("state_dict", "model", "model_state_dict", "model_state", "module"),
    *("net", "network", "weights", "params"),
)
_STEPS = (
    *("global_step", "global_steps", "step", "iter_num", "iteration", "iter"),
    *("num_updates", "completed_steps", "train_step"),
)
_SCALARS = (*_STEPS, "epoch", "loss", "val_loss", "best_val_loss", "lr")
_CONFIGS = ("config", "cfg", "args", "hyper_parameters", "hparams", "train_config")
_NOT_MODEL = re.compile(r"optim|sched|scaler|rng|random|dataloader|(^|_)ema($|_)|metric|loss", re.I)
_MOST_TENSORS = 1_000_000


def read(path: Path, contents: object, layout: str = "state dict") -> RawCheckpoint:
    if isinstance(contents, LazyTensor):
        contents = {"weights": contents}
    if not isinstance(contents, dict):
        contents = {}
    saved = RawCheckpoint(path, layout, {}, ordered=METADATA not in contents)
    model = _find_model(contents, saved)
    _collect(model, "", saved, [0])
    saved.tensors = {plain: saved.tensors[name] for name, plain in unwrapped(saved.tensors).items()}
    if not any(tensor.dtype in FLOATS for tensor in saved.tensors.values()):
        raise NotACheckpoint(
            f"{path} holds no floating-point weights that can be read as data. "
            "Save the model's state_dict(), alone or under the key 'model'."
        )
    saved.optimizers = find_optimizers(contents)
    if len(saved.optimizers) == 1:
        saved.optimizers[0].scheduler = find_scheduler(contents)
    if saved.optimizers and layout == "state dict":
        saved.layout = "training dict"
    saved.epoch = as_count(contents.get("epoch"))
    for holder in (contents, contents.get(METADATA), contents.get("train_state")):
        if saved.step is None and isinstance(holder, dict):
            steps = (as_count(holder.get(key)) for key in _STEPS)
            saved.step = next((step for step in steps if step is not None), None)
    for key in _CONFIGS:
        if isinstance(contents.get(key), dict) and not saved.candidates:
            configs.read(contents[key], saved)
    return saved


def _find_model(contents: StateDict, saved: RawCheckpoint) -> StateDict:
    if "_modules" in contents:
        return contents
    if "param_groups" in contents:
        return {}
    for key in _MODELS:
        if _has_weights(contents.get(key)):
            return _find_model(contents[key], saved)
    loose = {
        key: value
        for key, value in contents.items()
        if _is_tensor(value) and not (key in _SCALARS and getattr(value, "size", 0) == 1)
    }
    parts = {
        key: value
        for key, value in contents.items()
        if _has_weights(value) and not _NOT_MODEL.search(str(key))
    }
    if parts:  # a number beside a model is a loss or a rate
        loose = {key: value for key, value in loose.items() if getattr(value, "shape", 1)}
    if len(parts) == 1 and not loose:
        return _find_model(next(iter(parts.values())), saved)
    if len(parts) > 1 and not loose:
        saved.notes.append(
            f"The checkpoints hold several models ({abbreviate_names(parts)}); all are counted."
        )
        saved.ordered = False
    return loose | parts


def _is_tensor(value: object) -> bool:
    return isinstance(value, LazyTensor) or (
        isinstance(value, StandIn) and value.name.startswith("torch._utils._rebuild")
    )


def _has_weights(value: object, depth: int = 3) -> bool:
    if not isinstance(value, dict) or "param_groups" in value:
        return False
    return "_modules" in value or any(
        (isinstance(item, LazyTensor) and item.dtype in FLOATS and item.shape != ())
        or (depth > 1 and _has_weights(item, depth - 1))
        for item in value.values()
    )


def _collect(tree: StateDict, prefix: str, saved: RawCheckpoint, visits: list[int]) -> None:
    if "_modules" in tree:  # a pickled module, whose attributes are all that is needed
        saved.left_out |= {f"{prefix}{name}": Reason.BUFFER for name in tree.get("_buffers", ())}
        tree = {**tree.get("_parameters", {}), **tree["_modules"]}
    visits[0] += len(tree)
    if visits[0] > _MOST_TENSORS:
        raise InputError(
            f"{saved.path} has more than {_MOST_TENSORS:,} entries. Save the state dict alone."
        )
    for key, value in tree.items():
        if isinstance(value, LazyTensor):
            saved.tensors[f"{prefix}{key}"] = value
        elif _is_tensor(value):
            saved.left_out[f"{prefix}{key}"] = Reason.NOT_PLAIN
        elif isinstance(value, dict) and (type(value) is dict or "_modules" in value):
            _collect(value, f"{prefix}{key}.", saved, visits)


def _items(value: object) -> list[Any]:
    """A list's items. Distributed checkpoints give lists back as dicts keyed by position."""
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def find_optimizers(tree: object, depth: int = 3) -> list[RawOptimizer]:
    if isinstance(tree, dict) and "param_groups" in tree and not isinstance(tree, StandIn):
        return [_optimizer(tree)]
    if not depth or isinstance(tree, StandIn):
        return []
    nested = (item for item in _items(tree) if isinstance(item, dict | list | tuple))
    return [found for item in nested for found in find_optimizers(item, depth - 1)]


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
    settings = tree.get("low_precision")
    return RawOptimizer(
        groups, state, param_names, low_precision=settings if isinstance(settings, dict) else {}
    )


def find_scheduler(tree: StateDict, depth: int = 2) -> StateDict | None:
    found = []
    for value in tree.values():
        if isinstance(value, dict) and ("last_epoch" in value or "_schedulers" in value):
            found.append(value)
        elif isinstance(value, dict) and depth > 1 and (inner := find_scheduler(value, depth - 1)):
            found.append(inner)
    return found[0] if len(found) == 1 else None
