"""A wrapper's state under torch.distributed.checkpoint's `get_state_dict` and `set_state_dict`.

Those keep only each parameter's state and the groups, and load into the tensors of a fresh
optimizer's state. So whatever is to survive lies with a parameter, and has the same shape at
every step.
"""

import json
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.support.arrays import StateDict

_JSON_BYTES = 256


def to_tensor(fields: StateDict, device: torch.device) -> Tensor:
    text = json.dumps(fields).encode().ljust(_JSON_BYTES)
    return torch.tensor(list(text), dtype=torch.uint8, device=device)


def from_tensor(encoded: Tensor) -> StateDict:
    return json.loads(bytes(encoded.tolist()))


def attach(optimizer: Optimizer, state: StateDict, extras: dict[Tensor, StateDict]) -> StateDict:
    """`state` with each parameter's extras among its own."""
    keys = state_keys(optimizer, state)
    merged = {keys[p]: state["state"].get(keys[p], {}) | extra for p, extra in extras.items()}
    for p, extra in extras.items():
        # A flattened state is read back by the names in the live one.
        optimizer.state[p].update(dict.fromkeys(extra))
    return {**state, "state": state["state"] | merged}


def detach(
    optimizer: Optimizer, state: StateDict, names: Iterable[str]
) -> tuple[StateDict, dict[Tensor, StateDict]]:
    """The inverse of `attach`."""
    rest, extras = dict(state["state"]), {}
    for p, key in state_keys(optimizer, state).items():
        entry = dict(rest.get(key, {}))
        if taken := {name: entry.pop(name) for name in names if name in entry}:
            extras[p], rest[key] = taken, entry
            if not entry:
                del rest[key]
    return {**state, "state": rest}, extras


def forget(optimizer: Optimizer, names: Iterable[str]) -> None:
    """Take out of the live state what `attach` left: an optimizer starts from an empty one."""
    for p, entry in list(optimizer.state.items()):
        if isinstance(entry, dict) and [entry.pop(n) for n in names if n in entry] and not entry:
            del optimizer.state[p]


def state_keys(optimizer: Optimizer, state: StateDict) -> dict[Tensor, int | str]:
    groups = zip(optimizer.param_groups, state["param_groups"], strict=True)
    return {p: key for a, b in groups for p, key in zip(a["params"], b["params"], strict=True)}
