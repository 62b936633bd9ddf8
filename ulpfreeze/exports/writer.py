"""A model as safetensors, in its base's own shards. Its folder appears whole, or not at all."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints.files import DTYPES
from ulpfreeze.checkpoints.files.tensor import Extent, bits_dtype
from ulpfreeze.checkpoints.layouts.folder import SHARD
from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels.quantize import check_holds
from ulpfreeze.support.arrays import FLOATS, LazyTensor, StateDict

SIDE_FILES = (
    *("generation_config.json", "*processor_config.json", "tokenizer*", "vocab*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*", "*.model", "*.py"),
)
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_UNFINISHED = ".unfinished"


def check_out(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        what = "has files" if out.is_dir() else "is a file"
        raise InputError(f"{out} {what}, and nothing is overwritten: choose a new folder")


def holder_of(fmt: Format) -> str:
    """The shortest dtype that from_pretrained takes and that holds the format's values."""
    for dtype in ("bfloat16", "float16") if not (fmt.scaled and fmt.block) else ():
        try:
            check_holds(dtype, fmt)
        except InputError:
            continue
        return dtype
    return "float32"


class Writer:
    """Floats are stored as `dtype`. Each tensor's pieces must come in order."""

    def __init__(self, folder: Path, tensors: dict[str, LazyTensor], dtype: str) -> None:
        self._folder, self._dtype = folder, dtype
        self._dtypes = {n: dtype if t.dtype in FLOATS else t.dtype for n, t in tensors.items()}
        self._homes = {name: _shard_of(tensor) for name, tensor in tensors.items()}
        self._at: dict[str, int] = {}
        self._size = 0
        for shard in dict.fromkeys(self._homes.values()):
            self._start(shard, {n: t for n, t in tensors.items() if self._homes[n] == shard})

    def _start(self, shard: str, tensors: dict[str, LazyTensor]) -> None:
        header: StateDict = {"__metadata__": {"format": "pt"}}
        widths, end = {name: bits_dtype(self._dtypes[name]).itemsize for name in tensors}, 0
        for name in sorted(tensors, key=lambda name: -widths[name]):  # so that each is aligned
            offsets = [end, end := end + tensors[name].size * widths[name]]
            code = _CODES[self._dtypes[name]]
            header[name] = {"dtype": code, "shape": tensors[name].shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._unfinished(shard).write_bytes(len(text).to_bytes(8, "little") + text)
        self._at |= {name: 8 + len(text) + header[name]["data_offsets"][0] for name in tensors}
        self._size += end

    def _unfinished(self, shard: str) -> Path:
        return self._folder / (shard + _UNFINISHED)

    def add(self, name: str, values: np.ndarray) -> None:
        """Floats must be on the grid of `dtype`."""
        if (dtype := self._dtypes[name]) == "bfloat16":
            values = values.astype(np.float32).view(np.uint32) >> 16
        with open(self._unfinished(self._homes[name]), "r+b") as file:
            file.seek(self._at[name])
            self._at[name] += file.write(
                values.astype(bits_dtype(dtype).newbyteorder("<")).tobytes()
            )

    def finish(self, base: Path | None, config: StateDict) -> None:
        """`base` has the tokenizer's files."""
        for file in {f for pattern in SIDE_FILES for f in base.glob(pattern)} if base else ():
            if file.is_file():
                shutil.copyfile(file, self._folder / file.name)
        shards = set(self._homes.values())
        for file in self._folder.iterdir():
            _sync(file)
        for shard in shards:
            self._unfinished(shard).rename(self._folder / shard)
        if any(map(SHARD.search, shards)):
            index = {"metadata": {"total_size": self._size}, "weight_map": self._homes}
            self._write_json(re.split(r"[-.]", min(shards))[0] + ".safetensors.index.json", index)
        if config:
            keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
            self._write_json("config.json", config | dict.fromkeys(keys, self._dtype))

    def _write_json(self, name: str, value: StateDict) -> None:
        (self._folder / name).write_text(json.dumps(value, indent=2) + "\n")
        _sync(self._folder / name)


def _sync(path: Path) -> None:
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def _shard_of(tensor: LazyTensor) -> str:
    name = tensor.storage.block.path.name if isinstance(tensor.storage, Extent) else ""
    stem = "diffusion_pytorch_model" if name.startswith("diffusion_") else "model"
    if not (numbered := SHARD.search(name)):
        return f"{stem}.safetensors"
    return name if name.endswith(".safetensors") else f"{stem}{numbered[0]}safetensors"


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`, which takes its name once the block has ended well."""
    target = out.resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}{_UNFINISHED}")
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.rename(target)  # which fails if files have come into it
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another folder") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
