"""Writing the config, the tokenizer and the other files that go beside the weights.

Each is the tuned model's if it has one, and otherwise the base's.
"""

from collections.abc import Sequence
from pathlib import Path

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.exports.model import TrainedModel, vocabulary_size, with_setting
from ulpfreeze.exports.sources import Source, describes_a_model
from ulpfreeze.exports.writer import write_json
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import as_input_error, open_input, read_json

_VOCABULARY = ("tokenizer.json", "vocab*", "*.model", "*.spm", "*.tiktoken", "tekken.json")
_TOKENIZER = (
    *("tokenizer*", "merges.txt", "bpe.codes", "normalizer.json"),
    *("special_tokens_map.json", "added_tokens.json", *_VOCABULARY),
)
_TEMPLATES = ("chat_template*", "additional_chat_templates/*")
_GENERATION = "generation_config.json"
_PROCESSOR = ("*processor_config.json",)
_SENTENCE_TRANSFORMERS = ("modules.json", "*sentence_*.json", "[0-9]_[A-Z]*/*")
_CODE = ("*.py",)
PATTERNS = [*_TOKENIZER, *_TEMPLATES, _GENERATION, *_PROCESSOR, *_SENTENCE_TRANSFORMERS, *_CODE]


def write_side_files(out: Path, model: TrainedModel, tuned: Source, dtype: str) -> dict[str, str]:
    """Write the files, and return the model that each came from: `tuned` or `base`."""
    base, files = model.base, _choose_source_folders(model, tuned)
    origins = {}
    for name, folder in sorted(files.items()):
        (out / name).parent.mkdir(exist_ok=True)
        with open_input(folder / name) as file:
            content = file.read()
        (out / name).write_bytes(content)
        origins[name] = "base" if folder in base.folders else "tuned"
    for origin, source in (("base", base), ("tuned", tuned)):
        if source.generation_config and origins.get(_GENERATION) != "tuned":
            write_json(out / _GENERATION, source.generation_config)
            origins[_GENERATION] = origin
    if model.config:
        config = with_setting(with_setting(model.config, "dtype", dtype), "torch_dtype", dtype)
        if "torch_dtype" not in config:
            config["dtype"] = dtype
        write_json(out / "config.json", config)
        origins["config.json"] = "tuned" if describes_a_model(tuned.config) else "base"
    if origins.get(_GENERATION) == "base" and origins.get("tokenizer_config.json") == "tuned":
        _note_eos_mismatch(model, out)
    if origins.get("tokenizer.json") == "tuned":
        _note_tokens_without_rows(model, out)
    is_resized = vocabulary_size(model.config) != vocabulary_size(base.config)
    if is_resized and origins.get("tokenizer_config.json") == "base":
        model.notes.append(
            "The vocabulary was resized, but the tuned model has no tokenizer, so the base's "
            "tokenizer was written. Save your own tokenizer into the output folder."
        )
    return origins


def _choose_source_folders(model: TrainedModel, tuned: Source) -> dict[str, Path]:
    """Return the folder to take each file from. Parts of two tokenizers are never mixed."""
    files: dict[str, Path] = {}
    has_vocabulary = has_template = False
    has_config = describes_a_model(tuned.config) and not tuned.is_adapter
    for folder in (*tuned.folders, *model.base.folders):
        is_base = folder in model.base.folders[:1]
        tokenizer_config = _tokenizer_config(folder)
        patterns = list(_PROCESSOR)
        if (folder / "modules.json").exists():
            patterns += _SENTENCE_TRANSFORMERS
        # In a folder with no other sign of a tokenizer, a vocab.txt may be anything.
        is_tokenizer_folder = is_base or tokenizer_config or (folder / "tokenizer.json").exists()
        if is_tokenizer_folder and not has_vocabulary:
            patterns += _TOKENIZER
        if not has_template:
            # chat_template.json belongs to a processor, so a tokenizer saved alone lacks it.
            patterns += ["chat_template.json"] if has_vocabulary else _TEMPLATES
        # A tuned model with no generation config generates by its own config, not the base's.
        if folder in tuned.folders or not has_config:
            patterns.append(_GENERATION)
        # A run's folder may hold training scripts, so its code is taken only for a custom model.
        if is_base or "auto_map" in model.config or "auto_map" in tokenizer_config:
            patterns += _CODE
        files = dict.fromkeys(_matching(folder, patterns), folder) | files
        has_vocabulary |= any(name in files for name in _matching(folder, _VOCABULARY))
        if _matching(folder, _TEMPLATES) or tokenizer_config.get("chat_template"):
            has_template = True
    return files


def _matching(folder: Path, patterns: Sequence[str]) -> list[str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _tokenizer_config(folder: Path) -> StateDict:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def _note_tokens_without_rows(model: TrainedModel, out: Path) -> None:
    """Add a note if the tuned tokenizer has tokens beyond the embedding.

    PEFT does not notice that a vision-language model was resized, and then saves no embedding.
    """
    size = vocabulary_size(model.config)
    tuned_tokens = _added_tokens(out)
    base_tokens = _added_tokens(model.base.folders[0] if model.base.folders else out)
    if not isinstance(size, int):
        return
    beyond = [t for t, index in tuned_tokens.items() if index >= size and t not in base_tokens]
    if beyond:
        model.notes.append(
            f"The embedding has no rows for the tuned tokenizer's {abbreviate_names(beyond)}. If "
            "training added rows, they were not saved: use PEFT's save_embedding_layers=True."
        )


def _added_tokens(folder: Path) -> dict[str, int]:
    path = folder / "tokenizer.json"
    if not path.exists():
        return {}
    with as_input_error(path):
        tokens = read_json(path).get("added_tokens") or ()
        return {token["content"]: int(token["id"]) for token in tokens}


def _note_eos_mismatch(model: TrainedModel, out: Path) -> None:
    tokens = []
    for folder in (out, *model.base.folders[:1]):
        token = _tokenizer_config(folder).get("eos_token")
        tokens.append(token.get("content") if isinstance(token, dict) else token)
    if tokens[0] != tokens[-1]:
        model.notes.append(
            f"The tuned tokenizer's end-of-sequence token is {tokens[0]}, but {_GENERATION} comes "
            "from the base model: add that token's id to its eos_token_id, or generation may not "
            "stop."
        )
