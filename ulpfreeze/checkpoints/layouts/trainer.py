"""Hugging Face: Trainer's `checkpoint-N` folders, PEFT adapters, and plain model folders."""

from __future__ import annotations

import functools
from pathlib import Path

from ulpfreeze.checkpoints.files import open_file
from ulpfreeze.checkpoints.files.unpickle import enum_value
from ulpfreeze.checkpoints.layouts import dcp, dicts, folder, trainer_order
from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.schedules.hf_schedulers import trainer_candidate
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.lazy import as_count, as_number
from ulpfreeze.support.reading import as_input_error, read_json

_MARKS = ("trainer_state.json", "config.json", "adapter_config.json")


def read(path: Path) -> RawCheckpoint | None:
    if not any((path / name).exists() for name in _MARKS):
        return None
    saved = folder.read(path) or _read_fsdp(path)
    if saved is None:
        return None
    saved.layout = "Hugging Face"
    saved.order = functools.partial(trainer_order.recover, path, saved.tensors)
    add_trainer_state(path, saved)
    return saved


def _read_fsdp(path: Path) -> RawCheckpoint | None:
    """Under FSDP's sharded saving, the model and the optimizer are two distributed checkpoints."""
    model, optimizer = path / "pytorch_model_fsdp_0", path / "optimizer_0"
    if not model.is_dir() or (saved := dcp.read(model)) is None:
        return None
    saved.path = path
    if optimizer.is_dir():
        saved.optimizers = dicts.find_optimizers(dcp.open_dcp(optimizer))
    folder.add_optimizer(path, saved)
    return saved


def add_trainer_state(path: Path, saved: RawCheckpoint) -> None:
    """Add what Trainer's state and arguments say, if they are there."""
    if not (state_file := path / "trainer_state.json").exists():
        return
    saved.layout = "Hugging Face Trainer"
    saved.every_optimizer = True
    with as_input_error(state_file):
        state = read_json(state_file)
        saved.step = as_count(state.get("global_step"))
        saved.total_steps = as_count(state.get("max_steps")) or None
        for entry in state.get("log_history", ()):
            step, rate = as_count(entry.get("step")), as_number(entry.get("learning_rate"))
            if step and rate is not None:
                saved.logged[step] = rate
    args: StateDict = {}
    if (args_file := path / "training_args.bin").exists():
        args = open_file(args_file)
    with as_input_error(args_file):
        args = {name: enum_value(value) for name, value in args.items()}
        if saved.total_steps and (plan := trainer_candidate(args, saved.total_steps)):
            saved.candidates = [plan]
        adamw = str(args.get("optim")).startswith("adamw")
        betas = as_number(args.get("adam_beta1")), as_number(args.get("adam_beta2"))
    if adamw and betas[0] is not None and betas[1] is not None:
        saved.betas = betas[0], betas[1]
    for optimizer in saved.optimizers:
        optimizer.periods = [1]
