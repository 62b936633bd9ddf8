"""The tensors that a config trains, from those of its model."""

import glob
import re
from dataclasses import replace

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, SavedRun
from ulpfreeze.errors import InputError
from ulpfreeze.setups.training import DTYPES, SAVED, Lora, Training
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of
from ulpfreeze.stream.tensor_names import Reason, matches
from ulpfreeze.support.arrays import LazyTensor, Shape

_TRANSPOSED = re.compile(r"\.c_(attn|fc|proj)\.")  # GPT-2's Conv1D
_MAX_RANK = 1_000_000  # far above any layer's width
_DRAWS = 8191  # a prime, so that a tensor's rows do not repeat
_INITIAL_STD = 0.02  # transformers' usual `initializer_range`


def module_globs(modules: list[str]) -> list[str]:
    """For the tensors of modules whose names end so."""
    return [f"{start}{glob.escape(module)}.*" for module in modules for start in ("", "*.")]


def settle_saved(training: Training, run: SavedRun) -> None:
    """from_pretrained goes by config.json, and else by the weights."""
    if training.stored == SAVED:
        named = run.model_config.get("dtype") or run.model_config.get("torch_dtype")
        largest = max(run.checkpoints[-1].weights.values(), key=lambda tensor: tensor.size)
        training.stored = DTYPES.get(str(named)) or DTYPES.get(largest.dtype, "bf16")
        training.because = [
            why.replace("as it was saved", f"as it was saved, in {training.stored}")
            for why in training.because[: 1 if training.shortest == "fp32" else None]
        ]


def trained_tensors(training: Training, saved: Checkpoint, at_risk: bool) -> Checkpoint:
    """With `at_risk`, only those that are stored short."""
    weights, left_out = {}, dict(saved.left_out)
    for name, tensor in saved.weights.items():
        tied = [n for n, why in saved.left_out.items() if why == Reason.TIED.format(name)]
        if training.trained is not None and not any(
            matches(n, training.trained) for n in (name, *tied)
        ):
            left_out[name] = Reason.NOT_TRAINED
        elif at_risk and (training.stored == "fp32" or matches(name, training.in_fp32)):
            left_out[name] = Reason.KEPT_IN_FP32
        else:
            weights[name] = _fresh(name, tensor.shape) if training.from_scratch else tensor
    if training.lora is not None:
        adapters = _adapters(training.lora, saved, training.notes)
        if at_risk and training.adapters == "fp32":
            left_out |= dict.fromkeys(adapters, Reason.KEPT_IN_FP32)
        else:
            weights |= adapters
    if not weights:
        raise InputError(f"{saved.path} has none of the modules that the config trains")
    return replace(saved, weights=weights, left_out=left_out, step=None, last_updates={})


def _adapters(lora: Lora, saved: Checkpoint, notes: list[str]) -> dict[str, LazyTensor]:
    """As PEFT and torchtune start them: A uniform within 1 / sqrt(inputs), and B at zero."""
    if not 1 <= lora.rank <= _MAX_RANK:
        raise InputError(f"the config's LoRA rank is {lora.rank:g}: give 1 to {_MAX_RANK:,}")
    matrices = {name: t for name, t in saved.weights.items() if len(t.shape) == 2}
    chosen = [name for name in matrices if matches(name, module_globs(lora.targets or []))]
    if not chosen:
        kinds = kinds_of({name: tensor.size for name, tensor in matrices.items()})
        chosen = [name for name in matrices if kinds[name] is not Kind.EMBEDDINGS]
        if lora.targets:
            notes.append("No module has the name of a LoRA target, so every linear layer is taken.")
    adapters, uniform = {}, np.random.default_rng(0).uniform(-1, 1, _DRAWS)
    for name in chosen:
        outputs, inputs = matrices[name].shape[:: -1 if _TRANSPOSED.search(name) else 1]
        module = name.removesuffix(".weight")
        adapters[f"{module}.lora_A.weight"] = _drawn((lora.rank, inputs), uniform / inputs**0.5)
        adapters[f"{module}.lora_B.weight"] = _drawn((outputs, lora.rank), np.zeros(1))
    return adapters


def _fresh(name: str, shape: Shape) -> LazyTensor:
    if len(shape) > 1:
        return _drawn(shape, np.random.default_rng(0).normal(0, _INITIAL_STD, _DRAWS))
    return _drawn(shape, np.array([float(not name.endswith("bias"))]))


def _drawn(shape: Shape, values: np.ndarray) -> LazyTensor:
    single = values.astype(np.float32)
    return LazyTensor.from_take(shape, "float32", lambda positions: single[positions % len(single)])
