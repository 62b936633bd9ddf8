"""Build a Hugging Face model with no weights, from its config, on torch's meta device.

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
_MAX_LAYERS = 2000


def build_model(settings: StateDict, head: str | None = None) -> "torch.nn.Module":
    import torch
    import transformers

    # A kernel or a backbone named in a config would be fetched from the Hub.
    settings = _safe_settings(settings)
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    if head is not None:
        model_class = getattr(transformers, head)._model_mapping[type(config)]
    else:
        model_class = getattr(transformers, settings["architectures"][0])
    if not issubclass(model_class, transformers.PreTrainedModel):
        raise TypeError(model_class)
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return model_class(config)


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
    """Drop the settings that load code. Raise ValueError for a backbone or too many layers."""
    safe = {}
    for key, value in settings.items():
        if value and key in ("backbone", "use_pretrained_backbone"):
            raise ValueError(key)
        if "layer" in key and isinstance(value, int) and value > _MAX_LAYERS:
            raise ValueError(key)
        if not re.search("implementation|auto_map|quantization_config|kernel_config", key):
            safe[key] = _safe_settings(value) if isinstance(value, dict) else value
    return safe


def saved_names(model: "torch.nn.Module", stored: Collection[str]) -> dict[str, str]:
    """Map the name of each tensor that is saved unchanged to the name that it is saved under."""
    state = model.state_dict()
    unrenamed = {name: name for name in state}
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # before version 5, nothing was renamed on saving
        return unrenamed
    converted = revert_weight_conversion(model, dict(state))
    if len(state.keys() & stored) > len(converted.keys() & stored):
        return unrenamed
    names = {id(tensor): name for name, tensor in converted.items()}
    return {name: names[id(tensor)] for name, tensor in state.items() if id(tensor) in names}
