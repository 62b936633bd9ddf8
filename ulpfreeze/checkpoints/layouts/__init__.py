"""Checkpoint layouts. A reader takes a folder, and gives what it saved or None if not its own."""

from collections.abc import Callable
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint
from ulpfreeze.checkpoints.layouts import deepspeed, dicts, folder, megatron, trainer
from ulpfreeze.support.files import as_input_error

# The first to answer wins: a Trainer folder may hold DeepSpeed's masters beside its bf16 weights.
_FOLDERS: tuple[Callable[[Path], RawCheckpoint | None], ...] = (
    megatron.read,
    deepspeed.read,
    trainer.read,
    folder.read_dcp,
    folder.read,
)


def read_file(path: Path) -> RawCheckpoint:
    with as_input_error(path):
        contents = folder.open_weights(path)
        return dicts.read_lightning(path, contents) or dicts.read(path, contents)


def read_folder(path: Path) -> RawCheckpoint | None:
    """The checkpoint that the folder is, or None if it is not one."""
    with as_input_error(path):
        return next(filter(None, (read(path) for read in _FOLDERS)), None)
