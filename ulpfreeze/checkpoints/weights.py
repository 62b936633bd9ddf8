"""One set of weights, wherever it is: in files, on the Hugging Face Hub or in memory."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Run
from ulpfreeze.checkpoints.files import SUFFIXES
from ulpfreeze.checkpoints.layouts.folder import STEMS, weights_file
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream.in_memory import Arrays, state_weights
from ulpfreeze.stream.tensor_names import module_weights, unwrapped
from ulpfreeze.support.arrays import Array, LazyTensor, is_float, is_tensor

if TYPE_CHECKING:
    import torch

_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_weights(source: object, schedule: Schedule) -> Run:
    """A run whose checkpoints are the weights that `source` names or holds."""
    if not isinstance(source, str | os.PathLike):
        return Run([_in_memory(source)])
    path = Path(source).expanduser()
    if not (isinstance(source, str) and _is_model_id(source)):
        return open_run([path], schedule=schedule)
    # A cache names its folders by a hash, which is no step.
    saved = open_run([_download(source)]).checkpoints[-1]
    return Run([replace(saved, path=Path(source), step=None, last_updates={})])


def _is_model_id(text: str) -> bool:
    """Whatever could be a mistyped path is taken for one, so that it never reaches the network."""
    if not _MODEL_ID.fullmatch(text) or text.endswith(SUFFIXES):
        return False
    return not os.path.lexists(text.partition("/")[0])


def _download(model: str) -> Path:
    neither = f"{model} is not a file or folder here"
    try:
        import huggingface_hub
    except ImportError:
        raise InputError(
            f"{neither}: check the path, or if it is a Hugging Face model id, install the extra "
            "that fetches those: pip install 'ulpfreeze[hub]'"
        ) from None
    for suffix in (".safetensors", ".bin"):
        ends = (suffix, f"-*-of-*{suffix}", f"{suffix}.index.json")
        patterns = ["config.json", *(stem + end for stem in STEMS for end in ends)]
        try:
            folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
        except Exception as error:  # its HTTP client's errors share no base class
            raise InputError(
                f"{neither}, and no model of that id could be fetched from the Hugging Face Hub "
                f"({type(error).__name__}): check the spelling, the network, and that you are "
                "logged in if the model is gated"
            ) from error
        if folder.is_dir() and weights_file(folder):
            return folder
    raise InputError(
        f"the Hugging Face model {model} has no safetensors or PyTorch weights at its top level: "
        "download the part that you train, and give its path"
    )


def _in_memory(source: object) -> Checkpoint:
    state: Arrays
    if is_module := hasattr(source, "named_parameters"):
        module = cast("torch.nn.Module", source)
        parameters, left_out = module_weights(module, lambda p: p.requires_grad)
        state = dict(parameters)
    elif isinstance(source, Mapping):
        state = {str(name): value for name, value in source.items() if hasattr(value, "dtype")}
    elif hasattr(source, "dtype"):
        state = {"weights": cast(Array, source)}
    else:
        raise InputError(
            f"weights is a {type(source).__name__}: pass a path, a Hugging Face model id, a torch "
            "module or a state dict"
        )
    if not any(map(is_float, state.values())):
        remedy = "set requires_grad on those that train" if is_module else "pass a state dict"
        raise InputError(f"weights holds no floating-point tensor to train: {remedy}")
    for name, value in state.items():
        if is_tensor(value) and (value.is_meta or hasattr(value, "full_tensor")):
            raise InputError(
                f"{name!r} is sharded or on the meta device, so its values are not here: "
                "pass the whole weights, or a checkpoint's path"
            )
    if not is_module:
        state, left_out = state_weights(state)
        state = {plain: state[name] for name, plain in unwrapped(state).items()}
    weights = {name: LazyTensor.of(x) for name, x in state.items()}
    return Checkpoint(Path("weights"), None, weights, left_out=left_out)
