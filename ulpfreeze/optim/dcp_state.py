"""A wrapper's state under torch.distributed.checkpoint's `get_state_dict` and `set_state_dict`.

Those keep only each parameter's state and the groups, and load into the tensors of a fresh
optimizer's state. So whatever is to survive lies with a parameter, and has the same shape at
every step.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from typing import Any

import torch

_MODULE = "torch.distributed.checkpoint.state_dict"
_NOTE = 256  # bytes


def is_caller() -> bool:
    """Whether one of those functions is running.

    They also call `step()`, with an lr of 0, to make an empty state. That is no step of the run.
    """
    frame: Any = sys._getframe() if _MODULE in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != _MODULE:
        frame = frame.f_back
    return frame is not None


def write_note(fields: dict[str, Any], device: torch.device) -> torch.Tensor:
    text = json.dumps(fields).encode().ljust(_NOTE)
    return torch.tensor(list(text), dtype=torch.uint8, device=device)


def read_note(note: torch.Tensor) -> dict[str, Any]:
    return json.loads(bytes(note.tolist()))


def attach(
    optimizer: torch.optim.Optimizer, state: dict[str, Any], extras: dict[Any, dict[str, Any]]
) -> dict[str, Any]:
    """`state` with each parameter's extras among its own."""
    keys = _keys(optimizer, state)
    merged = {keys[p]: state["state"].get(keys[p], {}) | extra for p, extra in extras.items()}
    for p, extra in extras.items():
        # A flattened state is read back by the names in the live one.
        optimizer.state[p].update(dict.fromkeys(extra))
    return {**state, "state": state["state"] | merged}


def detach(
    optimizer: torch.optim.Optimizer, state: dict[str, Any], names: Iterable[str]
) -> tuple[dict[str, Any], dict[Any, dict[str, Any]]]:
    """The inverse of `attach`."""
    rest, extras = dict(state["state"]), {}
    for p, key in _keys(optimizer, state).items():
        own = dict(rest.get(key, {}))
        if found := {name: own.pop(name) for name in names if name in own}:
            extras[p], rest[key] = found, own
            if not own:
                del rest[key]
    return {**state, "state": rest}, extras


def forget(optimizer: torch.optim.Optimizer, names: Iterable[str]) -> None:
    """Take out of the live state what `attach` left: an optimizer starts from an empty one."""
    for p, own in list(optimizer.state.items()):
        if isinstance(own, dict) and [own.pop(n) for n in names if n in own] and not own:
            del optimizer.state[p]


def _keys(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[Any, Any]:
    groups = zip(optimizer.param_groups, state["param_groups"], strict=True)
    return {p: key for a, b in groups for p, key in zip(a["params"], b["params"], strict=True)}
