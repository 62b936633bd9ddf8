"""A folder of one step's files: the weights, whole or in shards, and what lies beside them."""

from __future__ import annotations

import re
from pathlib import Path

from ulpfreeze.checkpoints.files import METADATA, SUFFIXES, open_file
from ulpfreeze.checkpoints.files.tensor import shard_path
from ulpfreeze.checkpoints.layouts import dicts
from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.reading import as_input_error, read_json

_STEMS = ("adapter_model", "model", "pytorch_model", "diffusion_pytorch_model")
_WEIGHTS = [
    *(
        f"{stem}{suffix}{index}"
        for stem in _STEMS
        for suffix in SUFFIXES
        for index in ("", ".index.json")
    ),
    "pytorch_model_fsdp.bin",
]
SHARD = re.compile(r"-\d{5}-of-\d{5}\.")


def weights_file(folder: Path) -> Path | None:
    names = {path.name for path in folder.iterdir()}
    if found := next((name for name in _WEIGHTS if name in names), None):
        return folder / found
    if shard := next(filter(SHARD.search, sorted(names)), None):
        raise InputError(
            f"{folder} has shards, such as {shard}, but no index. Copy its *.index.json too."
        )
    return None


def open_weights(path: Path) -> object:
    return open_shards(path) if path.name.endswith(".index.json") else open_file(path)


def open_shards(index: Path) -> StateDict:
    with as_input_error(index):
        homes = read_json(index)["weight_map"]
        paths = {name: shard_path(index, name) for name in set(homes.values())}
        shards = {name: open_file(path) for name, path in sorted(paths.items())}
        for tensor, home in homes.items():
            if tensor not in shards[home]:
                raise InputError(
                    f"{paths[home]} lacks {tensor!r}, which {index.name} puts there. "
                    "Copy the index and its shards from the same save."
                )
        return {METADATA: None} | {tensor: shards[home][tensor] for tensor, home in homes.items()}


def add_optimizer(folder: Path, saved: RawCheckpoint) -> None:
    """Add the optimizer and scheduler that were saved in files of their own."""

    def beside(stem: str) -> Path | None:
        paths = (folder / f"{stem}{suffix}" for suffix in (".pt", ".pth", ".bin"))
        return next((path for path in paths if path.exists()), None)

    if not saved.optimizers and (path := beside("optimizer") or beside("optim")):
        with as_input_error(path):
            saved.optimizers = dicts.find_optimizers(open_file(path))
    if len(saved.optimizers) == 1 and (path := beside("scheduler") or beside("lr_scheduler")):
        saved.optimizers[0].scheduler = dicts.find_scheduler({"": open_file(path)})


def read(folder: Path) -> RawCheckpoint | None:
    if (path := weights_file(folder)) is None:
        return None
    with as_input_error(path):
        saved = dicts.read(path, open_weights(path))
    saved.path = folder
    add_optimizer(folder, saved)
    return saved
