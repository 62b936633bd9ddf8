"""Writing a model as safetensors, sharded like its base. The folder appears whole or not at all."""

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
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.exports.model import TrainedModel
from ulpfreeze.formats import Format
from ulpfreeze.kernels.quantize import check_holds
from ulpfreeze.support.arrays import LazyTensor, StateDict
from ulpfreeze.support.files import as_input_error

_SAFETENSORS_CODES = {dtype: code for code, dtype in DTYPES.items()}
_UNFINISHED = ".unfinished"
_STAGING_GLOB = f".*.{'[0-9a-f]' * 8}{_UNFINISHED}"
_NO_OVERWRITE = "and nothing is overwritten: choose a new folder"


def storage_dtype(fmt: Format) -> str:
    """Return the smallest dtype that from_pretrained loads and that holds the format's values."""
    if fmt.scaled and fmt.block:
        return "float32"
    for dtype in ("bfloat16", "float16"):
        try:
            check_holds(dtype, fmt)
        except InputError:
            continue
        return dtype
    return "float32"


class Writer:
    """Writes the headers first, and then takes each tensor piece by piece, in order.

    Tensors are identified by their names in `model.tensors`.
    """

    def __init__(self, folder: Path, model: TrainedModel, dtypes: dict[str, str]) -> None:
        self._folder, self._dtypes = folder, dtypes
        self._written_names = {name: model.renamed.get(name, name) for name in model.tensors}
        base_shards = {name: _shard_name(t) for name, t in model.base.checkpoint.tensors.items()}
        # A tensor that the base lacks goes into the last shard.
        self._shards = {n: base_shards.get(n) or max(base_shards.values()) for n in model.tensors}
        self._positions: dict[str, int] = {}  # where in its file each tensor's next piece goes
        self._total_bytes = 0
        for shard in dict.fromkeys(self._shards.values()):
            tensors = {name: t for name, t in model.tensors.items() if self._shards[name] == shard}
            self._write_header(shard, tensors)

    def _write_header(self, shard: str, tensors: dict[str, LazyTensor]) -> None:
        header: StateDict = {"__metadata__": {"format": "pt"}}
        item_sizes = {name: bits_dtype(self._dtypes[name]).itemsize for name in tensors}
        starts, end = {}, 0
        # The largest items come first, so that every tensor is aligned.
        for name in sorted(tensors, key=lambda name: -item_sizes[name]):
            starts[name] = end
            end += tensors[name].size * item_sizes[name]
            header[self._written_names[name]] = {
                "dtype": _SAFETENSORS_CODES[self._dtypes[name]],
                "shape": tensors[name].shape,
                "data_offsets": [starts[name], end],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._unfinished_path(shard).write_bytes(len(text).to_bytes(8, "little") + text)
        self._positions |= {name: 8 + len(text) + start for name, start in starts.items()}
        self._total_bytes += end

    def _unfinished_path(self, shard: str) -> Path:
        return self._folder / (shard + _UNFINISHED)

    def add(self, name: str, values: np.ndarray) -> None:
        """Append a piece of a tensor. Floats must already be rounded to the tensor's dtype."""
        dtype = self._dtypes[name]
        if dtype == "bfloat16":
            values = values.astype(np.float32).view(np.uint32) >> 16
        data = values.astype(bits_dtype(dtype).newbyteorder("<")).tobytes()
        with open(self._unfinished_path(self._shards[name]), "r+b") as file:
            file.seek(self._positions[name])
            self._positions[name] += file.write(data)

    def finish(self) -> None:
        """Give the files their final names, and write the index of a sharded model."""
        shards = set(self._shards.values())
        for shard in shards:
            self._unfinished_path(shard).rename(self._folder / shard)
        if any(map(SHARD.search, shards)):
            weight_map = {self._written_names[name]: shard for name, shard in self._shards.items()}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            stem = re.split(r"[-.]", min(shards))[0]
            write_json(self._folder / f"{stem}.safetensors.index.json", index)


def write_json(path: Path, value: StateDict) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _shard_name(tensor: LazyTensor) -> str:
    """Return the safetensors file that matches the file which a base tensor was read from."""
    name = tensor.storage.block.path.name if isinstance(tensor.storage, Extent) else ""
    stem = "diffusion_pytorch_model" if name.startswith("diffusion_") else "model"
    numbering = SHARD.search(name)
    if not numbering:
        return f"{stem}.safetensors"
    return name if name.endswith(".safetensors") else f"{stem}{numbering[0]}safetensors"


def check_new_or_empty(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file, {_NO_OVERWRITE}")
    if leftovers := sorted(out.glob(_STAGING_GLOB)):
        raise InputError(
            f"{leftovers[0]} was left by an export that was killed or is still running: delete it, "
            "or choose a new folder"
        )
    with as_input_error(out):
        if any(out.iterdir()):
            raise InputError(f"{out} is not empty, {_NO_OVERWRITE}")


def leftover_notes(out: Path) -> list[str]:
    """Name the staging folders beside `out`. Another export may be writing them, so they stay."""
    leftovers = sorted(out.resolve().parent.glob(_STAGING_GLOB))
    if not leftovers:
        return []
    return [
        f"An export that was killed or is still running left {abbreviate_names(leftovers)}. If "
        "none is running, you can delete what it left."
    ]


@contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """Yield a hidden folder, whose files move to `out` if the block ends without an error."""
    target = out.resolve()
    # An existing folder may be a shell's working directory or a mount, so it is never replaced.
    in_place = target.is_dir()
    parent = target if in_place else target.parent
    staging = parent / f".{target.name}.{secrets.token_hex(4)}{_UNFINISHED}"
    try:
        staging.mkdir(parents=True)
        yield staging
        for path in filter(Path.is_file, staging.rglob("*")):
            with open(path, "r+b") as file:
                os.fsync(file.fileno())
        if in_place:
            _move_into_parent(staging)
        else:
            staging.rename(target)  # fails if files have appeared there meanwhile
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another folder") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_into_parent(staging: Path) -> None:
    # The weights move last, and their index last of all: until then nothing can load the folder.
    paths = sorted(staging.iterdir(), key=lambda p: (".safetensors" in p.name, ".index" in p.name))
    for path in paths:
        destination = staging.parent / path.name
        if destination.exists():
            raise InputError(f"{destination} appeared during the export, {_NO_OVERWRITE}")
    for path in paths:
        path.rename(staging.parent / path.name)
