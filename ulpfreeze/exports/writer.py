"""A model as safetensors, in its base's own shards."""

import json
import re
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints.files import DTYPES
from ulpfreeze.checkpoints.files.tensor import Extent, bits_dtype
from ulpfreeze.checkpoints.layouts.folder import SHARD
from ulpfreeze.errors import InputError
from ulpfreeze.exports.model import TrainedModel
from ulpfreeze.exports.out_folder import UNFINISHED
from ulpfreeze.formats import Format
from ulpfreeze.kernels.quantize import check_holds
from ulpfreeze.support.arrays import LazyTensor, StateDict

_CODES = {dtype: code for code, dtype in DTYPES.items()}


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
    """Tensors go by their names in `model`. Each one's pieces must come in order."""

    def __init__(self, folder: Path, model: TrainedModel, dtypes: dict[str, str]) -> None:
        self._folder, self._dtypes = folder, dtypes
        self._names = {name: model.renamed.get(name, name) for name in model.tensors}
        shards = {name: _shard_of(tensor) for name, tensor in model.base.saved.tensors.items()}
        self._homes = {name: shards.get(name) or max(shards.values()) for name in model.tensors}
        self._at: dict[str, int] = {}
        self._size = 0
        for shard in dict.fromkeys(self._homes.values()):
            self._start(shard, {n: t for n, t in model.tensors.items() if self._homes[n] == shard})

    def _start(self, shard: str, tensors: dict[str, LazyTensor]) -> None:
        entries: StateDict = {}
        widths, end = {name: bits_dtype(self._dtypes[name]).itemsize for name in tensors}, 0
        for name in sorted(tensors, key=lambda name: -widths[name]):  # so that each is aligned
            offsets = [end, end := end + tensors[name].size * widths[name]]
            code = _CODES[self._dtypes[name]]
            entries[name] = {"dtype": code, "shape": tensors[name].shape, "data_offsets": offsets}
        header = {self._names[name]: entry for name, entry in entries.items()}
        text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
        text += b" " * (-len(text) % 8)
        self._unfinished(shard).write_bytes(len(text).to_bytes(8, "little") + text)
        self._at |= {name: 8 + len(text) + entries[name]["data_offsets"][0] for name in tensors}
        self._size += end

    def _unfinished(self, shard: str) -> Path:
        return self._folder / (shard + UNFINISHED)

    def add(self, name: str, values: np.ndarray) -> None:
        """Floats must be on the grid of `dtype`."""
        if (dtype := self._dtypes[name]) == "bfloat16":
            values = values.astype(np.float32).view(np.uint32) >> 16
        with open(self._unfinished(self._homes[name]), "r+b") as file:
            file.seek(self._at[name])
            self._at[name] += file.write(
                values.astype(bits_dtype(dtype).newbyteorder("<")).tobytes()
            )

    def finish(self) -> None:
        shards = set(self._homes.values())
        for shard in shards:
            self._unfinished(shard).rename(self._folder / shard)
        if any(map(SHARD.search, shards)):
            homes = {self._names[name]: shard for name, shard in self._homes.items()}
            index = {"metadata": {"total_size": self._size}, "weight_map": homes}
            stem = re.split(r"[-.]", min(shards))[0]
            write_json(self._folder / f"{stem}.safetensors.index.json", index)


def write_json(path: Path, value: StateDict) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _shard_of(tensor: LazyTensor) -> str:
    name = tensor.storage.block.path.name if isinstance(tensor.storage, Extent) else ""
    stem = "diffusion_pytorch_model" if name.startswith("diffusion_") else "model"
    if not (numbered := SHARD.search(name)):
        return f"{stem}.safetensors"
    return name if name.endswith(".safetensors") else f"{stem}{numbered[0]}safetensors"
