"""Inspecting a running job's optimizers: their groups, and the parameters that they update."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.optim.low_precision import kept_in_fp32, storage_of
from ulpfreeze.optim.wrapper import chain, parameters_of
from ulpfreeze.rules import with_state
from ulpfreeze.rules.base import ParamGroup
from ulpfreeze.stream.chunks import Storage
from ulpfreeze.stream.tensor_names import Reason, module_names, module_weights
from ulpfreeze.support.arrays import StateDict


def as_optimizers(given: object) -> list[Optimizer]:
    """Return the outermost wrapper of each optimizer given: the one that the loop steps."""
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers:
        raise InputError("the list of optimizers is empty: pass those that train the model")
    outermost = [chain(optimizer)[0] for optimizer in optimizers]
    return list({id(outer): outer for outer in outermost}.values())


def live_groups(optimizers: list[Optimizer]) -> list[tuple[ParamGroup, list[Tensor]]]:
    """Return each non-empty parameter group, paired with its parameters."""
    groups = []
    for optimizer in (chain(outer)[-1] for outer in optimizers):
        by_key = {str(id(p)): p for p in parameters_of(optimizer)}
        state = {key: optimizer.state.get(p, {}) for key, p in by_key.items()}
        all_groups = [
            ParamGroup(
                _python_options(group),
                [str(id(p)) for p in group["params"]],
                optimizer_type=type(optimizer),
            )
            for group in optimizer.param_groups
        ]
        for group in with_state(all_groups, state):
            if group.keys:
                groups.append((group, [by_key[key] for key in group.keys]))
    return groups


def _python_options(options: StateDict) -> StateDict:
    """Return a group's options, with one-element tensors as Python numbers."""

    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value

    return {key: plain(value) for key, value in options.items() if key != "params"}


def peak_lr(optimizers: list[Optimizer]) -> float:
    return max(g.number("initial_lr") or g.number("lr") for g, _ in live_groups(optimizers))


class RecordedParameters(NamedTuple):
    parameters: dict[str, Tensor]  # by their names in the model
    left_out: dict[str, str]  # the reason, by name
    storage: Storage | None  # None for full-precision weights


def recorded_parameters(model: torch.nn.Module, optimizers: list[Optimizer]) -> RecordedParameters:
    """Choose the parameters to record, and find how they are stored.

    If the optimizers round differently, one that rounds to nearest is chosen, since its weights can
    freeze. Parameters with another low-precision storage are left out.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"expected a torch module, not {type(model).__name__}: pass the model first"
        )
    storages = [storage_of(optimizer, parameters_of(optimizer)) for optimizer in optimizers]
    low_precision = [storage for storage in storages if storage is not None]
    storage = min(low_precision, key=lambda storage: storage.rounding != "nearest", default=None)
    storage_by_parameter = {
        p: its_storage
        for optimizer, its_storage in zip(optimizers, storages, strict=True)
        for p in parameters_of(optimizer)
    }
    parameters, left_out = module_weights(model, storage_by_parameter.__contains__)
    if not parameters:
        raise InputError(
            "the optimizer holds none of the model's parameters: pass the model that it trains"
        )
    plain_names = module_names(model)
    for name, p in model.named_parameters():
        if p.requires_grad and left_out.get(plain_names[name]) is Reason.NOT_TRAINED:
            left_out[plain_names[name]] = Reason.NO_OPTIMIZER
    in_fp32 = set().union(*(kept_in_fp32(optimizer) for optimizer in optimizers))
    if not in_fp32.issuperset(parameters.values()):  # a rounded copy would look frozen
        left_out |= {name: Reason.KEPT_IN_FP32 for name, p in parameters.items() if p in in_fp32}
    for name, parameter in parameters.items():
        other = storage_by_parameter[parameter]
        if other is not None and other != storage:
            left_out[name] = Reason.OTHER_STORAGE.format(f"{other.format}, {other.rounding}")
    in_model = set(model.parameters())
    outside = {f"optimizer.{i}": p for i, p in enumerate(storage_by_parameter) if p not in in_model}
    parameters = {name: p for name, p in parameters.items() if name not in left_out}
    return RecordedParameters(parameters | outside, left_out, storage)
