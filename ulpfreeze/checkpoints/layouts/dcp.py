"""torch.distributed.checkpoint, also as torchtitan writes it."""

from __future__ import annotations

from pathlib import Path

from ulpfreeze.checkpoints.files.dcp import open_dcp
from ulpfreeze.checkpoints.layouts import dicts
from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import StateDict


def read(folder: Path) -> RawCheckpoint | None:
    if not any(folder.glob("*.distcp")) and not (folder / ".metadata").is_file():
        return None
    if not (folder / ".metadata").exists():
        raise InputError(
            f"{folder} has no .metadata: its save was cut short, or a copy left out hidden files. "
            "Copy the whole folder."
        )
    tree = open_dcp(folder)
    while len(tree) == 1 and "app" in tree:  # the wrapper of torch's own recipe
        tree = tree["app"]
    if isinstance(tree.get("optimizer"), dict) and "param_groups" not in tree["optimizer"]:
        tree["optimizer"] = _unflattened(tree["optimizer"]) or tree["optimizer"]
    return dicts.read(folder, tree, "torch.distributed.checkpoint")


def _unflattened(flat: StateDict) -> StateDict | None:
    """From keys such as `state.NAME.exp_avg` and `param_groups.NAME.lr`."""
    parts: dict[str, dict[str, StateDict]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        part, _, rest = str(key).partition(".")
        name, _, option = rest.rpartition(".")
        if part in parts:
            parts[part].setdefault(name, {})[option] = value
    groups = [options | {"params": [name]} for name, options in parts["param_groups"].items()]
    return {"state": parts["state"], "param_groups": groups} if groups else None
