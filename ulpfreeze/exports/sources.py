"""Opening a base or a tuned model: from disk, from the Hugging Face Hub or from memory."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.checkpoints.discover import is_numbered
from ulpfreeze.checkpoints.hub import Repo
from ulpfreeze.checkpoints.layouts.folder import weights_file
from ulpfreeze.checkpoints.layouts.trainer import refuse_quantized_config
from ulpfreeze.checkpoints.run import open_result
from ulpfreeze.checkpoints.weights import is_model_id, open_weights
from ulpfreeze.errors import InputError
from ulpfreeze.stream.tensor_names import Reason, unwrapped
from ulpfreeze.support.arrays import LazyTensor, StateDict, is_float, is_tensor, named_arrays
from ulpfreeze.support.files import read_json

ADAPTER_CONFIG = "adapter_config.json"


@dataclass
class Source:
    checkpoint: Checkpoint
    name: str | None = None  # the path or id of its weights; None if they are in memory
    folders: list[Path] = field(default_factory=list)  # the model's folder, then its run's
    model_id: str | None = None
    config: StateDict = field(default_factory=dict)
    generation_config: StateDict | None = None  # only for a module; otherwise it is a file
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.name or "the model in memory"

    @property
    def ties(self) -> dict[str, str]:
        """Map each tied name to the name under which its tensor is counted."""
        return {
            name: reason.removeprefix(Reason.TIED.format(""))
            for name, reason in self.checkpoint.left_out.items()
            if Reason.parse(reason) is Reason.TIED
        }

    @property
    def is_adapter(self) -> bool:
        return bool(self.folders) and (self.folders[0] / ADAPTER_CONFIG).exists()

    def download(self, patterns: list[str]) -> None:
        """For a model on the Hub, download the matching files, and point `folders` at them."""
        if self.model_id:
            self.folders = [Repo(self.model_id).download_all(["config.json", *patterns])]


def open_source(given: object) -> Source:
    if isinstance(given, str) and is_model_id(given):
        run = open_weights(given, whole=True)
        source = Source(run.checkpoints[-1], given, [], given, run.model_config)
        if not source.config:
            source.download([ADAPTER_CONFIG])
        return source
    if isinstance(given, str | os.PathLike):
        return _open_on_disk(Path(given).expanduser())
    return _open_in_memory(given)


def _open_on_disk(path: Path) -> Source:
    run = open_result(path)
    checkpoint = run.checkpoints[-1]
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    source = Source(checkpoint, str(checkpoint.path), [folder], notes=run.file_notes)
    if is_numbered(folder) or folder.parent == path:  # trainers keep some files in the run folder
        source.folders.append(Path(os.path.abspath(folder)).parent)
    config_path = folder / "config.json"
    if config_path.exists() and (
        checkpoint.path.is_dir() or checkpoint.path == weights_file(folder)
    ):
        source.config = read_json(config_path)
    else:
        source.config = _config_nearby(source.folders)
    if not source.is_adapter:
        refuse_quantized_config(checkpoint.path, config_path)
    elif checkpoint.path.is_dir() and (file := weights_file(folder)):
        # Read PEFT's own file: DeepSpeed's master weights beside it have other tensor names.
        source.checkpoint = open_result(file).checkpoints[-1]
    return source


def _config_nearby(folders: list[Path]) -> StateDict:
    """Return the first config.json in `folders` that is a model's.

    Beside a single weights file or above a checkpoint, that file may be about anything.
    """
    for folder in folders:
        with suppress(InputError):
            config = read_json(folder / "config.json")
            if describes_a_model(config):
                return config
    return {}


def describes_a_model(config: StateDict) -> bool:
    """True for a config of transformers or diffusers."""
    return any(key in config for key in ("model_type", "architectures", "_class_name"))


def _open_in_memory(given: Any) -> Source:
    state = given.state_dict() if hasattr(given, "state_dict") else given
    is_transformers = hasattr(given, "save_pretrained") and hasattr(given, "can_generate")
    if is_transformers and not hasattr(given, "peft_config"):
        state = _in_saved_layout(given, state)
    checkpoint = open_weights(state).checkpoints[-1]
    if hasattr(state, "items"):  # `open_weights` keeps only weights, but buffers are written too
        arrays = named_arrays(state)
        plain_names = unwrapped(arrays)
        tensors = {plain_names[name]: _lazy(x) for name, x in arrays.items()}
        left_out = {
            plain_names.get(name, name): reason for name, reason in checkpoint.left_out.items()
        }
        checkpoint = replace(checkpoint, tensors=tensors, left_out=left_out)
    source = Source(checkpoint)
    if is_transformers:
        source.config = json.loads(given.config.to_json_string())
        source.config["architectures"] = [type(given).__name__]
        if given.can_generate():
            source.generation_config = json.loads(given.generation_config.to_json_string())
    return source


def _in_saved_layout(model: Any, state: StateDict) -> StateDict:
    """Return the state dict with the names and the layout that `save_pretrained` would write."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # before version 5, nothing was converted
        return state
    return dict(revert_weight_conversion(model, state))


def _lazy(x: Any) -> LazyTensor:
    if is_float(x):
        return LazyTensor.of(x)
    read = partial(x.numpy, force=True) if is_tensor(x) else partial(np.asarray, x)
    return replace(LazyTensor.of(x), read=read)
