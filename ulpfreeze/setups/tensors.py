"""The tensors that a config trains, from those of its model."""

import glob
import re
from dataclasses import replace

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.errors import InputError
from ulpfreeze.setups.settings import Lora, TrainerSettings
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of
from ulpfreeze.stream.tensor_names import Reason, matches
from ulpfreeze.support.arrays import LazyTensor, Shape

_TRANSPOSED = re.compile(r"\.c_(attn|fc|proj)\.")  # GPT-2's Conv1D
_MAX_RANK = 1_000_000  # far above any layer's width
_DRAWS = 8191  # a prime, so that a tensor's rows do not repeat
_INITIAL_STD = 0.02  # transformers' usual `initializer_range`


def module_globs(modules: list[str]) -> list[str]:
    """Return globs for the tensors of the modules whose names end in one of `modules`."""
    return [f"{start}{glob.escape(module)}.*" for module in modules for start in ("", "*.")]


def trained_tensors(
    settings: TrainerSettings, saved: Checkpoint, has_master: bool
) -> tuple[Checkpoint, list[str]]:
    """Return the weights to forecast, and notes. Without a master copy, fp32 ones are left out."""
    weights, left_out = {}, dict(saved.left_out)
    notes: list[str] = []
    for name, tensor in saved.weights.items():
        tied = [n for n, why in saved.left_out.items() if why == Reason.TIED.format(name)]
        trains = settings.trained is None or any(
            matches(n, settings.trained) for n in (name, *tied)
        )
        if not trains:
            left_out[name] = Reason.NOT_TRAINED
        elif not has_master and (
            settings.model_format == "fp32" or matches(name, settings.in_fp32)
        ):
            left_out[name] = Reason.KEPT_IN_FP32
        else:
            weights[name] = _fresh(name, tensor.shape) if settings.from_scratch else tensor
    if settings.lora is not None:
        adapters = _adapters(settings.lora, saved, notes)
        if not has_master and settings.adapter_format == "fp32":
            left_out |= dict.fromkeys(adapters, Reason.KEPT_IN_FP32)
        else:
            weights |= adapters
    if not weights:
        raise InputError(f"{saved.path} has none of the modules that the config trains")
    return replace(saved, weights=weights, left_out=left_out, step=None, last_updates={}), notes


def _adapters(lora: Lora, saved: Checkpoint, notes: list[str]) -> dict[str, LazyTensor]:
    """Initialize as PEFT and torchtune do: A uniform within 1 / sqrt(inputs), and B at zero."""
    if not 1 <= lora.rank <= _MAX_RANK:
        raise InputError(f"the config's LoRA rank is {lora.rank:g}: give 1 to {_MAX_RANK:,}")
    matrices = {name: t for name, t in saved.weights.items() if len(t.shape) == 2}
    chosen = [name for name in matrices if matches(name, module_globs(lora.targets or []))]
    if not chosen:
        kinds = kinds_of({name: tensor.size for name, tensor in matrices.items()})
        chosen = [name for name in matrices if kinds[name] is not Kind.EMBEDDINGS]
        if lora.targets:
            notes.append(
                "No module matches a LoRA target, so adapters on all linear layers are assumed."
            )
    adapters, uniform = {}, np.random.default_rng(0).uniform(-1, 1, _DRAWS)
    for name in chosen:
        outputs, inputs = matrices[name].shape
        if _TRANSPOSED.search(name):
            outputs, inputs = inputs, outputs
        module = name.removesuffix(".weight")
        adapters[f"{module}.lora_A.weight"] = _drawn((lora.rank, inputs), uniform / inputs**0.5)
        adapters[f"{module}.lora_B.weight"] = _drawn((outputs, lora.rank), np.zeros(1))
    return adapters


def _fresh(name: str, shape: Shape) -> LazyTensor:
    """Initialize as transformers does: normal matrices, zero biases, and norm weights of one."""
    if len(shape) > 1:
        return _drawn(shape, np.random.default_rng(0).normal(0, _INITIAL_STD, _DRAWS))
    return _drawn(shape, np.array([0.0 if name.endswith("bias") else 1.0]))


def _drawn(shape: Shape, values: np.ndarray) -> LazyTensor:
    single = values.astype(np.float32)
    return LazyTensor.from_take(shape, "float32", lambda positions: single[positions % len(single)])
