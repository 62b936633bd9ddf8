"""The task of fine-tuning a causal language model on a text file, with AdamW."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ulpfreeze.checkpoints.weights import is_model_id
from ulpfreeze.errors import InputError
from ulpfreeze.kernels.tensors import DeviceBackend
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.spec.flags import (
    DEFAULT_BETAS,
    DEFAULT_WEIGHT_DECAY,
    OptimizerFlags,
    weight_decay_for,
)
from ulpfreeze.support.checks import check_count
from ulpfreeze.trials.task import Epochs, Task
from ulpfreeze.trials.text_file import read_text_file, training_text

_HELD_OUT_SHARE, _HELD_OUT_BATCHES = 0.1, 8
_USUAL_CONTEXT = 256


@dataclass(frozen=True)
class Batching:
    batch_size: int
    context: int | None
    micro_batches: int


def causal_lm_task(
    name: str,
    text: Path,
    schedule: Schedule,
    recipe: OptimizerFlags,
    batching: Batching,
    device: str,
) -> Task:
    recipe, place = recipe.checked(), DeviceBackend.on(device).device
    size = check_count("--batch-size", batching.batch_size, 1)
    parts = read_text_file(text)
    model, tokenizer = _load(name)
    most = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
    context = min(_USUAL_CONTEXT, most) if batching.context is None else batching.context
    if check_count("--context", context, 2) > most:
        raise InputError(f"{name} takes at most {most:,} tokens: give --context {most} or less")
    pieces = [training_text(part, tokenizer) for part in parts]
    encoded = tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
    tokens = torch.cat([torch.tensor(ids, dtype=torch.int64) for ids in encoded])
    if len(tokens) and tokens.max() >= model.get_input_embeddings().num_embeddings:
        raise InputError(
            f"{name}'s tokenizer has tokens that its model lacks: save the two together"
        )
    if not len(tokens):  # transformers makes an empty one where its files are missing
        raise InputError(f"{name}'s tokenizer gives no tokens: save it in the model's folder")
    windows = tokens[: len(tokens) // context * context].view(-1, context)
    held = max(int(len(windows) * _HELD_OUT_SHARE), 2)
    if len(windows) < held + size:
        raise InputError(
            f"{text} has {len(tokens):,} tokens, too few for a batch of {size:,} x {context:,} and "
            "a held-out end: give more text, or lower --batch-size or --context"
        )
    train, held_out = windows[:-held], windows[-held:]
    held_out = held_out[:: max(1, held // (_HELD_OUT_BATCHES * size))][: _HELD_OUT_BATCHES * size]
    loader = DataLoader[Tensor](train, size, shuffle=True, drop_last=True)  # type: ignore[arg-type]

    def make_optimizer(model: Module) -> Optimizer:
        decay = DEFAULT_WEIGHT_DECAY if recipe.weight_decay is None else recipe.weight_decay
        by_decay: dict[float, list[Tensor]] = {}
        for p in model.parameters():
            by_decay.setdefault(weight_decay_for(tuple(p.shape), decay), []).append(p)
        groups = [{"params": params, "weight_decay": each} for each, params in by_decay.items()]
        return torch.optim.AdamW(groups, schedule.lr, recipe.betas or DEFAULT_BETAS, fused=True)

    def loss(model: Module, batch: Tensor) -> Tensor:
        return model(input_ids=batch.to(place), labels=batch.to(place), use_cache=False).loss

    halves = held_out.split(min(size, len(held_out) // 2))  # two or more, to show their spread
    return Task(
        model.to(place),
        make_optimizer,
        loss,
        Epochs(loader),
        halves,
        schedule,
        batching.micro_batches,
        1.0,
        trainer=None,
    )


def _load(name: str) -> tuple[Any, Any]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers.utils import logging
    except ImportError:
        raise InputError(
            "this command needs transformers: pip install 'ulpfreeze[trainer]'"
        ) from None
    if not (Path(name).is_dir() or is_model_id(name)):
        raise InputError(f"{name} is no folder here: give a model's folder, or its Hugging Face id")
    logging.disable_progress_bar()
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers and the Hub's client raise many kinds
        cause = str(error).strip().split("\n")[0][:200]
        raise InputError(
            f"cannot load {name} as a causal language model with its tokenizer ({cause}): check "
            "the name, or use ulpfreeze.trial in Python"
        ) from None
    return model, tokenizer
