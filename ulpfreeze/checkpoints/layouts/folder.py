"""A folder of one step's files, with weights in one file, in shards or in the DCP format."""

import itertools
import re
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint
from ulpfreeze.checkpoints.files import METADATA, SUFFIXES, open_file
from ulpfreeze.checkpoints.files.dcp import open_dcp
from ulpfreeze.checkpoints.files.tensor import shard_path
from ulpfreeze.checkpoints.layouts import dicts
from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import as_input_error, read_json

STEMS = ("adapter_model", "model", "pytorch_model", "diffusion_pytorch_model")
_WEIGHT_FILES = list(map("".join, itertools.product(STEMS, SUFFIXES, ("", ".index.json"))))
_WEIGHT_FILES.append("pytorch_model_fsdp.bin")
SHARD = re.compile(r"-\d{5}-of-\d{5}\.")


def weights_file(folder: Path) -> Path | None:
    names = {path.name for path in folder.iterdir()}
    if present := next((name for name in _WEIGHT_FILES if name in names), None):
        return folder / present
    if shard := next(filter(SHARD.search, sorted(names)), None):
        raise InputError(
            f"{folder} has shards, such as {shard}, but no index. Copy its *.index.json too."
        )
    return None


def open_weights(path: Path) -> object:
    """Return what a file holds or, for an index, what its shards hold together."""
    if not path.name.endswith(".index.json"):
        return open_file(path)
    shard_of = read_json(path)["weight_map"]
    files = {name: shard_path(path, name) for name in set(shard_of.values())}
    shards = {name: open_file(file) for name, file in sorted(files.items())}
    for tensor, shard in shard_of.items():
        if tensor not in shards[shard]:
            raise InputError(
                f"{files[shard]} lacks {tensor!r}, which {path.name} puts there. "
                "Copy the index and its shards from the same checkpoint."
            )
    return {METADATA: None} | {tensor: shards[shard][tensor] for tensor, shard in shard_of.items()}


def add_optimizer(folder: Path, saved: RawCheckpoint) -> None:
    """Add the optimizer and scheduler that were saved in files of their own."""

    def beside(stem: str) -> Path | None:
        paths = (folder / f"{stem}{suffix}" for suffix in (".pt", ".pth", ".bin"))
        return next((path for path in paths if path.exists()), None)

    if not saved.optimizers and (path := beside("optimizer") or beside("optim")):
        with as_input_error(path):
            saved.optimizers = dicts.find_optimizers(open_file(path))
    if saved.optimizers and (path := beside("scheduler") or beside("lr_scheduler")):
        dicts.add_schedulers(saved.optimizers, open_file(path))


def read(folder: Path) -> RawCheckpoint | None:
    if (path := weights_file(folder)) is None:
        return None
    with as_input_error(path):
        saved = dicts.read(path, open_weights(path))
    saved.path = folder
    add_optimizer(folder, saved)
    return saved


def read_dcp(folder: Path) -> RawCheckpoint | None:
    """Read a torch.distributed.checkpoint folder, including torchtitan's."""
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
    return dicts.read(folder, tree)


def _unflattened(flat: StateDict) -> StateDict | None:
    """Rebuild an optimizer's state dict from keys such as `state.NAME.exp_avg`.

    Each `param_groups.NAME.lr` and its siblings become a group of that one parameter.
    """
    sections: dict[str, dict[str, StateDict]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        section, _, rest = str(key).partition(".")
        name, _, option = rest.rpartition(".")
        if section in sections:
            sections[section].setdefault(name, {})[option] = value
    # Each parameter's options repeat its whole group's `param_names`, so replace them.
    named = sections["param_groups"].items()
    groups = [options | {"params": [name], "param_names": [name]} for name, options in named]
    return {"state": sections["state"], "param_groups": groups} if groups else None
