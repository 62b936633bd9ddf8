"""How a config's model was saved, which decides how some trainers load it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ulpfreeze.checkpoints.checkpoint import SavedRun
from ulpfreeze.checkpoints.hub import Repo
from ulpfreeze.checkpoints.weights import is_model_id
from ulpfreeze.errors import InputError
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.settings import AS_SAVED, DTYPES, TrainerSettings
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import read_json

_QUANTIZED_NAME = re.compile(r"bnb|[48][-_]?bit|nf4|int[48]|quant", re.IGNORECASE)


class SavedModel(NamedTuple):
    format: str = AS_SAVED
    bnb_bits: int | None = None  # 4 or 8, if it was saved quantized by bitsandbytes
    is_quantized: bool | None = False  # by any method; None if its config.json was not found


def describe(saved: SavedRun) -> SavedModel:
    """from_pretrained goes by config.json, and else by the weights."""
    named = saved.model_config.get("dtype") or saved.model_config.get("torch_dtype")
    largest = max(saved.checkpoints[-1].weights.values(), key=lambda tensor: tensor.size)
    return SavedModel(DTYPES.get(str(named)) or DTYPES.get(largest.dtype, "bf16"))


def describe_replaced(config: Config, settings: TrainerSettings, stand_in: SavedRun) -> SavedModel:
    """Describe a model that --weights stands in for. Only its own files show its quantization."""
    described = describe(stand_in)
    if settings.model is None:
        return described
    own = _model_config(config, settings.model, settings.revision)
    if own is None:
        return described._replace(is_quantized=None)
    quantization = own.get("quantization_config")
    if not (isinstance(quantization, dict) and quantization):
        return described
    return described._replace(bnb_bits=bnb_bits(quantization), is_quantized=True)


def bnb_bits(options: StateDict) -> int | None:
    """Return the bits that a BitsAndBytesConfig's options ask for."""
    for bits in (4, 8):
        if options.get(f"load_in_{bits}bit") or options.get(f"_load_in_{bits}bit"):
            return bits
    return None


def allow_for_quantized(settings: TrainerSettings, saved: SavedModel) -> None:
    """Note that fp32 adapters rest on a base model that is not quantized, if that is not known."""
    if saved.is_quantized is not None:
        return
    if _QUANTIZED_NAME.search(Path(settings.model or "").name):
        settings.doubts.append(
            f"{settings.model} may be saved quantized, and the adapters would then be cast to bf16"
        )
    else:
        settings.notes.append(
            f"{settings.model} is not on this machine, so it is assumed not to be saved quantized. "
            "If it is, the trainer casts the adapters to bf16."
        )


def _model_config(config: Config, model: str, revision: str | None) -> StateDict | None:
    """Read config.json from the model's folder or from the Hub's cache, with no download."""
    with suppress(InputError, ImportError, OSError, ValueError):
        for folder in (Path(model).expanduser(), config.path.parent / model):
            if (folder / "config.json").is_file():
                return read_json(folder / "config.json")
        if is_model_id(model) and (cached := Repo(model, revision).cached("config.json")):
            return read_json(cached)
    return None
