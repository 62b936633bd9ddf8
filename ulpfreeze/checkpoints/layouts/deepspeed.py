"""DeepSpeed ZeRO, where each rank saves flat, padded slices of the fp32 weights and moments."""

import functools
import itertools
import math
import re
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint, RawOptimizer
from ulpfreeze.checkpoints.files import open_file
from ulpfreeze.checkpoints.files.unpickle import enum_value
from ulpfreeze.checkpoints.layouts import dicts, trainer
from ulpfreeze.errors import InputError
from ulpfreeze.rules.base import ParamGroup
from ulpfreeze.stream.tensor_names import Reason, unwrapped
from ulpfreeze.support.arrays import LazyTensor, StateDict, as_count

_RANK = re.compile(r"zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt$")
Piece = tuple[int, int]  # where a tensor's part starts and ends in one rank's flat tensor


def read(path: Path) -> RawCheckpoint | None:
    folder = path
    if (path / "latest").is_file():
        # Trainer and Lightning keep one tagged checkpoint in each folder.
        tags = {file.parent for file in path.glob("*/*_optim_states.pt")}
        folder = tags.pop() if len(tags) == 1 else path
    models = sorted(folder.glob("*_model_states.pt"))
    if not models:
        return None
    matches = [(_RANK.search(file.name), file) for file in folder.iterdir()]
    files = sorted((int(rank[1]), int(rank[2]), file) for rank, file in matches if rank)
    model = open_file(models[0])
    if not files or any(model_rank for _, model_rank, _ in files) or not model.get("param_shapes"):
        raise InputError(
            f"{folder} is a DeepSpeed checkpoint that lacks ZeRO's *_optim_states.pt, or whose "
            "model is split across ranks, so its fp32 master weights cannot be read. Convert it "
            "with the zero_to_fp32.py that DeepSpeed saves beside it."
        )
    ranks = [open_file(file)["optimizer_state_dict"] for *_, file in files]
    expected = ranks[0]["partition_count"]
    if {len(ranks)} != set(expected if isinstance(expected, list) else [expected]):
        raise InputError(f"{folder} lacks some ranks' *_optim_states.pt. Copy all of them.")
    saved = _assemble(path, model, ranks)
    trainer.add_trainer_state(path, saved)
    return saved


def _assemble(path: Path, model: StateDict, ranks: list[StateDict]) -> RawCheckpoint:
    """Join the ranks' flat slices into whole tensors and optimizer state."""
    interleaved = enum_value(ranks[0].get("zero_stage")) == 3
    masters_key = "fp32_flat_groups" if interleaved else "single_partition_of_fp32_groups"
    masters = [rank[masters_key] for rank in ranks]
    by_rank = [dicts.find_optimizers(rank, 2) for rank in ranks]
    groups = model["param_shapes"]
    inner = [opts[0] for opts in by_rank if len(opts) == 1]
    states = [[opt.state.get(key, {}) for g in opt.groups for key in g.keys] for opt in inner]
    has_state = len(inner) == len(ranks) and all(len(s) == len(masters[0]) for s in states)
    saved = RawCheckpoint(path, {}, as_count(model.get("global_steps")), every_optimizer=True)
    state: dict[str, StateDict] = {}
    plain = unwrapped(name for shapes in groups for name in shapes)
    names_by_flat: list[list[str]] = [[] for _ in masters[0]]  # the tensors in each flat tensor
    offset = 0
    for index, shapes in enumerate(groups):
        paddings = (ranks[0].get("param_alignment_paddings") or [[]] * len(groups))[index]
        offset = offset if interleaved else 0
        for position, (name, shape) in enumerate(shapes.items()):
            size, name = math.prod(shape), plain[name]
            if interleaved:  # every rank holds an equal share of each tensor
                flat, pieces = _stage3_pieces(masters[0], offset, size, len(ranks))
                offset += -(-size // len(ranks))
            else:  # each rank holds one stretch of the whole group
                flat, pieces = index, _stage2_pieces([m[index].size for m in masters], offset, size)
                offset += size + (paddings[position] if paddings else 0)
            names_by_flat[flat].append(name)
            join = functools.partial(_join, tuple(shape), pieces)
            saved.tensors[name] = join([m[flat] for m in masters])
            if has_state:
                state[name] = {
                    key_name: join([per_rank[flat][key_name] for per_rank in states])
                    if isinstance(value, LazyTensor) and value.shape
                    else value
                    for key_name, value in states[0][flat].items()
                }
    if has_state:
        # ZeRO-3 cuts a large parameter group into sub-groups, each a flat tensor of its own.
        flats = iter(names_by_flat)
        named = [
            ParamGroup(g.options, [name for _ in g.keys for name in next(flats)])
            for g in inner[0].groups
        ]
        saved.optimizers = [RawOptimizer(named, state, {name: name for name in state})]
        dicts.add_schedulers(saved.optimizers, model.get("lr_scheduler"))
    saved.left_out |= dict.fromkeys(model.get("buffer_names") or (), Reason.BUFFER)
    saved.left_out |= dict.fromkeys(model.get("frozen_param_shapes") or (), Reason.NOT_TRAINED)
    for name, owner in (model.get("shared_params") or {}).items():
        if name not in saved.tensors:
            saved.left_out[name] = Reason.TIED.format(owner)
    return saved


def _stage3_pieces(
    flats: list[LazyTensor], offset: int, size: int, ranks: int
) -> tuple[int, list[Piece]]:
    """Return which flat tensor holds a tensor under stage 3, and each rank's piece of it."""
    share, flat = -(-size // ranks), 0
    while offset + share > flats[flat].size:
        offset, flat = offset - flats[flat].size, flat + 1
    return flat, [(offset, offset + min(share, size - r * share)) for r in range(ranks)]


def _stage2_pieces(lengths: list[int], offset: int, size: int) -> list[Piece]:
    """Return each rank's piece of a tensor under stages 1 and 2. A piece may be empty."""
    starts = (offset - before for before in itertools.accumulate(lengths[:-1], initial=0))
    return [(max(start, 0), min(start + size, n)) for start, n in zip(starts, lengths, strict=True)]


def _join(shape: tuple[int, ...], pieces: list[Piece], flats: list[LazyTensor]) -> LazyTensor:
    parts = [(flats[rank], start, end) for rank, (start, end) in enumerate(pieces) if end > start]
    inside = all(0 <= start < end <= flat.size for flat, start, end in parts)
    if not inside or sum(end - start for _, start, end in parts) != math.prod(shape):
        raise ValueError("the ranks' slices do not cover the parameters")

    def read_parts() -> np.ndarray:
        arrays = [flat.read()[start:end] for flat, start, end in parts]
        values = arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, "f4"), *arrays])
        values.flags.writeable = False
        return values.reshape(shape)

    return LazyTensor(shape, flats[0].dtype, read_parts)
