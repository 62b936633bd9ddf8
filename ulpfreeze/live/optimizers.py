"""One live optimizer or several: their groups, and the model's tensors that they step."""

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
    """Each by its outermost wrapper, which is the one that is stepped."""
    each = list(given) if isinstance(given, list | tuple) else [given]
    if not each:
        raise InputError("the list of optimizers is empty: pass those that train the model")
    return list({id(outer): outer for outer in (chain(item)[0] for item in each)}.values())


def live_groups(optimizers: list[Optimizer]) -> list[tuple[ParamGroup, list[Tensor]]]:
    """Each group that has parameters, with them."""
    groups = []
    for optimizer in (chain(outer)[-1] for outer in optimizers):
        by_key = {str(id(p)): p for p in parameters_of(optimizer)}
        state = {key: optimizer.state.get(p, {}) for key, p in by_key.items()}
        whole = [
            ParamGroup(
                _plain(group), [str(id(p)) for p in group["params"]], optimizer_type=type(optimizer)
            )
            for group in optimizer.param_groups
        ]
        groups += [(g, [by_key[key] for key in g.keys]) for g in with_state(whole, state) if g.keys]
    return groups


def _plain(options: StateDict) -> StateDict:
    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value

    return {key: plain(value) for key, value in options.items() if key != "params"}


def peak_lr(optimizers: list[Optimizer]) -> float:
    return max(g.number("initial_lr") or g.number("lr") for g, _ in live_groups(optimizers))


class Followed(NamedTuple):
    parameters: dict[str, Tensor]  # by the model's names
    left_out: dict[str, str]
    storage: Storage | None


def recorded_parameters(model: torch.nn.Module, optimizers: list[Optimizer]) -> Followed:
    """Where the optimizers round differently, it is those that can freeze."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"expected a torch module, not {type(model).__name__}: pass the model first"
        )
    storages = [storage_of(optimizer, parameters_of(optimizer)) for optimizer in optimizers]
    storage = min(filter(None, storages), key=lambda each: each.rounding != "nearest", default=None)
    stepped = {
        p: own for o, own in zip(optimizers, storages, strict=True) for p in parameters_of(o)
    }
    parameters, left_out = module_weights(model, stepped.__contains__)
    if not parameters:
        raise InputError(
            "the optimizer holds none of the model's parameters: pass the model that it trains"
        )
    plain = module_names(model)
    for name, p in model.named_parameters():
        if p.requires_grad and left_out.get(plain[name]) is Reason.NOT_TRAINED:
            left_out[plain[name]] = Reason.NO_OPTIMIZER
    in_fp32 = set().union(*(kept_in_fp32(optimizer) or () for optimizer in optimizers))
    if not in_fp32.issuperset(parameters.values()):  # a rounded copy would look frozen
        left_out |= {name: Reason.KEPT_IN_FP32 for name, p in parameters.items() if p in in_fp32}
    for name, parameter in parameters.items():
        if (own := stepped[parameter]) and own != storage:
            left_out[name] = Reason.OTHER_STORAGE.format(f"{own.format}, {own.rounding}")
    in_model = set(model.parameters())
    outside = {f"optimizer.{i}": p for i, p in enumerate(stepped) if p not in in_model}
    parameters = {name: p for name, p in parameters.items() if name not in left_out}
    return Followed(parameters | outside, left_out, storage)
