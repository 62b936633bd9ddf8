"""Trainers' checkpoint layouts. Each reader takes a folder, and returns None for other layouts."""

from collections.abc import Callable
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint
from ulpfreeze.checkpoints.layouts import deepspeed, dicts, folder, megatron, trainer
from ulpfreeze.support.files import as_input_error

# The first reader that recognises the folder wins. The order matters, because a Trainer folder may
# hold DeepSpeed's fp32 master weights beside its bf16 weights.
_FOLDER_READERS: tuple[Callable[[Path], RawCheckpoint | None], ...] = (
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
    """Read a folder as one checkpoint, or return None if it is not one."""
    with as_input_error(path):
        return next(filter(None, (read(path) for read in _FOLDER_READERS)), None)
