"""Open one set of weights, from files, from the Hugging Face Hub or from memory."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.checkpoints.files import SUFFIXES
from ulpfreeze.checkpoints.hub import open_model
from ulpfreeze.checkpoints.layouts.trainer import refuse_quantized_config
from ulpfreeze.checkpoints.run import build_run, open_run
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream import running_stats
from ulpfreeze.stream.in_memory import Arrays, state_weights
from ulpfreeze.stream.tensor_names import module_weights, unwrapped
from ulpfreeze.support.arrays import Array, LazyTensor, is_float, is_tensor, named_arrays
from ulpfreeze.support.files import read_json

if TYPE_CHECKING:
    import torch
_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_weights(
    source: object,
    schedule: Schedule | None = None,
    revision: str | None = None,
    whole: bool = False,
) -> SavedRun:
    """Return a run whose checkpoints are the weights that `source` names or holds.

    A model on the Hub is only sampled, unless it is in the cache or `whole` is set.
    """
    if isinstance(source, str) and is_model_id(source):
        saved, config = open_model(source, revision, whole)
        saved.path, saved.step = Path(source), None
        if config:
            refuse_quantized_config(saved.path, config)
        run = build_run([saved], [], None)
    elif revision is not None:
        raise InputError(
            "revision applies only to a Hugging Face model id, and the weights are not one"
        )
    elif isinstance(source, str | os.PathLike):
        run = open_run([Path(source).expanduser()], schedule=schedule)
        path = run.checkpoints[-1].path
        config = (path if path.is_dir() else path.parent) / "config.json"
    else:
        return SavedRun([_in_memory(source)])
    if config and config.is_file():
        run.folder = config.parent
        with suppress(InputError):  # a config.json beside a lone file may be anything
            run.model_config = read_json(config)
    return run


def is_model_id(text: str) -> bool:
    """Return True if `text` is a Hub id. What could be a mistyped path never goes to the Hub."""
    if not _MODEL_ID.fullmatch(text) or text.endswith(SUFFIXES):
        return False
    return not os.path.lexists(text.partition("/")[0])


def _in_memory(source: object) -> Checkpoint:
    state: Arrays
    is_module = hasattr(source, "named_parameters")
    if is_module:
        module = cast("torch.nn.Module", source)
        parameters, left_out = module_weights(module, lambda p: p.requires_grad)
        state = dict(parameters)
    elif isinstance(source, Mapping):
        state = named_arrays(source)
    elif hasattr(source, "dtype"):
        state = {"weights": cast(Array, source)}
    else:
        raise InputError(
            f"weights is a {type(source).__name__}: pass a path, a Hugging Face model id, a torch "
            "module or a state dict"
        )
    if not any(map(is_float, state.values())):
        advice = "set requires_grad on those that train" if is_module else "pass a state dict"
        raise InputError(f"weights holds no floating-point tensor to train: {advice}")
    for name, value in state.items():
        if is_tensor(value) and (value.is_meta or hasattr(value, "full_tensor")):
            raise InputError(
                f"{name!r} is sharded or on the meta device, so its values cannot be read: "
                "pass the whole weights, or a checkpoint's path"
            )
    if is_module:
        stats = running_stats.of_module(module)
    else:
        stats = running_stats.of_tensors({name: LazyTensor.of(x) for name, x in state.items()})
        state, left_out = state_weights(state)
        state = {plain: state[name] for name, plain in unwrapped(state).items()}
    weights = {name: LazyTensor.of(x) for name, x in state.items()}
    return Checkpoint(
        Path("weights"), None, weights, left_out=left_out, tensors=weights, stats_in_memory=stats
    )
