"""Checking and loading optimizer state dicts, and adding our own entries to them under DCP.

DCP is torch.distributed.checkpoint. Its `get_state_dict` and `set_state_dict` keep only each
parameter's state and the parameter groups, and they load into the tensors of a fresh optimizer's
state. So anything else that must be saved is stored as extra entries in each parameter's state,
in tensors that have the same shape at every step.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.optim.widening import is_low_precision
from ulpfreeze.optim.wrapper import parameters_of
from ulpfreeze.support.arrays import StateDict

# State that has its parameter's shape. bitsandbytes' `state1` is not listed, because its AdEMAMix
# stacks two moments there.
_PARAMETER_SHAPED_STATE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
_JSON_BYTES = 256


def check_fits(optimizer: Optimizer, state_dict: StateDict) -> None:
    """Refuse a state dict of other parameters, which torch would load and fail on a step later."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise InputError(
            "this is not an optimizer's state dict: pass what optimizer.state_dict() returned"
        )
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != [len(group["params"]) for group in state_dict["param_groups"]]:
        raise InputError(
            "the state dict has other parameter groups than this optimizer: build the optimizer "
            "for the same model, with the same groups"
        )
    for p, key in _keys_by_parameter(optimizer, state_dict).items():
        saved = state_dict["state"].get(key, {})
        for name in _PARAMETER_SHAPED_STATE:
            moment = saved.get(name)
            if isinstance(moment, Tensor) and moment.shape != p.shape:
                raise InputError(
                    "the state dict was saved for parameters of other shapes "
                    f"({tuple(moment.shape)}, not {tuple(p.shape)}): build the optimizer for the "
                    "same model"
                )


@contextmanager
def loading_as(optimizer: Optimizer, dtype: torch.dtype) -> Iterator[None]:
    """Make `load_state_dict` cast the state of low-precision parameters to `dtype`, not to theirs.

    With an integer dtype, torch does not cast it at all.
    """
    real_parameters = [group["params"] for group in optimizer.param_groups]
    placeholders = {
        p: torch.empty(0, dtype=dtype, device=p.device)
        for p in parameters_of(optimizer)
        if is_low_precision(p)
    }
    for group, parameters in zip(optimizer.param_groups, real_parameters, strict=True):
        group["params"] = [placeholders.get(p, p) for p in parameters]
    try:
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, real_parameters, strict=True):
            group["params"] = parameters
        for p, placeholder in placeholders.items():
            if placeholder in optimizer.state:
                optimizer.state[p] = optimizer.state.pop(placeholder)


def load_without_downcast(optimizer: Optimizer, state_dict: StateDict) -> None:
    with loading_as(optimizer, torch.float32):
        optimizer.load_state_dict(state_dict)


def encode_json(fields: StateDict, device: torch.device) -> Tensor:
    """Encode plain values as a byte tensor of fixed length, which DCP can save and load."""
    text = json.dumps(fields).encode().ljust(_JSON_BYTES)
    return torch.tensor(list(text), dtype=torch.uint8, device=device)


def decode_json(encoded: Tensor) -> StateDict:
    return json.loads(bytes(encoded.tolist()))


def add_extras(
    optimizer: Optimizer, state_dict: StateDict, extras: dict[Tensor, StateDict]
) -> StateDict:
    """Return `state_dict` with the extra entries added to each parameter's state.

    DCP reads a flattened state dict back by the names in the optimizer's live state. So this also
    puts placeholders there, which `remove_placeholders` takes out again.
    """
    keys = _keys_by_parameter(optimizer, state_dict)
    states = dict(state_dict["state"])
    for p, entries in extras.items():
        states[keys[p]] = states.get(keys[p], {}) | entries
        optimizer.state[p].update(dict.fromkeys(entries))
    return {**state_dict, "state": states}


def split_extras(
    optimizer: Optimizer, state_dict: StateDict, names: Iterable[str]
) -> tuple[StateDict, dict[Tensor, StateDict]]:
    """Undo `add_extras`: return the state dict without the entries `names`, and those entries."""
    states, extras = dict(state_dict["state"]), {}
    for p, key in _keys_by_parameter(optimizer, state_dict).items():
        state = dict(states.get(key, {}))
        entries = {name: state.pop(name) for name in names if name in state}
        if not entries:
            continue
        extras[p] = entries
        if state:
            states[key] = state
        else:
            del states[key]
    return {**state_dict, "state": states}, extras


def remove_placeholders(optimizer: Optimizer, names: Iterable[str]) -> None:
    """Remove what `add_extras` left in the live state: optimizers initialize only an empty one."""
    for p, state in list(optimizer.state.items()):
        if not isinstance(state, dict):
            continue
        present = [name for name in names if name in state]
        for name in present:
            del state[name]
        if present and not state:
            del optimizer.state[p]


def _keys_by_parameter(optimizer: Optimizer, state_dict: StateDict) -> dict[Tensor, int | str]:
    """Return the key under which `state_dict["state"]` holds each parameter's state."""
    keys: dict[Tensor, int | str] = {}
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        keys.update(zip(group["params"], saved["params"], strict=True))
    return keys
