"""A Hugging Face model with no weights, built from its config on torch's meta device.

Only the classes that transformers itself ships are built: nothing is downloaded, and no code that a
checkpoint names or carries is run.
"""

import logging
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ulpfreeze.support.arrays import StateDict

if TYPE_CHECKING:
    import torch

# The auto class for each of PEFT's task types.
HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_MOST_LAYERS = 2000


def build_model(settings: StateDict, head: str | None = None) -> "torch.nn.Module":
    import torch
    import transformers

    # A kernel or a backbone named in a config would be fetched from the Hub.
    settings = _safe_settings(settings)
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    if head is not None:
        build = getattr(transformers, head)._model_mapping[type(config)]
    else:
        build = getattr(transformers, settings["architectures"][0])
    if not issubclass(build, transformers.PreTrainedModel):
        raise TypeError(build)
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return build(config)


@contextmanager
def quiet_and_offline() -> Iterator[None]:
    from huggingface_hub import constants

    level, offline = logging.root.manager.disable, constants.HF_HUB_OFFLINE
    logging.disable(logging.WARNING)
    constants.HF_HUB_OFFLINE = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        constants.HF_HUB_OFFLINE = offline


def _safe_settings(settings: StateDict) -> StateDict:
    plain = {}
    for key, value in settings.items():
        if value and key in ("backbone", "use_pretrained_backbone"):
            raise ValueError(key)
        if "layer" in key and isinstance(value, int) and value > _MOST_LAYERS:
            raise ValueError(key)
        if not re.search("implementation|auto_map|quantization_config|kernel_config", key):
            plain[key] = _safe_settings(value) if isinstance(value, dict) else value
    return plain


def saved_names(model: "torch.nn.Module", stored: Collection[str]) -> dict[str, str]:
    """The name under which each tensor is saved, where it is saved unchanged."""
    state = model.state_dict()
    same = {name: name for name in state}
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # before version 5, nothing was renamed on saving
        return same
    converted = revert_weight_conversion(model, dict(state))
    if len(state.keys() & stored) > len(converted.keys() & stored):
        return same
    names = {id(tensor): name for name, tensor in converted.items()}
    return {name: names[id(tensor)] for name, tensor in state.items() if id(tensor) in names}
